"""Takes from YOLOv3's output maps only what its loss needs.

Nearly all of a map is class scores, and the loss reads those of a few dozen positives. In the definition, each index's
gradient is a whole map of zeros, and those are then added up. A GPU fuses that away. On a CPU, `Gather` makes each
map's gradient once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from detection.heads import as_float
from minidl import Array, Function, Tensor, array_module, on_gpu, ops, replaceable

OBJECTNESS = 4  # a prediction is x, y, w, h, objectness, and then the classes


class Gathered(NamedTuple):
    objectness: Tensor  # (images, predictions): the logit of every prediction
    positives: Tensor  # (positives, 5 + classes)


@replaceable
def gather(outputs: list[Tensor], rows: Array, length: int) -> Gathered:
    """Every objectness logit, and the predictions that `rows` names. `length` is 5 + classes.

    `rows` is (maps, positives on each), and counts a map's predictions through the batch.
    """
    objectness = []
    positives = []
    for output, own_rows in zip(outputs, rows, strict=True):
        predictions = as_float(output).reshape(-1, length)
        objectness.append(predictions[:, OBJECTNESS].reshape(len(output), -1))
        positives.append(predictions[own_rows])
    return Gathered(ops.concat(objectness, 1), ops.concat(positives, 0))


@gather.replace_when(lambda outputs, rows, length: not on_gpu(rows))
def gather_on_cpu(outputs: list[Tensor], rows: Array, length: int) -> Gathered:
    flat = Gather.apply(rows, length, *outputs)
    boundary = len(flat) - rows.size * length
    return Gathered(flat[:boundary].reshape(len(outputs[0]), -1), flat[boundary:].reshape(-1, length))


def box_logits(outputs: list[Tensor], length: int) -> Array:
    """The x, y, w and h of every prediction, as (images, predictions, 4), with no gradient."""
    maps = [output.data.reshape(len(output), -1, length) for output in outputs]
    # Each quantity is contiguous in memory, because NumPy is slow along a last axis of 2 or 4.
    planes = array_module(maps[0]).empty((4, len(maps[0]), sum(x.shape[1] for x in maps)), float_type(maps[0]))
    for predictions, span in zip(maps, spans([x.shape[1] for x in maps]), strict=True):
        planes[:, :, span] = predictions[..., :4].transpose(2, 0, 1)
    return planes.transpose(1, 2, 0)


def float_type(array: Array) -> type:
    return np.float64 if array.dtype == np.float64 else np.float32


def spans(lengths: list[int]) -> Iterator[slice]:
    """Slices of these lengths, end to end."""
    start = 0
    for length in lengths:
        yield slice(start, start + length)
        start += length


class Gather(Function):
    """A Function has one result, so this one's is flat: all the objectness logits, and then the positives."""

    def forward(self, rows: Array, length: int, *outputs: Array) -> Array:
        self.rows = rows
        self.length = length
        self.shapes = [output.shape for output in outputs]
        self.counts = [output[0].size // length for output in outputs]  # predictions in one image
        images = len(outputs[0])
        flat = np.empty(images * sum(self.counts) + rows.size * length, float_type(outputs[0]))
        objectness, positives = self.parts_of(flat)
        for number, span in enumerate(spans(self.counts)):
            predictions = outputs[number].reshape(-1, length)
            objectness[:, span] = predictions[:, OBJECTNESS].reshape(images, -1)
            positives[number] = predictions[rows[number]]
        return flat

    def backward(self, grad: Array) -> list[Array]:
        objectness_grad, positives_grad = self.parts_of(grad)
        places = self.rows[..., None] * self.length + np.arange(self.length)
        output_grads = []
        for number, span in enumerate(spans(self.counts)):
            output_grad = np.zeros((len(objectness_grad), self.counts[number], self.length), grad.dtype)
            output_grad[..., OBJECTNESS] = objectness_grad[:, span]
            # A row can be named twice, so this must add. It is many times faster with flat indices.
            np.add.at(output_grad.reshape(-1), places[number].ravel(), positives_grad[number].ravel())
            output_grads.append(output_grad.reshape(self.shapes[number]))
        return [None, None, *output_grads]

    def parts_of(self, flat: Array) -> tuple[Array, Array]:
        """Views of the result, as (images, predictions) and (maps, positives on each, length)."""
        boundary = len(flat) - self.rows.size * self.length
        return flat[:boundary].reshape(-1, sum(self.counts)), flat[boundary:].reshape(*self.rows.shape, self.length)
