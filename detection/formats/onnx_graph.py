"""Builds an ONNX graph by calling its operators like functions."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Graph:
    """Values go by name. `prefix` keeps a loop body's names apart from those of the graph around it."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, value: Any) -> str:
        """A new constant: int64 if the value is whole numbers, and float32 if not."""
        array = np.asarray(value)
        name = f"{self.prefix}constant{len(self.constants)}"
        dtype = np.int64 if array.dtype.kind == "i" else np.float32
        self.constants.append(numpy_helper.from_array(array.astype(dtype), name))
        return name

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """The outputs of a new node that has `count` of them. Any input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        node = f"{self.prefix}{operator}{len(self.nodes)}"
        outputs = [f"{node}_{number}" for number in range(count)]
        self.nodes.append(helper.make_node(operator, names, outputs, node, **attributes))
        return outputs

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """The output of a new node."""
        (output,) = self.several(1, operator, *inputs, **attributes)
        return output

    def name(self, x: str, name: str) -> None:
        """Makes the value known under that name too, as the model's outputs must be."""
        self.nodes.append(helper.make_node("Identity", [x], [name], name))

    def slice(self, x: str, start: int, stop: int, axis: int) -> str:
        return self("Slice", x, [start], [stop], [axis])

    def reshape(self, x: str, *shape: int) -> str:
        """x as (batch, *shape)."""
        return self("Reshape", x, [0, *shape])

    def channels_last(self, x: str) -> str:
        return self("Transpose", x, perm=[0, 2, 3, 1])

    def channels_first(self, x: str) -> str:
        return self("Transpose", x, perm=[0, 3, 1, 2])

    def activate(self, x: str, activation: str) -> str:
        match activation:
            case "linear":
                return x
            case "leaky":
                return self("LeakyRelu", x, alpha=0.1)
            case "relu":
                return self("Relu", x)
            case "relu6":
                return self("Clip", x, 0.0, 6.0)
            case "logistic":
                return self("Sigmoid", x)
            case "swish":
                return self("Mul", x, self("Sigmoid", x))
            case "mish":
                return self("Mul", x, self("Tanh", self("Softplus", x)))
        raise NotImplementedError(f"the activation {activation}")
