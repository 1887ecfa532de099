"""A run that is stopped loses nothing, and goes on as if it had not been."""

import csv
import json
import os
import shutil
import signal

import numpy as np
import pytest

import detection
import minidl
from detection.data.fingerprint import fingerprints, recorded, recorded_split
from detection.training.folder import RUN_FILES, Run
from detection.training.trainer import restore
from minidl.distributed import World

from helpers import assert_close, refusal, run
from training_helpers import ROOT, SMALL, TINY, assert_same_run, command, flags, wait_for


@pytest.fixture(scope="module")
def unbroken(shapes, tmp_path_factory):
    return detection.train(**SMALL, data=shapes, epochs=12, accumulate=2, out=tmp_path_factory.mktemp("unbroken")).out


@pytest.mark.parametrize(
    ("stop", "after"),
    [(signal.SIGKILL, "options.json"), (signal.SIGKILL, "metrics.csv"), (signal.SIGINT, "metrics.csv")],
)
def test_a_stopped_run_resumes_to_the_same_bytes(shapes, unbroken, tmp_path, stop, after):
    process = command("-m", "detection", "train", *flags(**SMALL, data=shapes, epochs=12, accumulate=2, out=tmp_path))
    wait_for(tmp_path / after, process)
    process.send_signal(stop)
    assert "Traceback" not in process.communicate()[1] and process.returncode == (
        130 if stop == signal.SIGINT else -stop
    )
    detection.train(resume=tmp_path, device="cpu")
    assert_same_run(tmp_path, unbroken)
    assert {path.name for path in tmp_path.iterdir()} == set(RUN_FILES)


def test_ctrl_c_while_a_progress_bar_is_being_made_gives_no_traceback(shapes, tmp_path):
    script = """
import sys, tqdm, detection.cli
def interrupt(*_):
    raise KeyboardInterrupt
tqdm.tqdm._get_free_pos = interrupt
sys.exit(detection.cli.main(sys.argv[1:]))
"""
    process = command("-c", script, "train", *flags(**SMALL, data=shapes, epochs=1, out=tmp_path))
    assert "Traceback" not in process.communicate()[1] and process.returncode == 130


@pytest.mark.parametrize("writes", [1, 2, 3, 11])
@pytest.mark.slow
def test_a_run_survives_a_full_disk(shapes, unbroken, tmp_path, monkeypatch, capsys, writes):
    """The first writes are the options, `last`, `best` and the metrics."""
    syncs = []

    def fsync(_):
        syncs.append(None)
        if len(syncs) > writes:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        message = refusal(capsys, "train", *flags(**SMALL, data=shapes, epochs=12, accumulate=2, out=tmp_path))
    assert "No space left" in message and "--resume" in message
    err = run(capsys, "train", "--resume", tmp_path, "--device", "cpu")[2]
    assert ("starts again" if writes == 1 else "resuming after epoch") in err
    assert_same_run(tmp_path, unbroken)


def test_resuming_mends_what_a_kill_left_between_the_two_checkpoints(shapes, tmp_path):
    result = detection.train(**TINY, data=shapes, epochs=1, out=tmp_path)
    best = result.best.read_bytes()
    result.best.rename(tmp_path / ".tmpAb12Cd")
    (tmp_path / ".best.safetensors.partial").touch()
    detection.train(resume=tmp_path, device="cpu")
    assert result.best.read_bytes() == best and not list(tmp_path.glob(".*"))


def test_resuming_without_last_leaves_best_alone(unbroken, tmp_path, capsys):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    (folder / "last.safetensors").unlink()
    before = {file: file.read_bytes() for file in folder.iterdir()}
    message = refusal(capsys, "train", "--resume", folder, "--device", "cpu")
    assert "no last.safetensors" in message and "--weights" in message
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_live_run_cannot_be_resumed(shapes, tmp_path, capsys):
    process = command("-m", "detection", "train", *flags(**TINY, data=shapes, epochs=10_000, out=tmp_path))
    try:
        wait_for(tmp_path / "metrics.csv", process)
        for _ in range(2):  # the first refusal must leave the lock in place
            assert "still training" in refusal(capsys, "train", "--resume", tmp_path, "--device", "cpu")
    finally:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_a_run_keeps_its_split_when_its_data_moves_and_grows(shapes, tmp_path, capsys):
    data = shutil.copytree(shapes / "train", tmp_path / "data")
    whole = detection.train(**TINY, data=data, epochs=2, out=tmp_path / "whole")
    detection.train(**TINY, data=data, epochs=2, on_epoch=lambda row: True, out=tmp_path / "broken")
    moved = data.rename(tmp_path / "moved")
    for file in shapes.glob("val/00000.*"):
        shutil.copy(file, moved / f"0{file.name}")
    assert "give its new place as --data" in refusal(capsys, "train", "--resume", tmp_path / "broken")
    status, _, err = run(capsys, "train", "--resume", tmp_path / "broken", "--data", moved, "--device", "cpu")
    assert status == 0 and "1 image(s) are new" in err
    assert_same_run(whole.out, tmp_path / "broken")
    assert json.loads((tmp_path / "broken/options.json").read_text())["data"] == str(moved)


@pytest.mark.parametrize("version", range(1, minidl.checkpoint.FORMAT_VERSION + 1))
def test_a_run_folder_of_every_format_opens_and_resumes(shapes, tmp_path, monkeypatch, version):
    """Each was stopped after the first of two epochs."""
    folder = shutil.copytree(ROOT / f"tests/formats/{version}", tmp_path / "run")
    assert minidl.checkpoint.read_header(folder / "last.safetensors").version == version
    wanted = np.load(folder / "expected.npz")
    _, boxes, scores = detection.load(folder / "last.safetensors", device="cpu").before_nms(wanted["image"])
    assert_close(boxes, wanted["boxes"], 1e-4)
    assert_close(scores, wanted["scores"], 1e-4)
    assert detection.load(folder, device="cpu").names == detection.load(folder / "last.safetensors", device="cpu").names
    monkeypatch.chdir(shapes.parent if version == 1 else folder)  # later ones hold their data, which they fingerprint
    assert [row["epoch"] for row in detection.train(resume=folder, device="cpu").history] == [1, 2]
    assert len(list(csv.DictReader((folder / "metrics.csv").open()))) == 2


@pytest.mark.parametrize(("version", "votes"), [(1, False), (2, False), (3, True), (4, True), (5, True)])
def test_a_stored_model_keeps_its_kind_of_nms(version, votes):
    assert detection.load(ROOT / f"tests/formats/{version}", device="cpu").box_voting is votes


@pytest.mark.parametrize(("version", "cautious"), [(2, False), (3, False), (4, True)])
def test_a_run_resumes_with_the_optimizer_that_it_began_with(tmp_path, monkeypatch, version, cautious):
    stored = Run(shutil.copytree(ROOT / f"tests/formats/{version}", tmp_path / "run"))
    monkeypatch.chdir(stored.out)
    assert restore(stored.read_options(), stored, "cpu", World()).step.optimizer.cautious is cautious


def test_a_run_of_format_1_resumes_on_the_split_that_it_began_with(shapes, tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/1", tmp_path / "run")
    result = detection.train(resume=folder, data=shapes / "train", device="cpu")
    held = {row.image for row in recorded(recorded_split(result.last), "val")}
    data = detection.read_dataset(shapes)
    found = {sample.path.stem for sample, row in zip(data, fingerprints(data), strict=True) if row.image in held}
    assert found == {"00000", "00003"}  # as the release that wrote format 1 chooses them
