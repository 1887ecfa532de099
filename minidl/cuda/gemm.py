"""A convolution's three passes as implicit GEMMs, on bfloat16 arrays whose channels are multiples of 8.

Each pass becomes one or more Gemms, which either tensor-core kernel can run. gemm.cuh gives their M, N and K.
"""

import enum
from typing import Any, NamedTuple

from minidl import gpu
from minidl.cuda.arrays import BF16_VECTOR
from minidl.cuda.launcher import Kernel, kernel
from minidl.cuda.norm import activation_macros
from minidl.devices import Array
from minidl.fused.phases import phases
from minidl.ops.activation import Activation
from minidl.ops.window import Window, ceil_div

BF16_BYTES = 2
TILE_M = 128  # of the tiles that the rules choose
NARROW_TILE_N = 64
WIDE_TILE_N = 128
STAGING_ROW_BYTES = NARROW_TILE_N * BF16_BYTES + 16  # the epilogue's rows are padded against bank conflicts

# The limits of TMA's im2col mode. The mma kernel keeps to them too, so that both take the same shapes.
MAX_KERNEL_SIZE = 32
MAX_STRIDE = 8


class Pass(enum.StrEnum):
    """The names are macros in gemm.cuh."""

    FORWARD = "FORWARD"
    INPUT_GRAD = "INPUT_GRAD"
    WEIGHT_GRAD = "WEIGHT_GRAD"


class Pool(enum.StrEnum):
    """Where a 2x2 max pool finds the two pixels of a row. These too are macros in gemm.cuh."""

    NONE = "NO_POOL"
    POSITIONS = "POOL_POSITIONS"
    VECTORS = "POOL_VECTORS"


class Geometry(NamedTuple):
    """The struct of gemm.cuh, which explains the fields. The launcher checks that the two agree."""

    positions: int
    rows: int
    cols: int
    stride_h: int
    stride_w: int
    top: int
    left: int
    kernel_h: int
    kernel_w: int
    in_channels: int
    first_offset: int
    offset_step_h: int
    offset_step_w: int
    out_channels: int
    first_pixel: int
    image_step: int
    row_step: int
    col_step: int
    source_rows: int
    source_cols: int

    @property
    def patch_length(self) -> int:
        return self.kernel_h * self.kernel_w * self.in_channels


class Tile(NamedTuple):
    """How a kernel divides its work. All of it goes to the kernel as macros."""

    m: int
    n: int
    k: int
    stages: int
    threads: int
    blocks_per_sm: int
    shared_bytes: int


class Grid(NamedTuple):
    """The blocks of a launch."""

    across: int  # N
    down: int  # M
    splits: int  # of K


class Norm(NamedTuple):
    """activation(y * scale + shift), for each channel."""

    activation: Activation
    scale: Array
    shift: Array
    mean: Array | None = None  # backward needs these two as well
    y: Array | None = None


