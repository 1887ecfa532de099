"""From Expressions to launches.

Whatever reads a stored array must wait for a later kernel. So the work falls into stages, and all the arrays of one
stage share a kernel, in which each has its own blocks.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.cuda.function import load_function
from minidl.cuda.fusion.expressions import Expression, Load
from minidl.cuda.fusion.stored import Result, Stored
from minidl.cuda.fusion.writer import Writer
from minidl.cuda.launcher import THREADS
from minidl.devices import Array
from minidl.ops.window import ceil_div

MAX_REMEMBERED = 256  # graphs; a number that changes with each call makes a new one each time

Numbers = dict[Expression, int]  # of the Expressions in a graph, each after its operands
Memory = dict[Expression, Array]  # the arrays of one call


class Launch(NamedTuple):
    """One generated kernel. An int among its arguments is the number of an Expression, and stands for its array."""

    source: str
    name: str
    blocks: int
    arguments: tuple[Any, ...]

    def run(self, graph: list[Expression], memory: Memory) -> None:
        arguments = tuple(memory[graph[x]] if type(x) is int else x for x in self.arguments)
        load_function(self.source, self.name).launch((self.blocks,), (THREADS,), arguments)


class Plan:
    """The launches that compute some Expressions. It holds none of a call's arrays, so it can be reused."""

    def __init__(self, expressions: Sequence[Expression], name: str) -> None:
        self.results = [Result(expression) for expression in expressions]
        numbers: Numbers = {}
        for result in self.results:
            add_numbers(result, numbers)
        self.graph = list(numbers)
        self.launches = write_launches(numbers, name)
        self.captured_arrays: Memory = {x: x.array for x in self.graph if isinstance(x, Load) and x.array is not None}
        self.stored = [x for x in self.graph if isinstance(x, Stored) and not x.is_in_memory]
        for x in self.stored:
            x.is_in_memory = True  # so that the backward pass reads it

    def run(self, memory: Memory) -> list[Array]:
        """The values of the expressions. `memory` has the arguments' arrays, and gets all that the kernels store."""
        memory |= self.captured_arrays
        memory |= {x: x.allocate() for x in self.stored}
        for launch in self.launches:
            launch.run(self.graph, memory)
        return [memory[result] for result in self.results]


# Writing the kernels takes several times as long as tracing, so it is done once for graphs that are alike.
_written: dict[Hashable, list[Launch]] = {}


def needed_operands(x: Expression) -> Sequence[Expression]:
    """The operands that a kernel must compute for x. One that is in memory needs none, as when forward stored it."""
    return () if x.is_in_memory else x.operands


def add_numbers(x: Expression, numbers: Numbers) -> None:
    """Numbers x and all that it needs in `numbers`, each after its operands."""
    for operand in needed_operands(x):
        if operand not in numbers:
            add_numbers(operand, numbers)
    numbers[x] = len(numbers)


def description(numbers: Numbers) -> tuple[Any, ...]:
    """A hashable key that holds all that the kernels of a graph depend on."""
    return tuple(
        (type(x), x.shape, x.c_type, x.detail, *[numbers[operand] for operand in needed_operands(x)]) for x in numbers
    )


def in_stages(graph: list[Expression]) -> list[list[Stored]]:
    """All that must still be stored, in lists that each read only from earlier ones."""
    stages: list[list[Stored]] = []
    ready_after: dict[Expression, int] = {}  # this many stages
    for x in graph:
        before = max([ready_after[operand] for operand in needed_operands(x)], default=0)
        ready_after[x] = before
        if isinstance(x, Stored) and not x.is_in_memory:
            if before == len(stages):
                stages.append([])
            stages[before].append(x)
            ready_after[x] = before + 1
    return stages


def write_stage(stage: list[Stored], numbers: Numbers, name: str) -> Launch:
    """The kernel that stores these arrays."""
    writer = Writer()
    blocks = 0
    for stored in stage:
        first_thread = writer.parameter(("first", stored), "int", np.int32(blocks * THREADS))
        threads = writer.parameter(("threads", stored), "int", np.int32(stored.threads))
        thread = writer.variable("int", f"thread_index() - {first_thread}")
        with writer.block(f"if ({thread} >= 0 && {thread} < {threads})"):
            stored.write_store(writer, thread)
        blocks += ceil_div(stored.threads, THREADS)
    if blocks * THREADS > np.iinfo(np.int32).max:
        raise TypeError("one kernel would have more threads than an int can count")
    arguments = tuple(numbers[x] if isinstance(x, Expression) else x for x in writer.arguments)
    return Launch(writer.source(name), name, blocks, arguments)


def write_launches(numbers: Numbers, name: str) -> list[Launch]:
    """A launch for each stage of the graph."""
    key = (name, description(numbers))
    launches = _written.get(key)
    if launches is None:
        launches = [write_stage(stage, numbers, name) for stage in in_stages(list(numbers))]
        if len(_written) >= MAX_REMEMBERED:
            _written.clear()
        _written[key] = launches
    return launches
