"""Adam (Kingma and Ba, 2015), and AdamW (Loshchilov and Hutter, 2019).

They differ in their weight decay. Adam adds it to the gradient, and AdamW shrinks the weights directly.

Either can be cautious ("Cautious Optimizers", 2024): a weight then waits while its momentum opposes its gradient.
"""

from typing import NamedTuple

from minidl.chunks import in_chunks
from minidl.devices import Array, array_module
from minidl.dispatch import replaceable
from minidl.optim.optimizer import Optimizer, Parameters

CAUTIOUS_GAIN = 1.5  # some 40% of the weights wait at each step, so the others go further


class AdamRule(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    l2_penalty: float  # Adam's weight decay
    decoupled_decay: float  # AdamW's
    zero_grad: bool
    cautious: bool = False


def plain_adam(
    weight: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, lr: Array, t: Array, rule: AdamRule
) -> None:
    """Step t of Adam, in place. The averages start at zero, so they hold only 1 - beta ** t of their full weight."""
    beta1 = rule.beta1
    beta2 = rule.beta2
    xp = array_module(weight)
    correction1 = (1 - beta1**t).astype(weight.dtype)
    correction2 = (1 - beta2**t).astype(weight.dtype)

    exp_avg[...] = beta1 * exp_avg + (1 - beta1) * grad
    exp_avg_sq[...] = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    step = lr * (exp_avg / correction1) / (xp.sqrt(exp_avg_sq / correction2) + rule.eps)
    if rule.cautious:
        step *= exp_avg * grad > 0
        step *= CAUTIOUS_GAIN
    weight -= step


@replaceable
@in_chunks(4)
def adam_update(
    weight: Array,
    grad: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    lr: Array,
    grad_scale: Array,
    steps: Array,
    rule: AdamRule,
) -> None:
    """A whole update of flat buffers, in place: clipping, weight decay, Adam's step, and clearing the gradients."""
    total_grad = grad_scale * grad + rule.l2_penalty * weight
    weight *= 1 - lr * rule.decoupled_decay
    plain_adam(weight, total_grad, exp_avg, exp_avg_sq, lr, steps.astype("float64"), rule)
    if rule.zero_grad:
        grad.fill(0)


class Adam(Optimizer):
    default_weight_decay = 0.0
    decouples_weight_decay = False

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        *,
        max_grad_norm: float | None = None,
        cautious: bool = False,
    ) -> None:
        super().__init__(params, lr, self.default_weight_decay if weight_decay is None else weight_decay, max_grad_norm)
        self.betas = betas
        self.eps = eps
        self.cautious = cautious
        self.exp_avg = self.xp.zeros_like(self.weights)
        self.exp_avg_sq = self.xp.zeros_like(self.weights)
        self.state["mean"] = self.exp_avg  # their names in checkpoints
        self.state["square"] = self.exp_avg_sq

    def update(self, span: slice, lr: Array, grad_scale: Array, weight_decay: float, zero_grad: bool) -> None:
        beta1, beta2 = self.betas
        rule = AdamRule(
            beta1,
            beta2,
            self.eps,
            l2_penalty=0.0 if self.decouples_weight_decay else weight_decay,
            decoupled_decay=weight_decay if self.decouples_weight_decay else 0.0,
            zero_grad=zero_grad,
            cautious=self.cautious,
        )
        exp_avg = self.exp_avg[span]
        exp_avg_sq = self.exp_avg_sq[span]
        adam_update(
            self.weights[span], self.grads[span], exp_avg, exp_avg_sq, lr, grad_scale, self.state["steps"], rule
        )


class AdamW(Adam):
    default_weight_decay = 0.01
    decouples_weight_decay = True
