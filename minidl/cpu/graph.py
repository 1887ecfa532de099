"""Runs a chain of folded blocks again with almost no Python, as a CUDA graph does on a GPU.

In a small network, finding each layer's kernel takes longer than running it. So the first call notes the launches and
which array each one reads, and later calls only fill in addresses.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from minidl.cpu.block import Node, Recorder, recorder, with_expansions_fused
from minidl.cpu.memory import ALIGNMENT, Gaps, address_of, empty, is_float32, padded_bytes
from minidl.cpu.threads import Job, get_num_threads, run_jobs
from minidl.dispatch import DEBUG, fast_paths_enabled
from minidl.fused.block import WeightCache

MAX_RECORDINGS = 32  # shapes of input that one Graph remembers


class Recording:
    """The launches' arguments in one row of words, with a place in one workspace for each array between them."""

    def __init__(self, nodes: list[Node], shapes: list[tuple[int, ...]], inputs: int, outputs: list[int]) -> None:
        self.nodes = nodes
        self.output_shapes = [shapes[number] for number in outputs]
        self.scratch_floats = max(node.launch.scratch_floats for node in nodes)
        offsets, self.workspace_bytes = plan_memory(nodes, shapes, outside={*range(inputs), *outputs})
        # An address is a base plus an offset. The bases are the workspace, then the inputs, then the outputs.
        base_of = {number: base for base, number in enumerate([*range(inputs), *outputs], start=1)}

        words: list[int] = []
        blank_words = []
        blank_bases = []
        self.jobs = []
        for node in nodes:
            first = len(words)
            words += node.launch.words
            self.jobs.append(Job(node.launch.address, node.launch.tasks, offset=8 * first))
            for (position, _), number in zip(node.launch.blanks, node.blanks, strict=True):
                words[first + position] = offsets.get(number, 0)
                blank_words.append(first + position)
                blank_bases.append(base_of.get(number, 0))
        self.words = np.array(words, np.int64)
        self.blank_words = np.array(blank_words)
        self.blank_bases = np.array(blank_bases)

    def replay(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = [empty(*shape) for shape in self.output_shapes]
        workspace = empty(self.workspace_bytes // 4)
        bases = np.array([address_of(array) for array in (workspace, *inputs, *outputs)], np.int64)
        words = self.words.copy()  # several threads may replay at once
        words[self.blank_words] += bases[self.blank_bases]
        run_jobs(self.jobs, self.scratch_floats, address_of(words))
        return outputs


def plan_memory(nodes: list[Node], shapes: list[tuple[int, ...]], outside: set[int]) -> tuple[dict[int, int], int]:
    """The byte offset of each array that is not `outside`, and the size in all. An array's place is used again."""
    last_reader = {number: index for index, node in enumerate(nodes) for number in node.blanks}
    sizes = [padded_bytes(shape) for shape in shapes]
    gaps = Gaps(0, sum(sizes))
    offsets = {}
    end = ALIGNMENT
    for index, node in enumerate(nodes):
        if node.output not in outside:
            offset = gaps.take(sizes[node.output])
            assert offset is not None
            offsets[node.output] = offset
            end = max(end, offset + sizes[node.output])
        for number in set(node.blanks) - outside:
            if last_reader[number] == index:
                gaps.give_back(offsets[number], sizes[number])
    return offsets, end


class Graph:
    """Calls `function(*arrays)`, which returns a list of arrays and does nothing but call folded ConvBlocks.

    If a block has no single kernel, the function is called as it is each time.
    """

    def __init__(self, function: Callable[..., list[np.ndarray]]) -> None:
        self.function = function
        self.recordings: dict[Hashable, Recording | None] = {}
        self.generation = WeightCache.generation

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        plain = is_float32(*inputs) and all(array.flags.carray for array in inputs)
        if DEBUG or not plain or not fast_paths_enabled() or len(set(map(id, inputs))) < len(inputs):
            return self.function(*inputs)
        if self.generation != WeightCache.generation or len(self.recordings) > MAX_RECORDINGS:
            self.recordings = {}  # some block has new weights
            self.generation = WeightCache.generation

        key = (get_num_threads(), *(array.shape for array in inputs))
        if recording := self.recordings.get(key):
            return recording.replay(inputs)
        if key in self.recordings:
            return self.function(*inputs)
        return self.record(key, inputs)

    def record(self, key: Hashable, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        notes = Recorder(inputs)
        token = recorder.set(notes)
        try:
            outputs = self.function(*inputs)
        finally:
            recorder.reset(token)
        numbers = [notes.number_of(array) for array in outputs]
        all_new = len(set(numbers)) == len(numbers) and min(numbers, default=0) >= len(inputs)
        if notes.complete and all_new:
            nodes = with_expansions_fused(notes.nodes, outputs=numbers)
            self.recordings[key] = Recording(nodes, notes.shapes, len(inputs), numbers)
        else:
            self.recordings[key] = None
        return outputs
