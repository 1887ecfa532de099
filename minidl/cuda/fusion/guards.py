"""Guards: the Python state that a traced function can read. Its trace is valid for as long as none of that changes.

The state is found by a walk from the function and its arguments. A name in any function on the walk may be a global,
or an attribute of any object on the walk, so each such lookup is guarded, and its value joins the walk. A value whose
behaviour can't be guarded, such as a random generator or an array on the GPU, means that the trace is never reused.
"""

import builtins
import enum
import functools
import opcode
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from minidl.dispatch import replaceable

SINGLETONS = (types.NoneType, types.EllipsisType, types.NotImplementedType)
SCALARS = (*SINGLETONS, int, float, str, bytes, range, np.generic, np.dtype, enum.Enum)
# Their results depend on their arguments alone.
PURE_MODULES = {"builtins", "math", "_operator", "_functools", "itertools", "numpy", "numpy._core._multiarray_umath"}
IMPURE_NAMES = set("print open input fromfile eval exec __import__ getattr hasattr setattr vars dir globals".split())
PURE_MINIDL_MODULES = ("ops", "tensor", "autograd", "devices", "dispatch", "chunks", "precision", "cuda.fusion")
# Python and the engine call these without the function naming them.
IMPLICIT_NAMES = {"forward", "backward", "fit_to_input"}
CLASS_METADATA = {"__dict__", "__weakref__", "__new__", "__repr__", "__replace__", "__hash__", "__annotate_func__"}
IMMUTABLE_TYPE = 1 << 8  # the flag in `__flags__` of a class that is written in C
MAX_GUARDED_ITEMS = 4096  # of a container or a NumPy array; comparing more would cost as much as tracing
MISSING = object()


class UnguardableError(Exception):
    """The function can reach a value that may change unnoticed. The message names it."""


