"""Trees: lists, tuples and dicts inside each other, as arguments and results often are."""

from collections.abc import Callable
from typing import Any


def map_leaves(convert: Callable[[Any], Any], tree: Any) -> Any:
    """The same lists, tuples and dicts, with everything else in them converted."""
    if type(tree) is dict:
        return {name: map_leaves(convert, item) for name, item in tree.items()}
    if type(tree) in (list, tuple) or hasattr(type(tree), "_make"):
        make = getattr(tree, "_make", type(tree))  # a NamedTuple stays one
        return make(map_leaves(convert, item) for item in tree)
    return convert(tree)


def list_leaves(tree: Any) -> list[Any]:
    """Everything in the lists, tuples and dicts, in the order that `map_leaves` visits it."""
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves
