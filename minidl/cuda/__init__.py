"""The GPU's fast paths, and the means to write more. Importing this package needs no GPU."""

from minidl.cuda import arrays, conv, depthwise, fusion, im2col, norm, optim, packs, pool, widen
from minidl.cuda.bulk import RoundedWeights, weights_rounded_once
from minidl.cuda.fusion import fuse
from minidl.cuda.graph import outside_graph
from minidl.cuda.launcher import Kernel
from minidl.cuda.side_stream import SideStream
from minidl.dispatch import FastPath, KernelTable
from minidl.fused.block import convolve_input_grad_with_sums, convolve_with_epilogue, convolve_with_moments
from minidl.fused.epilogue import (
    accumulate_epilogue_grad,
    apply_epilogue,
    epilogue_grad,
    norm_grad_sums,
    normalize_batch,
)
from minidl.ops import window
from minidl.ops.activation import activation_grad, apply_activation
from minidl.ops.conv import add_weight_grad, convolve, convolve_input_grad
from minidl.ops.loss import bce_with_logits, bce_with_logits_grad
from minidl.ops.norm import channel_moments, norm_grad, norm_stats, scale_and_shift
from minidl.ops.pool import repeat_pixels, window_max, window_max_grad, window_sum
from minidl.ops.shape import copy_into
from minidl.optim.adam import adam_update
from minidl.optim.average import averaging_rate, move_toward
from minidl.optim.optimizer import clipping_factor, squared_norm
from minidl.optim.sgd import sgd_update
from minidl.precision import autocast_weight, scale_pixels

# For each definition, the kernels that can run in its place. The first that accepts a call gets it.
KERNELS: KernelTable = {
    convolve: [
        FastPath(widen.convolve, widen.accepts),
        FastPath(depthwise.convolve, depthwise.accepts),
        FastPath(conv.convolve, conv.accepts),
    ],
    convolve_input_grad: [
        FastPath(widen.convolve_input_grad, widen.accepts_input_grad),
        FastPath(depthwise.convolve_input_grad, depthwise.accepts),
        FastPath(conv.convolve_input_grad, conv.accepts),
    ],
    convolve_input_grad_with_sums: [
        FastPath(widen.convolve_input_grad_with_sums, widen.accepts_sums),
        FastPath(conv.convolve_input_grad_with_sums, conv.accepts_sums),
    ],
    add_weight_grad: [
        FastPath(widen.add_weight_grad, widen.accepts_total),
        FastPath(depthwise.add_weight_grad, depthwise.accepts_total),
        FastPath(conv.add_weight_grad, conv.accepts_total),
    ],
    convolve_with_moments: [
        FastPath(widen.convolve_with_moments, widen.accepts),
        FastPath(conv.convolve_with_moments, conv.accepts),
    ],
    convolve_with_epilogue: [
        FastPath(widen.convolve_with_epilogue, widen.accepts_block),
        FastPath(conv.convolve_with_epilogue, conv.accepts_block),
    ],
    window.im2col: [FastPath(im2col.im2col, im2col.accepts)],
    window.col2im: [FastPath(im2col.col2im, im2col.accepts)],
    channel_moments: [FastPath(norm.channel_moments, packs.packable)],
    norm_stats: [FastPath(norm.norm_stats, norm.accepts_stats)],
    scale_and_shift: [FastPath(norm.scale_and_shift, norm.accepts_alone)],
    norm_grad: [FastPath(norm.norm_grad, norm.accepts_alone)],
    apply_epilogue: [FastPath(norm.apply_epilogue, norm.accepts)],
    epilogue_grad: [FastPath(norm.epilogue_grad, norm.accepts)],
    normalize_batch: [FastPath(norm.normalize_batch, norm.accepts_batch)],
    norm_grad_sums: [FastPath(norm.norm_grad_sums, norm.accepts_sums)],
    accumulate_epilogue_grad: [FastPath(norm.epilogue_grad, norm.accepts_totals)],
    window_max: [FastPath(pool.window_max, pool.accepts)],
    window_sum: [FastPath(pool.window_sum, pool.accepts)],
    repeat_pixels: [FastPath(pool.repeat_pixels, pool.accepts)],
    window_max_grad: [FastPath(pool.window_max_grad, pool.accepts_grad)],
    scale_pixels: [FastPath(conv.scale_pixels, conv.accepts_pixels)],
    autocast_weight: [FastPath(conv.autocast_weight, conv.accepts_autocast)],
    adam_update: [FastPath(optim.adam_update, optim.accepts)],
    sgd_update: [FastPath(optim.sgd_update, optim.accepts)],
    move_toward: [FastPath(optim.move_toward, optim.accepts)],
    squared_norm: [FastPath(optim.squared_norm, optim.accepts)],
    copy_into: [FastPath(arrays.copy_words, arrays.accepts_copy)],
    # These have no kernel of their own: one is generated from the definition.
    apply_activation: [fusion.fast_path(apply_activation)],
    activation_grad: [fusion.fast_path(activation_grad)],
    bce_with_logits: [fusion.fast_path(bce_with_logits)],
    bce_with_logits_grad: [fusion.fast_path(bce_with_logits_grad)],
    clipping_factor: [fusion.fast_path(clipping_factor)],
    averaging_rate: [fusion.fast_path(averaging_rate)],
}
