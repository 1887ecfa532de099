"""The base of all optimizers: flat buffers, parameter groups, clipping, and settings that live on the device."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from minidl.devices import Array, array_module, to_device
from minidl.dispatch import replaceable
from minidl.nn.module import copy_state
from minidl.optim.flat import FlatBuffer
from minidl.tensor import Tensor, unwrap

Parameters = Iterable[Tensor] | Iterable[Mapping[str, Any]]


class GroupSettings(NamedTuple):
    weight_decay: float
    lr_scale: float


class Stretch(NamedTuple):
    """Neighbouring parameters with the same settings, which one pass updates."""

    span: slice  # of the flat buffers
    settings: GroupSettings


@replaceable
def squared_norm(values: Array) -> Array:
    """The sum of the squares of a flat array."""
    return values.dot(values)


@replaceable
def clipping_factor(squared_length: Array, max_length: float) -> Array:
    """The factor () that shortens a vector to `max_length`, or 1 if it is short enough."""
    xp = array_module(squared_length)
    return xp.minimum(max_length / (xp.sqrt(squared_length) + 1e-6), 1)


class Optimizer:
    """`params` is tensors, or groups such as {"params": tensors, "weight_decay": 0, "lr_scale": 0.1}.

    Gradients add up over calls to backward until they are zeroed. With `max_grad_norm`, a step scales them down to
    that length. Nothing that changes from step to step is a Python number, so a captured step can be replayed.
    """

    def __init__(self, params: Parameters, lr: float, weight_decay: float, max_grad_norm: float | None) -> None:
        given = read_groups(params, weight_decay)
        self.parameters = [parameter for parameter in given if parameter.requires_grad]
        if not self.parameters:
            raise ValueError("an optimizer needs parameters that require a gradient")
        self.settings = [given[parameter] for parameter in self.parameters]
        self.frozen = {parameter for parameter in given if not parameter.requires_grad}

        self.buffer = FlatBuffer(self.parameters)
        self.ranges = self.buffer.ranges  # of each parameter, in `weights` and `grads`
        self.weights = self.buffer.array
        self.xp = array_module(self.weights)
        self.grads = self.xp.zeros_like(self.weights)
        self.grad_views = self.buffer.split(self.grads)
        self.reclaim_parameters()

        self.state: dict[str, Array] = {"steps": self.xp.zeros((), "int64")}
        self.max_grad_norm = max_grad_norm
        self.lr_on_device = self.xp.zeros((), self.weights.dtype)
        self.lr = lr

    @property
    def lr(self) -> float:
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        if not value >= 0:
            raise ValueError(f"the learning rate must be 0 or more, not {value}")
        self._lr = value
        self.lr_on_device.fill(value)

    def zero_grad(self) -> None:
        self.reclaim_parameters()
        self.grads.fill(0)

    def step(self, zero_grad: bool = False) -> None:
        """Updates the parameters. `zero_grad=True` also clears their gradients, in the same pass."""
        self.reclaim_parameters()
        self.follow_freezing()
        self.state["steps"] += 1
        grad_scale = self.clipping_scale()
        for span, settings in self.stretches():
            self.update(span, self.lr_on_device * settings.lr_scale, grad_scale, settings.weight_decay, zero_grad)
        for parameter in self.parameters:
            if parameter.requires_grad:
                parameter.mark_changed()

    def update(self, span: slice, lr: Array, grad_scale: Array, weight_decay: float, zero_grad: bool) -> None:
        """Applies the optimizer's rule to one span of the buffers."""
        raise NotImplementedError

    def clipping_scale(self) -> Array:
        """The factor () that brings the length of all the gradients down to `max_grad_norm`."""
        if self.max_grad_norm is None:
            return self.xp.ones((), self.weights.dtype)
        return clipping_factor(squared_norm(self.grads), self.max_grad_norm)

    def state_dict(self) -> dict[str, Array]:
        """The step count, and the rule's flat buffers. They are the arrays themselves, and not copies."""
        return dict(self.state)

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        copy_state(self.state, state)

    def reclaim_parameters(self) -> None:
        """Takes in any `.data` or `.grad` that was assigned anew, so that they are views of the buffers again."""
        for parameter, weight, grad in zip(self.parameters, self.buffer.views, self.grad_views, strict=True):
            if parameter.data is not weight:
                if array_module(parameter.data) is not self.xp:
                    raise RuntimeError("the model changed device: call .to(device) before making the optimizer")
                if parameter.shape != weight.shape:
                    raise RuntimeError(f"a parameter of shape {weight.shape} changed its shape: make a new optimizer")
                weight[...] = parameter.data
                parameter.data = weight
            if parameter.grad is not grad:
                grad[...] = 0 if parameter.grad is None else to_device(unwrap(parameter.grad), parameter.device)
                parameter.grad = grad

    def follow_freezing(self) -> None:
        """Stops updating parameters that have been frozen. One that has been unfrozen has no state to go on from."""
        if any(parameter.requires_grad for parameter in self.frozen):
            raise RuntimeError(
                "a parameter was unfrozen after this optimizer had left it out: "
                "make a new optimizer after setting requires_grad=True"
            )
        for parameter in self.parameters:
            if not parameter.requires_grad and parameter not in self.frozen:
                parameter.grad.fill(0)  # so that it counts for nothing in the clipping
                self.frozen.add(parameter)

    def stretches(self) -> list[Stretch]:
        """As few stretches as cover the parameters that are not frozen."""
        stretches: list[Stretch] = []
        for parameter, span, settings in zip(self.parameters, self.ranges, self.settings, strict=True):
            if not parameter.requires_grad:
                continue
            if stretches and stretches[-1].span.stop == span.start and stretches[-1].settings == settings:
                span = slice(stretches.pop().span.start, span.stop)
            stretches.append(Stretch(span, settings))
        return stretches


def read_groups(params: Parameters, weight_decay: float) -> dict[Tensor, GroupSettings]:
    """Each parameter with its group's settings, in the order given."""
    if isinstance(params, Tensor):
        raise TypeError("an optimizer takes a list of tensors: write [tensor]")
    given: list[Any] = list(params)
    groups: list[Any] = given if given and isinstance(given[0], Mapping) else [{"params": given}]
    found: dict[Tensor, GroupSettings] = {}
    for group in groups:
        if unknown := set(group) - {"params", "weight_decay", "lr_scale"}:
            raise ValueError(f"a parameter group takes params, weight_decay and lr_scale, not {sorted(unknown)}")
        settings = GroupSettings(group.get("weight_decay", weight_decay), group.get("lr_scale", 1.0))
        for parameter in [group["params"]] if isinstance(group["params"], Tensor) else group["params"]:
            if parameter.node is not None:
                raise ValueError(
                    "an optimizer can only train leaves, and this tensor is the result of an op: "
                    "make it with Tensor(array, requires_grad=True)"
                )
            if parameter in found:
                raise ValueError("an optimizer needs each parameter given once")
            found[parameter] = settings
    return found
