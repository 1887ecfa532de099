"""Launches the implicit GEMM for Ampere and later: kernels/conv_mma.cu."""

import math

import numpy as np

from minidl import gpu
from minidl.cuda import bulk, compiler
from minidl.cuda.gemm import BF16_BYTES, NARROW_TILE_N, TILE_M, WIDE_TILE_N, Gemm, Grid, Pass, Tile
from minidl.cuda.launcher import WARP_SIZE, Kernel
from minidl.devices import Array
from minidl.ops.window import ceil_div

SOURCE = compiler.SOURCES / "conv_mma.cu"
TILE_K = 32
NARROWEST_TILE_N = 32
UNFOLD_COST = 1 / 12  # as in hopper.py; this kernel's products take about twice as long, beside a pass over memory
MIN_SPLIT_LENGTH = 128  # of K; with less, combining the splits would outweigh their products


def make_tile(m: int, n: int, stages: int, blocks_per_sm: int, k: int = TILE_K, warps: int = 4) -> Tile:
    return Tile(m, n, k, stages, warps * WARP_SIZE, blocks_per_sm, shared_bytes=stages * (m + n) * k * BF16_BYTES)


# The blocks of each tile fit in the 100 KB of shared memory that an RTX card's multiprocessor has.
RULE_TILES = {
    NARROWEST_TILE_N: make_tile(TILE_M, NARROWEST_TILE_N, stages=3, blocks_per_sm=3),
    NARROW_TILE_N: make_tile(TILE_M, NARROW_TILE_N, stages=3, blocks_per_sm=2),
    WIDE_TILE_N: make_tile(TILE_M, WIDE_TILE_N, stages=3, blocks_per_sm=2),
}
OTHER_TILES = [
    make_tile(64, 32, stages=4, blocks_per_sm=4),  # more blocks, for a small output on many multiprocessors
    make_tile(64, 64, stages=4, blocks_per_sm=3),
    make_tile(64, 128, stages=4, blocks_per_sm=2),
    make_tile(128, 64, stages=2, blocks_per_sm=2, k=64),  # fewer barriers, and whole cache lines
    make_tile(128, 64, stages=2, blocks_per_sm=4),
    make_tile(128, 128, stages=3, blocks_per_sm=1, k=64, warps=8),
    make_tile(128, 256, stages=4, blocks_per_sm=1, warps=8),  # less traffic for each product
    make_tile(256, 128, stages=4, blocks_per_sm=1, warps=8),
]
TILES = [*RULE_TILES.values(), *OTHER_TILES]  # that the autotuner may time


def cost(kernel_area: int, in_channels: int, out_channels: int) -> float:
    """The work for each position, padding included, in products of 64 values of K by 64 of N."""
    padded_k = ceil_div(kernel_area * in_channels, TILE_K) * TILE_K
    columns = NARROWEST_TILE_N if out_channels <= NARROWEST_TILE_N else ceil_div(out_channels, NARROW_TILE_N) * 64
    return padded_k * columns / 64**2


def choose_tile(gemm: Gemm) -> Tile:
    """The wide tile, which reads less for each product, if there is enough work to fill the GPU with it."""
    out_channels = gemm.geometry.out_channels
    if out_channels <= NARROWEST_TILE_N:
        return RULE_TILES[NARROWEST_TILE_N]
    fills_the_gpu = gemm.kind == Pass.WEIGHT_GRAD or gemm.count_tiles(WIDE_TILE_N) >= gpu.multiprocessors()
    return RULE_TILES[WIDE_TILE_N if out_channels > NARROW_TILE_N and fills_the_gpu else NARROW_TILE_N]


def variant(gemm: Gemm, tile: Tile) -> Kernel:
    return gemm.variant(SOURCE.stem, tile)


def plan_grid(gemm: Gemm, tile: Tile, waves: float) -> Grid:
    if gemm.kind == Pass.WEIGHT_GRAD:
        tiles_down = ceil_div(gemm.geometry.patch_length, tile.m)
        k = gemm.geometry.positions
    else:
        tiles_down = gemm.count_tiles_down(tile.m)
        k = gemm.geometry.patch_length
    return gemm.plan_grid(tile, tiles_down, ceil_div(k, MIN_SPLIT_LENGTH), waves)


def allocate_workspace(gemm: Gemm, tile: Tile, grid: Grid) -> dict[str, Array | None]:
    """The kernel's arguments for combining splits. Those of the weights' gradient just go into its output."""
    if grid.splits == 1 or gemm.kind == Pass.WEIGHT_GRAD:
        return {"partial_sums": None, "arrivals": None}
    columns = max(tile.n, NARROW_TILE_N)  # the accumulators are whole fragments
    return {
        "partial_sums": gpu.require_gpu().empty((math.prod(grid), tile.m, columns), np.float32),
        "arrivals": bulk.zeros((grid.down, grid.across), np.int32),
    }


def run(gemm: Gemm, tile: Tile, waves: float) -> None:
    grid = plan_grid(gemm, tile, waves)
    arguments = gemm.common_arguments() | allocate_workspace(gemm, tile, grid)
    variant(gemm, tile).launch(grid, tile.threads, gemm.source, gemm.matrix, **arguments, shared=tile.shared_bytes)
