"""Training in several processes, under MPI."""

import pytest

import detection
import minidl

from helpers import assert_close
from training_helpers import SMALL, assert_same_run, cfg, command, flags

pytestmark = pytest.mark.slow

RANK_SCRIPT = """
import sys, minidl, detection.cli
from detection.training import trainer
minidl.distributed.BUCKET = 500
fit = trainer.Trainer.fit
def fit_and_dump(self, on_epoch):
    fit(self, on_epoch)
    state = self.step.state_dict() | self.step.ema.model.state_dict()
    minidl.checkpoint.save(f"{self.run.out}/rank{self.world.rank}", state)
trainer.Trainer.fit = fit_and_dump
sys.exit(detection.cli.main(sys.argv[1:]))
"""


def test_two_processes_match_one_with_twice_the_batch(shapes, tmp_path):
    pytest.importorskip("mpi4py")
    (tmp_path / "model.cfg").write_text(cfg())
    options = {"model": tmp_path / "model.cfg", "data": shapes, "epochs": 3, "device": "cpu"}
    process = command("-c", RANK_SCRIPT, "train", *flags(**options, batch=2, out=tmp_path / "two"), processes=2)
    assert process.communicate()[1].count("best: epoch") == 1 and process.returncode == 0
    one, (two, description) = (
        detection.train(**options, batch=4, out=tmp_path / "one"),
        minidl.checkpoint.load(tmp_path / "two/last.safetensors"),
    )
    for name, array in minidl.checkpoint.load(one.last)[0].items():
        assert_close(two[name], array, 2e-3)
    assert description["history"] == [pytest.approx(row, abs=1e-4, rel=1e-4) for row in one.history]


def test_processes_stay_identical_and_one_that_dies_ends_the_job(shapes, tmp_path):
    pytest.importorskip("mpi4py")
    options = flags(**{**SMALL, "batch": 5}, data=shapes, epochs=4)
    assert command("-c", RANK_SCRIPT, "train", *options, "--out", tmp_path / "whole", processes=2).wait(120) == 0
    assert (tmp_path / "whole/rank0").read_bytes() == (tmp_path / "whole/rank1").read_bytes()
    dying = RANK_SCRIPT.replace(
        "fit = trainer",
        """epoch = trainer.Trainer.train_epoch
trainer.Trainer.train_epoch = lambda self, n: 1 / 0 if (self.world.rank, n) == (1, 2) else epoch(self, n)
fit = trainer""",
    )
    assert command("-c", dying, "train", *options, "--out", tmp_path / "broken", processes=2).wait(120) != 0
    assert (
        command("-m", "detection", "train", "--resume", tmp_path / "broken", "--device", "cpu", processes=2).wait(120)
        == 0
    )
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
