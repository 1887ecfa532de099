"""Targets, losses and decoding, with the right value for each of the tutorial's faults."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import minidl
from detection.heads import GroundTruth, Head
from detection.heads.anchor_grid import AnchorGrid, Scale
from detection.heads.overlaps import complete_iou
from detection.heads.yolov1 import GridHead
from detection.heads.yolov1_logistic import LogisticGridHead
from detection.heads.yolov3 import AnchorHead, relative_error
from detection.models import built_in
from minidl import Tensor
from minidl.cuda.fusion import stages

from helpers import assert_close, leaf, random, random_boxes

SIZE = (64, 32)
SCALES = (
    Scale(32, ((30, 30), (20, 28)), ignore_above=0.3),
    Scale(16, ((10, 10), (6, 14), (14, 6)), scale_x_y=1.1, ignore_above=0.4),
)
HEADS = {
    "v1": GridHead(3, 2, side=3),
    "v1 on a map": GridHead(2, 3, stride=16),
    "v1 of Darknet": GridHead(3, 2, side=2, sqrt=True, softmax=True, sizes_in_images=True),
    "v1 logistic": LogisticGridHead(3, 2, stride=16),
    "v2": AnchorHead(3, SCALES[:1], softmax=True),
    "v3": AnchorHead(3, SCALES),
    "v3 nearby": AnchorHead(3, SCALES, assignment="nearby", box_loss="ciou+l1"),
    "v4 scaled": AnchorHead(3, SCALES, new_coords=True),
    "v3 of the tutorial": AnchorHead(3, SCALES, assignment="each-scale", box_loss="squared"),
}
NOTHING = (np.zeros((0, 4)), np.zeros(0, int))


def truth(*boxes, labels=None):
    return GroundTruth(np.array(boxes, float), np.array(labels or [0] * len(boxes)))


def outputs_for(head, count=2):
    channels = [len(channels) for channels in head.channels(["name"] * head.classes)]
    grids = [(1, 1)] if getattr(head, "side", None) else head.grids(SIZE)
    return [leaf(random(count, rows, cols, c) / 2) for (cols, rows), c in zip(grids, channels, strict=True)]


def some_truths():
    rng = np.random.default_rng(0)
    return [(random_boxes(rng, 3, 32) * [2, 1, 2, 1], rng.integers(2, size=3)) for _ in range(2)]


@pytest.mark.parametrize("name", HEADS)
def test_gradcheck(name, monkeypatch):
    head = HEADS[name]
    targets = head.targets(some_truths(), SIZE)
    outputs = outputs_for(head)
    match = type(head).match
    matches = []

    def first_match(*arguments):
        """No gradient flows through the match, so it must stay the same while the outputs are nudged."""
        if not matches:
            matches.append(match(*arguments))
        return matches[0]

    monkeypatch.setattr(type(head), "match", first_match)
    assert minidl.gradcheck(lambda *maps: head.loss(list(maps), targets), *outputs)


@pytest.mark.parametrize("name", HEADS)
def test_the_loss_can_be_called_twice_and_on_any_device(name, device):
    head = replace(HEADS[name])
    targets = head.targets(some_truths(), SIZE)
    moved = {key: minidl.to_device(array, device) for key, array in targets.items()}
    on_host = outputs_for(head)
    with minidl.reference():
        wanted = head.loss(on_host, targets)
        wanted.backward()
    for _ in range(2):
        outputs = [leaf(x.data.astype(np.float32), device) for x in on_host]
        loss = head.loss(outputs, moved)
        loss.backward()
        assert loss.item() == pytest.approx(wanted.item(), rel=1e-5)
        for output, reference in zip(outputs, on_host, strict=True):
            assert_close(output.grad, reference.grad, 1e-4)


@pytest.mark.parametrize("name", HEADS)
def test_on_a_gpu_the_loss_and_the_decoding_are_a_few_generated_kernels(name, gpu, monkeypatch):
    launches = Counter()
    run = stages.Launch.run

    def count_launch(launch, *arguments):
        launches[launch.name] += 1
        return run(launch, *arguments)

    monkeypatch.setattr(stages.Launch, "run", count_launch)
    head = replace(HEADS[name])
    targets = {key: minidl.to_device(array, gpu) for key, array in head.targets(some_truths(), SIZE).items()}
    outputs = [output.to(gpu) for output in outputs_for(head)]
    head.loss(outputs, targets).backward()
    for found, wanted in zip(head.decode(outputs, SIZE), head.decode(outputs_for(head), SIZE), strict=True):
        assert_close(found, wanted, 1e-6)
    decodes = launches["fused_decode"] + launches["fused_decode_with"]
    assert launches["fused_loss_parts"] and launches["fused_backward_loss_parts"] and decodes
    assert launches.total() <= 12


@pytest.mark.parametrize("name", HEADS)
def test_lowering_the_loss_makes_decode_give_the_truth(name):
    head, (boxes, labels) = HEADS[name], truth([4, 6, 20, 28], [40, 2, 62, 14], labels=[1, 0])
    outputs, targets = outputs_for(head, 1), head.targets([(boxes, labels)], SIZE)
    optimizer = minidl.optim.Adam(outputs, betas=(0.8, 0.9))
    for step in range(150):
        optimizer.lr = 0.2 * minidl.optim.cosine(step, 150)
        head.loss(outputs, targets).backward()
        optimizer.step(zero_grad=True)
    (found,), (scores,) = head.decode(outputs, SIZE)
    for box, label in zip(boxes, labels, strict=True):
        assert scores[:, label].max() > 0.9
        assert np.abs(found[scores[:, label] > 0.5] - box).max() < 0.5


def test_a_batch_with_no_objects_gives_the_background_term():
    (grid,), maps = outputs_for(HEADS["v1"]), outputs_for(HEADS["v3"])
    confidences = grid.data.reshape(2, 9, 13)[..., [3, 8]]
    assert HEADS["v1"].loss([grid], HEADS["v1"].targets([NOTHING] * 2, SIZE)).item() == pytest.approx(
        0.5 * (confidences**2).sum() / 2
    )
    background = sum(np.log1p(np.exp(x.data[..., 4::8])).sum() for x in maps) / 2
    assert HEADS["v3"].loss(maps, HEADS["v3"].targets([NOTHING] * 2, SIZE)).item() == pytest.approx(background)


ONE_CELL, CENTRED = GridHead(1, 2, side=1), truth([25, 25, 75, 75])


def one_cell_loss(first, second):
    output = leaf(np.array([1, *first, *second], float).reshape(1, 1, 1, -1))
    loss = ONE_CELL.loss([output], ONE_CELL.targets([CENTRED], (100, 100)))
    loss.backward()
    return loss.item(), output.grad.ravel()


def test_v1_the_second_box_is_responsible_if_it_equals_the_truth():
    loss, grad = one_cell_loss([0, 0.1, 0.1, 0.9, 0.9], [1, 0.5, 0.5, 0.5, 0.5])
    assert loss == pytest.approx(0, abs=1e-9) and not grad[1:6].any()


def test_v1_a_tiny_negative_width_has_a_finite_gradient():
    _, grad = one_cell_loss([1, 0.5, 0.5, -1e-6, 0.5], [0, 9, 9, 0.1, 0.1])
    assert np.isfinite(grad).all() and grad[4] < 0


def test_v1_has_the_papers_five_terms():
    output = Tensor(np.array([0.7, 0.8, 0.55, 0.5, 0.16, 0.5, 0.2, 9, 9, 0.1, 0.1]).reshape(1, 1, 1, -1))
    parts = ONE_CELL.loss_parts([output], ONE_CELL.targets([CENTRED], (100, 100)))
    wanted = {
        "centre": 5 * 0.05**2,
        "size": 5 * (0.4 - 0.5**0.5) ** 2,
        "objectness": (0.8 - 0.16 / 0.5) ** 2,
        "background": 0.5 * 0.2**2,
        "class": 0.3**2,
    }
    assert {name: part.item() for name, part in parts.items()} == pytest.approx(wanted, rel=1e-4)


def test_a_centre_on_the_far_edge_is_in_the_last_cell():
    edge = [truth([406, 0, 426, 20])]
    assert np.flatnonzero(GridHead(1, side=13).targets(edge, (416, 416))["labels"] == 0).tolist() == [12]
    assert AnchorHead(1, (Scale(32, ((20, 20),)),)).targets(edge, (416, 416))["rows"][0, 0] == 12


def test_v1_the_larger_object_gets_a_shared_cell_in_either_order():
    small, large = [40, 40, 60, 60], [20, 20, 80, 80]
    for pair in (truth(small, large, labels=[0, 1]), truth(large, small, labels=[1, 0])):
        assert GridHead(2, side=1).targets([pair], (100, 100))["labels"].ravel().tolist() == [1]


def assign_labels(ground_truth):
    """The label of each cell of a logistic head's 4x4 grid, with -1 for background."""
    targets = LogisticGridHead(2, stride=16).targets([ground_truth], (64, 64))
    return targets["labels"].reshape(4, 4).tolist()


