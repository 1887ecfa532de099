import pytest

import detection
import minidl

from helpers import refusal, run, run_json


def test_the_table_has_a_row_for_each_layer_and_darknets_totals(capsys):
    status, out, _ = run(capsys, "summary", "--model", "yolov3-tiny")
    _, *rows, totals = out.splitlines()
    assert status == 0
    assert [row.split()[0] for row in rows] == [str(number) for number in range(24)]
    assert " ".join(rows[0].split()) == f"0 Conv 3x3, leaky 416 x 416 x 16 464 {2 * 27 * 416 * 416 * 16:,}"
    assert "from 19, 8" in rows[20]
    assert totals.startswith("8,852,366 parameters, 80 classes; 5.571 GFLOPs")


def test_a_checkpoint_prints_as_its_network_does_frozen_or_not(tmp_path, capsys):
    network = detection.Network(detection.built_in("yolov1-small", ["a", "b"]))
    network.save(tmp_path / "saved")
    network.freeze(3)
    assert run(capsys, "summary", "--weights", tmp_path / "saved")[1] == f"{network}\n"
    value = run_json(capsys, "summary", "--weights", tmp_path / "saved", "--size", "64x32")
    assert value["parameters"] == sum(parameter.data.size for parameter in network.parameters())
    assert [value["layers"][-1][key] for key in ("height", "width", "channels")] == [2, 4, 12]
    assert "give --model or --weights" in refusal(capsys, "summary")


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        run(capsys, "--version")
    assert capsys.readouterr().out == f"minidl {minidl.__version__}\n"
