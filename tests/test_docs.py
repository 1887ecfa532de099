"""The manual's code samples and commands run as they are written, on made-up files with the names that they use."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
from PIL import Image

import detection

from helpers import run

ROOT = Path(__file__).parent.parent
PAGES = {page.relative_to(ROOT): page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
SAMPLES = {
    f"{page.name} {number}": sample
    for page, text in sorted(PAGES.items())
    for number, sample in enumerate(re.findall(r"```python\n(.*?)```", text, re.S))
}
COMMANDS = {
    page.name: commands
    for page, text in sorted(PAGES.items())
    if (commands := re.findall(r"^    (\S.*)", re.sub(r"```.*?```", "", text, flags=re.S), re.M))
}
# CI itself runs make, test_examples.py installs with pip, and there is no cluster or download here.
NOT_RUN = ("make", "source", "pip", "python3", "srun", "curl")
BRIEFLY = ["--epochs", "1", "--size", "64"]


@pytest.mark.parametrize("name", SAMPLES)
def test_code_samples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(SAMPLES[name], {})


@pytest.fixture(scope="module")
def files(shapes, tmp_path_factory):
    pytest.importorskip("av")
    from detection.inference.video import VideoWriter

    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(shapes, folder / "photos")
    shutil.copytree(shapes / "val", folder / "photos/test")
    (folder / "BCCD").symlink_to(folder / "photos")
    shutil.copytree(shapes / "val", folder / "holiday")
    shutil.copytree(shapes, folder / "more_photos")
    names = detection.read_dataset(shapes).names
    (folder / "more_photos/classes.txt").write_text("".join(f"new {name}\n" for name in names))
    for name in ("new", "dog", "photo"):
        shutil.copy(shapes / "val/00000.jpg", folder / f"{name}.jpg")
    with contextlib.closing(VideoWriter(folder / "clip.mp4", Fraction(25))) as writer:
        writer.write(Image.open(folder / "dog.jpg"), 0)
    network = detection.Network(detection.built_in("yolov3-tiny", [f"thing {n}" for n in range(80)], (64, 64)))
    detection.export(network, folder / "yolov3-tiny.weights", "darknet")
    (folder / "yolov3-tiny.names").rename(folder / "coco.names")
    (folder / "runs/train").mkdir(parents=True)
    detection.Network(detection.built_in("yolov3-tiny", names, (64, 64))).save(folder / "runs/train/best.safetensors")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", COMMANDS)
def test_commands_run(page, files, tmp_path, monkeypatch, capsys):
    for extra in ("onnx", "mpi4py"):
        pytest.importorskip(extra)
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work", copy_function=os.link))
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    for line in COMMANDS[page]:
        offline = line.replace("MODEL", "yolov3-tiny").replace("--weights coco", "--weights yolov3-tiny.weights")
        words = shlex.split(offline, comments=True)
        words += BRIEFLY if "minidl train" in line else []
        if words[0] == "minidl":
            status, _, errors = run(capsys, *words[1:])
            assert status == 0, (line, errors)
        elif "benchmarks/" in line:  # they take minutes, so only their flags are checked
            source = (ROOT / next(word for word in words if "benchmarks/" in word)).read_text()
            assert all(f'"{word}"' in source for word in words if word.startswith("--")), line
        elif words[0] not in NOT_RUN:
            if "examples/run_onnx.py" in words:
                pytest.importorskip("onnxruntime")
            words = [str(ROOT / word) if word.startswith("examples/") else word for word in words]
            subprocess.run(["env", *words], check=True)


def test_links_lead_somewhere_and_name_what_is_there():
    """A link such as [`Window`](file.py) must be to a file that has that name in it."""
    links = [(page, *link) for page, text in PAGES.items() for link in re.findall(r"\[([^]]*)\]\(([\w./-]+)\)", text)]
    assert links
    for page, label, target in links:
        path = ROOT / page.parent / target
        assert path.exists(), (page, target)
        if re.fullmatch(r"`[\w.]+`", label) and label.strip("`") != path.name:
            assert re.search(rf"\b{label.strip('`').rpartition('.')[2]}\b", path.read_text("utf-8")), (page, label)
