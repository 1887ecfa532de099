"""Chooses how each GEMM runs by timing its candidates on this GPU, once. The choices are cached on disk."""

import functools
import json
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from minidl import dispatch, gpu
from minidl.cuda import bulk, compiler, trials
from minidl.cuda.candidates import Candidate, choose_by_rule, list_candidates, remove_duplicates
from minidl.cuda.gemm import Gemm, Pass, Tile
from minidl.cuda.graph import GraphMemory

MIN_SPEEDUP = 1.02  # over the rule's choice; anything less is noise, and counts as a tie
MAX_SIZE_RATIO = 4  # a choice also serves up to this many times more or fewer positions, as multi-scale training has
REPEATS = 6  # launches in one timed graph
ROUNDS = 3  # runs of that graph, of which the fastest counts
LONG_LAUNCH_MS = 2.0  # one launch of this length is timed well enough alone

Choices = dict[int, str]  # for one kind of GEMM: the name of the fastest candidate, by the count of positions


def is_enabled() -> bool:
    return os.environ.get("MINIDL_AUTOTUNE") != "0"


class EventTimer:
    """Times launches with CUDA events. They run as a graph, because Python is slower than a small kernel."""

    def __init__(self) -> None:
        self.cuda = gpu.require_gpu().cuda
        self.capture_stream = self.cuda.Stream(non_blocking=True)
        self.memory = GraphMemory()

    def __call__(self, candidate: Candidate, gemm: Gemm) -> float:
        """The milliseconds of one launch."""
        milliseconds = self.time_graph(candidate, gemm, repeats=1, rounds=2)  # the first may include set-up
        return milliseconds if milliseconds > LONG_LAUNCH_MS else self.time_graph(candidate, gemm, REPEATS, ROUNDS)

    def time_graph(self, candidate: Candidate, gemm: Gemm, repeats: int, rounds: int) -> float:
        with self.capture_stream, self.cuda.using_allocator(self.memory.malloc), bulk.one_call():
            self.capture_stream.begin_capture()
            try:
                bulk.zeros((1,), np.int32)  # a step has this memset anyway, so split-K must not pay for it alone
                for _ in range(repeats):
                    candidate.run(gemm)
            finally:
                graph = self.capture_stream.end_capture()
        events = [self.cuda.Event() for _ in range(rounds + 1)]
        events[0].record()
        for event in events[1:]:
            graph.launch()
            event.record()
        events[-1].synchronize()
        return float(min(map(self.cuda.get_elapsed_time, events, events[1:]))) / repeats


