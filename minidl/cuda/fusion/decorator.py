"""`fuse`: runs a function through its Trace, and joins that to the autograd graph as one Node.

Tracing takes far longer than launching, so a trace is reused while the arguments' layouts and its Guards are unchanged.
"""

import contextvars
import functools
import re
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from minidl import dispatch
from minidl.autograd import is_grad_enabled
from minidl.cuda.fusion.guards import SCALARS, Guards, UnguardableError
from minidl.cuda.fusion.stages import Memory
from minidl.cuda.fusion.trace import NOTHING, InnerCall, Program, Trace, describe_layout, list_tensors
from minidl.devices import Array, on_gpu
from minidl.dispatch import FastPath
from minidl.tensor import Function, Tensor, needs_grad, unwrap
from minidl.trees import list_leaves, map_leaves

MAX_CACHED_TRACES = 64  # of one function: multi-scale training has one for each size and count of objects


class GuardedTrace(NamedTuple):
    trace: Trace
    guards: Guards | None  # None if the trace serves only the call that made it

    def is_current(self) -> bool:
        return self.guards is not None and self.guards.is_unchanged()


class Fusion:
    """One function, with its traces, and the types of argument on which tracing it has failed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = re.sub(r"\W", "", getattr(function, "__name__", ""), flags=re.ASCII)
        self.traces: dict[Hashable, GuardedTrace] = {}
        self.untraceable: set[tuple[Any, ...]] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = (args, kwargs)
        if not dispatch.fast_paths_enabled() or not list_gpu_arrays(arguments):
            return self.function(*args, **kwargs)
        if self.untraceable and describe_types(arguments) in self.untraceable:
            return self.function(*args, **kwargs)
        try:
            guarded = self.get_trace(arguments)
        except Exception as error:  # if the fault is the function's own, it now raises it again
            reason = str(error)
        else:
            return self.run_forward(guarded, arguments)
        result = self.function(*args, **kwargs)
        self.mark_untraceable(arguments, reason)
        return result

    def get_trace(self, arguments: Any) -> GuardedTrace:
        """The cached trace for such arguments if it is current, and else a new one."""
        key = (is_grad_enabled(), describe_tree(arguments))
        guarded = self.traces.get(key)
        if guarded is not None and guarded.is_current():
            return guarded
        # The snapshot comes first, so that a function which changes its own state invalidates its trace.
        guards = self.make_guards(arguments)
        trace = Trace(self.function, arguments, self.name)
        guarded = GuardedTrace(trace, guards if trace.forward.is_reusable else None)
        if guarded.guards is not None:
            if len(self.traces) >= MAX_CACHED_TRACES:
                self.traces = {}
            self.traces[key] = guarded
        return guarded

    def make_guards(self, arguments: Any) -> Guards | None:
        # A NamedTuple's class is reached through its instance, which is not a leaf.
        roots = [self.function, *list_container_types(arguments)]
        roots += [leaf for leaf in list_leaves(arguments) if not on_gpu(unwrap(leaf))]
        try:
            return Guards(roots)
        except UnguardableError as error:
            if dispatch.DEBUG:
                print(f"{self.name} is traced on every call: it can reach {error}", file=sys.stderr)
            return None

    def run_forward(self, guarded: GuardedTrace, arguments: Any) -> Any:
        """The function's result, joined to the graph of the arguments."""
        trace = guarded.trace
        memory: Memory = {}
        arrays = iter(trace.forward.run(list_gpu_arrays(arguments), memory))
        output_grads: list[Array | None] = [None] * trace.differentiable_count
        link = FusedCall.apply(Call(self, guarded, arguments, memory, output_grads), *list_tensors(arguments))
        positions = iter(range(trace.differentiable_count))

        def wrap_array(value: Any) -> Any:
            array = next(arrays)
            if needs_grad(value):
                return FusedOutput.apply(link, array, output_grads, next(positions))
            return Tensor(array) if isinstance(value, Tensor) else array

        return map_leaves(wrap_array, trace.result)

    def mark_untraceable(self, arguments: Any, reason: str) -> None:
        """Records that calls with such arguments are to run as they are written."""
        self.untraceable.add(describe_types(arguments))
        if dispatch.DEBUG:
            print(f"{self.name} is not fused: {reason}", file=sys.stderr)


