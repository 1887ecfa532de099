"""Elementwise arithmetic and the matrix product. Each op's derivative stands beside its value."""

from typing import Any

import numpy as np

from minidl.devices import Array, array_module, is_bfloat16, is_floating, sum_accurately
from minidl.tensor import Function, Operand, Tensor, unwrap


def unbroadcast(grad: Array, shape: tuple[int, ...]) -> Array:
    """The gradient of an input of `shape` that broadcasting repeated: each value collects that of all its copies."""
    if grad.shape == shape:
        return grad
    aligned_shape = (1,) * (grad.ndim - len(shape)) + shape
    repeated_axes = tuple(axis for axis, length in enumerate(aligned_shape) if length == 1)
    return sum_accurately(grad, repeated_axes).reshape(shape)


class Elementwise(Function):
    """A Function whose arguments broadcast, so its `backward` may give every gradient the shape of the result."""

    def fit_to_input(self, grad: Array, shape: tuple[int, ...]) -> Array:
        return unbroadcast(grad, shape)

    @classmethod
    def apply(cls, *args: Operand) -> Tensor:
        operands = [as_operand(arg) for arg in args]
        result = super().apply(*operands)
        result.data = keep_bfloat16(result.data, operands)
        return result


class Add(Elementwise):
    def forward(self, a: Array, b: Array) -> Array:
        return a + b

    def backward(self, grad: Array) -> tuple[Array, Array]:
        return grad, grad


class Sub(Elementwise):
    def forward(self, a: Array, b: Array) -> Array:
        return a - b

    def backward(self, grad: Array) -> tuple[Array, Array]:
        return grad, -grad


class Mul(Elementwise):
    def forward(self, a: Array, b: Array) -> Array:
        self.a = a
        self.b = b
        return a * b

    def backward(self, grad: Array) -> tuple[Array, Array]:
        return grad * self.b, grad * self.a


class Div(Elementwise):
    def forward(self, a: Array, b: Array) -> Array:
        self.b = b
        self.quotient = a / b
        return self.quotient

    def backward(self, grad: Array) -> tuple[Array, Array]:
        a_grad = grad / self.b
        return a_grad, -a_grad * self.quotient


class Pow(Elementwise):
    def forward(self, base: Array, exponent: Array) -> Array:
        self.base = base
        self.exponent = exponent
        return base**exponent

    def backward(self, grad: Array) -> tuple[Array, Array]:
        base_needs_grad, exponent_needs_grad = self.needs_input_grad
        base_grad = None
        exponent_grad = None
        if base_needs_grad:  # x ** 0 is flat, even at x = 0
            base_grad = grad * self.exponent * self.base ** (zeros_to_ones(self.exponent) - 1)
        if exponent_needs_grad:  # and so is 0 ** x
            exponent_grad = grad * self.base**self.exponent * array_module(grad).log(zeros_to_ones(self.base))
        return base_grad, exponent_grad


class Neg(Elementwise):
    def forward(self, x: Array) -> Array:
        return -x

    def backward(self, grad: Array) -> Array:
        return -grad


class Abs(Elementwise):
    def forward(self, x: Array) -> Array:
        self.x = x
        return abs(x)

    def backward(self, grad: Array) -> Array:
        return grad * array_module(grad).sign(self.x)


class Exp(Elementwise):
    def forward(self, x: Array) -> Array:
        self.result = array_module(x).exp(as_floats(x))
        return self.result

    def backward(self, grad: Array) -> Array:
        return grad * self.result


class Log(Elementwise):
    def forward(self, x: Array) -> Array:
        self.x = x
        return array_module(x).log(as_floats(x))

    def backward(self, grad: Array) -> Array:
        return grad / self.x


class Sqrt(Elementwise):
    def forward(self, x: Array) -> Array:
        self.result = array_module(x).sqrt(as_floats(x))
        return self.result

    def backward(self, grad: Array) -> Array:
        return grad / (2 * self.result)


class Tanh(Elementwise):
    def forward(self, x: Array) -> Array:
        self.result = array_module(x).tanh(as_floats(x))
        return self.result

    def backward(self, grad: Array) -> Array:
        return grad * (1 - self.result * self.result)


class Arctan(Elementwise):
    def forward(self, x: Array) -> Array:
        self.x = x
        return array_module(x).arctan(as_floats(x))

    def backward(self, grad: Array) -> Array:
        return grad / (1 + self.x * self.x)


class Maximum(Elementwise):
    def forward(self, a: Array, b: Array) -> Array:
        self.a = a
        self.b = b
        return module_of(a, b).maximum(a, b)

    def backward(self, grad: Array) -> tuple[Array, Array]:
        return split_grad(grad, a_wins=self.a > self.b, tie=self.a == self.b)


class Minimum(Elementwise):
    def forward(self, a: Array, b: Array) -> Array:
        self.a = a
        self.b = b
        return module_of(a, b).minimum(a, b)

    def backward(self, grad: Array) -> tuple[Array, Array]:
        return split_grad(grad, a_wins=self.a < self.b, tie=self.a == self.b)


