"""Several ops as one, on any device: fewer passes over memory, and fewer arrays kept for backward."""

from minidl.dispatch import FastPath, KernelTable
from minidl.fused import sequential
from minidl.fused.block import conv_block
from minidl.fused.conv import AccumulatingConvolution
from minidl.fused.layers import ConvBlock
from minidl.nn.sequential import run_layers
from minidl.ops.conv import apply_convolution

KERNELS: KernelTable = {
    run_layers: [FastPath(sequential.run_layers, accepts=lambda *_: True)],
    apply_convolution: [FastPath(AccumulatingConvolution.apply, accepts=lambda *_: True)],
}
