"""Sequential runs layers one after another."""

from typing import Any

from minidl.dispatch import replaceable
from minidl.nn.module import Module, ModuleList
from minidl.tensor import Tensor


class Sequential(ModuleList):
    def __init__(self, *layers: Module) -> None:
        super().__init__(layers)

    def __setattr__(self, name: str, value: Any) -> None:
        has_own_forward = type(self).forward is not Sequential.forward
        if isinstance(value, Module) and not has_own_forward and name != "forward" and value not in self.modules():
            raise TypeError(f"a Sequential would never run `{name}`: pass it to the constructor, or to `append`")
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        return run_layers(x, self.layers)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]


@replaceable
def run_layers(x: Tensor, layers: list[Module]) -> Tensor:
    """The output of the last layer, where each takes that of the one before it."""
    for layer in layers:
        x = layer(x)
    return x
