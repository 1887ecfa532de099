"""Differentiable functions of tensors. Images are (batch, height, width, channels)."""

from minidl.ops.activation import Activation, activate, leaky_relu, relu, relu6, sigmoid, silu
from minidl.ops.arithmetic import (
    absolute,
    add,
    arctan,
    clip,
    divide,
    exp,
    log,
    matmul,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    sqrt,
    subtract,
    tanh,
    where,
)
from minidl.ops.conv import conv2d, linear, unfold
from minidl.ops.dropout import dropout
from minidl.ops.in_place import assign, update
from minidl.ops.loss import binary_cross_entropy_with_logits, cross_entropy, log_softmax, mse_loss, softmax
from minidl.ops.norm import Running, batch_norm
from minidl.ops.pool import avg_pool2d, global_avg_pool2d, max_pool2d, upsample
from minidl.ops.reduction import amax, amin, argmax, mean, sum
from minidl.ops.shape import (
    Move,
    astype,
    concat,
    flatten,
    index,
    pad,
    permute,
    reshape,
    squeeze,
    stack,
    transpose,
    unsqueeze,
)
from minidl.ops.window import Window
