"""Trace: one call of a function on Symbols, as the kernels of its forward and backward passes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from minidl import dispatch
from minidl.autograd import count_leaf_uses
from minidl.cuda.fusion import symbols
from minidl.cuda.fusion.stages import Memory, Plan
from minidl.cuda.fusion.symbols import Symbol
from minidl.devices import Array, on_gpu
from minidl.tensor import Function, Tensor, needs_grad, unwrap
from minidl.trees import list_leaves, map_leaves

NOTHING = np.empty(0, np.float32)  # flows along edges that only tie Nodes together


def list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in list_leaves(tree) if isinstance(leaf, Tensor)]


def describe_layout(array: Array | None) -> Hashable:
    """All that a kernel assumes of an array."""
    return None if array is None else (array.shape, array.strides, array.dtype)


class Join(Function):
    """One root for several tensors, so that a single backward pass serves them all. `grads` is filled in later."""

    def forward(self, grads: list[Array | None], *outputs: Array) -> Array:
        self.grads = grads
        return NOTHING

    def backward(self, grad: Array) -> list[Array | None]:
        return [None, *self.grads]


class InnerCall:
    """A call of the function with a graph of its own, on `convert(array)` for each of its arguments on the GPU."""

    def __init__(self, function: Callable[..., Any], arguments: Any, convert: Callable[[Array], Array]) -> None:
        def stand_in(value: Any) -> Any:
            if not on_gpu(unwrap(value)):
                return value
            return Tensor(convert(value.data), value.requires_grad) if isinstance(value, Tensor) else convert(value)

        args, kwargs = stand_ins = map_leaves(stand_in, arguments)
        self.inputs = list_tensors(stand_ins)
        self.result = function(*args, **kwargs)
        self.outputs = list(filter(needs_grad, list_leaves(self.result)))
        self.output_grads: list[Array | None] = []
        self.root = Join.apply(self.output_grads, *self.outputs)

    def check_is_self_contained(self) -> None:
        """Rejects a call that has left Symbols in objects that we can't see into, or that needs gradients for any."""
        if self.root.node and not count_leaf_uses(self.root.node).keys() <= set(self.inputs):
            raise TypeError("it uses a tensor that needs a gradient, and is not one of its arguments")
        if not all(isinstance(unwrap(tensor), Symbol) for tensor in filter(needs_grad, self.inputs + self.outputs)):
            raise TypeError("a gradient would have to reach an array that is not traced")
        for value in list_leaves(self.result):
            if not (hasattr(value, "shape") or isinstance(value, int | float | str | None)):
                raise TypeError(f"it returns a {type(value).__name__}, which may hold arrays")

    def compute_input_grads(self, output_grads: Sequence[Array | None]) -> list[Array | None]:
        """The gradient of each of `inputs`, or None, for those of `outputs`. It frees the graph."""
        self.output_grads[:] = output_grads
        self.root.backward(NOTHING)
        return [tensor.grad for tensor in self.inputs]


class Program:
    """One pass of a trace. `inputs` are the Symbols of its arrays, and `outputs` are Symbols or any other values."""

    def __init__(self, inputs: Sequence[Symbol], outputs: Sequence[Any], name: str) -> None:
        self.loads = [symbol.read() for symbol in inputs]
        self.outputs = outputs
        self.plan = Plan([value.read() for value in outputs if isinstance(value, Symbol)], name)
        # An array that is not traced belongs to the call that made it.
        returns_array = any(hasattr(value, "shape") and not isinstance(value, Symbol) for value in outputs)
        self.is_reusable = not returns_array and not self.plan.captured_arrays

    def run(self, arrays: Sequence[Array], memory: Memory) -> list[Any]:
        """`outputs` with a new array for each Symbol, computed from `arrays`. `memory` gets all that is stored."""
        memory.update(zip(self.loads, arrays, strict=True))
        results = iter(self.plan.run(memory))
        return [next(results) if isinstance(value, Symbol) else value for value in self.outputs]


class Trace:
    """The forward pass is traced at once, and the backward pass when the layouts of its gradients are known."""

    def __init__(self, function: Callable[..., Any], arguments: Any, name: str) -> None:
        inputs: list[Symbol] = []

        def add_input(array: Array) -> Symbol:
            inputs.append(symbols.argument(array))
            return inputs[-1]

        with dispatch.reference():  # the definitions are traced, and not their kernels
            call = InnerCall(function, arguments, add_input)
        call.check_is_self_contained()
        self.name = name
        self.result = call.result
        self.differentiable_count = len(call.outputs)
        self.forward = Program(inputs, [unwrap(value) for value in list_leaves(call.result)], f"fused_{name}")
        self.backward_programs: dict[Hashable, Program] = {}  # by the layouts of the outputs' gradients
        self.call: InnerCall | None = call  # until backward has freed its graph

    def trace_backward(self, output_grads: Sequence[Array | None]) -> Program | None:
        """The Program from those gradients that are given to the inputs' own. It is None after the first time."""
        call, self.call = self.call, None
        if call is None:
            return None
        stand_ins = [None if grad is None else symbols.argument(grad) for grad in output_grads]
        with dispatch.reference():
            input_grads = call.compute_input_grads(stand_ins)
        inputs = [symbol for symbol in stand_ins if symbol is not None]
        return Program(inputs, input_grads, f"fused_backward_{self.name}")
