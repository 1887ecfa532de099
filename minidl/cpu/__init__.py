"""The CPU's fast paths: kernels for float32, written in Python and compiled by Numba. Without Numba there are none."""

from minidl.cpu import block, conv, linear, norm, optim, pixels
from minidl.cpu.compiler import available, is_installed
from minidl.cpu.graph import Graph
from minidl.cpu.launcher import Kernel
from minidl.cpu.memory import is_float32
from minidl.dispatch import FastPath, KernelTable
from minidl.fused.block import convolve_with_epilogue, convolve_with_moments
from minidl.fused.epilogue import apply_epilogue, epilogue_grad
from minidl.ops.activation import activation_grad, apply_activation
from minidl.ops.conv import add_weight_grad, convolve, convolve_input_grad
from minidl.ops.norm import channel_moments, norm_grad, scale_and_shift
from minidl.ops.pool import repeat_pixels, window_max, window_max_grad, window_sum
from minidl.ops.shape import copy_into
from minidl.optim.adam import adam_update
from minidl.optim.average import move_toward
from minidl.optim.optimizer import squared_norm
from minidl.optim.sgd import sgd_update
from minidl.precision import scale_pixels

WITH_NUMBA: KernelTable = {
    convolve: [FastPath(linear.convolve, linear.accepts), FastPath(conv.convolve, conv.accepts)],
    convolve_with_moments: [
        FastPath(linear.convolve_with_moments, linear.accepts),
        FastPath(conv.convolve_with_moments, conv.accepts),
    ],
    convolve_with_epilogue: [
        FastPath(linear.convolve_with_epilogue, linear.accepts),
        FastPath(block.convolve_with_epilogue, block.accepts),
    ],
    convolve_input_grad: [
        FastPath(linear.convolve_input_grad, linear.accepts_input_grad),
        FastPath(conv.convolve_input_grad, conv.accepts_input_grad),
    ],
    add_weight_grad: [
        FastPath(linear.add_weight_grad, linear.accepts_weight_grad),
        FastPath(conv.add_weight_grad, conv.accepts_weight_grad),
    ],
    channel_moments: [FastPath(norm.channel_moments, is_float32)],
    apply_epilogue: [FastPath(norm.apply_epilogue, norm.accepts_epilogue)],
    epilogue_grad: [FastPath(norm.epilogue_grad, norm.accepts_epilogue)],
    scale_and_shift: [FastPath(norm.scale_and_shift, norm.accepts_norm)],
    norm_grad: [FastPath(norm.norm_grad, norm.accepts_norm)],
    apply_activation: [FastPath(norm.apply_activation, norm.accepts_activation)],
    activation_grad: [FastPath(norm.activation_grad, norm.accepts_activation_grad)],
    window_max: [FastPath(pixels.window_max, pixels.accepts)],
    window_max_grad: [FastPath(pixels.window_max_grad, pixels.accepts_grad)],
    window_sum: [FastPath(pixels.window_sum, pixels.accepts)],
    repeat_pixels: [FastPath(pixels.repeat_pixels, pixels.accepts)],
    copy_into: [FastPath(pixels.copy_into, pixels.accepts_copy)],
    scale_pixels: [FastPath(pixels.scale_pixels, pixels.accepts_pixels)],
    squared_norm: [FastPath(optim.squared_norm, optim.accepts)],
    adam_update: [FastPath(optim.adam_update, optim.accepts)],
    sgd_update: [FastPath(optim.sgd_update, optim.accepts)],
    move_toward: [FastPath(optim.move_toward, optim.accepts)],
}


def if_it_compiles(path: FastPath) -> FastPath:
    """The same path, but nothing is compiled until a call comes that it would serve."""
    return FastPath(path.kernel, lambda *arguments: path.accepts(*arguments) and available())


KERNELS: KernelTable = {}
if is_installed():
    KERNELS = {function: list(map(if_it_compiles, paths)) for function, paths in WITH_NUMBA.items()}
