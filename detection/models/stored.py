"""Layers as JSON, for checkpoints. A file gives only a kind's name and plain values: it can't name code to import."""

import dataclasses
import math
import reprlib
import types
import typing
from typing import Any, TypeVar

from detection.models.layers import KINDS, Layer

Record = TypeVar("Record")


def layer_to_json(layer: Layer) -> dict[str, Any]:
    return {"type": type(layer).__name__, **dataclasses.asdict(layer)}


def layer_from_json(content: dict[str, Any]) -> Layer:
    values = dict(content)
    name = values.pop("type")
    if name not in KINDS:
        raise ValueError(
            f"it has a layer of the kind {reprlib.repr(name)}, which is not built in: "
            "load it from Python, after importing the module that defines that class"
        )
    return record_from_json(KINDS[name], values)


def record_from_json(kind: type[Record], content: dict[str, Any]) -> Record:
    """An instance of the dataclass, once each value has been checked against its field's annotation."""
    values = {name: with_tuples(value) for name, value in content.items()}
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if field.name in values and not is_a(values[field.name], field.type):
            raise ValueError(f"{kind.__name__} can't have {field.name}={reprlib.repr(values[field.name])}")
    return kind(**values)


def with_tuples(value: Any) -> Any:
    """The value with each list as a tuple, which JSON lacks."""
    return tuple(map(with_tuples, value)) if isinstance(value, list | tuple) else value


def is_a(value: Any, annotation: Any) -> bool:
    """Whether the value fits. An annotation of a sort that no built-in layer uses takes anything."""
    origin = typing.get_origin(annotation)
    parts = typing.get_args(annotation)
    if origin is types.UnionType:
        return any(is_a(value, part) for part in parts)
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        if parts[-1] is Ellipsis:
            return all(is_a(item, parts[0]) for item in value)
        return len(value) == len(parts) and all(map(is_a, value, parts))
    if annotation is float:
        return isinstance(value, int | float) and math.isfinite(value)
    if annotation is bool:
        return value in (False, True)
    if annotation in (int, str, types.NoneType) or origin is dict:
        return isinstance(value, origin or annotation)
    return True
