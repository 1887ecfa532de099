"""Symbols stand in for arrays while a function is traced. They have a part of NumPy's interface, and no values.

Whatever they can't do raises an error, and the function then runs on the arrays themselves.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minidl import ops
from minidl.cuda.fusion import expressions
from minidl.cuda.fusion.expressions import BOOL, INT64, Expression, Load, Operator, apply_ufunc, cast, constant
from minidl.cuda.fusion.selection import Overwrite, Selection
from minidl.cuda.fusion.stored import Scatter, reduce_last_axis
from minidl.cuda.fusion.writer import Shape
from minidl.devices import Array, StandIn, on_gpu
from minidl.tensor import Tensor


class Symbol(StandIn, np.lib.mixins.NDArrayOperatorsMixin):
    """An array with memory of its own. An argument of the traced function is not `writable`."""

    base: "Symbol | None" = None  # of a view: the Symbol that has the memory

    def __init__(self, expression: Expression, writable: bool = True) -> None:
        self.value = expression
        self.writable = writable
        self.shape = expression.shape
        self.dtype = expression.dtype
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)

    @property
    def xp(self) -> Any:
        return FUNCTIONS

    def read(self) -> Expression:
        """Its values as they are now."""
        return self.value

    def assign(self, expression: Expression) -> None:
        if not self.writable:
            raise TypeError("a generated kernel can't change an argument, or an array that was reshaped or transposed")
        self.value = expressions.broadcast(cast(expression, self.dtype), self.shape)

    def view(self, expression: Expression) -> "Symbol":
        """A reshaped or transposed form. Only strides could tell if it shares memory, so neither may change now."""
        view = Symbol(expression, writable=False)
        view.base = self if self.base is None else self.base
        view.base.writable = False
        return view

    # Operators

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if any(isinstance(operand, Tensor) for operand in operands):
            return NotImplemented
        if ufunc is np.add and method == "at" and operands[0] is self:
            return self.add_at(*operands[1:])
        if method != "__call__" or options.keys() - {"out"} or ufunc.nout != 1:
            return NotImplemented
        *operand_dtypes, dtype = ufunc.resolve_dtypes((*map(dtype_of, operands), None))
        result = apply_ufunc(ufunc.__name__, dtype, *map(expression_of, operands, operand_dtypes))
        if "out" not in options:
            return Symbol(result)
        (out,) = options["out"]
        if not isinstance(out, Symbol) or not np.can_cast(dtype, out.dtype, "same_kind"):
            return NotImplemented
        out.assign(result)
        return out

    def astype(self, dtype: Any, copy: bool = True) -> "Symbol":
        return self if dtype == self.dtype and not copy else Symbol(cast(self.read(), np.dtype(dtype)))

    def copy(self) -> "Symbol":
        return Symbol(self.read())

    def clip(self: Any, min: Any = None, max: Any = None) -> Any:
        raised = self if min is None else np.maximum(self, min)
        return raised if max is None else np.minimum(raised, max)

    # Indexing

    def selection(self, key: Any) -> Selection:
        parts = key if isinstance(key, tuple) else (key,)
        return Selection(self.shape, [expression_of(part, part.dtype) if on_gpu(part) else part for part in parts])

    def __getitem__(self, key: Any) -> "Symbol":
        selection = self.selection(key)
        return Symbol(selection.of(self.read())) if selection.keys else Slice(self, selection)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.assign(Overwrite(self.read(), self.selection(key), expression_of(value, self.dtype)))

    def add_at(self, key: Any, values: Any) -> None:
        scattered = Scatter(self.shape, self.selection(key), expression_of(values, self.dtype))
        self.assign(apply_ufunc("add", self.dtype, self.read(), scattered))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Symbol"]:
        return (self[index] for index in range(len(self)))

    # Shapes

    def reshape(self, *shape: Any) -> "Symbol":
        return self.view(expressions.reshape(self.read(), dummy(self.shape).reshape(*shape).shape))

    def ravel(self) -> "Symbol":
        return self.reshape(-1)

    def squeeze(self, axis: Any = None) -> "Symbol":
        return self.reshape(dummy(self.shape).squeeze(axis).shape)

    def transpose(self, *axes: Any) -> "Symbol":
        dummy(self.shape).transpose(*axes)  # which checks them
        order = np.ravel(axes).tolist() or list(reversed(range(self.ndim)))
        return self.view(expressions.transpose(self.read(), normalize_axis_tuple(order, self.ndim)))

    @property
    def T(self) -> "Symbol":
        return self.transpose()

    # Reductions

    def reduce(self, ufunc: str, axis: Any, keepdims: bool) -> "Symbol":
        reduced = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim)
        kept = [other for other in range(self.ndim) if other not in reduced]
        kept_shape = tuple(self.shape[other] for other in kept)
        rows = expressions.transpose(expressions.widened(self.read()), [*kept, *reduced])
        rows = expressions.reshape(rows, (*kept_shape, self.size // math.prod(kept_shape)))
        result = cast(reduce_last_axis(rows, ufunc), self.dtype)
        if keepdims:
            shape = tuple(length if other in kept else 1 for other, length in enumerate(self.shape))
            result = expressions.reshape(result, shape)
        return Symbol(result)

    def sum(self, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> "Symbol":
        dtype = np.zeros(1, self.dtype).sum(dtype=dtype).dtype
        return self.astype(dtype).reduce("add", axis, keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False) -> Any:
        total = self.sum(axis, keepdims=keepdims)
        return total / (self.size // total.size)

    def max(self, axis: Any = None, keepdims: bool = False) -> "Symbol":
        return self.reduce("maximum", axis, keepdims)

    def min(self, axis: Any = None, keepdims: bool = False) -> "Symbol":
        return self.reduce("minimum", axis, keepdims)

    def any(self, axis: Any = None, keepdims: bool = False) -> "Symbol":
        return self.astype(bool).max(axis, keepdims)

    def all(self, axis: Any = None, keepdims: bool = False) -> "Symbol":
        return self.astype(bool).min(axis, keepdims)

    def argmax(self, axis: int, keepdims: bool = False) -> "Symbol":
        """The first place along the axis that holds the maximum, or a NaN."""
        length = self.shape[axis]
        later_axes = self.ndim - 1 - normalize_axis_index(axis, self.ndim)
        places = FUNCTIONS.arange(length).reshape(length, *[1] * later_axes)
        is_largest = (self == self.max(axis, keepdims=True)) | (self != self)
        return FUNCTIONS.where(is_largest, places, length).min(axis, keepdims)

    # There are no values to give.

    def __bool__(self) -> bool:
        raise TypeError("the values of an array are not known while its kernel is being written")

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        raise TypeError("the values of an array are not known while its kernel is being written")

    def __repr__(self) -> str:
        return f"<traced {self.dtype} {self.shape}: `with minidl.reference():` shows its values>"


class Slice(Symbol):
    """parent[key], for a key with no arrays. It shares its parent's memory, so each sees the other's changes."""

    def __init__(self, parent: Symbol, selection: Selection) -> None:
        super().__init__(selection.of(parent.read()))
        self.parent = parent
        self.within = selection
        self.base = parent if parent.base is None else parent.base

    def read(self) -> Expression:
        return self.within.of(self.parent.read())

    def assign(self, expression: Expression) -> None:
        self.parent.assign(Overwrite(self.parent.read(), self.within, expression))


def dummy(shape: Any) -> np.ndarray:
    """An array that takes no memory, from which NumPy can tell us shapes."""
    return np.broadcast_to(0, shape)


def dtype_of(operand: Any) -> Any:
    """What NumPy promotes by: a dtype, or for a Python number its type, which gives way to the other operand's."""
    return BOOL if isinstance(operand, bool) else getattr(operand, "dtype", type(operand))


