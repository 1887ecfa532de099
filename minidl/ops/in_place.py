"""`x += y` and `x[key] = y`. As in PyTorch, they change x itself, so that every name for it sees the new values."""

from collections.abc import Callable
from typing import Any, TypeVar

from minidl.devices import is_floating
from minidl.tensor import Operand, Tensor, needs_grad, unwrap

AnyTensor = TypeVar("AnyTensor", bound=Tensor)


def update(x: AnyTensor, other: Operand, operation: Callable[[Tensor, Operand], Tensor]) -> AnyTensor:
    """x, after it has taken the values of `operation(x, other)`."""
    if needs_grad(x) and x.node is None:
        raise RuntimeError(
            "a leaf that needs a gradient can't be changed in place: update it inside `with minidl.no_grad():`"
        )
    result = operation(x, other)
    if result.shape != x.shape or (is_floating(result.data) and not is_floating(x.data)):
        raise ValueError(
            f"a result of {result.dtype} {result.shape} does not fit in place of {x.dtype} {x.shape}: "
            "write `x = x + y` for `x += y`"
        )
    if not result.requires_grad:
        x.data[...] = result.data
        x.mark_changed()
        return x

    # The graph may have saved the old values, so they stay as they are, and x becomes the result.
    if x.storage.is_shared:
        raise RuntimeError("this tensor shares its memory with another, which would not follow: write `x = x + y`")
    result = result.astype(x.dtype)
    x.data = result.data
    x.storage = result.storage
    x.node = result.node
    x.requires_grad = True
    return x


def assign(x: Tensor, key: Any, value: Operand) -> None:
    """Sets x[key], where no gradient is involved."""
    if needs_grad(x) or needs_grad(value):
        raise RuntimeError(
            "an assignment to part of a tensor has no gradient: build the result with ops.where or ops.concat, "
            "or assign inside `with minidl.no_grad():`"
        )
    parts = key if isinstance(key, tuple) else (key,)
    x.data[tuple(unwrap(part) for part in parts)] = unwrap(value)
    x.mark_changed()
