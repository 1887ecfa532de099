"""Checks backward against finite differences: (f(x + eps * d) - f(x - eps * d)) / (2 * eps) along directions d."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from minidl import ops
from minidl.autograd import count_leaf_uses, no_grad
from minidl.devices import is_floating, to_device
from minidl.nn.module import Module
from minidl.tensor import Tensor

MAX_ELEMENTS = 256  # inputs up to this size are checked at every element
SAMPLES = 8  # random directions, and the elements that are checked of a larger input


def gradcheck(
    function: Callable[..., Any], *inputs: Any, eps: float = 1e-6, rtol: float = 1e-5, atol: float = 1e-7
) -> bool:
    """True, or an AssertionError if the gradient of `function(*inputs)` is wrong for a tensor that requires one.

    If `function` is a module or one of its methods, the module's parameters are checked too.
    The inputs may also come as one tuple, as in PyTorch. It works in float64, and leaves the tensors as they were.
    """
    if len(inputs) == 1 and isinstance(inputs[0], tuple | list):
        inputs = tuple(inputs[0])
    tensors = {f"input {position}": x for position, x in enumerate(inputs) if isinstance(x, Tensor)}
    module = get_module(function)
    if module is not None:
        tensors |= {f"parameter {name}": x for name, x in module.named_parameters() if x not in set(tensors.values())}
    checked = {description: x for description, x in tensors.items() if x.requires_grad}
    if not checked:
        raise ValueError("gradcheck needs at least one tensor with requires_grad=True")

    def evaluate() -> Tensor:
        with buffers_restored(function):
            return as_one_tensor(function(*inputs))

    def evaluate_moved(x: Tensor, step: np.ndarray) -> np.ndarray:
        original = x.data
        x.data = to_device(x.numpy() + step, x.device)
        with no_grad():
            output = evaluate().numpy().copy()
        x.data = original
        return output

    generator = np.random.default_rng(0)
    with as_float64_leaves({x for x in tensors.values() if is_floating(x.data)}):
        output = evaluate()
        with no_grad():
            require_same_output(evaluate(), output)
        # Random weights on the outputs: under a plain sum, a softmax or a norm has no gradient whatever it does.
        weights = generator.standard_normal(output.shape)
        rounding = 8 * np.finfo(np.float64).eps * np.linalg.norm(output.numpy() * weights) / eps
        grads = gradients(output, weights, checked.values())

        for description, x in checked.items():
            for name, direction in directions(x.shape, generator):
                change = evaluate_moved(x, eps * direction) - evaluate_moved(x, -eps * direction)
                numeric = (change * weights).sum() / (2 * eps)
                analytic = (grads[x] * direction).sum()
                if not (np.isfinite(numeric) and abs(analytic - numeric) <= atol + rounding + rtol * abs(numeric)):
                    raise AssertionError(
                        f"wrong gradient for {description} (shape {x.shape}) along {name}: "
                        f"backward gives {analytic:.9g}, finite differences give {numeric:.9g}"
                    )
    return True


def get_module(function: Callable[..., Any]) -> Module | None:
    """The module that `function` is, or is a method of."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, Module) else None


def require_same_output(again: Tensor, output: Tensor) -> None:
    """Raises if two calls gave different outputs, which finite differences would take for a wrong gradient."""
    if not np.allclose(again.numpy(), output.numpy(), equal_nan=True):
        raise ValueError(
            "the function gives another output each time, as dropout does: pass gradcheck the module itself, or call "
            "its eval() first"
        )


def directions(shape: tuple[int, ...], generator: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Named unit vectors: single elements, which say where a fault is, then random ones, which cover them all."""
    size = math.prod(shape)
    for flat_index in generator.permutation(size)[: size if size <= MAX_ELEMENTS else SAMPLES]:
        element = tuple(int(index) for index in np.unravel_index(flat_index, shape))
        direction = np.zeros(shape)
        direction[element] = 1
        yield f"element {element}", direction
    for number in range(SAMPLES):
        direction = generator.standard_normal(shape)
        yield f"random direction {number}", direction / np.linalg.norm(direction)


def gradients(output: Tensor, output_grad: np.ndarray, wanted: Iterable[Tensor]) -> dict[Tensor, np.ndarray]:
    """What backward gives each wanted leaf. Every `.grad`, also of a weight that is not checked, stays as it was."""
    wanted = list(wanted)
    others = [] if output.node is None else list(count_leaf_uses(output.node))
    grads_before = {leaf: leaf.grad for leaf in wanted + others}
    try:
        for leaf in grads_before:
            leaf.grad = None
        if output.requires_grad:
            output.backward(output_grad)
        return {x: np.zeros(x.shape) if x.grad is None else to_device(x.grad, "cpu") for x in wanted}
    finally:
        for leaf, grad in grads_before.items():
            leaf.grad = grad


def as_one_tensor(result: Tensor | Iterable[Tensor]) -> Tensor:
    """A function's output, or its several outputs end to end, once it is known to be precise enough to check."""
    outputs = [result] if isinstance(result, Tensor) else list(result)
    for output in outputs:
        if output.requires_grad and output.dtype != np.float64:
            raise ValueError(
                f"the function gives {output.dtype}, which is too coarse for finite differences: pass gradcheck "
                "every float tensor that the function starts from, so that it can make them float64"
            )
    return ops.concat([output.flatten() for output in outputs])


@contextmanager
def as_float64_leaves(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Changes the tensors themselves for a while, so a function that reaches them through a module sees it too."""
    originals = [(x, x.data, x.node) for x in tensors]
    try:
        for x, data, _ in originals:
            x.data = data.astype(np.float64)
            x.node = None
        yield
    finally:
        for x, data, node in originals:
            x.data = data
            x.node = node


@contextmanager
def buffers_restored(function: Callable[..., Any]) -> Iterator[None]:
    """If the function is a module, undoes what a call does to its running statistics and its dropout's counter."""
    buffers: set[Tensor] = set()
    module = get_module(function)
    if module is not None:
        buffers = set(module.named_tensors().values()) - set(module.parameters())
    originals = {buffer: buffer.data for buffer in buffers}
    try:
        for buffer in buffers:
            buffer.data = buffer.data.copy()
        yield
    finally:
        for buffer, data in originals.items():
            buffer.data = data
