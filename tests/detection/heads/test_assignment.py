"""The `nearby` rule, by hand and on random crowds."""

import numpy as np
import pytest

from detection.heads.anchor_grid import AnchorGrid, Scale, anchor_table
from detection.heads.assignment import Objects, best_anchor, nearby
from detection.heads.yolov3 import objects_of
from detection.models import built_in

from helpers import random_boxes

SIZE = (96, 96)
ONE_ANCHOR = (Scale(32, ((40, 40),)),)  # so that a prediction's number is its cell's, on a grid of 3x3


def objects(*boxes):
    return Objects(np.array(boxes, float), np.zeros(len(boxes), int), np.zeros(len(boxes), int))


@pytest.mark.parametrize(
    ("box", "cells"),
    [
        ((48, 48, 40, 40), [4]),
        ((33, 48, 40, 40), [3, 4]),
        ((34.5, 48, 40, 40), [4]),
        ((34.5, 48, 60, 40), [3, 4]),
        ((63, 33, 40, 40), [1, 4, 5]),
        ((1, 95, 40, 40), [6]),
        ((33, 48, 130, 40), [4]),
    ],
)
def test_a_neighbour_is_a_positive_if_its_gap_is_small_and_its_anchor_suits(box, cells):
    assert sorted(nearby(objects(box), ONE_ANCHOR, SIZE).positives) == cells


def test_every_anchor_that_suits_is_a_positive():
    scales = (Scale(96, ((10, 10), (20, 20), (50, 90), (50, 110))),)
    assert sorted(nearby(objects((48, 48, 40, 40)), scales, SIZE).positives) == [1, 2]


def test_a_cell_between_two_objects_goes_to_the_nearer():
    found = nearby(objects((30.5, 48, 40, 40), (65, 48, 40, 40)), ONE_ANCHOR, SIZE)
    assert dict(zip(found.positives, found.objects, strict=True)) == {3: 0, 4: 1, 5: 1}


@pytest.mark.parametrize("seed", range(5))
def test_crowds_keep_their_best_anchors_and_share_no_other_prediction(seed):
    rng = np.random.default_rng(seed)
    size = (160, 96)
    scales = built_in("yolov3", ["a"], size).head.scales
    crowd = objects_of([(random_boxes(rng, count, 96), np.zeros(count, int)) for count in (30, 0, 7)])
    best = best_anchor(crowd, scales, size)
    found = nearby(crowd, scales, size)
    pairs = set(zip(found.positives, found.objects, strict=True))
    assert set(zip(best.positives, best.objects, strict=True)) < pairs
    assert len(pairs) - len(set(found.positives)) == len(best.positives) - len(set(best.positives))

    table = anchor_table(scales, size)
    images, places = np.divmod(found.positives, len(table))
    grid = AnchorGrid.of(table[places])
    boxes = crowd.boxes[found.objects]
    gaps = np.abs(boxes[:, :2] - grid.origin - grid.reach / 2) - grid.reach / 2
    assert (images == crowd.images[found.objects]).all()
    assert (gaps <= 0.05 * boxes[:, 2:] + 1e-4).all()


def test_a_batch_with_no_objects_has_no_positives():
    nothing = objects_of([(np.zeros((0, 4)), np.zeros(0, int))])
    assert len(nearby(nothing, ONE_ANCHOR, SIZE).positives) == 0


def test_an_object_with_few_positives_weighs_as_much_as_one_with_four():
    scales = (Scale(96, ((5, 5), (6, 6), *[(50, 50)] * 5)),)
    found = nearby(objects((20, 20, 5, 5), (60, 60, 50, 50)), scales, SIZE)
    assert np.bincount(found.objects).tolist() == [2, 5]
    assert np.bincount(found.objects, found.weights).tolist() == [4, 5]