class Gemm(NamedTuple):
    """One launch: out = pool(norm(A @ B)) + addend. The weight gradient adds A @ B to `out` instead."""

    kind: Pass
    geometry: Geometry
    source: Array  # the images that A's patches are gathered from
    matrix: Array  # B: (kernel offsets, channels, filters), or for the weight gradient (1, positions, filters)
    out: Array
    addend: Array | None = None  # like `out`
    norm: Norm | None = None  # forward, it is applied; for the input's gradient, it is the one that `sums` is for
    sums: Array | None = None  # (2, channels) float64, which gets out's moments or the norm's backward sums
    pool: Pool = Pool.NONE

    def count_tile_positions(self, tile_m: int) -> int:
        """With a pool, a tile has each of its positions in two rows of pixels."""
        return tile_m if self.pool == Pool.NONE else tile_m // 2

    def count_tiles_down(self, tile_m: int) -> int:
        """Of an output with a row for each position."""
        return ceil_div(self.geometry.positions, self.count_tile_positions(tile_m))

    def count_tiles(self, tile_n: int) -> int:
        """How many tiles of TILE_M by `tile_n` cover such an output."""
        return self.count_tiles_down(TILE_M) * ceil_div(self.geometry.out_channels, tile_n)

    def variant(self, file: str, tile: Tile) -> Kernel:
        """The kernel in that file, compiled for this kind of work."""
        return kernel(
            file,
            "conv",
            PASS=self.kind,
            OUT=self.out.dtype,
            HAS_ADDEND=self.addend is not None,
            HAS_NORM=self.norm is not None,
            POOL=self.pool,
            TILE_M=tile.m,
            TILE_N=tile.n,
            TILE_K=tile.k,
            STAGES=tile.stages,
            THREADS=tile.threads,
            BLOCKS_PER_SM=tile.blocks_per_sm,
            SHARED_BYTES=tile.shared_bytes,
            STAGING_ROW_BYTES=STAGING_ROW_BYTES,
            **activation_macros(self.norm.activation if self.norm else Activation()),
        )

    def plan_grid(self, tile: Tile, tiles_down: int, max_splits: int, waves: float) -> Grid:
        """The blocks for an output of `tiles_down` rows of tiles.

        With `waves` of 0, as many as the GPU holds at once each take tile after tile. Otherwise each block has one
        tile, and K is split so that the blocks fill the GPU up to that many times.
        """
        tiles_across = ceil_div(self.geometry.out_channels, tile.n)
        resident = gpu.multiprocessors() * tile.blocks_per_sm
        splits = min(int(waves * resident) // (tiles_across * tiles_down), max_splits)
        if splits > 1 or self.kind == Pass.WEIGHT_GRAD:
            return Grid(tiles_across, tiles_down, max(splits, 1))
        blocks_down = min(resident // tiles_across, tiles_down)
        return Grid(tiles_across, max(blocks_down, 1), 1)

    def common_arguments(self) -> dict[str, Any]:
        """The arguments that both kernels take after their two operands."""
        norm = self.norm or Norm(Activation(), None, None)
        return {
            "g": self.geometry,
            "out": self.out,
            "addend": self.addend,
            "scale": norm.scale,
            "shift": norm.shift,
            "mean": norm.mean,
            "norm_input": norm.y,
            "sums": self.sums,
            "norm_channels": 0 if self.sums is None else self.sums.shape[1],
        }


def can_gather(window: Window, channels: int) -> bool:
    """Whether the kernels can gather this window's patches. Anything else is unfolded into a 1x1 convolution first."""
    is_small = (
        max(window.kernel_h, window.kernel_w) <= MAX_KERNEL_SIZE and max(window.stride_h, window.stride_w) <= MAX_STRIDE
    )
    first_touches_image = window.top < window.kernel_h and window.left < window.kernel_w
    last_row = (window.rows - 1) * window.stride_h - window.top
    last_col = (window.cols - 1) * window.stride_w - window.left
    last_touches_image = last_row < window.height and last_col < window.width
    return is_small and first_touches_image and last_touches_image and channels % BF16_VECTOR == 0


def geometry_of(source: Array, window: Window, out_channels: int) -> Geometry:
    """The geometry of a plain convolution of `source`."""
    return Geometry(
        positions=len(source) * window.rows * window.cols,
        rows=window.rows,
        cols=window.cols,
        stride_h=window.stride_h,
        stride_w=window.stride_w,
        top=-window.top,
        left=-window.left,
        kernel_h=window.kernel_h,
        kernel_w=window.kernel_w,
        in_channels=source.shape[3],
        first_offset=0,
        offset_step_h=window.kernel_w,
        offset_step_w=1,
        out_channels=out_channels,
        first_pixel=0,
        image_step=window.rows * window.cols,
        row_step=window.cols,
        col_step=1,
        source_rows=window.height,
        source_cols=window.width,
    )


def by_offset(weight: Array) -> Array:
    """HWIO weights as (kernel offsets, channels, filters)."""
    kernel_h, kernel_w, channels, filters = weight.shape
    return weight.reshape(kernel_h * kernel_w, channels, filters)


def forward(x: Array, weight: Array, out: Array, window: Window) -> Gemm:
    """The Gemm that writes the convolution to `out` (batch, rows, cols, filters)."""
    return Gemm(Pass.FORWARD, geometry_of(x, window, weight.shape[3]), x, by_offset(weight), out)


def can_pool(window: Window) -> bool:
    return 2 * window.stride_h <= MAX_STRIDE


def pooled_forward(x: Array, weight: Array, out: Array, window: Window, pool: Pool) -> Gemm:
    """The Gemm that writes a 2x2 max pool of the convolution to `out`, which has a quarter of its values."""
    even_rows = window._replace(rows=window.rows // 2, stride_h=2 * window.stride_h)
    return forward(x, weight, out, even_rows)._replace(pool=pool)


def weight_grad(x: Array, grad: Array, total: Array, window: Window) -> Gemm:
    """The Gemm that adds the weights' gradient to `total`, which is HWIO float32."""
    filters = grad.shape[3]
    geometry = geometry_of(x, window, filters)
    return Gemm(Pass.WEIGHT_GRAD, geometry, x, grad.reshape(1, -1, filters), total)


def input_grad(grad: Array, weight: Array, out: Array, window: Window, addend: Array | None = None) -> list[Gemm]:
    """The Gemms that write the input's gradient to `out`, one for each phase. Pixels in no phase are left alone."""
    channels = weight.shape[2]
    gemms = []
    for phase in phases(window):
        pixel_rows, pixel_cols = phase.pixels
        kernel_rows, kernel_cols = phase.offsets
        # The phase walks the kernel backwards, and writes every stride-th pixel of the output.
        geometry = geometry_of(grad, phase.window, channels)._replace(
            first_offset=kernel_rows.start * window.kernel_w + kernel_cols.start,
            offset_step_h=-window.stride_h * window.kernel_w,
            offset_step_w=-window.stride_w,
            first_pixel=pixel_rows.start * window.width + pixel_cols.start,
            image_step=window.height * window.width,
            row_step=window.stride_h * window.width,
            col_step=window.stride_w,
        )
        gemms.append(Gemm(Pass.INPUT_GRAD, geometry, grad, by_offset(weight), out, addend))
    return gemms
