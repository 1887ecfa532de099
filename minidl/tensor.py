"""Tensor, an array that remembers how it was made, and Function, one step of making it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from minidl import autograd
from minidl.autograd import Edge, Node, Storage, is_grad_enabled
from minidl.devices import Array, array_module, device_of, is_floating, is_view, on_gpu, to_device

Operand: TypeAlias = Any  # a Tensor, an array or a number
Axes: TypeAlias = int | Sequence[int] | None  # None is all of them


class Function:
    """One differentiable step. Subclass it, write `forward` and `backward` on plain arrays, and call `apply`.

    `forward` keeps what `backward` needs as attributes of `self`. `backward` returns one gradient for each
    argument of `forward`, or None, and may leave off trailing ones. It must not write to `grad`, which can be shared.
    """

    needs_input_grad: tuple[bool, ...]  # for each argument
    input_edges: list[Edge | None]  # where each argument's gradient will go

    def forward(self, *args: Any, **kwargs: Any) -> Array:
        raise NotImplementedError

    def backward(self, grad: Array) -> Any:
        raise NotImplementedError

    @classmethod
    def apply(cls, *args: Any) -> Tensor:
        """The result of `forward` on the arguments' arrays. If any needs a gradient, the call joins the graph."""
        function = cls()
        function.needs_input_grad = tuple(map(needs_grad, args))
        output = cls.forward(function, *map(unwrap, args))
        if needs_grad(output):
            raise TypeError(f"{cls.__name__}.forward must work on plain arrays: pass each Tensor to apply() by itself")
        result = Tensor(output)

        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        for tensor in tensors:
            if is_view(result.data, tensor.data):
                result.share_storage(tensor)
        if any(function.needs_input_grad) and is_floating(result.data):
            function.input_edges = [arg.edge() if needs_grad(arg) else None for arg in args]
            result.node = Node(function, function.input_edges, [tensor.storage for tensor in (*tensors, result)])
            result.requires_grad = True
        return result

    def fit_to_input(self, grad: Array, shape: tuple[int, ...]) -> Array:
        """A gradient from `backward`, checked against the shape of its argument."""
        if grad.shape != shape:
            raise ValueError(f"{type(self).__name__}.backward gave shape {grad.shape} for an input of shape {shape}")
        return grad


def unwrap(value: Any) -> Any:
    """A Tensor's array, and anything else as it is."""
    return value.data if isinstance(value, Tensor) else value


def needs_grad(value: Any) -> bool:
    """Whether an op on this value has to join the graph."""
    return isinstance(value, Tensor) and value.requires_grad and is_grad_enabled()


