"""The examples, and the package as a user installs it."""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import detection
import minidl
from detection.formats import timm

from helpers import run as run_command

ROOT = Path(__file__).parent.parent


def load_example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs an example with these arguments and flags, and gives its standard output and standard error."""

    def run(name, *arguments, **flags):
        words = [str(argument) for argument in arguments] + [f"--{flag}={value}" for flag, value in flags.items()]
        monkeypatch.setattr(sys, "argv", [name, *words])
        capsys.readouterr()
        status = detection.exit_status(load_example(name).main)
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return run


def test_the_custom_op_passes_its_check_and_a_wrong_gradient_would_not(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["custom_op", "--device", device])
    module = load_example("custom_op")
    module.main()
    assert ("kernel" in capsys.readouterr().out) == (device == "cuda")
    module.gradient.reference = lambda x, grad: grad / 2
    if device == "cuda":
        module.main()  # so it was the kernel that passed
        module.gradient.own_fast_paths.clear()
    with pytest.raises(AssertionError, match="wrong gradient"):
        module.main()


@pytest.mark.parametrize("name", ["train_yolov1", "train_yolov3"])
def test_training_examples_end_on_a_figure_and_detect_takes_their_weights(example, shapes, tmp_path, name):
    flags = {"model": "yolov1-small"} if name == "train_yolov1" else {}
    printed = example(name, data=shapes, epochs=1, size=64, device="cpu", out=tmp_path, **flags)
    assert re.search(r"mAP50 [01]\.\d{3}", printed.out.splitlines()[-1])
    example("detect", shapes / "val/00000.jpg", weights=tmp_path / "last.safetensors", out=tmp_path / "found")
    assert list((tmp_path / "found").glob("*00000.jpg"))


def test_a_low_score_is_explained_and_training_can_go_on_from_its_weights(example, shapes, tmp_path):
    flags = {"model": "yolov1-small", "epochs": 1, "size": 64, "device": "cpu"}
    first = example("train_yolov1", data=shapes, out=tmp_path / "first", **flags).out
    assert "Training yolov1-small at 64x64" in first and "no box on it" in first
    assert re.search(r"scores 0\.[0-4]\d\d on 12 images that it trained on\n.*more --epochs", first)
    assert "overfitting" in load_example("train_yolov1").advice(training_score=0.9, training_images=12)

    weights = tmp_path / "first/last.safetensors"
    example("train_yolov1", data=shapes, epochs=1, weights=weights, device="cpu", out=tmp_path / "second")
    before = detection.Network.load(weights).layers[0].weight.data
    after = detection.Network.load(tmp_path / "second/last.safetensors").layers[0].weight.data
    assert 0 < np.abs(after - before).max() < 1e-3


@pytest.fixture
def backbone_file(tmp_path, monkeypatch):
    """A checkpoint of a random MobileNetV2 backbone, which replaces the download."""
    architecture = detection.built_in("yolov1-mobilenet", ["a"], (64, 64))
    backbone = detection.Architecture(architecture.layers[:63], architecture.size, architecture.names)
    file = tmp_path / "backbone.safetensors"
    detection.Network(backbone).save(file)
    monkeypatch.setattr(timm, "download", lambda: file)
    return file


@pytest.fixture
def offline(monkeypatch):
    """Makes the backbone's download fail."""

    def fail_download():
        raise detection.InputError("it could not be downloaded from huggingface.co", timm.MOBILENET)

    monkeypatch.setattr(timm, "download", fail_download)


def test_with_only_data_it_fine_tunes_the_imagenet_backbone(example, shapes, tmp_path, backbone_file):
    printed = example("train_yolov1", data=shapes, epochs=1, size=64, device="cpu", out=tmp_path / "run")
    assert "Training yolov1-mobilenet at 64x64" in printed.out
    before = detection.Network.load(backbone_file).layers
    after = detection.load_network(tmp_path / "run").layers
    assert np.array_equal(after[23].weight.data, before[23].weight.data)
    assert 0 < np.abs(after[24].weight.data - before[24].weight.data).max() < 0.01


