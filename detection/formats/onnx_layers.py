"""Each kind of layer as ONNX nodes, in the channels-first layout that ONNX's runtimes expect.

Attributes that have defaults are written out all the same, because OpenCV's reader needs them.
"""

from typing import Any

import numpy as np

from detection.formats.onnx_graph import Graph
from detection.models import layers
from detection.models.layers import Layer, Shape


def add_layer(graph: Graph, layer: Layer, module: Any, inputs: list[str], shapes: list[Shape]) -> str:
    """The layer's output. `module` has its batch norm folded in. Raises NotImplementedError for an unknown kind."""
    x = inputs[0]
    height, width, channels = shapes[0]
    if not layer.runs_as_built_in:
        raise NotImplementedError(f"a {type(layer).__name__} layer")
    match layer:
        case layers.Conv():
            weight = module.weight.numpy().transpose(3, 2, 0, 1)
            window = window_attributes(layer.size, layer.stride, layer.pad, layer.pad)
            y = graph("Conv", x, weight, module.bias.numpy(), group=layer.groups, **window)
            return graph.activate(y, layer.activation)
        case layers.Connected():
            flat = graph.reshape(graph.channels_last(x), height * width * channels)
            y = graph("Gemm", flat, module.weight.numpy()[0, 0].T, module.bias.numpy(), transB=1)
            return graph.activate(graph.reshape(y, layer.filters, 1, 1), layer.activation)
        case layers.Local():
            return graph.activate(add_local(graph, layer, module, x, shapes[0]), layer.activation)
        case layers.MaxPool():
            return graph("MaxPool", x, **window_attributes(layer.size, layer.stride, *layer.pads))
        case layers.AvgPool():
            return graph("GlobalAveragePool", x)
        case layers.Route():
            return add_route(graph, layer, inputs, shapes)
        case layers.Shortcut():
            for residual, shape in zip(inputs[1:], shapes[1:], strict=True):
                x = add_residual(graph, x, shapes[0], residual, shape)
            return graph.activate(x, layer.activation)
        case layers.ScaleChannels():  # and Sam
            factors, scaled = inputs
            return graph.activate(graph("Mul", scaled, factors), layer.activation)
        case layers.Upsample():
            scales = np.array([1, 1, layer.stride, layer.stride], float)
            nearest = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
            return graph("Resize", x, "", scales, **nearest)
        case layers.Reorg():
            blocks = graph.reshape(x, channels // layer.stride**2, height, layer.stride, width, layer.stride)
            rows, columns, filters = layer.shape(shapes[0])
            return graph.reshape(graph("Transpose", blocks, perm=[0, 3, 5, 1, 2, 4]), filters, rows, columns)
        case layers.Standardize():
            centred = graph("Sub", x, np.array(layer.mean, float).reshape(1, -1, 1, 1))
            return graph("Div", centred, np.array(layer.deviation, float).reshape(1, -1, 1, 1))
        case layers.Detection(darknet=True):
            by_cell = graph("Gather", graph.reshape(x, layer.filters), layer.darknet_order(), axis=1)
            return graph.reshape(by_cell, layer.filters, 1, 1)
        case layers.Dropout() | layers.Output():
            return x
    raise NotImplementedError(f"a {type(layer).__name__} layer")


def window_attributes(kernel_size: int, stride: int, before: int = 0, after: int = 0) -> dict[str, list[int]]:
    return {"kernel_shape": [kernel_size] * 2, "strides": [stride] * 2, "pads": [before, before, after, after]}


def add_local(graph: Graph, layer: layers.Local, module: layers.LocalBlock, x: str, shape: Shape) -> str:
    """Two convolutions. One does im2col, with a one-hot filter for each kernel offset, and one has a group for each
    position. A batched MatMul would be plainer, but OpenCV gets that wrong for more than one image.
    """
    _, _, channels = shape
    rows, columns, filters = layer.shape(shape)
    positions = rows * columns
    fan_in = layer.fan_in(shape)
    one_hot = np.eye(layer.size**2).reshape(-1, 1, layer.size, layer.size)
    window = window_attributes(layer.size, layer.stride, layer.padding, layer.padding)
    patches = graph("Conv", x, np.tile(one_hot, (channels, 1, 1, 1)), group=channels, **window)
    patches = graph.reshape(graph.channels_last(patches), positions * fan_in, 1, 1)
    weight = module.weight.numpy().transpose(0, 4, 3, 1, 2).reshape(positions * filters, fan_in, 1, 1)
    y = graph("Conv", patches, weight, module.bias.numpy().ravel(), group=positions, **window_attributes(1, 1))
    return graph.channels_first(graph.reshape(y, rows, columns, filters))


def add_route(graph: Graph, layer: layers.Route, inputs: list[str], shapes: list[Shape]) -> str:
    parts = []
    for x, (_, _, channels) in zip(inputs, shapes, strict=True):
        group = layer.group(channels)
        parts.append(x if layer.groups == 1 else graph.slice(x, group.start, group.stop, axis=1))
    return parts[0] if len(parts) == 1 else graph("Concat", *parts, axis=1)


def add_residual(graph: Graph, x: str, shape: Shape, residual: str, residual_shape: Shape) -> str:
    """x plus the residual, by the rules of Shortcut."""
    _, width, channels = shape
    _, residual_width, residual_channels = residual_shape
    if residual_width != width:
        residual = graph("MaxPool", residual, **window_attributes(1, stride=residual_width // width))
    if residual_channels == channels:
        return graph("Add", x, residual)
    if residual_channels > channels:
        return graph("Add", x, graph.slice(residual, 0, channels, axis=1))
    shared = graph("Add", graph.slice(x, 0, residual_channels, axis=1), residual)
    return graph("Concat", shared, graph.slice(x, residual_channels, channels, axis=1), axis=1)