@pytest.mark.parametrize(
    ("box", "expected_cells"),
    [
        ([4, 4, 56, 56], [[1, 1], [1, 2], [2, 1], [2, 2]]),
        ([4, 27, 56, 31], [[1, 1]]),
        ([4, 22, 56, 30], [[1, 1], [1, 2]]),
        ([28, 28, 31, 31], [[1, 1]]),
        ([-20, -20, 30, 30], [[0, 0]]),
        ([40, 40, 84, 84], [[3, 3]]),
    ],
)
def test_logistic_v1_assigns_the_neighbouring_cells_whose_centres_are_in_the_box(box, expected_cells):
    assert np.argwhere(np.array(assign_labels(truth(box))) == 0).tolist() == expected_cells


def test_logistic_v1_a_neighbour_never_displaces_a_centre_in_either_label_order():
    large, small = [4, 4, 56, 56], [38, 38, 42, 42]
    expected = [[-1, -1, -1, -1], [-1, 0, 0, -1], [-1, 0, 1, -1], [-1, -1, -1, -1]]
    assert assign_labels(truth(large, small, labels=[0, 1])) == expected
    assert assign_labels(truth(small, large, labels=[1, 0])) == expected


def test_logistic_v1_warns_only_of_objects_that_get_no_cell():
    head = LogisticGridHead(1, stride=16)
    large, small = [4, 4, 56, 56], [28, 28, 31, 31]
    assert not head.warnings([truth(large), NOTHING], (64, 64))
    assert "1 of 2 boxes" in head.warnings([truth(large, small)], (64, 64))[0]