class Guards:
    """A snapshot of all that `roots` can reach. Raises UnguardableError if some of it can't be compared later."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.snapshots: list[tuple[Callable[[], Iterable[Any]], list[Any]]] = []  # a reader, and what it returned
        self.arrays: list[tuple[np.ndarray, np.ndarray]] = []  # an array, and a copy of it
        self.visited: dict[int, Any] = {}
        self.attribute_names = set(IMPLICIT_NAMES)
        self.namespaces: list[Mapping[str, Any]] = []  # of the modules, classes and instances on the walk

        self.visit_all(roots)
        visited_count = 0
        while visited_count < len(self.visited):  # new functions bring new names, which may find more functions
            visited_count = len(self.visited)
            for namespace in list(self.namespaces):
                self.visit_all([namespace[name] for name in self.attribute_names & namespace.keys()])
        for namespace in self.namespaces:
            self.guard_names(namespace, self.attribute_names)

    def is_unchanged(self) -> bool:
        """Whether each guarded lookup still returns the same object, and each array has the same values."""
        for read, expected in self.snapshots:
            actual = list(read())
            if len(actual) != len(expected) or not all(map(operator.is_, actual, expected)):
                return False
        return all(array.shape == copy.shape and array.tobytes() == copy.tobytes() for array, copy in self.arrays)

    def guard(self, read: Callable[[], Iterable[Any]]) -> None:
        """Records the objects that `read` returns now, and walks on to them."""
        values = list(read())
        if len(values) > MAX_GUARDED_ITEMS:
            raise UnguardableError(f"a container of {len(values)} items")
        self.snapshots.append((read, values))
        self.visit_all(values)

    def guard_names(self, namespace: Mapping[str, Any], names: set[str]) -> None:
        """Guards the value of each name, or its absence."""
        missing = [MISSING] * len(names)
        self.guard(functools.partial(map, namespace.get, list(names), missing))

    def visit_all(self, values: Iterable[Any]) -> None:
        for value in values:
            if value is not MISSING and not isinstance(value, SCALARS) and id(value) not in self.visited:
                self.visited[id(value)] = value
                self.visit(value)

    def visit(self, value: Any) -> None:
        """Guards the parts of a value that can change, and walks on to whatever it refers to."""
        match value:
            case types.FunctionType():
                self.visit_function(value)
            case type():
                self.visit_class(value)
            case types.ModuleType():
                self.namespaces.append(vars(value))
            case np.ndarray() if value.size <= MAX_GUARDED_ITEMS and not value.dtype.hasobject:
                self.arrays.append((value, value.copy()))
            case tuple() | list() | set() | frozenset() | dict():
                self.guard(lambda: [*value, *value.values()] if isinstance(value, dict) else value)
                self.visit_attributes(value)
            case slice():
                self.visit_all([value.start, value.stop, value.step])
            case replaceable():  # a trace runs the definition
                self.visit_all([value.reference])
            case types.MethodType():
                self.visit_all([value.__func__, value.__self__])
            case staticmethod() | classmethod():
                self.visit_all([value.__func__])
            case property():
                self.visit_all([value.fget])
            case functools.partial():
                self.visit_all([value.func, value.args, value.keywords])
            case _ if is_pure_extension(value):
                pass
            case _ if has_python_state(value):
                self.visit_attributes(value)
            case _:
                raise UnguardableError(getattr(value, "__name__", f"a {type(value).__name__}"))

    def visit_function(self, function: types.FunctionType) -> None:
        if is_pure_library(function.__globals__.get("__name__", "")):
            self.visit_all([getattr(function, "__wrapped__", None)])  # a decorator, such as `fuse`
            return
        names = set(iterate_names(function.__code__))
        self.attribute_names |= names
        self.namespaces.append(vars(function))
        self.guard_names(function.__globals__, names)
        self.visit_all([vars(builtins).get(name) for name in names - function.__globals__.keys()])
        self.guard(lambda: [function.__code__, function.__defaults__, function.__kwdefaults__])
        self.guard(lambda: map(read_cell, function.__closure__ or ()))

    def visit_class(self, cls: type) -> None:
        if is_pure_library(cls.__module__):
            return
        if cls.__flags__ & IMMUTABLE_TYPE:
            if cls.__module__ not in PURE_MODULES:
                raise UnguardableError(f"the class {cls.__module__}.{cls.__name__}")
            return
        special_methods = {name for name, item in vars(cls).items() if name.startswith("__") and callable(item)}
        self.guard_names(vars(cls), special_methods - CLASS_METADATA)
        self.namespaces.append(vars(cls))
        self.visit_all(base for base in cls.__bases__ if base.__module__ not in ("typing", "abc"))

    def visit_attributes(self, instance: Any) -> None:
        self.guard(lambda: [type(instance)])
        if hasattr(instance, "__dict__"):
            self.namespaces.append(vars(instance))


def iterate_names(code: types.CodeType) -> Iterator[str]:
    """Yields the globals and attributes that the code names, and those of the functions defined inside it."""
    if "IMPORT_NAME" in get_operation_names(code):
        raise UnguardableError(f"an import inside {code.co_name}")
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iterate_names(constant)


def get_operation_names(code: types.CodeType) -> set[str]:
    """The names of the code's instructions. Each is two bytes, of which the first is the operation."""
    return {opcode.opname[operation] for operation in code.co_code[::2]}


def read_cell(cell: types.CellType) -> Any:
    """The value of a closure's variable, or MISSING before it is assigned."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def is_pure_library(module_name: str) -> bool:
    """Whether the module's Python code is taken as constant and pure, so that the walk stops there."""
    return module_name.startswith(("numpy._core.", *(f"minidl.{name}" for name in PURE_MINIDL_MODULES)))


def is_pure_extension(value: Any) -> bool:
    """Whether the value is code with no state of its own: a ufunc, a pure function in C, or a NamedTuple's field."""
    if isinstance(value, np.ufunc | types.CodeType) or type(value).__name__ == "_tuplegetter":
        return True
    is_function = isinstance(value, types.BuiltinFunctionType | type(np.sum))
    return is_function and value.__module__ in PURE_MODULES and value.__name__ not in IMPURE_NAMES


def has_python_state(instance: Any) -> bool:
    """Whether all the instance's state is in its `__dict__`, and only code on the walk reads it."""
    *classes, _object = type(instance).__mro__
    if any(cls.__flags__ & IMMUTABLE_TYPE or vars(cls).get("__slots__") for cls in classes):
        return False
    return not any(is_pure_library(cls.__module__) for cls in classes)
