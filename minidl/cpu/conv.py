"""The three passes of a convolution on the CPU's kernels."""

from typing import Any

import numpy as np

from minidl.cpu import norm
from minidl.cpu.launcher import Kernel, Launch, task_count
from minidl.cpu.memory import aligned_empty, contiguous, empty, is_float32, with_contiguous_channels, zeros
from minidl.cpu.plans import Plan, Shape, depthwise_plan, forward_plan, goes_past_cache, weight_grad_plan
from minidl.cpu.records import CACHE_LINE, POINTS, Expansion, Finish
from minidl.cpu.threads import get_num_threads
from minidl.fused.phases import phases, skips_pixels
from minidl.ops.grouped_conv import is_depthwise
from minidl.ops.window import Window, ceil_div

# Where the mean's square is this much of the mean square, float32 sums have lost the variance, their difference.
VARIANCE_LOST = 0.999
NO_EXPANSION = Expansion()


def accepts(x: np.ndarray, weight: np.ndarray, window: Window, groups: int, *others: object) -> bool:
    return is_float32(x, weight) and (groups == 1 or is_depthwise(weight, groups))


def accepts_input_grad(grad: np.ndarray, weight: np.ndarray, window: Window, groups: int, addend: Any) -> bool:
    return accepts(grad, weight, window, groups) and (addend is None or is_float32(addend))


def accepts_weight_grad(x: np.ndarray, grad: np.ndarray, total: np.ndarray, window: Window, groups: int) -> bool:
    return is_float32(grad) and accepts(x, total, window, groups) and total.flags.carray


def plan_for(batch: int, weight: np.ndarray, window: Window, groups: int, pool_side: int = 1) -> Plan:
    _, _, channels, filters = weight.shape
    if groups > 1:
        return depthwise_plan(Shape(batch, filters, filters, window), get_num_threads())
    return forward_plan(Shape(batch, channels, filters, window), pool_side, get_num_threads())


def arrange(weight: np.ndarray, plan: Plan, lasting: bool = False) -> np.ndarray:
    """The weights as the plan's kernel reads them. Those that are `lasting` are kept out of the pool."""
    if plan.module == "depthwise":
        return with_contiguous_channels(weight)

    kernel_h, kernel_w, channels, filters = weight.shape
    count = ceil_div(filters, plan.lanes)
    shape = (count, kernel_h, kernel_w, channels, plan.lanes)
    panels = aligned_empty(shape) if lasting and not plan.transformed else empty(*shape)
    tasks = task_count(weight.size, weight.size)
    if weight.strides[2] == weight.itemsize != weight.strides[3] and weight.flags.aligned:
        Kernel("pack", "pack_transposed", plan.lanes).launch(tasks, 3 * plan.lanes**2, weight, panels, tasks)
    else:
        Kernel("pack", "pack", plan.lanes).launch(tasks, 0, with_contiguous_channels(weight), panels, tasks)
    if not plan.transformed:
        return panels

    chunk = plan.split.chunk
    shape = (count, ceil_div(channels, chunk), POINTS, chunk + 1, plan.lanes)
    transformed = aligned_empty(shape) if lasting else empty(*shape)
    Kernel("winograd", "transform_weights", plan.lanes).launch(count, 0, panels, transformed, channels, chunk)
    return transformed


def prepare(
    plan: Plan,
    x: Any,
    arranged: np.ndarray,
    out: Any,
    window: Window,
    finish: Finish,
    activation: str = "piecewise",
    expansion: Expansion = NO_EXPANSION,
) -> Launch:
    """The launch of the plan's kernel. x and `out` are arrays, or blanks."""
    if plan.lanes >= CACHE_LINE and goes_past_cache(out.shape):
        finish = finish._replace(past_cache=True)
    own_arguments: dict[str, list[Any]] = {
        "direct": [plan.step],
        "winograd": [plan.transformed],
        "depthwise": [plan.step, expansion],
    }
    arguments = x, arranged, out, window, finish, plan.split, *own_arguments[plan.module]
    return Kernel(plan.module, "convolve", plan.lanes, activation).prepare(
        plan.split.tasks, plan.scratch_floats, *arguments
    )


def convolve(x: np.ndarray, weight: np.ndarray, window: Window, groups: int) -> np.ndarray:
    """The output (N, rows, cols, F)."""
    plan = plan_for(len(x), weight, window, groups)
    out = empty(len(x), window.rows, window.cols, weight.shape[3])
    prepare(plan, contiguous(x), arrange(weight, plan), out, window, Finish()).run()
    return out


def convolve_with_moments(
    x: np.ndarray, weight: np.ndarray, window: Window, groups: int
) -> tuple[np.ndarray, np.ndarray]:
    """The output (N, rows, cols, F), and its sums and sums of squares (2, F)."""
    plan = plan_for(len(x), weight, window, groups)
    out = empty(len(x), window.rows, window.cols, weight.shape[3])
    sums = zeros(plan.split.tasks, 2, 2, weight.shape[3])
    prepare(plan, contiguous(x), arrange(weight, plan), out, window, Finish(moments=sums)).run()
    moments = sums.sum((0, 1), dtype=np.float64)
    count = len(x) * window.rows * window.cols
    if (moments[0] ** 2 > VARIANCE_LOST * count * moments[1]).any():
        return out, norm.channel_moments(out)
    return out, moments


def convolve_input_grad(
    grad: np.ndarray, weight: np.ndarray, window: Window, groups: int, addend: np.ndarray | None
) -> np.ndarray:
    """The input's gradient (N, H, W, C), plus `addend`: for each phase, a convolution with the transposed weights."""
    grad = contiguous(grad)
    addend = None if addend is None else contiguous(addend)
    x_grad = empty(len(grad), window.height, window.width, weight.shape[2] * groups)
    if skips_pixels(window):
        x_grad[...] = 0 if addend is None else addend
    for phase in phases(window):
        rows, cols = phase.pixels
        flipped = weight[phase.offsets] if groups > 1 else weight[phase.offsets].swapaxes(2, 3)
        plan = plan_for(len(grad), flipped, phase.window, groups)
        first_value = (rows.start * window.width + cols.start) * x_grad.shape[3]
        finish = Finish(residual=None if addend is None else addend.reshape(-1)[first_value:])
        prepare(plan, grad, arrange(flipped, plan), x_grad[:, rows, cols], phase.window, finish).run()
    return x_grad


def add_weight_grad(x: np.ndarray, grad: np.ndarray, total: np.ndarray, window: Window, groups: int) -> None:
    """Adds the weights' gradient to `total` (kernel_h, kernel_w, C / groups, F)."""
    shape = Shape(len(x), x.shape[3], grad.shape[3], window)
    plan = depthwise_plan(shape, get_num_threads()) if groups > 1 else weight_grad_plan(shape, get_num_threads())
    totals = total if plan.split.pixel_parts == 1 else zeros(plan.split.pixel_parts, *total.shape)
    arguments = [contiguous(x), with_contiguous_channels(grad), totals, window, plan.split, plan.step]
    if groups > 1:
        arguments.append(NO_EXPANSION)
    Kernel(plan.module, "add_weight_grad", plan.lanes).launch(plan.split.tasks, plan.scratch_floats, *arguments)
    if totals is not total:
        for part in totals:
            total += part
