import numpy as np
import pytest
import safetensors.numpy

from minidl import checkpoint

from helpers import random


def test_round_trip(tmp_path):
    arrays = {"a.turned": random(3, 4).T, "a.steps": np.array(7), "b": np.ones(2, np.uint64)}
    checkpoint.save(tmp_path / "c", arrays, {"name": "é"})
    found, description = checkpoint.load(tmp_path / "c", "a.")
    assert description == {"name": "é"} and found.keys() == {"turned", "steps"}
    assert (found["turned"] == arrays["a.turned"]).all() and found["steps"].shape == ()


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    checkpoint.save(tmp_path / "c", {"a": np.ones(1)})
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        checkpoint.save(tmp_path / "c", {"a": np.zeros(1)})
    assert checkpoint.load(tmp_path / "c")[0]["a"] == 1 and len(list(tmp_path.iterdir())) == 1


def test_cut_foreign_and_newer_files_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "c"
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 99)
        checkpoint.save(path, {"a": np.ones(9)})
    with pytest.raises(checkpoint.CheckpointError, match="version 99"):
        checkpoint.load(path)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(checkpoint.CheckpointError, match="cut off"):
        checkpoint.load(path)
    safetensors.numpy.save_file({"a": np.ones(1)}, path)
    with pytest.raises(checkpoint.CheckpointError, match="not one that minidl wrote"):
        checkpoint.load(path)


def test_the_header_is_read_alone(tmp_path):
    checkpoint.save(tmp_path / "c", {"a": np.ones(1)}, {"epoch": 3})
    assert checkpoint.read_header(tmp_path / "c") == (checkpoint.FORMAT_VERSION, {"epoch": 3})


@pytest.mark.parametrize(
    "header",
    ["{", "7", "[" * 100_000, '{"format_version": "1", "description": {}}', '{"format_version": 1, "description": []}'],
    ids=["cut off", "a number", "deep", "version as text", "description as a list"],
)
def test_a_damaged_header_is_refused_by_the_files_name(tmp_path, header):
    safetensors.numpy.save_file({"a": np.ones(1)}, tmp_path / "damaged", {"minidl": header})
    with pytest.raises(checkpoint.CheckpointError, match="damaged: its"):
        checkpoint.load(tmp_path / "damaged")


def test_only_partial_files_are_removed(tmp_path):
    kept = {"last.safetensors", ".gitignore", ".tmp", "notes.partial"}
    for name in [*kept, ".last.safetensors.partial", ".tmpA1b2C3"]:
        (tmp_path / name).touch()
    checkpoint.remove_partial_files(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == kept
