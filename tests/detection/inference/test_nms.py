import numpy as np
import pytest

import detection
import minidl
from detection.inference import nms_cuda
from detection.inference.nms import blocked_nms, compiled_nms, greedy_nms, is_kept
from detection.inference.selection import MAX_CANDIDATES, best_first, read_table, select, select_on_gpu
from minidl import to_device

from helpers import random_boxes


def nms(device, boxes, scores, labels, iou, **options):
    kept = detection.nms(to_device(np.array(boxes), device), scores, labels, iou, **options)
    return to_device(kept, "cpu").tolist()


def boxes_on_a_lattice(rng, count, dtype):
    """Many of their IoUs lie on a threshold of 0.5, where any other rounding would show."""
    return (random_boxes(rng, count) // 4 * 0.1).astype(dtype)


def test_nms_is_per_class_stable_and_keeps_an_overlap_equal_to_the_limit(device):
    boxes = [[0, 0, 2, 2], [0, 0, 2, 2], [0, 0, 2, 2], [0, 0, 2, 1]]
    scores = [0.5, 0.5, 0.9, 0.1]
    assert nms(device, boxes, scores, [0, 0, -7, 0], 0.5) == [2, 0, 3]
    assert nms(device, boxes, scores, [0, 0, -7, 0], 0.49) == [2, 0]
    assert nms(device, boxes, scores, None, 0.49) == [2]
    assert nms(device, [], [], [], 0.5) == []


def test_a_suppressed_box_suppresses_no_other(device):
    boxes = [[0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]]
    assert nms(device, boxes, [0.9, 0.8, 0.7], None, 0.45) == [0, 2]
    with minidl.reference():
        assert nms(device, boxes, [0.9, 0.8, 0.7], None, 0.45) == [0, 2]


def test_diou_spares_a_box_whose_centre_is_elsewhere(device):
    """IoU is 7/13 = 0.5385, and the penalty is (3² / (13² + 10²)) ** beta: 0.1302 at 0.6, and 0.0335 at 1."""
    pair = [[0, 0, 10, 10], [3, 0, 13, 10]], [0.9, 0.8], None
    assert nms(device, *pair, 0.409, beta=0.6) == [0, 1]
    assert nms(device, *pair, 0.408, beta=0.6) == [0]
    assert nms(device, *pair, 0.506, beta=1) == [0, 1]
    assert nms(device, *pair, 0.504, beta=1) == [0]
    with minidl.reference():
        assert nms(device, *pair, 0.409, beta=0.6) == [0, 1]


@pytest.mark.parametrize("seed", range(3))
def test_the_definition_keeps_a_box_unless_a_better_kept_one_overlaps_it(seed):
    rng = np.random.default_rng(seed)
    boxes = random_boxes(rng, 200)
    labels = rng.integers(3, size=200)
    iou = detection.iou(boxes, boxes)
    winners = []
    for index in range(200):
        rivals = (kept for kept in sorted(set(winners)) if labels[kept] == labels[index] and iou[kept, index] > 0.3)
        winners.append(next(rivals, index))
    assert greedy_nms.reference(boxes, labels, 0.3, None).tolist() == winners


def test_a_suppressed_box_votes_for_its_own_winner_alone_by_its_squared_score():
    boxes = np.float32([[0, 0, 10, 10], [6, 0, 16, 10], [3, 0, 13, 10], [1, 1, 10, 10]])
    scores = np.float32([[0.8, 0], [0.7, 0], [0.4, 0], [0, 0.3]])
    found = select(boxes, scores, np.float32([0, 0]), 0.45, None, voting=True)
    assert found.boxes == pytest.approx(np.array([[0.6, 0, 10.6, 10], [6, 0, 16, 10], [1, 1, 10, 10]]))
    assert found.scores == pytest.approx([0.8, 0.7, 0.3])
    assert np.array_equal(select(boxes, scores, np.float32([0, 0]), 0.45, None).boxes, boxes[[0, 1, 3]])
    assert len(select(boxes, scores, np.float32([1, 1]), 0.45, None, voting=True)) == 0


@pytest.mark.parametrize("fast_path", [blocked_nms, greedy_nms], ids=["blocked", "chosen"])
@pytest.mark.parametrize("seed", range(12))
def test_the_cpus_fast_paths_match_the_definition(fast_path, seed):
    rng = np.random.default_rng(seed)
    count = [0, 1, 63, 64, 65, 700][seed % 6]
    boxes = boxes_on_a_lattice(rng, count, [np.float32, np.float64][seed // 6])
    labels = rng.integers(rng.choice([1, 3, 40]), size=count)
    for threshold, beta in [(0.5, None), (0.0, None), (0.3, 0.6)]:
        wanted = greedy_nms.reference(boxes, labels, threshold, beta)
        assert fast_path(boxes, labels, threshold, beta).tolist() == wanted.tolist()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_compiled_kernel_is_chosen_for_many_boxes_and_copes_with_odd_ones():
    pytest.importorskip("numba")
    rng = np.random.default_rng(0)
    boxes = boxes_on_a_lattice(rng, 1000, np.float32)[::2]  # not contiguous
    boxes[:40] = boxes[:40, [2, 3, 0, 1]]  # inside out
    boxes[40:80] = 1  # empty
    boxes[80:90] = np.nan
    arguments = (boxes, rng.integers(2, size=500, dtype=np.int32), 0.5, None)
    assert greedy_nms.choose(arguments) is compiled_nms
    assert greedy_nms(*arguments).tolist() == greedy_nms.reference(*arguments).tolist()


@pytest.mark.parametrize("beta", [None, 0.6])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("launch", "count"), [(nms_cuda.plain_nms, 270), (nms_cuda.greedy_nms, 600)])
def test_both_kernels_match_the_definition(gpu, launch, count, dtype, beta):
    rng = np.random.default_rng(0)
    boxes = boxes_on_a_lattice(rng, count, dtype)
    labels = rng.integers(2, size=count)
    wanted = greedy_nms.reference(boxes, labels, 0.5, beta)
    assert not is_kept(wanted).all()
    assert launch(to_device(boxes, gpu), to_device(labels, gpu), 0.5, beta).tolist() == wanted.tolist()


@pytest.mark.parametrize("limit", [7, 499, 500, 900])
def test_best_first_is_a_stable_sort(limit):
    scores = np.random.default_rng(0).integers(1, 40, 500).astype(np.float32) / 40
    assert best_first(scores, limit).tolist() == np.argsort(-scores, kind="stable")[:limit].tolist()


def test_the_cap_keeps_the_best_and_tells_where_it_cut():
    count = MAX_CANDIDATES + 1
    boxes = np.float32([0, 0, 1, 1]) + np.arange(count, dtype=np.float32)[:, None]
    scores = np.linspace(0.1, 0.9, count, dtype=np.float32)[:, None]
    found = select(boxes, scores, np.float32([0]), 0.5, None)
    assert len(found) == MAX_CANDIDATES
    assert found.cutoff == scores[1, 0]
    assert select(boxes, scores, scores[0], 0.5, None).cutoff is None


@pytest.mark.parametrize("voting", [False, True])
@pytest.mark.parametrize("min_scores", [[0, 0, 0], [0.9, np.inf, 0.8], [1, 1, 1]])
def test_the_gpu_selects_what_the_cpu_does_also_past_the_cap(gpu, min_scores, voting):
    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, 2 * 1500).reshape(2, 1500, 4).astype(np.float32)
    scores = (rng.integers(1000, size=(2, 1500, 3)) / 1000).astype(np.float32)  # with ties
    min_scores = np.float32(min_scores)
    arrays = [to_device(array, gpu) for array in (boxes, scores, min_scores, np.float32([0.1]))]
    tables, counts = select_on_gpu(*arrays, None)
    for image, count in enumerate(counts.tolist()):
        found = read_table(to_device(tables[image], "cpu"), count, voting)
        wanted = select(boxes[image], scores[image], min_scores, 0.1, None, voting)
        assert found.cutoff == wanted.cutoff
        for field in ("boxes", "scores", "labels"):
            assert np.array_equal(getattr(found, field), getattr(wanted, field))


def test_bad_arguments_are_refused():
    with pytest.raises(detection.InputError, match="as many scores"):
        detection.nms([[0, 0, 1, 1]], [1, 2], [0])
    with pytest.raises(detection.InputError, match="from 0 to 1"):
        detection.nms([[0, 0, 1, 1]], [1], [0], 45)
