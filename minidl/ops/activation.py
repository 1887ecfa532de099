"""Activation functions. One definition serves the op on its own and the fused convolution block."""

from dataclasses import dataclass

from minidl.chunks import in_chunks
from minidl.devices import Array, array_module, is_floating, widened
from minidl.dispatch import replaceable
from minidl.tensor import Function, Tensor


def logistic(z: Array) -> Array:
    """1 / (1 + exp(-z)), the sigmoid."""
    xp = array_module(z)
    return 1 / (1 + xp.exp(xp.minimum(-z, 80)))  # exp(80) still fits in float32


def softplus(z: Array) -> Array:
    """log(1 + exp(z)), in a form that can't overflow."""
    xp = array_module(z)
    return xp.maximum(z, 0) + xp.log1p(xp.exp(-xp.abs(z)))


class Formula:
    """An activation's value and derivative at z. Only leaky ReLU uses the slope."""

    monotonic = True  # it never falls as z rises, so a max pool gives the same before it as after it

    def __init__(self, slope: float) -> None:
        self.slope = slope

    def value(self, z: Array) -> Array:
        raise NotImplementedError

    def derivative(self, z: Array) -> Array:
        raise NotImplementedError


class Identity(Formula):
    def value(self, z: Array) -> Array:
        return z

    def derivative(self, z: Array) -> Array:
        return 1


class ReLU(Formula):
    def value(self, z: Array) -> Array:
        return array_module(z).maximum(z, 0)

    def derivative(self, z: Array) -> Array:
        return (z > 0).astype(z.dtype)


class ReLU6(Formula):
    def value(self, z: Array) -> Array:
        return z.clip(0, 6)

    def derivative(self, z: Array) -> Array:
        return ((z > 0) & (z < 6)).astype(z.dtype)


class LeakyReLU(Formula):
    """z where it is positive, and slope * z elsewhere. It avoids `where`, which is several times as slow in NumPy."""

    def __init__(self, slope: float) -> None:
        self.slope = slope
        self.monotonic = slope >= 0

    def value(self, z: Array) -> Array:
        xp = array_module(z)
        return xp.maximum(z, self.slope * z) if self.slope <= 1 else xp.minimum(z, self.slope * z)

    def derivative(self, z: Array) -> Array:
        step = (z > 0).astype(z.dtype)
        return self.slope + (1 - self.slope) * step


class Logistic(Formula):
    def value(self, z: Array) -> Array:
        return logistic(z)

    def derivative(self, z: Array) -> Array:
        return logistic(z) * logistic(-z)


class Swish(Formula):
    """PyTorch calls it SiLU."""

    monotonic = False

    def value(self, z: Array) -> Array:
        return z * logistic(z)

    def derivative(self, z: Array) -> Array:
        return logistic(z) * (1 + z * logistic(-z))


class Mish(Formula):
    monotonic = False

    def value(self, z: Array) -> Array:
        return z * array_module(z).tanh(softplus(z))

    def derivative(self, z: Array) -> Array:
        gate = array_module(z).tanh(softplus(z))
        return gate + z * (1 - gate * gate) * logistic(z)


# By Darknet's names.
FORMULAS: dict[str, type[Formula]] = {
    "linear": Identity,
    "leaky": LeakyReLU,
    "relu": ReLU,
    "relu6": ReLU6,
    "logistic": Logistic,
    "swish": Swish,
    "mish": Mish,
}


@dataclass(frozen=True)
class Activation:
    """An activation by name, which is how layers, files and kernels know it."""

    name: str = "linear"
    slope: float = 0.1

    def __post_init__(self) -> None:
        if self.name not in FORMULAS:
            raise ValueError(f"unknown activation {self.name!r}: use one of {', '.join(FORMULAS)}")

    @property
    def formula(self) -> Formula:
        return FORMULAS[self.name](self.slope)

    @property
    def monotonic(self) -> bool:
        return self.formula.monotonic

    def __call__(self, z: Array) -> Array:
        return self.formula.value(z)

    def derivative(self, z: Array) -> Array:
        return self.formula.derivative(z)


def as_activation(activation: str | Activation) -> Activation:
    return Activation(activation) if isinstance(activation, str) else activation


@replaceable
@in_chunks(1)
def apply_activation(x: Array, activation: Activation) -> Array:
    """The activation of each value, in x's dtype. Integers give floats."""
    result = activation(widened(x))
    return result.astype(x.dtype, copy=False) if is_floating(x) else result


@replaceable
@in_chunks(2)
def activation_grad(x: Array, grad: Array, activation: Activation) -> Array:
    """The gradient of the activation's input x, for the gradient of its output."""
    return grad * activation.derivative(widened(x))


class Activate(Function):
    def forward(self, x: Array, activation: Activation) -> Array:
        self.x = x
        self.activation = activation
        return apply_activation(x, activation)

    def backward(self, grad: Array) -> Array:
        return activation_grad(self.x, grad, self.activation)


def activate(x: Tensor, activation: str | Activation) -> Tensor:
    """The activation of each value. By name, "leaky" has Darknet's slope of 0.1."""
    activation = as_activation(activation)
    return x if activation.name == "linear" else Activate.apply(x, activation)


def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return activate(x, Activation("leaky", slope))


def relu(x: Tensor) -> Tensor:
    return activate(x, "relu")


def relu6(x: Tensor) -> Tensor:
    return activate(x, "relu6")


def sigmoid(x: Tensor) -> Tensor:
    return activate(x, "logistic")


def silu(x: Tensor) -> Tensor:
    return activate(x, "swish")
