"""The optimizers' updates on a GPU, each as one pass over the flat buffers.

Each function stands in for the one of its name in minidl/optim.
"""

import math
from typing import Any

from minidl import gpu
from minidl.cuda import bulk
from minidl.cuda.arrays import empty, is_float32
from minidl.cuda.launcher import THREADS, WARP_SIZE, kernel
from minidl.devices import Array
from minidl.optim.adam import CAUTIOUS_GAIN, AdamRule
from minidl.optim.sgd import SGDRule

VALUES_PER_THREAD = 4  # a Floatx4
BLOCKS_PER_SM = 8  # for the sum of squares: enough threads in flight to keep the memory busy


def accepts(buffer: Array, *_: object) -> bool:
    return is_float32(buffer)


def launch(name: str, buffer: Array, *args: Any, **named: Any) -> None:
    """Launches a kernel of optim.cu over its first argument."""
    count = buffer.size // VALUES_PER_THREAD
    kernel("optim", name).launch_over(count, buffer, *args, **named, count=count)


def log(beta: float) -> float:
    return math.log(beta) if beta > 0 else -math.inf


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
    launch(
        "adam_update",
        weight,
        grad,
        exp_avg,
        exp_avg_sq,
        lr,
        grad_scale,
        steps,
        one_minus_beta1=1 - rule.beta1,
        one_minus_beta2=1 - rule.beta2,
        log_beta1=log(rule.beta1),
        log_beta2=log(rule.beta2),
        eps=rule.eps,
        l2_penalty=rule.l2_penalty,
        decoupled_decay=rule.decoupled_decay,
        agreeing_gain=CAUTIOUS_GAIN if rule.cautious else 1.0,
        opposing_gain=0.0 if rule.cautious else 1.0,
        zero_grad=rule.zero_grad,
        rounded=bulk.rounded_copy(weight),
    )


def sgd_update(weight: Array, grad: Array, velocity: Array, lr: Array, grad_scale: Array, rule: SGDRule) -> None:
    launch("sgd_update", weight, grad, velocity, lr, grad_scale, **rule._asdict(), rounded=bulk.rounded_copy(weight))


def move_toward(average: Array, value: Array, rate: Array) -> None:
    launch("move_toward", average, value, rate)


def squared_norm(values: Array) -> Array:
    blocks = BLOCKS_PER_SM * gpu.multiprocessors()
    warp_sums = empty(values, blocks * THREADS // WARP_SIZE)
    kernel("optim", "squared_norm").launch(blocks, THREADS, values, warp_sums, values.size // VALUES_PER_THREAD)
    return warp_sums.sum()
