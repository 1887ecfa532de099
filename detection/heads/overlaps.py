"""The measures of overlap in the losses."""

import math

import numpy as np

from detection.boxes import area, paired_iou, to_corners
from minidl import Array, Tensor, array_module, cuda, on_gpu, ops, replaceable

EPSILON = 1e-6
OBJECTS_AT_ONCE = 16  # bounds the memory in a crowd


@cuda.fuse
def plain_iou(centres: Array, sizes: Array, truth: Array) -> Array:
    """Each box's IoU with its object. `centres` and `sizes` are (..., 2), and `truth` is (..., 4): centre and size."""
    boxes = array_module(centres).concatenate([centres, sizes], -1)
    return paired_iou(to_corners(boxes), to_corners(truth))


@cuda.fuse
def complete_iou(centres: Tensor, sizes: Tensor, truth: Array) -> Tensor:
    """CIoU, as (boxes,): the IoU, less penalties for the distance between the centres and for a different shape.

    `centres` and `sizes` are (boxes, 2), and `truth` is (boxes, 4): centre and size.
    Zheng et al., "Distance-IoU Loss: Faster and Better Learning for Bounding Box Regression", AAAI 2020.
    """
    half = sizes / 2
    low = centres - half
    high = centres + half
    true_corners = to_corners(truth)
    true_low = true_corners[:, :2]
    true_high = true_corners[:, 2:]
    width = sizes[:, 0]
    height = sizes[:, 1]

    inner = (ops.minimum(high, true_high) - ops.maximum(low, true_low)).clip(min=0)
    intersection = inner[:, 0] * inner[:, 1]
    iou = intersection / (width * height + truth[:, 2] * truth[:, 3] - intersection)

    enclosing = ops.maximum(high, true_high) - ops.minimum(low, true_low)
    offset = centres - truth[:, :2]
    distance = (offset * offset).sum(1) / (enclosing * enclosing).sum(1)

    angle = ops.arctan(width / (height + EPSILON)) - array_module(truth).arctan(truth[:, 2] / truth[:, 3])
    aspect = 4 / math.pi**2 * angle * angle
    return iou - distance - aspect * aspect / (1 + EPSILON - iou + aspect)


@replaceable
def highest_iou(boxes: Array, truth: Array) -> Array:
    """Each box's highest IoU with an object of its image, as (images, boxes).

    `boxes` is (images, boxes, 4) and `truth` is (images, objects, 4), both as corners. Padding is empty boxes.
    """
    return paired_iou(boxes[:, :, None], truth[:, None]).max(-1)


# Fused, the definition never stores the matrix of all the pairs.
highest_iou.replace_when(lambda boxes, truth: on_gpu(boxes))(cuda.fuse(highest_iou.reference))


@highest_iou.replace_when(lambda boxes, truth: not on_gpu(boxes))
def highest_iou_on_cpu(boxes: Array, truth: Array) -> Array:
    """The same (images, boxes) IoUs, a few objects at a time and without the padding."""
    highest = np.zeros(boxes.shape[:2], boxes.dtype)
    for image, padded in enumerate(truth):
        objects = padded[area(padded) > 0]
        for start in range(0, len(objects), OBJECTS_AT_ONCE):
            iou = paired_iou(objects[start : start + OBJECTS_AT_ONCE, None], boxes[image])
            highest[image] = np.maximum(highest[image], iou.max(0))
    return highest
