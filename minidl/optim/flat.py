"""Many tensors as views of one buffer, so that an update is a single pass."""

import math
from collections.abc import Sequence

from minidl.devices import Array, array_module
from minidl.ops.window import ceil_div
from minidl.tensor import Tensor

ALIGNMENT = 8  # each tensor starts at a multiple of this many values, because kernels read several at a time


class FlatBuffer:
    """Moves the tensors' values into `array`, and makes each tensor's `.data` a view of its own range of that."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        kinds = {f"{tensor.dtype} on {tensor.device}" for tensor in tensors}
        if len(kinds) > 1:
            raise ValueError(f"parameters must have one dtype and device, but these are {' and '.join(sorted(kinds))}")
        self.tensors = list(tensors)
        self.ranges: list[slice] = []
        size = 0
        for tensor in tensors:
            start = size
            size += ceil_div(tensor.data.size, ALIGNMENT) * ALIGNMENT
            self.ranges.append(slice(start, size))

        self.array = array_module(tensors[0].data).zeros(size, tensors[0].dtype)
        self.views = self.split(self.array)
        for tensor, view in zip(tensors, self.views, strict=True):
            view[...] = tensor.data
            tensor.data = view

    def split(self, array: Array) -> list[Array]:
        """A view in each tensor's shape, of an array that is laid out like the buffer."""
        pairs = zip(self.tensors, self.ranges, strict=True)
        return [array[span][: math.prod(tensor.shape)].reshape(tensor.shape) for tensor, span in pairs]

    def holds_its_tensors(self) -> bool:
        """False once a tensor has been given another array, for example by another optimizer."""
        return all(tensor.data is view for tensor, view in zip(self.tensors, self.views, strict=True))
