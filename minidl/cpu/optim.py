"""The optimizers' updates and the moving average on the CPU's kernels."""

import math
from typing import Any

import numpy as np

from minidl.cpu.launcher import Kernel, task_count
from minidl.cpu.memory import empty, is_float32
from minidl.cpu.records import AdamStep
from minidl.optim.adam import CAUTIOUS_GAIN, AdamRule
from minidl.optim.sgd import SGDRule


def accepts(*arguments: Any) -> bool:
    """Whether the flat buffers, which are the arguments with an axis, are alike and can be written to."""
    buffers = [array for array in arguments if isinstance(array, np.ndarray) and array.ndim > 0]
    first = arguments[0]
    return is_float32(first, *buffers) and all(array.shape == first.shape and array.flags.carray for array in buffers)


def squared_norm(values: np.ndarray) -> np.float32:
    """The sum of the squares."""
    tasks = task_count(values.size, values.size)
    sums = empty(tasks)
    Kernel("optim", "squared_norm").launch(tasks, 0, values, sums, values.size, tasks)
    return sums.sum()


def adam_update(
    weight: np.ndarray,
    grad: np.ndarray,
    exp_avg: np.ndarray,
    exp_avg_sq: np.ndarray,
    lr: Any,
    grad_scale: Any,
    steps: Any,
    rule: AdamRule,
) -> None:
    correction1 = 1 - rule.beta1 ** int(steps)
    root_correction2 = math.sqrt(1 - rule.beta2 ** int(steps))
    gain = CAUTIOUS_GAIN if rule.cautious else 1
    step = AdamStep(
        beta1=rule.beta1,
        beta2=rule.beta2,
        grad_scale=float(grad_scale),
        l2_penalty=rule.l2_penalty,
        shrink=1 - float(lr) * rule.decoupled_decay,
        step_size=gain * float(lr) * root_correction2 / correction1,
        eps=rule.eps * root_correction2,
    )
    buffers = (weight, grad, exp_avg, exp_avg_sq)
    Kernel("optim", "adam").launch_over(weight.size, *buffers, step, rule.cautious, rule.zero_grad)


def sgd_update(
    weight: np.ndarray, grad: np.ndarray, velocity: np.ndarray, lr: Any, grad_scale: Any, rule: SGDRule
) -> None:
    Kernel("optim", "sgd").launch_over(weight.size, weight, grad, velocity, float(lr), float(grad_scale), rule)


def move_toward(average: np.ndarray, value: np.ndarray, rate: Any) -> None:
    Kernel("optim", "move_toward").launch_over(average.size, average, value, float(rate))
