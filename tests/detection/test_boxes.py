import pickle

import numpy as np
import pytest

import detection
from detection.boxes import parse_size, shape_iou


def test_centres_and_corners():
    corners = detection.to_corners(np.array([0.5, 0.5, 0.2, 0.6]))
    assert corners == pytest.approx([0.4, 0.2, 0.6, 0.8])
    assert detection.to_centres(corners) == pytest.approx([0.5, 0.5, 0.2, 0.6])


@pytest.mark.filterwarnings("error")
def test_iou_has_no_epsilon():
    tiny = np.array([[100, 100, 102, 102]]) / 416
    assert detection.iou(tiny, tiny) == 1
    assert detection.iou([[5, 5, 5, 5]], [[5, 5, 5, 5]]) == 0
    assert detection.iou([[0, 0, 2, 2]], [[1, 0, 3, 2], [2, 2, 3, 3]]).tolist() == [[1 / 3, 0]]
    assert detection.iou([], tiny).shape == (0, 1)


def test_small_integers_do_not_overflow():
    assert detection.iou(np.uint8([[0, 0, 200, 200]]), np.uint8([[0, 0, 100, 200]])) == 0.5


def test_boxes_of_another_shape_are_refused():
    with pytest.raises(detection.InputError, match=r"\(count, 4\)"):
        detection.iou(np.zeros((4, 5)), [])


def test_shape_iou_is_that_of_boxes_with_one_centre():
    assert shape_iou(np.array([[2.0, 4], [4, 4]]), np.array([[4.0, 2]])).tolist() == [[1 / 3], [0.5]]


def test_sizes():
    assert [parse_size(size) for size in (416, "640X352", (8, 6))] == [(416, 416), (640, 352), (8, 6)]
    with pytest.raises(detection.InputError, match="such as 416"):
        parse_size("0x3")


@pytest.fixture
def found():
    boxes = np.arange(12.0).reshape(3, 4)
    return detection.Detections(boxes, np.array([0.9, 0.6, 0.3]), np.array([1, 0, 1]), ["cat", "dog", "cow"])


def test_detections_iterate_with_their_names(found):
    assert [(one.name, one.label, one.score) for one in found] == [("dog", 1, 0.9), ("cat", 0, 0.6), ("dog", 1, 0.3)]
    assert found[-1].box.tolist() == [8, 9, 10, 11]
    assert found[found.scores.argmin()].score == 0.3
    assert pickle.loads(pickle.dumps(found))[0].name == "dog"
    with pytest.raises(IndexError):
        found[3]


def test_detections_are_picked_by_slice_mask_indices_or_name(found):
    assert found[1:].scores.tolist() == [0.6, 0.3]
    assert [one.name for one in found[found.scores > 0.5]] == ["dog", "cat"]
    assert found[[2, 0]].boxes[:, 0].tolist() == [8, 0]
    assert found["dog"].scores.tolist() == [0.9, 0.3]
    assert not found["cow"]
    with pytest.raises(KeyError, match="no class called 'pig'"):
        found["pig"]
