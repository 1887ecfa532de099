"""Stochastic gradient descent with momentum."""

from typing import NamedTuple

from minidl.chunks import in_chunks
from minidl.devices import Array
from minidl.dispatch import replaceable
from minidl.optim.optimizer import Optimizer, Parameters


class SGDRule(NamedTuple):
    momentum: float
    weight_decay: float
    nesterov: bool
    zero_grad: bool


@replaceable
@in_chunks(3)
def sgd_update(weight: Array, grad: Array, velocity: Array, lr: Array, grad_scale: Array, rule: SGDRule) -> None:
    """A whole update of flat buffers, in place."""
    total_grad = grad_scale * grad + rule.weight_decay * weight
    velocity[...] = rule.momentum * velocity + total_grad
    if rule.nesterov:  # it looks one step ahead
        weight -= lr * (rule.momentum * velocity + total_grad)
    else:
        weight -= lr * velocity
    if rule.zero_grad:
        grad.fill(0)


class SGD(Optimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay, max_grad_norm)
        self.momentum = momentum
        self.nesterov = nesterov
        self.state["velocity"] = self.xp.zeros_like(self.weights)

    def update(self, span: slice, lr: Array, grad_scale: Array, weight_decay: float, zero_grad: bool) -> None:
        rule = SGDRule(self.momentum, weight_decay, self.nesterov, zero_grad)
        sgd_update(self.weights[span], self.grads[span], self.state["velocity"][span], lr, grad_scale, rule)