def expression_of(operand: Any, dtype: np.dtype) -> Expression:
    """A Symbol, an array on the GPU or a number, converted to `dtype`."""
    if isinstance(operand, Symbol):
        return cast(operand.read(), dtype)
    if on_gpu(operand):  # the function has it from elsewhere, and may still change it before the kernels run
        return cast(Load(operand.copy(), is_argument=False), dtype)
    if isinstance(operand, int | float | np.generic):
        return constant(operand, dtype)
    raise TypeError(f"a generated kernel can't take a {type(operand).__name__}")


def argument(array: Array) -> Symbol:
    """The stand-in for an argument of the traced function."""
    return Symbol(Load(array, is_argument=True), writable=False)


class Functions:
    """What `array_module` gives for a Symbol, in place of NumPy or CuPy."""

    def __getattr__(self, name: str) -> Any:
        """Ufuncs, which hand a Symbol's work back to it, and dtypes and constants."""
        value = getattr(np, name)
        if isinstance(value, np.ufunc | float) or value in (np.float32, np.float64, np.int32, np.int64):
            return value
        raise AttributeError(f"a generated kernel has no {name}")

    def full(self, shape: Shape, value: float, dtype: Any) -> Symbol:
        return Symbol(expressions.broadcast(constant(value, np.dtype(dtype)), dummy(shape).shape))

    def zeros(self, shape: Shape, dtype: Any = float) -> Symbol:
        return self.full(shape, 0, dtype)

    def ones(self, shape: Shape, dtype: Any = float) -> Symbol:
        return self.full(shape, 1, dtype)

    def zeros_like(self, x: Symbol) -> Symbol:
        return self.zeros(x.shape, x.dtype)

    def ones_like(self, x: Symbol) -> Symbol:
        return self.ones(x.shape, x.dtype)

    empty = zeros
    empty_like = zeros_like

    def arange(self, length: int, *, dtype: Any = INT64) -> Symbol:
        return Symbol(cast(expressions.Range(len(range(length))), np.dtype(dtype)))

    def array(self, x: Symbol, order: str = "C") -> Symbol:
        return Symbol(x.read())

    def broadcast_to(self, x: Symbol, shape: Shape) -> Symbol:
        return x.view(expressions.broadcast(x.read(), tuple(shape)))

    def clip(self, x: Symbol, low: Any, high: Any) -> Any:
        return x.clip(low, high)

    def where(self, condition: Any, a: Any, b: Any) -> Symbol:
        dtype = np.result_type(getattr(a, "dtype", a), getattr(b, "dtype", b))
        operands = (expression_of(condition, BOOL), expression_of(a, dtype), expression_of(b, dtype))
        return Symbol(Operator("{0} ? {1} : {2}", dtype, *operands))

    def concatenate(self, parts: Sequence[Any], axis: int = 0) -> Any:
        """Our own op copies part by part, which Symbols can do."""
        return ops.concat(parts, axis).data

    def stack(self, parts: Sequence[Any], axis: int = 0) -> Any:
        return ops.stack(parts, axis).data


FUNCTIONS = Functions()
