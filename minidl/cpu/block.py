"""The whole block at inference as one launch, which a folded block keeps and a Graph records."""

import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from minidl.cpu import conv, norm
from minidl.cpu.launcher import Blank, Launch
from minidl.cpu.memory import contiguous, empty
from minidl.cpu.plans import L2_FLOATS, Plan, Shape, depthwise_plan
from minidl.cpu.records import Expansion, Finish
from minidl.cpu.targets import target
from minidl.cpu.threads import get_num_threads
from minidl.fused.block import WeightCache
from minidl.fused.epilogue import Epilogue
from minidl.ops.norm import NormStats
from minidl.ops.window import Window

MAX_EXPANDED_CHANNELS = 32  # with more, an expansion is bound by its arithmetic, and not by writing its output
EXPANDED_ROWS = 8  # of the input in a band. Those that two bands share are computed twice


class Call(NamedTuple):
    """A call of a block, but for the values of its input and its residual."""

    input_shape: tuple[int, ...]
    weight: np.ndarray
    window: Window
    groups: int
    stats: NormStats
    epilogue: Epilogue
    has_residual: bool
    cache: WeightCache

    @property
    def pool_side(self) -> int:
        return 2 if self.epilogue.pool else 1

    @property
    def output_shape(self) -> tuple[int, ...]:
        rows = self.window.rows // self.pool_side
        cols = self.window.cols // self.pool_side
        return self.input_shape[0], rows, cols, self.weight.shape[3]

    def arranged_for(self, plan: Plan) -> np.ndarray:
        form = ("arranged", plan.lanes, plan.split.chunk if plan.transformed else None)
        return self.cache.get(form, lambda: conv.arrange(self.weight, plan, self.cache.lasting))

    def plan(self) -> Plan:
        return conv.plan_for(self.input_shape[0], self.weight, self.window, self.groups, self.pool_side)

    def prepare(self, plan: Plan, expansion: Expansion = conv.NO_EXPANSION) -> Launch:
        """Its blanks are the input, the output, and any residual."""
        out = Blank(self.output_shape)
        finish = Finish(
            scale=contiguous(self.stats.scale),
            shift=contiguous(self.stats.shift),
            curve=norm.curve_of(self.epilogue.activation),
            pool_side=self.pool_side,
            residual=out if self.has_residual else None,
        )
        family = norm.family_of(self.epilogue.activation)
        return conv.prepare(
            plan, Blank(self.input_shape), self.arranged_for(plan), out, self.window, finish, family, expansion
        )


class Node(NamedTuple):
    """One launch. Its arrays go by number: first the graph's inputs, then each launch's output in turn."""

    call: Call
    launch: Launch
    blanks: list[int]  # the arrays for its blanks
    output: int


class Recorder:
    """Follows the arrays from launch to launch, while the function runs as usual."""

    def __init__(self, inputs: Sequence[np.ndarray]) -> None:
        self.arrays = [weakref.ref(array) for array in inputs]  # weak, so that recording takes no more memory
        self.shapes = [array.shape for array in inputs]
        self.nodes: list[Node] = []
        self.complete = True

    def number_of(self, array: np.ndarray) -> int:
        for number, reference in enumerate(self.arrays):
            if reference() is array:
                return number
        self.complete = False  # something that we did not see has made it, and a replay would leave that out
        return 0

    def note(self, call: Call, launch: Launch, arrays: Sequence[np.ndarray], output: np.ndarray) -> None:
        self.arrays.append(weakref.ref(output))
        self.shapes.append(output.shape)
        self.nodes.append(Node(call, launch, [self.number_of(array) for array in arrays], self.number_of(output)))


recorder = ContextVar[Recorder | None]("recorder", default=None)


def accepts(
    x: np.ndarray,
    weight: np.ndarray,
    window: Window,
    groups: int,
    stats: NormStats,
    epilogue: Epilogue,
    residual: np.ndarray | None,
    cache: WeightCache,
) -> bool:
    if groups > 1 and epilogue.pool:
        return False
    return conv.accepts(x, weight, window, groups) and norm.accepts_epilogue(x, stats, epilogue, residual)


def convolve_with_epilogue(
    x: np.ndarray,
    weight: np.ndarray,
    window: Window,
    groups: int,
    stats: NormStats,
    epilogue: Epilogue,
    residual: np.ndarray | None,
    cache: WeightCache,
) -> np.ndarray:
    """The block's output. A folded block keeps its arranged weights, and its launch for each shape of input."""
    epilogue = Epilogue(epilogue.activation, epilogue.pool)  # without `out`, an array, which can't be part of a key
    call = Call(x.shape, weight, window, groups, stats, epilogue, residual is not None, cache)
    key = (x.shape, window, epilogue, call.has_residual, get_num_threads())
    launch = cache.get(key, lambda: call.prepare(call.plan()))
    out = empty(*call.output_shape)
    arrays = [contiguous(x), out] if residual is None else [contiguous(x), out, contiguous(residual)]
    launch.run(*arrays)
    if cache.lasting and (notes := recorder.get()):
        notes.note(call, launch, arrays, out)
    return out


def expands(first: Call, second: Call) -> bool:
    """Whether `first` is a plain 1x1 block that is worth computing inside the depthwise block `second`."""
    is_plain = first.window.is_pointwise and first.groups == 1 and not (first.has_residual or first.epilogue.pool)
    if not is_plain or second.groups == 1 or norm.family_of(first.epilogue.activation) != "piecewise":
        return False
    _, height, width, channels = first.input_shape
    if (
        width < 4 * target().rows or second.window.left > target().rows
    ):  # the kernel needs a microkernel's worth of pixels
        return False
    return channels <= MAX_EXPANDED_CHANNELS and height * width * first.weight.shape[3] > L2_FLOATS


def fused_node(first: Node, second: Node) -> Node:
    """One launch for an expansion and the depthwise block after it, to the same bits as the two."""
    batch, _, _, channels = second.call.input_shape
    shape = Shape(batch, channels, channels, second.call.window)
    plan = depthwise_plan(shape, get_num_threads(), least_rows=EXPANDED_ROWS // second.call.window.stride_h)
    expansion = Expansion(
        panels=first.call.arranged_for(first.call.plan()._replace(lanes=plan.lanes)),
        scale=contiguous(first.call.stats.scale),
        shift=contiguous(first.call.stats.shift),
        curve=norm.curve_of(first.call.epilogue.activation),
    )
    call = second.call._replace(input_shape=first.call.input_shape)
    x, _ = first.blanks
    _, *output_and_residual = second.blanks
    return Node(call, call.prepare(plan, expansion), [x, *output_and_residual], second.output)


def with_expansions_fused(nodes: list[Node], outputs: list[int]) -> list[Node]:
    """The nodes, with each expansion that only the next node reads merged into that."""
    uses = [number for node in nodes for number in node.blanks] + outputs
    merged: list[Node] = []
    for node in nodes:
        before = merged[-1] if merged else None
        # Its two uses are being written and being the input.
        if (
            before
            and node.blanks[0] == before.output
            and uses.count(before.output) == 2
            and expands(before.call, node.call)
        ):
            merged[-1] = fused_node(before, node)
        else:
            merged.append(node)
    return merged