class Tensor:
    """A NumPy or CuPy array, `.data`. With `requires_grad`, `backward` leaves its gradient in `.grad`."""

    def __init__(self, data: Array, requires_grad: bool = False) -> None:
        array = unwrap(data)
        self.data: Array = array if on_gpu(array) else np.asarray(array)
        if requires_grad and not is_floating(self.data):
            raise TypeError(f"only a floating-point tensor can have a gradient, and this one is {self.dtype}")
        self.requires_grad = requires_grad
        self.grad: Array = None
        self.node: Node | None = None  # the call that made it; a leaf has none
        self.storage = Storage()
        if isinstance(data, Tensor):
            self.share_storage(data)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.data.dtype)

    @property
    def device(self) -> str:
        return device_of(self.data)

    @property
    def grad_fn(self) -> Function | None:
        """The Function that made this tensor, or None for a leaf."""
        return None if self.node is None else self.node.function

    def edge(self) -> Edge:
        """Where this tensor's gradient goes: to the call that made it or, for a leaf, to itself."""
        return Edge(self if self.node is None else self.node, self.shape, self.dtype)

    def backward(self, grad: Array = None, *, on_leaf_done: Callable[[Tensor], None] | None = None) -> None:
        """Adds this tensor's gradient to the `.grad` of every leaf that it depends on, and frees the graph.

        `on_leaf_done(leaf)` is called as soon as that leaf's gradient is complete.
        """
        if not self.requires_grad:
            raise RuntimeError("this tensor does not depend on any tensor with requires_grad=True")
        if grad is None:
            if self.data.size != 1:
                raise RuntimeError(f"backward() on shape {self.shape} needs a gradient of that shape, or sum() first")
            grad = array_module(self.data).ones_like(self.data)
        grad = to_device(unwrap(grad), self.device).astype(self.dtype, copy=False)
        if grad.shape != self.shape:
            raise ValueError(f"the gradient has shape {grad.shape}, but the tensor has {self.shape}")

        if self.node is None:
            autograd.add_grad(self, grad)
        elif on_leaf_done is None:
            autograd.backward(self.node, grad)
        else:
            autograd.backward(self.node, grad, autograd.leaf_watcher(self.node, on_leaf_done))

    def detach(self) -> Tensor:
        """The same memory, outside the graph."""
        return Tensor(self)

    def to(self, device: str) -> Tensor:
        """This tensor on "cpu" or "cuda". A leaf becomes a new leaf there, and a result stays joined to its graph."""
        if device == self.device:
            return self
        if self.node is None:
            return Tensor(to_device(self.data, device), self.requires_grad)
        return ops.Move.apply(self, device)

    # Arithmetic. Each op's value and derivative are in ops/arithmetic.py.

    def __add__(self, other: Operand) -> Tensor:
        return ops.add(self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return ops.add(other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return ops.subtract(self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return ops.subtract(other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return ops.multiply(self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return ops.multiply(other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return ops.divide(self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return ops.divide(other, self)

    def __pow__(self, other: Operand) -> Tensor:
        return ops.power(self, other)

    def __rpow__(self, other: Operand) -> Tensor:
        return ops.power(other, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return ops.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return ops.matmul(other, self)

    def __neg__(self) -> Tensor:
        return ops.negative(self)

    def __abs__(self) -> Tensor:
        return ops.absolute(self)

    def abs(self) -> Tensor:
        return ops.absolute(self)

    def exp(self) -> Tensor:
        return ops.exp(self)

    def log(self) -> Tensor:
        return ops.log(self)

    def sqrt(self) -> Tensor:
        return ops.sqrt(self)

    def tanh(self) -> Tensor:
        return ops.tanh(self)

    def sigmoid(self) -> Tensor:
        return ops.sigmoid(self)

    def clip(self, min: float | None = None, max: float | None = None) -> Tensor:
        return ops.clip(self, min, max)

    # Reductions, from ops/reduction.py. They also take PyTorch's `dim` and `keepdim`.

    def sum(self, axis: Axes = None, keepdims: bool = False, **aliases: Any) -> Tensor:
        return ops.sum(self, axis, keepdims, **aliases)

    def mean(self, axis: Axes = None, keepdims: bool = False, **aliases: Any) -> Tensor:
        return ops.mean(self, axis, keepdims, **aliases)

    def max(self, axis: Axes = None, keepdims: bool = False, **aliases: Any) -> Tensor:
        return ops.amax(self, axis, keepdims, **aliases)

    def min(self, axis: Axes = None, keepdims: bool = False, **aliases: Any) -> Tensor:
        return ops.amin(self, axis, keepdims, **aliases)

    def argmax(self, axis: int | None = None, keepdims: bool = False, **aliases: Any) -> Tensor:
        return ops.argmax(self, axis, keepdims, **aliases)

    # Shapes, from ops/shape.py.

    def reshape(self, *shape: Any) -> Tensor:
        return ops.reshape(self, *shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        return ops.flatten(self, start_dim, end_dim)

    def squeeze(self, axis: Axes = None, **aliases: Any) -> Tensor:
        return ops.squeeze(self, axis, **aliases)

    def unsqueeze(self, dim: int) -> Tensor:
        return ops.unsqueeze(self, dim)

    def permute(self, *axes: Any) -> Tensor:
        return ops.permute(self, *axes)

    def transpose(self, *axes: Any) -> Tensor:
        return ops.transpose(self, *axes)

    @property
    def T(self) -> Tensor:
        return ops.transpose(self)

    def astype(self, dtype: Any) -> Tensor:
        return ops.astype(self, dtype)

    def __getitem__(self, key: Any) -> Tensor:
        return ops.index(self, key)

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    # Comparisons have no gradient, so they give plain arrays, ready to be masks.

    def __eq__(self, other: Operand) -> Array:
        return NotImplemented if other is None else self.data == unwrap(other)

    def __ne__(self, other: Operand) -> Array:
        return NotImplemented if other is None else self.data != unwrap(other)

    def __lt__(self, other: Operand) -> Array:
        return self.data < unwrap(other)

    def __le__(self, other: Operand) -> Array:
        return self.data <= unwrap(other)

    def __gt__(self, other: Operand) -> Array:
        return self.data > unwrap(other)

    def __ge__(self, other: Operand) -> Array:
        return self.data >= unwrap(other)

    def __hash__(self) -> int:
        """By identity, so that a parameter can be a key of a dict."""
        return id(self)

    # Changes in place, from ops/in_place.py.

    def __iadd__(self, other: Operand) -> Self:
        return ops.update(self, other, operator.add)

    def __isub__(self, other: Operand) -> Self:
        return ops.update(self, other, operator.sub)

    def __imul__(self, other: Operand) -> Self:
        return ops.update(self, other, operator.mul)

    def __itruediv__(self, other: Operand) -> Self:
        return ops.update(self, other, operator.truediv)

    def __ipow__(self, other: Operand) -> Self:
        return ops.update(self, other, operator.pow)

    def __imatmul__(self, other: Operand) -> Self:
        return ops.update(self, other, operator.matmul)

    def __setitem__(self, key: Any, value: Operand) -> None:
        ops.assign(self, key, value)

    def mark_changed(self) -> None:
        """Notes a write to `.data`. A graph that saved the old values will then refuse to run backward."""
        self.storage.mark_changed()

    def share_storage(self, original: Tensor) -> None:
        """Notes that this tensor is a view of `original`."""
        self.storage = original.storage
        self.storage.add_view(original, self)

    # Leaving the framework.

    def numpy(self) -> np.ndarray:
        """The values as a NumPy array, outside the graph. On a CPU it is the tensor's own memory."""
        return np.asarray(to_device(self.data, "cpu"))

    def item(self) -> float:
        return self.numpy().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __bool__(self) -> bool:
        return bool(self.data)

    def __repr__(self) -> str:
        return f"Tensor({self.data!r}, requires_grad=True)" if self.requires_grad else f"Tensor({self.data!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """NumPy calls this for an argument of a function such as np.stack."""
        if needs_grad(self):
            raise RuntimeError(
                "NumPy would cut this tensor off from its gradient: use minidl.ops (such as ops.stack or ops.concat) "
                "to keep it, or .numpy() for the values alone"
            )
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Operand, **options: Any) -> Any:
        """NumPy calls this for `array * tensor`, and for a function such as np.exp."""
        name = ufunc.__name__
        if method == "__call__" and not options:
            if name in ("add", "subtract", "multiply", "divide", "power", "matmul"):
                return getattr(ops, name)(*inputs)
            if name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
                return ufunc(*(unwrap(value) for value in inputs))
        raise TypeError(
            f"NumPy's {name} can't take a Tensor here: use minidl.ops or the tensor's own methods to keep its "
            "gradient, or .numpy() for the values alone"
        )


# The ops are Functions on Tensors, and Tensor's methods are ops. This is the one import that goes in a circle.
from minidl import ops  # noqa: E402
