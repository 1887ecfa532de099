"""Darknet's .weights files: a header, then each layer's float32 values, channels first and with no names."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detection.data.names import numbered_names
from detection.errors import InputError
from detection.models.architecture import Architecture
from detection.models.layers import Dense, LocalBlock
from detection.models.layers.outputs import MAX_CLASSES
from detection.models.network import Network
from minidl import fused


class Header(NamedTuple):
    length: int  # in bytes
    num_values: float  # after it; not a whole number if the file is cut inside one
    transposed: bool  # old files hold [connected] weights as (inputs, outputs)


class Pretrained(NamedTuple):
    network: Network
    num_trained: int  # the number of its first layers that came from the file


def read_header(file: Path) -> Header:
    file_bytes = file.stat().st_size
    version = np.fromfile(file, "<i4", 3).tolist()
    if len(version) < 3 or not all(0 <= number < 10_000 for number in version[:2]):
        raise InputError(f"these {file_bytes:,} bytes are neither Darknet weights nor a minidl checkpoint", file)
    major, minor, _ = version
    counts_in_8_bytes = 10 * major + minor >= 2 and max(major, minor) < 1000  # the images that it has seen
    length = 20 if counts_in_8_bytes else 16
    return Header(length, num_values=(file_bytes - length) / 4, transposed=max(major, minor) > 1000)


def file_views(network: Network, index: int, transposed: bool = False) -> list[np.ndarray]:
    """That layer's arrays, on the CPU, in the file's order. Each is a view whose axes are in the file's order too."""
    block = network.layers[index]
    if isinstance(block, LocalBlock):
        bias = block.bias.data.transpose(2, 0, 1)  # filters, rows, columns
        weight = block.weight.data.transpose(0, 4, 3, 1, 2)  # positions, filters, channels, kernel rows and columns
        return [bias, weight]
    if not isinstance(block, fused.ConvBlock):
        return []
    norm = block.norm
    statistics = [norm.weight.data, norm.running_mean.data, norm.running_var.data] if norm else []
    if isinstance(block, Dense):
        (input_shape,) = network.architecture.input_shapes(index)
        weight = block.weight.data.reshape(*input_shape, -1)
        weight = weight.transpose(2, 0, 1, 3) if transposed else weight.transpose(3, 2, 0, 1)
        return [block.shift.data, weight, *statistics]
    return [block.shift.data, *statistics, block.weight.data.transpose(3, 2, 0, 1)]


def with_classes_of(file: Path, architecture: Architecture) -> Architecture:
    """The architecture with the class count that makes it just the file's size, if there is one."""
    in_file = read_header(file).num_values
    if in_file == sum(architecture.num_values()):
        return architecture
    with_one = sum(architecture.with_names(numbered_names(1)).num_values())
    per_class = sum(architecture.with_names(numbered_names(2)).num_values()) - with_one
    classes = 1 + (in_file - with_one) / per_class
    if not (classes.is_integer() and 1 <= classes <= MAX_CLASSES):
        return architecture
    return architecture.with_names(numbered_names(int(classes)))


def layers_in_file(file: Path, architecture: Architecture, backbone: bool) -> int:
    """The number of layers that the file holds. Unless `backbone`, that must be all of them."""
    header = read_header(file)
    ends = list(itertools.accumulate(architecture.num_values()))
    if header.num_values == ends[-1]:
        return len(ends)
    hint = "it is cut off, or is for another model"
    if header.num_values > 0 and header.num_values in ends:
        last = ends.index(int(header.num_values))
        if backbone:
            return last + 1
        hint = f"it ends after layer {last}, so it is a backbone, to train from"
    needed = header.length + 4 * ends[-1]
    raise InputError(f"it has {file.stat().st_size:,} bytes, but the model needs {needed:,}: {hint}", file)


def read_weights(file: Path, architecture: Architecture, backbone: bool = False) -> Pretrained:
    """The network with the file's weights. With `backbone`, the file may end after any layer."""
    header = read_header(file)
    count = layers_in_file(file, architecture, backbone)
    network = Network.blank(architecture) if count == len(architecture.layers) else Network(architecture)
    with file.open("rb") as stream:
        stream.seek(header.length)
        for index in range(count):
            for view in file_views(network, index, header.transposed):
                values = np.fromfile(stream, "<f4", view.size)
                if not np.isfinite(values).all():
                    raise InputError(f"layer {index} holds NaN or infinity: the run that wrote it had diverged", file)
                view[...] = values.reshape(view.shape)
    return Pretrained(network, count)
