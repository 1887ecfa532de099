import numpy as np
import pytest

import detection
from detection.heads.overlaps import complete_iou, highest_iou, plain_iou
from minidl import to_device

from helpers import assert_close, host, leaf, random, random_boxes


@pytest.mark.parametrize("objects", [0, 1, 37])
def test_highest_iou_is_the_maximum_of_the_iou_matrix(objects, device):
    rng = np.random.default_rng(objects)
    boxes = random_boxes(rng, 3 * 101).reshape(3, 101, 4).astype(np.float32)
    truth = np.zeros((3, 40, 4), np.float32)
    truth[1:, :objects] = random_boxes(rng, 2 * objects).reshape(2, objects, 4)
    wanted = [detection.iou(own, others).max(1) for own, others in zip(boxes, truth, strict=True)]
    assert host(highest_iou(to_device(boxes, device), to_device(truth, device))) == pytest.approx(
        np.array(wanted), abs=1e-6
    )


def test_fused_ciou_gives_the_cpus_values_and_gradients(gpu):
    """The boxes are apart, overlapping, and one inside the other."""
    rng = np.random.default_rng(0)
    boxes = detection.to_centres(random_boxes(rng, 300))
    truth = boxes + rng.normal(0, 8, (300, 4)) * [1, 1, 0, 0]
    truth[:, 2:] *= rng.uniform(0.3, 3, (300, 2))

    def results(device, dtype):
        centres = leaf(boxes[:, :2].astype(dtype), device)
        sizes = leaf(boxes[:, 2:].astype(dtype), device)
        objects = to_device(truth.astype(dtype), device)
        ciou = complete_iou(centres, sizes, objects)
        ciou.backward(random(300))
        return plain_iou(centres.data, sizes.data, objects), ciou.data, centres.grad, sizes.grad

    wanted = results("cpu", np.float64)
    assert 0 < (wanted[0] == 0).sum() < 150
    for found, reference in zip(results(gpu, np.float32), wanted, strict=True):
        assert_close(found, reference, 2e-5)