class Where(Elementwise):
    def forward(self, condition: Array, a: Array, b: Array) -> Array:
        self.condition = condition
        return keep_bfloat16(array_module(condition).where(condition, a, b), [a, b])

    def backward(self, grad: Array) -> tuple[None, Array, Array]:
        xp = array_module(grad)
        return None, xp.where(self.condition, grad, 0), xp.where(self.condition, 0, grad)


class Clip(Elementwise):
    def forward(self, x: Array, low: float, high: float) -> Array:
        self.x = x
        self.low = low
        self.high = high
        return array_module(x).clip(x, low, high)

    def backward(self, grad: Array) -> Array:
        inside = (self.x >= self.low) & (self.x <= self.high)
        return array_module(grad).where(inside, grad, 0)


class MatMul(Function):
    def forward(self, a: Array, b: Array) -> Array:
        self.a = a
        self.b = b
        return a @ b

    def backward(self, grad: Array) -> tuple[Array, Array]:
        a = self.a
        b = self.b
        if b.ndim == 1:  # a vector on the right is a column
            b = b[:, None]
            grad = grad[..., None]
        if a.ndim == 1:  # and one on the left is a row
            a = a[None]
            grad = grad[..., None, :]
        a_grad = unbroadcast(grad @ b.swapaxes(-1, -2), a.shape)
        b_grad = unbroadcast(a.swapaxes(-1, -2) @ grad, b.shape)
        return a_grad.reshape(self.a.shape), b_grad.reshape(self.b.shape)


def as_operand(x: Operand) -> Operand:
    """A list as an array, and a NumPy scalar as a Python number, which leaves a tensor's dtype as it is."""
    if isinstance(x, np.generic):
        return x.item()
    return np.asarray(x) if isinstance(x, (list, tuple)) else x


def keep_bfloat16(result: Array, operands: list[Operand]) -> Array:
    """The result, as bfloat16 if all the arrays were. A Python number widens that dtype, though it widens no other."""
    dtype = None
    for operand in map(unwrap, operands):
        if hasattr(operand, "dtype"):
            if not is_bfloat16(operand):
                return result
            dtype = operand.dtype
    return result if dtype is None else result.astype(dtype, copy=False)


def as_floats(x: Array) -> Array:
    """Integers as floats of 32 bits or more. By itself, NumPy would take the exp of a uint8 in float16."""
    if hasattr(x, "dtype") and not is_floating(x):
        return x.astype(np.result_type(x.dtype, np.float32))
    return x


def module_of(a: Array, b: Array) -> Any:
    """NumPy or CuPy, for two operands of which one may be a number."""
    return array_module(a if hasattr(a, "shape") else b)


def zeros_to_ones(x: Array) -> Array:
    return array_module(x).where(x == 0, 1, x) if hasattr(x, "shape") else x or 1


def split_grad(grad: Array, a_wins: Array, tie: Array) -> tuple[Array, Array]:
    """The gradients of a and b, where the result was one of them. In a tie, each gets half."""
    xp = array_module(grad)
    a_grad = xp.where(tie, grad / 2, xp.where(a_wins, grad, 0))
    return a_grad, grad - a_grad


def add(a: Operand, b: Operand) -> Tensor:
    return Add.apply(a, b)


def subtract(a: Operand, b: Operand) -> Tensor:
    return Sub.apply(a, b)


def multiply(a: Operand, b: Operand) -> Tensor:
    return Mul.apply(a, b)


def divide(a: Operand, b: Operand) -> Tensor:
    return Div.apply(a, b)


def power(base: Operand, exponent: Operand) -> Tensor:
    return Pow.apply(base, exponent)


def negative(x: Operand) -> Tensor:
    return Neg.apply(x)


def absolute(x: Operand) -> Tensor:
    return Abs.apply(x)


def exp(x: Operand) -> Tensor:
    return Exp.apply(x)


def log(x: Operand) -> Tensor:
    return Log.apply(x)


def sqrt(x: Operand) -> Tensor:
    return Sqrt.apply(x)


def tanh(x: Operand) -> Tensor:
    return Tanh.apply(x)


def arctan(x: Operand) -> Tensor:
    return Arctan.apply(x)


def maximum(a: Operand, b: Operand) -> Tensor:
    return Maximum.apply(a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return Minimum.apply(a, b)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition holds, and `b` elsewhere."""
    return Where.apply(condition, a, b)


def clip(x: Operand, min: float | None = None, max: float | None = None) -> Tensor:
    """The values, held between the two bounds. Either may be None."""
    if isinstance(min, Tensor) or isinstance(max, Tensor):  # a bound may need a gradient too
        raised = x if min is None else maximum(x, min)
        return raised if max is None else minimum(raised, max)
    return Clip.apply(x, -np.inf if min is None else min, np.inf if max is None else max)


def matmul(a: Operand, b: Operand) -> Tensor:
    """The matrix product over the last two axes. Those before them broadcast."""
    return MatMul.apply(as_operand(a), as_operand(b))
