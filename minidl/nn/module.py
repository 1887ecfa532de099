"""Module: a tree of layers and the tensors that they own."""

import reprlib
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from minidl.devices import Array, device_of, to_device
from minidl.tensor import Tensor, unwrap

MAX_PROBLEMS_SHOWN = 5


class Parameter(Tensor):
    """A tensor that an optimizer trains."""

    def __init__(self, data: Array, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad)


class Module:
    """A layer or a model. It finds its tensors and modules among its attributes, also in lists, tuples and dicts."""

    training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and isinstance(value, Tensor):
            is_trainable = isinstance(value, Parameter) or (value.requires_grad and value.node is None)
            if not is_trainable:
                raise TypeError(
                    f"`{name}` is a parameter, and this tensor would not be trained: assign nn.Parameter(tensor), or "
                    "change the parameter in place inside `with minidl.no_grad():`"
                )
        super().__setattr__(name, value)

    def modules(self) -> list["Module"]:
        """This module and all those below it."""
        return [self, *(member for _, member in members(self) if isinstance(member, Module))]

    def named_tensors(self) -> dict[str, Tensor]:
        """The parameters and the other tensors, such as running statistics, by names like "layers.0.weight"."""
        return {name: member for name, member in members(self) if isinstance(member, Tensor)}

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """The tensors that can be trained, frozen ones too, each with its name."""
        tensors = self.named_tensors().items()
        return [(name, tensor) for name, tensor in tensors if isinstance(tensor, Parameter) or tensor.requires_grad]

    def parameters(self) -> list[Tensor]:
        return [parameter for _, parameter in self.named_parameters()]

    def train(self, mode: bool = True) -> Self:
        """Sets `training` here and below, which batch norm and dropout go by."""
        _, *below = self.modules()
        self.training = mode
        for module in below:
            module.training = mode
        for module in reversed(below):
            if type(module).train is not Module.train:  # it has its own say, perhaps to keep its norms frozen
                module.train(mode)
        return self

    def eval(self) -> Self:
        self.train(False)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or unfreezes all the parameters."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.fill(0)

    def to(self, device: str) -> Self:
        """Moves the tensors to "cpu" or "cuda", and drops their gradients."""
        moving = [tensor for tensor in self.named_tensors().values() if tensor.device != device]
        for tensor in moving:
            tensor.data = to_device(tensor.data, device)
            tensor.grad = None
        if moving:
            for module in self.modules():
                module.state_changed()
        return self

    def state_dict(self) -> dict[str, Array]:
        """Every tensor's array by name. They are the arrays themselves, and not copies."""
        return {name: tensor.data for name, tensor in self.named_tensors().items()}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Copies in the arrays of a `state_dict`, from any device. If anything does not fit, nothing is copied."""
        copy_state(self.state_dict(), state)
        for tensor in self.named_tensors().values():
            tensor.mark_changed()
        for module in self.modules():
            module.state_changed()

    def state_changed(self) -> None:
        """Called after `to` and `load_state_dict`, for a module that keeps something derived from its tensors."""

    def extra_repr(self) -> str:
        """The settings that `repr` shows between the brackets."""
        return ""

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in members(self, deep=False) if isinstance(child, Module)]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = "\n".join(filter(None, [self.extra_repr(), *lines]))
        return f"{type(self).__name__}(\n{textwrap.indent(body, '  ')}\n)"


class ModuleList(Module):
    """Modules in a list, with no `forward` of its own. A plain list does as well here, unlike in PyTorch."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.layers = list(modules)

    def append(self, module: Module) -> Self:
        self.layers.append(module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        self.layers.extend(modules)
        return self

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self.layers[index] = module

    def __iter__(self) -> Iterator[Module]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


def members(module: Module, deep: bool = True) -> Iterator[tuple[str, Tensor | Module]]:
    """The leaf tensors and the modules in a module, by dotted name. One that is reached twice comes once."""
    seen = {id(module)}
    waiting = list(reversed(vars(module).items()))
    while waiting:
        name, value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        inside: Iterable[tuple[Any, Any]] = ()
        if isinstance(value, Tensor) and value.node is None:  # a result that `forward` kept is no part of the state
            yield name, value
        elif isinstance(value, Module):
            yield name, value
            inside = vars(value).items() if deep else ()
        elif isinstance(value, dict):
            inside = value.items()
        elif isinstance(value, list | tuple):
            inside = enumerate(value)
        waiting += reversed([(f"{name}.{key}", member) for key, member in inside])


def copy_state(own: Mapping[str, Array], state: Mapping[str, Array]) -> None:
    """Copies `state` into the arrays of `own`, so that views and captured graphs stay valid: all of it, or nothing."""
    problems = [f"{name} is missing" for name in own if name not in state]
    problems += [f"{name} is unexpected" for name in state if name not in own]
    for name, array in own.items():
        if name in state and state[name].shape != array.shape:
            problems.append(f"{name} has shape {state[name].shape}, not {array.shape}")
    if len(problems) > MAX_PROBLEMS_SHOWN:
        problems[MAX_PROBLEMS_SHOWN:] = [f"and {len(problems) - MAX_PROBLEMS_SHOWN} more"]
    if problems:
        raise ValueError(f"the state does not fit: {'; '.join(problems)}")
    for name, array in own.items():
        array[...] = to_device(unwrap(state[name]), device_of(array))
