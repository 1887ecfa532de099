"""Dropout. Its mask is a hash of a counter on the device, so a replayed graph and a resumed run draw the right one."""

import numpy as np

from minidl import random
from minidl.devices import Array, array_module, require_floating, sum_dtype, to_device
from minidl.tensor import Function, Tensor


def draw_bits(counter: Array, count: int) -> Array:
    """The next outputs (count,) of the SplitMix64 generator, whose state is the uint64 `counter` (1,)."""
    steps = array_module(counter).arange(1, count + 1, dtype=np.uint64)
    bits = counter + steps * np.uint64(0x9E3779B97F4A7C15)
    counter[...] = bits[-1:]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


class Dropout(Function):
    def forward(self, x: Array, p: float, counter: Array) -> Array:
        require_floating(x, "dropout")
        kept = draw_bits(counter, x.size) >= np.uint64(int(p * 2**64))
        self.mask = kept.reshape(x.shape).astype(sum_dtype(x)) / (1 - p)  # scaled, so that the mean stays the same
        return (x * self.mask).astype(x.dtype, copy=False)

    def backward(self, grad: Array) -> Array:
        return grad * self.mask


def dropout(x: Tensor, p: float = 0.5, training: bool = True, counter: Tensor | None = None) -> Tensor:
    """In training, x with each value zeroed with probability p, and the others divided by 1 - p."""
    if not 0 <= p < 1:
        raise ValueError(f"dropout's probability must be at least 0 and below 1, not {p}")
    if not training or p == 0:
        return x
    state = to_device(random.new_counter(), x.device) if counter is None else counter.data
    return Dropout.apply(x, p, state)
