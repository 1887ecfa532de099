"""The optimizers' updates and the moving average, each as one pass over the flat buffers."""

from minidl.cpu.kernels.common import part_of
from minidl.cpu.kernels.simd import LANES, kernel, load_first, splat, sqrt, store_first, sum_lanes, where
from minidl.cpu.records import AdamStep, Floats
from minidl.optim.sgd import SGDRule

RUN = 256 * LANES  # values that are summed on their own first, which keeps a long float32 sum accurate


@kernel
def squared_norm(task: int, scratch: Floats, values: Floats, sums: Floats, size: int, tasks: int) -> None:
    """Writes the task's sum to `sums` (tasks,)."""
    start, stop = part_of(size, task, tasks, LANES)
    total = 0.0
    for first in range(start, stop, RUN):
        squares = splat(0)
        for index in range(first, min(first + RUN, stop), LANES):
            value = load_first(values + index, stop - index)
            squares += value * value
        total += sum_lanes(squares)
    sums[task] = total


@kernel
def adam(
    task: int,
    scratch: Floats,
    weights: Floats,
    grads: Floats,
    exp_avgs: Floats,
    exp_avg_sqs: Floats,
    step: AdamStep,
    cautious: bool,
    zero_grad: bool,
    size: int,
    tasks: int,
) -> None:
    start, stop = part_of(size, task, tasks, LANES)
    for index in range(start, stop, LANES):
        lanes = stop - index
        weight = load_first(weights + index, lanes)
        grad = load_first(grads + index, lanes) * step.grad_scale + step.l2_penalty * weight
        exp_avg = step.beta1 * load_first(exp_avgs + index, lanes) + (1 - step.beta1) * grad
        exp_avg_sq = step.beta2 * load_first(exp_avg_sqs + index, lanes) + (1 - step.beta2) * grad * grad
        change = step.step_size * exp_avg / (sqrt(exp_avg_sq) + step.eps)
        if cautious:
            change = change * where(exp_avg * grad > 0, 1, 0)  # a product, so that a NaN still shows
        store_first(weights + index, weight * step.shrink - change, lanes)
        store_first(exp_avgs + index, exp_avg, lanes)
        store_first(exp_avg_sqs + index, exp_avg_sq, lanes)
        if zero_grad:
            store_first(grads + index, splat(0), lanes)


@kernel
def sgd(
    task: int,
    scratch: Floats,
    weights: Floats,
    grads: Floats,
    velocities: Floats,
    lr: float,
    grad_scale: float,
    rule: SGDRule,
    size: int,
    tasks: int,
) -> None:
    start, stop = part_of(size, task, tasks, LANES)
    for index in range(start, stop, LANES):
        lanes = stop - index
        weight = load_first(weights + index, lanes)
        grad = load_first(grads + index, lanes) * grad_scale + rule.weight_decay * weight
        velocity = rule.momentum * load_first(velocities + index, lanes) + grad
        direction = grad + rule.momentum * velocity if rule.nesterov else velocity
        store_first(weights + index, weight - lr * direction, lanes)
        store_first(velocities + index, velocity, lanes)
        if rule.zero_grad:
            store_first(grads + index, splat(0), lanes)


@kernel
def move_toward(
    task: int, scratch: Floats, averages: Floats, values: Floats, rate: float, size: int, tasks: int
) -> None:
    start, stop = part_of(size, task, tasks, LANES)
    for index in range(start, stop, LANES):
        lanes = stop - index
        average = load_first(averages + index, lanes)
        store_first(averages + index, average + rate * (load_first(values + index, lanes) - average), lanes)
