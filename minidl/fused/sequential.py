"""Runs a Sequential with each convolution, and the layers that follow it, as one fused block."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from minidl.fused.block import conv_block
from minidl.nn.layers import ActivationLayer, BatchNorm2d, Conv2d, MaxPool2d
from minidl.nn.module import Module
from minidl.nn.sequential import Sequential
from minidl.ops.norm import check_channels
from minidl.tensor import Tensor

Step = Callable[[Tensor], Tensor]


def run_layers(x: Tensor, layers: list[Module]) -> Tensor:
    """The function of this name in nn/sequential.py. Planning takes microseconds, so no plan is kept to go stale."""
    for step in plan_steps(list(flattened(layers))):
        x = step(x)
    return x


def behaves_as(layer: Module, kind: type[Module]) -> bool:
    """Whether a call of the layer runs that class's own `forward`. A subclass or a patched layer may do otherwise."""
    if not isinstance(layer, kind) or "forward" in vars(layer):
        return False
    return type(layer).forward is kind.forward and type(layer).__call__ is Module.__call__


def flattened(layers: Iterable[Module]) -> Iterator[Module]:
    """The layers, with those of an inner Sequential in its place."""
    for layer in layers:
        if isinstance(layer, Sequential) and behaves_as(layer, Sequential):
            yield from flattened(layer.layers)
        else:
            yield layer


def plan_steps(layers: list[Module]) -> list[Step]:
    """The layers, with each convolution and the norm, activation and max pool that follow it as a FusedStep."""
    waiting = deque(layers)

    def take(kind: type[Module]) -> Any:
        return waiting.popleft() if waiting and behaves_as(waiting[0], kind) else None

    steps: list[Step] = []
    while waiting:
        if conv := take(Conv2d):
            steps.append(FusedStep(conv, take(BatchNorm2d), take(ActivationLayer), take(MaxPool2d)))
        else:
            steps.append(waiting.popleft())
    return steps


@dataclass
class FusedStep:
    """Layers that run as one block. It reads their tensors and settings at each call, and keeps none of its own."""

    conv: Conv2d
    norm: BatchNorm2d | None
    activation: ActivationLayer | None
    pool: MaxPool2d | None

    def __call__(self, x: Tensor) -> Tensor:
        conv = self.conv
        bias = self.bias()
        if bias is None:  # a block needs a norm or a bias
            for layer in filter(None, (conv, self.activation, self.pool)):
                x = layer(x)
            return x

        running = self.norm.running if self.norm else None
        pools_in_block = self.pool is not None and self.pool.halves
        out = conv_block(
            x,
            conv.weight,
            bias,
            gamma=self.norm.weight if self.norm else None,
            running=running,
            stride=conv.stride,
            padding=conv.padding,
            groups=conv.groups,
            activation=self.activation.activation if self.activation else "linear",
            pool=pools_in_block,
        )
        if running is not None and running.training and conv.bias is not None:
            running.mean[...] += running.momentum * conv.bias.data  # the block took the mean without it
        if self.pool is not None and not pools_in_block:
            out = self.pool(out)
        return out

    def bias(self) -> Tensor | None:
        """The one bias (F,) of the block. Where the convolution has its own before a norm, that moves behind it."""
        if self.norm is None:
            return self.conv.bias
        if self.conv.bias is None:
            return self.norm.bias
        check_channels(len(self.conv.bias), self.norm.bias)
        running = self.norm.running
        if running.training:  # the batch's mean cancels the convolution's bias, whose gradient is therefore zero
            return self.norm.bias + 0 * self.conv.bias
        return self.norm.bias + self.conv.bias * self.norm.weight / (running.var + running.eps) ** 0.5
