"""The engine: the graph that a forward pass leaves behind, and the walk back through it that applies the chain rule."""

from __future__ import annotations

import heapq
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minidl.devices import Array, array_module

Leaf: TypeAlias = Any  # a Tensor that no Function made, such as a weight. It collects its gradient in `.grad`.

_grad_enabled = ContextVar("grad_enabled", default=True)
_clock = itertools.count()


@contextmanager
def no_grad() -> Iterator[None]:
    """Inside it nothing is recorded, so results have no gradient and keep no memory alive."""
    token = _grad_enabled.set(False)
    try:
        yield
    finally:
        _grad_enabled.reset(token)


def is_grad_enabled() -> bool:
    """False inside `with no_grad():`."""
    return _grad_enabled.get()


class Edge(NamedTuple):
    """Where one argument's gradient goes.

    It leads to the Node that made the argument, and not to the argument. So an array lives only as long as the
    program, or a Function that saved it, refers to it.
    """

    target: Node | Leaf
    shape: tuple[int, ...]
    dtype: np.dtype


class Node:
    """One call of a Function in the graph. It has an Edge for each argument that needs a gradient, and else None."""

    def __init__(self, function: Any, edges: Sequence[Edge | None], storages: Sequence[Storage]) -> None:
        self.function = function
        self.edges = edges
        self.made_at = next(_clock)
        self.grad: Array = None  # during backward, the sum of what the users of its result have sent so far
        self.saved_versions = [(storage, storage.version) for storage in storages]
        self.freed = False

    def __lt__(self, other: Node) -> bool:
        """The heap in `backward` gives its least Node first, which is to be the newest."""
        return self.made_at > other.made_at

    def pass_back(self) -> None:
        """Turns the gradient of the result into those of the arguments, and sends them along the edges."""
        self.check_saved_arrays()
        input_grads = type(self.function).backward(self.function, self.grad)
        if not isinstance(input_grads, tuple | list):
            input_grads = [input_grads]
        for edge, input_grad in zip(self.edges, input_grads, strict=False):
            if edge is not None and input_grad is not None:
                input_grad = self.function.fit_to_input(input_grad, edge.shape)
                add_grad(edge.target, input_grad.astype(edge.dtype, copy=False))

    def check_saved_arrays(self) -> None:
        if self.freed:
            raise RuntimeError("backward() has already freed this graph: run the forward pass again")
        if any(storage.version != version for storage, version in self.saved_versions):
            raise RuntimeError(
                f"a tensor of {type(self.function).__name__} was changed in place after the forward pass, so its "
                "gradient would be wrong: call backward() before optimizer.step() or load_state_dict(), and write "
                "`x = x + y` for `x += y`"
            )

    def free(self) -> None:
        """Drops the arrays that the Function saved, so that memory falls as backward goes."""
        vars(self.function).clear()
        self.edges = []
        self.grad = None
        self.freed = True


def add_grad(target: Node | Leaf, grad: Array) -> None:
    """A value that was used several times gets the sum of their gradients."""
    if isinstance(target, Node):
        # Not in place, because the same array may have been sent along other edges too.
        target.grad = grad if target.grad is None else target.grad + grad
    elif target.grad is None:
        target.grad = array_module(grad).array(grad, order="C")  # a leaf gets a copy of its own
    else:
        target.grad += grad


def backward(root: Node, grad: Array, after_node: Callable[[Node], None] | None = None) -> None:
    """Sends `grad` from the root to the leaves, and frees the graph. `after_node` hears of each Node that has run.

    A Node must wait for all the users of its result. They were made after it, so the newest Node is always ready.
    """
    root.grad = grad
    waiting = [root]
    reached = {root}
    try:
        while waiting:
            node = heapq.heappop(waiting)
            if node.grad is not None:
                node.pass_back()
            for edge in node.edges:
                if edge is not None and isinstance(edge.target, Node) and edge.target not in reached:
                    reached.add(edge.target)
                    heapq.heappush(waiting, edge.target)
            if after_node is not None:
                after_node(node)
            node.free()
    finally:
        for node in reached:  # after an error, these sums must not leak into another call
            node.grad = None


# That is the whole engine. What follows guards it against changes in place, and serves data-parallel training.


class Storage:
    """Stands for the memory of a tensor and its views, and counts how often it was changed in place."""

    def __init__(self) -> None:
        self.version = 0
        self.observers: set[Callable[[], None]] = set()  # each is called once, at the next change
        self.views: weakref.WeakValueDictionary[int, Any] | None = None  # the live tensors by id, once there are two

    def mark_changed(self) -> None:
        self.version += 1
        while self.observers:
            self.observers.pop()()

    def add_view(self, original: Any, view: Any) -> None:
        if self.views is None:
            self.views = weakref.WeakValueDictionary({id(original): original})
        self.views[id(view)] = view

    @property
    def is_shared(self) -> bool:
        return self.views is not None and len(self.views) > 1

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy of a tensor has memory of its own."""
        return Storage, ()


def count_leaf_uses(root: Node) -> Counter[Leaf]:
    """For each leaf that the root depends on, how many edges lead to it."""
    uses: Counter[Leaf] = Counter()
    waiting = [root]
    reached = {root}
    while waiting:
        for edge in filter(None, waiting.pop().edges):
            if not isinstance(edge.target, Node):
                uses[edge.target] += 1
            elif edge.target not in reached:
                reached.add(edge.target)
                waiting.append(edge.target)
    return uses


def leaf_watcher(root: Node, on_leaf_done: Callable[[Leaf], None]) -> Callable[[Node], None]:
    """An `after_node` for `backward` that calls `on_leaf_done(leaf)` as soon as the leaf's gradient is complete."""
    uses_left = count_leaf_uses(root)

    def after_node(node: Node) -> None:
        for edge in filter(None, node.edges):
            if not isinstance(edge.target, Node):
                uses_left[edge.target] -= 1
                if uses_left[edge.target] == 0:
                    on_leaf_done(edge.target)

    return after_node