class Call(NamedTuple):
    """One forward pass, with all that its backward pass needs."""

    fusion: Fusion
    guarded: GuardedTrace
    arguments: Any
    memory: Memory
    output_grads: list[Array | None]

    def compute_input_grads(self) -> list[Array | None]:
        """The gradient of each tensor among the arguments. If backward has no trace, forward runs again unfused."""
        try:
            program = self.get_backward_program()
        except Exception as error:
            self.fusion.mark_untraceable(self.arguments, str(error))
            program = None
        if program is not None:
            return program.run([grad for grad in self.output_grads if grad is not None], self.memory)

        self.fusion.traces = {}  # the next call traces again, for its own gradients
        if self.guarded.guards is not None and not self.guarded.is_current():
            raise RuntimeError(f"a value that {self.fusion.name} reads has changed: call backward() before changing it")
        unfused = InnerCall(self.fusion.function, self.arguments, lambda array: array)
        return unfused.compute_input_grads(self.output_grads)

    def get_backward_program(self) -> Program | None:
        trace = self.guarded.trace
        key = tuple(map(describe_layout, self.output_grads))
        if key in trace.backward_programs:
            return trace.backward_programs[key]
        program = trace.trace_backward(self.output_grads)
        if program is not None and program.is_reusable and self.guarded.is_current():
            trace.backward_programs[key] = program
        else:
            self.fusion.traces = {}  # later calls would find neither a program nor a graph to trace
        return program


class FusedCall(Function):
    """The whole call as one Node. A Function has one result, so each output is a FusedOutput that hangs on this."""

    def forward(self, call: Call, *inputs: Array) -> Array:
        self.call = call
        self.context = contextvars.copy_context()  # backward may be called under no_grad
        return NOTHING

    def backward(self, grad: Array) -> list[Array | None]:
        return [None, *self.context.run(self.call.compute_input_grads)]


class FusedOutput(Function):
    """One output. It is newer than the FusedCall, so backward comes here first, and leaves the gradient for it."""

    def forward(self, link: Array, array: Array, output_grads: list[Array | None], position: int) -> Array:
        self.output_grads = output_grads
        self.position = position
        return array

    def backward(self, grad: Array) -> Array:
        self.output_grads[self.position] = grad
        return NOTHING


def list_gpu_arrays(arguments: Any) -> list[Array]:
    return [array for array in map(unwrap, list_leaves(arguments)) if on_gpu(array)]


def list_container_types(tree: Any) -> list[type]:
    """The type of each list, tuple and dict in the tree."""
    if not isinstance(tree, list | tuple | dict):
        return []
    items = tree.values() if isinstance(tree, dict) else tree
    return [type(tree), *(cls for item in items for cls in list_container_types(item))]


def describe_types(arguments: Any) -> tuple[Any, ...]:
    """The dtype of each array, and the type of anything else. For a method, that includes the class."""
    return tuple(getattr(leaf, "dtype", type(leaf)) for leaf in list_leaves(arguments))


def describe_tree(tree: Any) -> Any:
    """A hashable key for all that a trace takes from its arguments. Guards keep objects alive, so ids stay unique."""
    if type(tree) is dict:
        return dict, describe_tree(list(tree.items()))
    if type(tree) in (list, tuple) or hasattr(type(tree), "_make"):
        return type(tree), *map(describe_tree, tree)
    if on_gpu(unwrap(tree)):
        return type(tree), describe_layout(unwrap(tree)), getattr(tree, "requires_grad", False)
    if isinstance(tree, SCALARS):
        return type(tree), repr(tree)  # 0.0 equals -0.0, and NaN equals nothing
    return id(tree)


def fuse[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a function of Tensors or arrays, so that a GPU runs it, and its backward pass, as a few kernels.

    They may come and go in lists, tuples and dicts. On a CPU, or if it does something that Symbols can't, the function
    runs as it is written.
    """
    fusion = Fusion(function)

    @functools.wraps(function)
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result = fusion(*args, **kwargs)
        return result

    return fused


def fast_path(definition: "dispatch.replaceable[..., Any]") -> FastPath:
    """The fast path that runs a definition fused."""
    return FastPath(fuse(definition.reference), accepts=lambda first, *_: on_gpu(first))