class Autotuner:
    """Chooses among the candidates of `kernels`, which come best first. Tests give their own `make_timer`."""

    def __init__(
        self, kernels: Sequence[ModuleType], make_timer: Callable[[], Callable[[Candidate, Gemm], float]] = EventTimer
    ) -> None:
        self.kernels = kernels
        self.make_timer = make_timer
        self.chosen: dict[tuple[str, int], Candidate] = {}  # by description and count of positions
        self.choices: dict[str, Choices] = {}  # by description; it still serves if the disk's cache can't be written
        self.check_results: dict[tuple[ModuleType, Tile, Pass], bool] = {}
        self.lock = threading.Lock()  # two threads that timed at once would disturb each other

    def choose(self, gemm: Gemm) -> Candidate:
        """The fastest candidate. In a capture, where nothing can be timed, a new GEMM gets the rule's choice."""
        key = (describe(gemm), gemm.geometry.positions)
        if key not in self.chosen:
            if gpu.require_gpu().cuda.get_current_stream().is_capturing():
                return choose_by_rule(self.kernels, gemm)
            with self.lock:
                self.chosen[key] = self.look_up(gemm) or self.tune(gemm)
        return self.chosen[key]

    def look_up(self, gemm: Gemm) -> Candidate | None:
        """The stored choice for the nearest count of positions, if that is near enough."""
        choices = self.read_choices(describe(gemm))
        distances = {positions: abs(math.log2(positions / gemm.geometry.positions)) for positions in choices}
        nearest = min(distances, key=distances.__getitem__, default=None)
        if nearest is None or distances[nearest] >= math.log2(MAX_SIZE_RATIO):
            return None
        by_name = {str(candidate): candidate for candidate in list_candidates(self.kernels, gemm)}
        return by_name.get(choices[nearest]) or choose_by_rule(self.kernels, gemm)

    def tune(self, gemm: Gemm) -> Candidate:
        """Times the candidates, and stores the choice."""
        if not self.check_results:  # the first time, which may take a minute
            directory = compiler.get_cache_directory()
            print(f"timing the GPU's kernels once; the choices are kept in {directory}", file=sys.stderr)
        try:
            times = self.time_candidates(gemm)
        except MemoryError:  # there is no room for the scratch output
            return choose_by_rule(self.kernels, gemm)
        by_rule = next(iter(times))
        fastest = min(times, key=times.__getitem__)
        best = fastest if times[by_rule] > MIN_SPEEDUP * times[fastest] else by_rule
        description = describe(gemm)
        choices = self.read_choices(description) | {gemm.geometry.positions: str(best)}
        self.choices[description] = choices
        compiler.write_cache_entry(self.fingerprint + description, json.dumps(choices).encode())
        if dispatch.DEBUG:
            comparison = f"{1e3 * times[best]:.1f} us, and the rule's choice {1e3 * times[by_rule]:.1f} us"
            print(f"{description}, {gemm.geometry.positions} positions -> {best}: {comparison}", file=sys.stderr)
        return best

    def time_candidates(self, gemm: Gemm) -> dict[Candidate, float]:
        """The milliseconds of the rule's choice, and then of each other candidate that passes its check."""
        by_rule, *others = remove_duplicates(list_candidates(self.kernels, gemm), gemm)
        self.compile_candidates([by_rule, *others], gemm)
        others = [candidate for candidate in others if self.passes_check(candidate.kernel, candidate.tile, gemm.kind)]
        # A kernel adds to the weights' gradient and to the sums, so it must not be timed on the real ones.
        xp = gpu.require_gpu()
        sums = None if gemm.sums is None else xp.zeros(gemm.sums.shape, gemm.sums.dtype)
        scratch = gemm._replace(out=xp.zeros(gemm.out.shape, gemm.out.dtype), sums=sums)
        timer = self.make_timer()
        return {candidate: timer(candidate, scratch) for candidate in [by_rule, *others]}

    def compile_candidates(self, candidates: list[Candidate], gemm: Gemm) -> None:
        """Compiles their kernels and those of their checks side by side."""
        sources = {candidate.get_source(gemm) for candidate in candidates}
        for kernel, tile, _ in candidates:
            if (kernel, tile, gemm.kind) not in self.check_results:
                sources.update(next(trials.make_tile_trials(kernel, tile, gemm.kind)).list_sources())
        compiler.compile_ahead(sources)

    def passes_check(self, kernel: ModuleType, tile: Tile, kind: Pass) -> bool:
        key = (kernel, tile, kind)
        if key not in self.check_results:
            measure = functools.partial(trials.measure_worst_error, trials.make_tile_trials(kernel, tile, kind))
            self.check_results[key] = trials.passes_check(f"{tile.m}x{tile.n}x{tile.k} {kind}", measure)
        return self.check_results[key]

    def read_choices(self, description: str) -> Choices:
        """This process's choices, and those that others have stored."""
        stored = json.loads(compiler.read_cache_entry(self.fingerprint + description) or "{}")
        return {int(positions): name for positions, name in stored.items()} | self.choices.get(description, {})

    @functools.cached_property
    def fingerprint(self) -> str:
        """All that a stored choice depends on besides its GEMM: the card, the driver, the compiler and the kernels."""
        parts: list[object] = [gpu.get_name(), gpu.multiprocessors(), gpu.driver_version()]
        parts.append(gpu.require_gpu().cuda.nvrtc.getVersion())
        parts += [(compiler.read_source(kernel.SOURCE), kernel.TILES) for kernel in self.kernels]
        return f"choices {parts}"


def describe(gemm: Gemm) -> str:
    """All that decides a GEMM's speed, besides its count of positions."""
    geometry = gemm.geometry
    window = f"{geometry.kernel_h}x{geometry.kernel_w}/{geometry.stride_h}x{geometry.stride_w}"
    words = [gemm.kind, window, f"{geometry.in_channels}>{geometry.out_channels}", gemm.pool]
    words += [name for name in ("addend", "norm", "sums") if getattr(gemm, name) is not None]
    return " ".join(words)
