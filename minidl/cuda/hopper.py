"""Launches the implicit GEMM for Hopper: kernels/conv_hopper.cu."""

import functools

from minidl import gpu
from minidl.cuda import compiler, tma
from minidl.cuda.gemm import BF16_BYTES, NARROW_TILE_N, STAGING_ROW_BYTES, TILE_M, WIDE_TILE_N, Gemm, Grid, Pass, Tile
from minidl.cuda.launcher import WARP_SIZE, Kernel
from minidl.ops.window import ceil_div

SOURCE = compiler.SOURCES / "conv_hopper.cu"
TILE_K = tma.BOX
WIDEST_TILE_N = 256
UNFOLD_COST = 1 / 6  # of writing a value of the patch matrix and reading it back, in the units of `cost`
THREADS = (8 + 1) * WARP_SIZE  # two consumer warpgroups, and the producer warp
BARRIER_BYTES = 128  # room for two barriers for each stage


def tile_of_width(n: int, stages: int, blocks_per_sm: int) -> Tile:
    stage_bytes = (TILE_M + n) * TILE_K * BF16_BYTES
    shared_bytes = stages * stage_bytes + TILE_M * STAGING_ROW_BYTES + BARRIER_BYTES
    return Tile(TILE_M, n, TILE_K, stages, THREADS, blocks_per_sm, shared_bytes)


RULE_TILES = {
    NARROW_TILE_N: tile_of_width(NARROW_TILE_N, stages=3, blocks_per_sm=2),
    WIDE_TILE_N: tile_of_width(WIDE_TILE_N, stages=6, blocks_per_sm=1),
    WIDEST_TILE_N: tile_of_width(WIDEST_TILE_N, stages=4, blocks_per_sm=1),
}
TILES = list(RULE_TILES.values())  # that the autotuner may time


def cost(kernel_area: int, in_channels: int, out_channels: int) -> float:
    """The work for each position, padding included, in products of 64 values of K by 64 of N."""
    # The narrowest tile waits for its patches, and so costs 1.75, as timed on an H100.
    return kernel_area * ceil_div(in_channels, TILE_K) * max(ceil_div(out_channels, NARROW_TILE_N), 1.75)


def choose_tile(gemm: Gemm) -> Tile:
    """The tile by a rule read off the fastest for YOLOv3's layers on an H100."""
    geometry = gemm.geometry
    if geometry.out_channels <= NARROW_TILE_N:
        return RULE_TILES[NARROW_TILE_N]
    if gemm.kind == Pass.WEIGHT_GRAD:
        is_large = geometry.kernel_h > 1 and geometry.positions > 10_000
        return RULE_TILES[WIDEST_TILE_N if is_large and geometry.out_channels % WIDEST_TILE_N == 0 else WIDE_TILE_N]
    is_small = geometry.patch_length <= 4 * TILE_K or gemm.count_tiles(WIDE_TILE_N) < gpu.multiprocessors()
    return RULE_TILES[NARROW_TILE_N if is_small else WIDE_TILE_N]


@functools.cache
def wgmma_macro(kind: Pass, n: int) -> str:
    """The body of WGMMA(d, a, b, keep): d = a @ b + (d if keep else 0), for 64 x n by 16 of K.

    PTX must name every register of d, and C++ templates can't write that text.
    """
    count = n // 2  # registers in each thread of the warpgroup
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    transpose_a = int(kind == Pass.WEIGHT_GRAD)
    transpose_b = int(kind != Pass.INPUT_GRAD)
    return (
        f'asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16 {{{registers}}}, %{count}, %{count + 1}, "
        f'p, 1, 1, {transpose_a}, {transpose_b}; }}" : {outputs} : "l"(a), "l"(b), "r"((int)(keep)))'
    )


def variant(gemm: Gemm, tile: Tile) -> Kernel:
    return gemm.variant(SOURCE.stem, tile).of(**{"WGMMA(d, a, b, keep)": wgmma_macro(gemm.kind, tile.n)})


def plan_grid(gemm: Gemm, tile: Tile, waves: float) -> Grid:
    """This kernel splits K only for the weights' gradient."""
    geometry = gemm.geometry
    if gemm.kind != Pass.WEIGHT_GRAD:
        return gemm.plan_grid(tile, gemm.count_tiles_down(tile.m), max_splits=1, waves=0)
    m = geometry.kernel_h * geometry.kernel_w * ceil_div(geometry.in_channels, tma.BOX) * tma.BOX
    return gemm.plan_grid(tile, ceil_div(m, tile.m), ceil_div(geometry.positions, TILE_K), waves)


def run(gemm: Gemm, tile: Tile, waves: float) -> None:
    box_positions = TILE_K if gemm.kind == Pass.WEIGHT_GRAD else gemm.count_tile_positions(tile.m)
    patches = tma.patch_map(gemm.source, gemm.geometry, box_positions)
    matrix = tma.matrix_map(gemm.matrix, box_rows=tile.n if gemm.kind == Pass.INPUT_GRAD else TILE_K)
    grid = plan_grid(gemm, tile, waves)
    variant(gemm, tile).launch(grid, tile.threads, patches, matrix, **gemm.common_arguments(), shared=tile.shared_bytes)