def test_logistic_v1_loss_by_hand():
    head = LogisticGridHead(2, stride=100)
    first_box = [1, 0.55, 0.5, np.log(0.16), np.log(0.5)]
    second_box = [-1, 9, 9, 0, 0]
    output = Tensor(np.array([2, 0, *first_box, *second_box]).reshape(1, 1, 1, -1))
    parts = head.loss_parts([output], head.targets([CENTRED], (100, 100)))
    iou = 0.16 / 0.5
    expected = {
        "centre": 2 * 0.05 / 1.5,
        "size": np.log(0.5 / 0.16),
        "objectness": np.log1p(np.e) - iou,
        "background": 0.5 * np.log1p(1 / np.e),
        "class": np.log1p(np.exp(-2)),
    }
    assert {name: part.item() for name, part in parts.items()} == pytest.approx(expected, rel=1e-4)


def test_logistic_and_squared_error_grids_do_not_share_output_weights():
    logistic, squared = LogisticGridHead(1), GridHead(1)
    assert logistic.bias_shifts(0, squared, 0) is None
    assert squared.bias_shifts(0, logistic, 0) is None
    assert logistic.bias_shifts(0, logistic, 0) == {}


@pytest.mark.parametrize("assignment", ["each-scale", "best-anchor"])
def test_v3_positives_beat_ignores_and_label_order_does_not_matter(assignment):
    head = replace(built_in("yolov3", ["a", "b"]).head, assignment=assignment)
    first, second = (
        np.array([0.5 - w / 2, 0.5 - h / 2, 0.5 + w / 2, 0.5 + h / 2]) * 416 for w, h in [(0.33, 0.33), (0.28, 0.22)]
    )
    one, other = (
        head.targets([t], (416, 416))
        for t in (truth(first, second, labels=[0, 1]), truth(second, first, labels=[1, 0]))
    )
    assert all((one[key] == other[key]).all() for key in one if key != "ground_truth")
    real = one["weights"] > 0
    places = one["positive_table"][real]
    assert len(np.unique(places, axis=0)) == len(places) == (6 if assignment == "each-scale" else 2)
    assert [116, 90] in AnchorGrid.of(places).anchor[one["labels"][real] == 1].tolist()