def test_a_failed_download_names_the_flag_that_trains_from_scratch(offline, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_yolov1", f"--data={shapes}", "--device=cpu", f"--out={tmp_path / 'run'}"])
    assert detection.exit_status(load_example("train_yolov1").main) == 2
    assert re.search("could not be downloaded.*--model yolov1-small", capsys.readouterr().err)
    assert not (tmp_path / "run").exists()


def test_without_data_it_downloads_nothing(offline, example, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(detection, "draw_shapes", lambda *_, **__: shapes)
    assert "Training yolov1-small at 112x112" in example("train_yolov1", device="cpu", out=tmp_path).out


@pytest.mark.slow
def test_the_output_directory_is_weights_for_every_command(example, shapes, tmp_path, capsys):
    pytest.importorskip("onnx")
    weights = tmp_path / "run"
    example("train_yolov1", data=shapes, model="yolov1-small", epochs=1, size=32, device="cpu", out=weights)
    commands = [
        ["summary"],
        ["eval", "--data", shapes, "--device", "cpu"],
        ["predict", shapes / "val/00000.jpg", "--device", "cpu", "--out", tmp_path / "predicted"],
        ["export", "--format", "onnx", "--out", tmp_path / "model.onnx"],
        ["train", "--data", shapes, "--epochs", 1, "--device", "cpu", "--out", tmp_path / "continued"],
    ]
    for command in commands:
        assert run_command(capsys, *command, "--weights", weights)[0] == 0


def test_yolov1_continues_from_a_pretrained_backbone(example, shapes, tmp_path):
    folders = detection.draw_single_shapes(tmp_path / "classes", 20, 32)
    example("pretrain_backbone", data=folders, epochs=1, width=0.05, device="cpu", out=tmp_path / "backbone")
    weights = tmp_path / "backbone/best.safetensors"
    flags = {"model": "yolov1", "weights": weights, "size": 256, "epochs": 1, "device": "cpu"}
    printed = example("train_yolov1", data=shapes, out=tmp_path / "run", **flags)
    assert "loaded 20 of the model's 26 layers" in printed.err
    before = detection.Network.load(weights).layers[23].weight.data
    after = detection.Network.load(tmp_path / "run/last.safetensors").layers[23].weight.data
    assert np.abs(after - before).max() < 1e-3
    with pytest.raises(detection.InputError, match="a backbone"):
        detection.load(weights)


@pytest.mark.parametrize("model", [None, "yolov1-small"], ids=["imagenet", "scratch"])
def test_on_real_photos_the_examples_replayed_losses_follow_the_cpus(real_gpu, real_data, monkeypatch, model):
    data = detection.read_dataset(real_data / "bccd/BCCD")[:8]
    module = load_example("train_yolov1")
    try:
        options, _, _ = module.choose_recipe(argparse.Namespace(data=data, model=model, weights=None))
    except detection.InputError as error:
        pytest.skip(str(error))
    losses = {"cpu": [], "cuda": []}
    replays = {}
    call = minidl.Replay.__call__

    def noting_call(replay, **arguments):
        replays[replay.device] = replay
        losses[replay.device].append(call(replay, **arguments))
        return losses[replay.device][-1]

    monkeypatch.setattr(minidl.Replay, "__call__", noting_call)
    for device in losses:
        network = detection.starting_network(data, **options | {"size": 64}).to(device)
        # At the example's own rate, with no time to warm up, any rounding sends a run its own way within a few steps.
        module.fit(network, data, epochs=6, peak_lr=3e-4)
    expected, found = (np.array([float(loss) for loss in losses[device]]) for device in ("cpu", "cuda"))
    assert len(found) == 6 and expected[-1] < expected[0]
    assert found == pytest.approx(expected, rel=0.02)
    assert not minidl.cuda.tensor_cores.available() or replays["cuda"].graph_cache.graphs


def test_device_memory_stays_flat_over_epochs_with_validation(real_gpu, shapes, tmp_path):
    cupy = minidl.require_gpu()
    pool = cupy.get_default_memory_pool()
    used = []

    def note_memory(row):
        free, total = cupy.cuda.Device().mem_info
        used.append(total - free - pool.free_bytes())

    data = detection.read_dataset(shapes)
    options = {"model": "yolov1-small", "width": 0.25, "size": 32, "batch": 12, "augment": False, "validate_every": 1}
    val = data.subset(list(range(8)) * 3)  # three batches, so that each validation captures a graph
    detection.train(data=data, val=val, epochs=6, device="cuda", out=tmp_path, on_epoch=note_memory, **options)
    assert len(used) == 6 and max(used[3:]) <= used[2]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere_it_trains_and_has_its_kernels(shapes, tmp_path, source):
    def call(*command, **options):
        subprocess.run([str(word) for word in command], check=True, **options)

    pip = [sys.executable, "-m", "pip", "--quiet"]
    copy = tmp_path / "copy"
    site = tmp_path / "site"
    left_out = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__", "tests")
    shutil.copytree(ROOT, copy, ignore=left_out)
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            call("git", *step.split(), cwd=copy)
        package = f"git+{copy.as_uri()}"
    call(*pip, "install", "--no-deps", "--target", site, package)

    shipped = {path.relative_to(copy) for name in ("minidl", "detection") for path in (copy / name).rglob("*.*")}
    assert {".cu", ".cuh", ".typed"} <= {path.suffix for path in shipped}
    assert not [path for path in shipped if not (site / path).exists()]
    assert (site / f"minidl-{minidl.__version__}.dist-info").is_dir()
    shutil.rmtree(copy)
    options = "--model", "yolov1-small", "--data", shapes, "--size", 32, "--epochs", 1, "--device", "cpu"
    call(site / "bin/minidl", "train", *options, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert (tmp_path / "runs/train/best.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["compare.py --untuned --only plain --turns 1", "pipeline.py --model yolov1-small --batch 8 --images 16"]
)
def test_benchmarks_run(command):
    script, *arguments = command.split()
    if script == "compare.py":
        pytest.importorskip("torch")
    result = subprocess.run(
        [sys.executable, ROOT / "benchmarks" / script, *arguments, "--device", "cpu"], capture_output=True, text=True
    )
    assert re.search(r"\| \d+\.\d\d", result.stdout), result.stderr
