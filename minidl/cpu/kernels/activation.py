"""The activations of ops/activation.py on vectors. A kernel is compiled for one: piecewise-linear, or a smooth one."""

import math

from minidl.cpu.kernels.simd import OPTIONS, Vector, inline, power_of_two, where
from minidl.cpu.records import Curve

ROUNDER = 1.5 * 2**23  # a float32 this large has no fraction, so adding it rounds to a whole number
LN2_HIGH = 0.693359375  # has few enough bits that its product with a whole number is exact
LN2_LOW = math.log(2) - LN2_HIGH

LARGEST_FLOAT = 3.4e38


@inline
def exp(z: Vector) -> Vector:
    """e ** z, to float32's precision for z from -80 to 80: 2 ** n times Taylor's series for the small rest."""
    z = where(z > 80, 80, where(z < -80, -80, z))
    n = (z * (1 / math.log(2)) + ROUNDER) - ROUNDER
    rest = z - n * LN2_HIGH - n * LN2_LOW
    series = 1 / 120 + rest * (1 / 720)
    series = 1 / 24 + rest * series
    series = 1 / 6 + rest * series
    series = 1 / 2 + rest * series
    return (1 + rest * (1 + rest * series)) * power_of_two(n)


@inline
def piecewise(z: Vector, curve: Curve) -> Vector:
    sloped = where(z < 0, z * curve.slope, z)
    return where(sloped > curve.ceiling, curve.ceiling, sloped)


@inline
def piecewise_derivative(z: Vector, curve: Curve) -> Vector:
    finite = where(z > LARGEST_FLOAT, LARGEST_FLOAT, z)  # so that infinity is still below a ceiling of infinity
    return where(z > 0, where(finite < curve.ceiling, 1, 0), curve.slope)


@inline
def logistic(z: Vector, curve: Curve) -> Vector:
    return 1 / (1 + exp(0 - z))


@inline
def logistic_derivative(z: Vector, curve: Curve) -> Vector:
    return logistic(z, curve) * logistic(0 - z, curve)


@inline
def swish(z: Vector, curve: Curve) -> Vector:
    return z * logistic(z, curve)


@inline
def swish_derivative(z: Vector, curve: Curve) -> Vector:
    return logistic(z, curve) * (1 + z * logistic(0 - z, curve))


@inline
def mish_gate(z: Vector) -> Vector:
    """tanh(log(1 + e ** z)), which needs no logarithm once it is written out."""
    power = exp(where(z > 20, 20, z))
    numerator = power * (power + 2)
    return numerator / (numerator + 2)


@inline
def mish(z: Vector, curve: Curve) -> Vector:
    return z * mish_gate(z)


@inline
def mish_derivative(z: Vector, curve: Curve) -> Vector:
    gate = mish_gate(z)
    return gate + z * (1 - gate * gate) * logistic(z, curve)


activate, derivative = {
    "piecewise": (piecewise, piecewise_derivative),
    "logistic": (logistic, logistic_derivative),
    "swish": (swish, swish_derivative),
    "mish": (mish, mish_derivative),
}[OPTIONS.activation]
