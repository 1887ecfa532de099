"""K-means for anchors, and its command."""

import numpy as np
import pytest

from detection.training.anchors import coverage, fit_anchors

from helpers import run_json


def test_the_command_fits_anchors_that_cover_the_data_better(shapes, capsys):
    result = run_json(capsys, "anchors", shapes, "--count", 3, "--size", 64)
    assert len(result["anchors"]) == 3 and result["after"]["recall"] > result["before"]["recall"]


def test_identical_boxes_give_identical_anchors():
    assert fit_anchors(np.full((20, 2), 30.0), 9).tolist() == [[30, 30]] * 9


def test_clusters_are_found():
    wanted = np.array([[10.0, 14], [60, 30], [100, 200]])
    sizes = np.repeat(wanted, 200, axis=0) * np.random.default_rng(0).lognormal(0, 0.05, (600, 2))
    assert fit_anchors(sizes, 3) == pytest.approx(wanted, rel=0.03) and coverage(sizes, wanted).recall == 1