def test_v3_drops_no_box_in_a_crowd():
    boxes = np.tile([10.0, 10, 20, 20], (700, 1)) + np.arange(700)[:, None] / 1000
    targets = HEADS["v3"].targets([(boxes, np.zeros(700, int))], SIZE)
    assert targets["weights"].sum() == 700 and targets["ground_truth"][0, :700] == pytest.approx(boxes)


def test_v3_does_not_push_down_a_prediction_that_overlaps_a_truth():
    head = AnchorHead(1, (Scale(32, ((30, 30), (29, 29), (5, 5))),))
    output = leaf(np.zeros((1, 1, 1, 18)))
    head.loss([output], head.targets([truth([1, 1, 31, 31])], (32, 32))).backward()
    assert output.grad.ravel()[4::6] == pytest.approx([-0.5, 0, 0.5])


def test_complete_iou_by_hand():
    found = complete_iou(Tensor([[1.0, 1.0]]), Tensor([[2.0, 2.0]]), np.array([[2.0, 1.0, 4.0, 2.0]]))
    shape = 4 / np.pi**2 * (np.arctan(2) - np.arctan(1)) ** 2
    assert_close(found, [0.5 - 1 / 20 - shape**2 / (0.5 + shape)], 1e-5)


def test_the_relative_error_by_hand():
    error = relative_error(
        Tensor(np.array([[11.0, 16]])), Tensor(np.array([[20.0, 20]])), np.array([[10.0, 20, 10, 40]])
    )
    assert error.data == pytest.approx([1 / 10 + 4 / 40 + np.log(2)])


def test_v3_each_map_has_its_own_ignore_threshold():
    """On both maps the second prediction has an IoU of 0.64 with the object."""
    anchors = ((30, 30), (24, 24))
    head = AnchorHead(1, (Scale(32, anchors, ignore_above=0.5), Scale(32, anchors, ignore_above=0.7)))
    outputs = [leaf(np.zeros((1, 1, 1, 12))) for _ in range(2)]
    head.loss(outputs, head.targets([truth([1, 1, 31, 31])], (32, 32))).backward()
    assert [output.grad.ravel()[10] for output in outputs] == pytest.approx([0, 0.5])


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("score", [0, 0.2, 0.3, 0.99, 1])
def test_decode_above_keeps_every_score_that_passes(name, score):
    head = HEADS[name]
    outputs = [Tensor(x.data.astype(np.float32) * 3) for x in outputs_for(head)]

    def passing(boxes, scores):
        images, places, labels = np.nonzero(scores > score)
        return np.column_stack([images, labels, boxes[images, places], scores[images, places, labels]])

    assert np.array_equal(passing(*head.decode_above(outputs, SIZE, score)), passing(*head.decode(outputs, SIZE)))


def test_decode_above_skips_the_background_unless_a_subclass_decodes_in_its_own_way():
    class Sure(AnchorHead):
        def decode(self, outputs, size):
            boxes, scores = super().decode(outputs, size)
            return boxes, np.ones_like(scores)

    outputs = outputs_for(HEADS["v3"])
    assert HEADS["v3"].decode_above(outputs, SIZE, 0.99)[1].shape == (2, 0, 3)
    assert Sure(3, SCALES).decode_above(outputs, SIZE, 0.99)[1].sum() == 2 * 28 * 3


def test_a_head_whose_own_loss_training_would_pass_over_is_refused():
    with pytest.raises(TypeError, match="override loss_parts"):
        type("Mine", (Head,), {"loss": lambda *_: 0})
