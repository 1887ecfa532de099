"""The processes that decode images for a GPU."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import detection
from detection.batches import decoding

ROOT = Path(__file__).parents[3]


@pytest.fixture
def on_decoding_thread(monkeypatch):
    monkeypatch.setattr(decoding, "WORTH_A_PROCESS", 0)
    with decoding.decoding_threads.__wrapped__(1) as thread:
        yield lambda function, *args: thread.submit(function, *args).result()


def in_its_process(function, *args):
    return decoding._this_thread.process.submit(function, *args).result()


def test_another_process_gives_the_same_pixels_and_errors(on_decoding_thread, shapes, tmp_path):
    path = shapes / "train/00000.jpg"
    pixels, size = on_decoding_thread(decoding.decode, path, 20, True)
    assert np.array_equal(pixels, decoding.read_pixels(path, 20, True)[0])
    assert (pixels.shape, size) == ((20, 20, 3), (64, 64))
    assert on_decoding_thread(in_its_process, os.getpid) != os.getpid()
    assert "cupy" not in on_decoding_thread(in_its_process, lambda: list(sys.modules))

    (tmp_path / "cut.jpg").write_bytes(path.read_bytes()[:900])
    with pytest.raises(detection.InputError, match=r"cut\.jpg: .*cut off"):
        on_decoding_thread(decoding.decode, tmp_path / "cut.jpg", 20, True)


def test_a_process_that_dies_names_its_file_and_is_replaced(on_decoding_thread, shapes):
    path = shapes / "train/00000.jpg"
    on_decoding_thread(decoding.decode, path, 20, True)
    os.kill(on_decoding_thread(in_its_process, os.getpid), signal.SIGKILL)
    with pytest.raises(detection.InputError, match=r"00000\.jpg: the process that was decoding it crashed"):
        on_decoding_thread(decoding.decode, path, 20, True)
    assert on_decoding_thread(decoding.decode, path, 20, True)[1] == (64, 64)


UNGUARDED_SCRIPT = """
import os, signal, sys
from detection.batches import decoding
print("the script runs", flush=True)
decoding.WORTH_A_PROCESS = 0
decoding.IDLE_SECONDS = 1
sizes = decoding.decoding_threads(2).map(lambda _: decoding.decode(sys.argv[1], 20, True)[1], range(6))
print(set(sizes), flush=True)
if sys.argv[2] == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("end", ["normal", pytest.param("killed", marks=pytest.mark.slow)])
def test_a_script_needs_no_main_guard_and_leaves_no_process_behind(shapes, tmp_path, end):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py", shapes / "train/00000.jpg", end]
    # The decoders inherit the pipes, so `run` returns only when they too have ended.
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "the script runs\n{(64, 64)}\n"
    if end == "normal":
        assert (done.returncode, done.stderr) == (0, "")
