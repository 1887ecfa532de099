"""An exponential moving average (EMA) of a model's weights, which usually predicts better than the last step's."""

import copy
from typing import Any, Generic, NamedTuple, TypeVar

from minidl.chunks import in_chunks
from minidl.devices import Array, array_module, device_of, is_floating, to_device
from minidl.dispatch import replaceable
from minidl.nn.module import Module, Parameter
from minidl.optim.flat import FlatBuffer
from minidl.optim.optimizer import Optimizer
from minidl.tensor import Tensor

Model = TypeVar("Model", bound=Module)


@replaceable
@in_chunks(2)
def move_toward(average: Array, value: Array, rate: Array) -> None:
    """One update of the average, in place. The rate is 1 - decay."""
    average += rate * (value - average)


@replaceable
def averaging_rate(steps: Array, optimizer_steps: Array, decay: float, dtype: Any) -> tuple[Array, Array]:
    """The count () of updates with the next one, and that update's rate ()."""
    xp = array_module(steps)
    # A resumed run loads the optimizer's count. If another optimizer has taken over, that count stands still.
    steps = xp.maximum(steps + 1, optimizer_steps)
    return steps, xp.maximum(9 / (steps + 9), 1 - decay).astype(dtype)


class BufferPair(NamedTuple):
    """Some of the model's tensors and their averages, laid out alike, so that one pass updates them all."""

    live: FlatBuffer
    average: FlatBuffer


class EMA(Generic[Model]):
    """`model` is the averaged copy. Call `update` after each of the optimizer's steps.

    After t steps the decay is min(decay, t / (t + 9)), so a short run is not held back by its first weights.
    """

    def __init__(self, model: Model, optimizer: Optimizer, decay: float = 0.9995) -> None:
        tensors = list(model.named_tensors().values())
        buffers = live_buffers(tensors, optimizer)
        packed = {tensor for buffer in buffers for tensor in buffer.tensors}
        parameters = set(model.parameters())

        copies: dict[Tensor, Tensor] = {}
        for tensor in tensors:
            # Packing will copy the others. A copy before that would be the peak of a large model's memory.
            data = tensor.data if tensor in packed else tensor.data.copy()
            copies[tensor] = Parameter(data, requires_grad=False) if tensor in parameters else Tensor(data)
        self.pairs = [BufferPair(live, FlatBuffer([copies[tensor] for tensor in live.tensors])) for live in buffers]
        self.averages = {tensor: copies[tensor] for tensor in tensors if is_floating(tensor.data)}
        self.model = copy.deepcopy(model, memo={id(tensor): copies[tensor] for tensor in tensors}).eval()

        self.decay = decay
        self.dtype = optimizer.weights.dtype
        self.optimizer_steps = optimizer.state["steps"]
        self.steps = self.optimizer_steps.copy()

    def update(self) -> None:
        """Moves every average toward the model's present values."""
        steps, rate = averaging_rate(self.steps, self.optimizer_steps, self.decay, self.dtype)
        self.steps[...] = steps

        done: set[Tensor] = set()
        for live, average in self.pairs:
            if live.holds_its_tensors() and average.holds_its_tensors():
                move_toward(average.array, live.array, rate.astype(live.array.dtype, copy=False))
                done.update(live.tensors)
        for tensor, average_tensor in self.averages.items():
            if tensor not in done:  # the kernels take only whole buffers
                device = device_of(average_tensor.data)
                own_rate = to_device(rate, device).astype(tensor.dtype)
                move_toward.reference(average_tensor.data, to_device(tensor.data, device), own_rate)
            average_tensor.mark_changed()


def live_buffers(tensors: list[Tensor], optimizer: Optimizer) -> list[FlatBuffer]:
    """Buffers for as many of a model's tensors as can have one: the optimizer's, and a new one for the statistics."""
    buffers = [optimizer.buffer] if set(optimizer.parameters) <= set(tensors) else []
    trained = set(optimizer.parameters)
    others = [tensor for tensor in tensors if tensor not in trained and tensor.dtype == "float32"]
    # A view may be part of the buffer of another optimizer or average, and must stay there.
    if unclaimed := [tensor for tensor in others if tensor.data.base is None]:
        buffers.append(FlatBuffer(unclaimed))
    return buffers
