"""Losses. `reduction` is "mean", "sum", or "none" for a loss at each value."""

from typing import Any

import numpy as np

from minidl.devices import Array, array_module, is_being_captured, require_floating, to_device
from minidl.dispatch import replaceable
from minidl.ops.activation import logistic, softplus
from minidl.ops.arithmetic import Elementwise
from minidl.ops.shape import axis_argument
from minidl.tensor import Function, Operand, Tensor, unwrap


def reduce(losses: Tensor, reduction: str) -> Tensor:
    match reduction:
        case "mean":
            return losses.mean()
        case "sum":
            return losses.sum()
        case "none":
            return losses
    raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


def check_target(prediction: Tensor, target: Operand) -> None:
    """Refuses shapes such as (4, 1) and (4,), for which broadcasting would score every prediction on every target."""
    require_floating(unwrap(prediction), "a loss")
    shape = target.shape if hasattr(target, "shape") else np.shape(target)
    lengths = zip(reversed(shape), reversed(prediction.shape), strict=False)
    if len(shape) > prediction.ndim or any(length not in (1, wanted) for length, wanted in lengths):
        raise ValueError(
            f"the prediction has shape {prediction.shape}, but the target has {shape}: "
            "give them one shape, with reshape, squeeze or unsqueeze"
        )


def mse_loss(prediction: Tensor, target: Operand, reduction: str = "mean") -> Tensor:
    """The squared error."""
    check_target(prediction, target)
    error = prediction - target
    return reduce(error * error, reduction)


@replaceable
def bce_with_logits(z: Array, t: Array) -> Array:
    """-t log(sigmoid(z)) - (1 - t) log(1 - sigmoid(z)), in a form that can't overflow."""
    return softplus(z) - z * t


@replaceable
def bce_with_logits_grad(z: Array, t: Array, grad: Array) -> Array:
    """The gradient of the logits z."""
    return grad * (logistic(z) - t)


class BCEWithLogits(Elementwise):
    def forward(self, z: Array, t: Array) -> Array:
        self.z = z
        self.t = t
        return bce_with_logits(z, t)

    def backward(self, grad: Array) -> tuple[Array, Array]:
        _, target_needs_grad = self.needs_input_grad
        z_grad = bce_with_logits_grad(self.z, self.t, grad)
        t_grad = -grad * self.z if target_needs_grad else None
        return z_grad, t_grad


def binary_cross_entropy_with_logits(logits: Tensor, target: Operand, reduction: str = "mean") -> Tensor:
    """The cross entropy of sigmoid(logits) against targets from 0 to 1."""
    check_target(logits, target)
    return reduce(BCEWithLogits.apply(logits, target), reduction)


class LogSoftmax(Function):
    def forward(self, x: Array, axis: int) -> Array:
        require_floating(x, "softmax")
        xp = array_module(x)
        shifted = x - x.max(axis, keepdims=True)  # the same softmax, and its exp can't overflow
        self.result = shifted - xp.log(xp.exp(shifted).sum(axis, keepdims=True))
        self.axis = axis
        return self.result

    def backward(self, grad: Array) -> Array:
        probabilities = array_module(grad).exp(self.result)
        return grad - probabilities * grad.sum(self.axis, keepdims=True)


def log_softmax(x: Tensor, axis: int = -1, **aliases: Any) -> Tensor:
    """The logarithm of `softmax`, without its rounding to zero."""
    return LogSoftmax.apply(x, axis_argument(axis, aliases))


def softmax(x: Tensor, axis: int = -1, **aliases: Any) -> Tensor:
    """Probabilities that sum to 1 along `axis`."""
    return log_softmax(x, axis, **aliases).exp()


def cross_entropy(logits: Tensor, labels: Tensor | Array, reduction: str = "mean") -> Tensor:
    """-log softmax(logits) at each label. The logits are (..., classes), and the labels (...) are class indices."""
    classes = logits.shape[-1]
    indices = to_device(unwrap(labels), logits.device)
    if indices.shape != logits.shape[:-1] or indices.dtype.kind not in "iu":
        raise ValueError(
            f"logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]}, "
            f"not {indices.dtype} of shape {indices.shape}"
        )
    xp = array_module(indices)
    out_of_range = (indices < 0) | (indices >= classes)
    if not is_being_captured(indices) and out_of_range.any():
        raise ValueError(
            f"labels must be from 0 to {classes - 1}, but one is {int(indices[out_of_range][0].item())}: "
            "to ignore some rows, leave them out, as in cross_entropy(logits[keep], labels[keep])"
        )

    rows = log_softmax(logits).reshape(-1, classes)
    losses = -rows[xp.arange(len(rows)), indices.ravel()].reshape(indices.shape)
    if xp is not np:  # a replayed graph can't raise an error, so a bad label there makes the loss NaN
        losses = losses + xp.where(out_of_range, np.nan, 0).astype(losses.dtype)
    return reduce(losses, reduction)
