"""First weights with which the paper's YOLOv1 learns from thousands of images, and not hundreds of thousands.

From random weights, its linear layers must learn for each of the 49 cells, apart, which features are that cell's and
what they mean. Until they have, the convolutions get no steady gradient. So the linear layers start out as two 1x1
convolutions would: each cell reads its own features, with the same weights as every other. All weights still learn.
"""

import math
from typing import Any

import numpy as np

from detection.models.architecture import Architecture
from detection.models.layers import Connected, Conv, Detection, Dropout
from detection.models.network import Network
from minidl import random

LINEAR_HEAD = (Connected, Dropout, Connected, Detection)
OUTPUT_GAIN = 0.3  # small, so that the first predictions are near the biases

# Of a convolution's first weights: so much of the usual random ones, and so much of a rotation at the kernel's centre.
RANDOM_GAIN = 0.3
ROTATION_GAIN = 0.55
NORM_SHIFT = 1.0  # in standard deviations, which puts most values on the linear side of the activation


def cell_aligned_layers(architecture: Architecture) -> list[int]:
    """The numbers of the two linear layers, if the model ends as the paper's does, on a map with a pixel for each cell.

    For any other model it is empty.
    """
    ending = architecture.layers[-len(LINEAR_HEAD) :]
    if tuple(map(type, ending)) != LINEAR_HEAD:
        return []
    hidden, _, last, grid = ending
    assert isinstance(hidden, Connected) and isinstance(last, Connected) and isinstance(grid, Detection)
    first = len(architecture.layers) - len(LINEAR_HEAD)
    rows, columns, _ = architecture.input_shapes(first)[0]
    is_plain = not (grid.darknet or hidden.norm or last.norm)
    if is_plain and rows == columns == grid.side and hidden.filters >= grid.cells:
        return [first, first + 2]
    return []


def start_cell_by_cell(network: Network) -> None:
    """Gives a new network these first weights, if it has `cell_aligned_layers`."""
    architecture = network.architecture
    linear = cell_aligned_layers(architecture)
    if not linear:
        return
    modules: list[Any] = network.layers
    hidden, last = (modules[index] for index in linear)
    rows, columns, _ = architecture.input_shapes(linear[0])[0]
    fill_diagonal_blocks(hidden.weight.data[0, 0], rows * columns, gain=1)
    fill_diagonal_blocks(last.weight.data[0, 0], rows * columns, gain=OUTPUT_GAIN)
    hidden.bias.data[...] = 0

    # Two dozen random layers with no residuals scramble an image. These start by passing it on, nearly linearly.
    blocks = [
        block
        for layer, block in zip(architecture.layers, modules, strict=True)
        if isinstance(layer, Conv) and layer.norm
    ]
    for block in blocks[1:]:  # the first finds edges, for which it needs its whole kernel
        kernel_size, _, channels, filters = block.weight.shape
        block.weight.data *= RANDOM_GAIN
        block.weight.data[kernel_size // 2, kernel_size // 2] += ROTATION_GAIN * rotation(channels, filters)
    for block in blocks[1:-1]:  # the linear layers learn best from features whose mean is near 0
        block.norm.bias.data[...] = NORM_SHIFT


def fill_diagonal_blocks(weight: np.ndarray, cells: int, gain: float) -> None:
    """Sets `weight` (inputs, outputs) to one random block for each cell, the same for all, and zeros elsewhere."""
    inputs = len(weight) // cells
    outputs = weight.shape[1] // cells
    block = random.uniform((inputs, outputs), gain * math.sqrt(3 / inputs))  # whose variance is gain^2 / inputs
    weight[...] = 0
    for cell in range(cells):
        weight[cell * inputs : (cell + 1) * inputs, cell * outputs : (cell + 1) * outputs] = block


def rotation(inputs: int, outputs: int) -> np.ndarray:
    """A corner (inputs, outputs) of a random orthogonal matrix, with its columns scaled to length 1."""
    side = max(inputs, outputs)
    orthogonal, _ = np.linalg.qr(random.uniform((side, side), 1))
    corner = orthogonal[:inputs, :outputs]
    return corner / np.linalg.norm(corner, axis=0)
