"""The ways in which a Gemm can run: a kernel, a tile and split-K. A rule picks one, and autotune.py times them all."""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from minidl import gpu
from minidl.cuda import mma
from minidl.cuda.gemm import NARROW_TILE_N, Gemm, Pass, Tile
from minidl.ops.window import ceil_div

SPLIT_K_MIN_LENGTH = 1024  # of a patch; with a shorter one, combining the splits would cost more than they gain
WEIGHT_GRAD_WAVES = (1, 2, 3)
OTHER_WAVES = (0, 0.5, 1)
MAX_NARROW_CHANNELS = 32  # up to this, at least half of each box that Hopper's kernel loads would be zeros
MAX_PADDING = 1.4  # a tile that pads N by more than this, beside the narrow tile, is not worth compiling


class Candidate(NamedTuple):
    kernel: ModuleType  # hopper or mma
    tile: Tile
    waves: float  # for split-K: see Gemm.plan_grid

    def __str__(self) -> str:
        tile = self.tile
        name = self.kernel.__name__.rpartition(".")[2]
        return f"{name} {tile.m}x{tile.n}x{tile.k}, {tile.stages} stages, {self.waves:g} waves"

    def get_source(self, gemm: Gemm) -> str:
        return str(self.kernel.variant(gemm, self.tile).source)

    def run(self, gemm: Gemm) -> None:
        self.kernel.run(gemm, self.tile, self.waves)


def choose_by_rule(kernels: Sequence[ModuleType], gemm: Gemm) -> Candidate:
    """The first kernel's own choice of tile, unless the GEMM is small or narrow and mma is among the kernels."""
    is_inference = gemm.kind == Pass.FORWARD and gemm.norm is not None
    has_few_tiles = 2 * gemm.count_tiles(NARROW_TILE_N) <= gpu.multiprocessors()
    splits_k = is_inference and has_few_tiles and gemm.geometry.patch_length >= SPLIT_K_MIN_LENGTH
    is_narrow = gemm.geometry.in_channels <= MAX_NARROW_CHANNELS
    kernel = mma if (splits_k or is_narrow) and mma in kernels else kernels[0]
    return Candidate(kernel, kernel.choose_tile(gemm), waves=int(splits_k or gemm.kind == Pass.WEIGHT_GRAD))


def pad_to(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def fits_columns(tile: Tile, column_count: int) -> bool:
    """Whether the tile can run a GEMM with this N, and with little padding."""
    if tile.n < NARROW_TILE_N:
        return column_count <= tile.n  # see conv_mma.cu
    return pad_to(column_count, tile.n) <= MAX_PADDING * pad_to(column_count, NARROW_TILE_N)


def list_candidates(kernels: Sequence[ModuleType], gemm: Gemm) -> list[Candidate]:
    """All that are worth timing. The rule's choice comes first."""
    candidates = [choose_by_rule(kernels, gemm)]
    all_waves = WEIGHT_GRAD_WAVES if gemm.kind == Pass.WEIGHT_GRAD else OTHER_WAVES
    for kernel in kernels:
        # Each tile takes seconds to compile, so a slower kernel offers only one, unless the rule favours that kernel.
        is_favoured = kernel in (kernels[0], candidates[0].kernel)
        for tile in kernel.TILES if is_favoured else [kernel.choose_tile(gemm)]:
            if fits_columns(tile, gemm.geometry.out_channels):
                candidates += [Candidate(kernel, tile, waves) for waves in all_waves]
    return candidates


def remove_duplicates(candidates: list[Candidate], gemm: Gemm) -> list[Candidate]:
    """The first of each group that would launch this GEMM in the same way."""
    by_launch: dict[object, Candidate] = {}
    for candidate in candidates:
        grid = candidate.kernel.plan_grid(gemm, candidate.tile, candidate.waves)
        by_launch.setdefault((candidate.kernel, candidate.tile, grid), candidate)
    return list(by_launch.values())
