"""What the kernels' arguments are. The launcher checks them against these types, and the compiler lays them out."""

from typing import Annotated, Any, NamedTuple, TypeAlias

# Contiguous arrays. A kernel gets a pointer to the first value.
Floats: TypeAlias = Annotated[Any, "float32"]
Bytes: TypeAlias = Annotated[Any, "uint8"]
Words: TypeAlias = Annotated[Any, "int64"]

MAX_BLOCK = 256  # output pixels that a kernel works on at once; their offsets are kept on its stack
TILE_SIDE = 4  # of the output that one Winograd tile gives
POINTS = 36  # values in a transformed tile, or in a transformed 3x3 kernel
CACHE_LINE = 16  # floats

# Where things are on the board of words that threads meet on. What they all write to has a cache line of its own.
THREADS, PAUSE, KERNEL, TASKS, ARGUMENTS, SCRATCH, SCRATCH_STEP, FAILED, UNFINISHED = range(9)
QUEUES = 16
QUEUE_STEP = 16


class Images(NamedTuple):
    """An array (batch, height, width, channels) whose channels lie side by side. Steps count floats."""

    data: Floats
    batch: int
    height: int
    width: int
    channels: int
    image_step: int
    row_step: int
    col_step: int


class Weights(NamedTuple):
    """Any view (kernel_h, kernel_w, channels, filters), such as one that is flipped and transposed."""

    data: Floats
    kernel_h: int
    kernel_w: int
    channels: int
    filters: int
    row_step: int
    col_step: int
    channel_step: int
    filter_step: int


class Curve(NamedTuple):
    """A piecewise-linear activation: `slope` below zero, and flat from `ceiling`. The default is the identity."""

    slope: float = 1.0
    ceiling: float = float("inf")


class Finish(NamedTuple):
    """What a convolution does with its sums y: out = activation(pool(y * scale + shift)) + residual.

    Each part is left out if it is None. With `moments`, y is stored as it is, and each task adds up y and y * y there.
    """

    scale: Floats = None  # (filters,)
    shift: Floats = None  # (filters,)
    curve: Curve = Curve()
    pool_side: int = 1  # 2 for a max pool
    residual: Floats = None  # laid out like the output
    moments: Floats = None  # (tasks, 2, 2, filters): the two sums, and then their rounding errors
    past_cache: bool = False  # how the output is written


class Expansion(NamedTuple):
    """A 1x1 block that a depthwise kernel computes on the way to its own input. With no `panels` there is none."""

    panels: Floats = None  # (filters / LANES, channels, LANES)
    scale: Floats = None  # (filters,)
    shift: Floats = None  # (filters,)
    curve: Curve = Curve()


class Split(NamedTuple):
    """How a convolution is cut into tasks: its pixels into parts, times its panels or channels into parts."""

    pixel_parts: int
    channel_parts: int
    block: int  # pixels, or Winograd tiles, that a task works on at once
    chunk: int  # how much of a long sum, or of the channels, it works on at once
    streaming: bool = False  # whether the images are too large for the L2 cache, and so are fetched a block ahead

    @property
    def tasks(self) -> int:
        return self.pixel_parts * self.channel_parts


class Norm(NamedTuple):
    """A norm and what follows it: activation(pool(y * scale + shift)). The arrays are (channels,)."""

    mean: Floats
    scale: Floats
    shift: Floats
    curve: Curve
    pool_side: int  # 2 for a max pool
    past_cache: bool  # how the output is written


class AdamStep(NamedTuple):
    """The numbers of one update. The bias corrections are folded into the last two."""

    beta1: float
    beta2: float
    grad_scale: float
    l2_penalty: float
    shrink: float  # 1 - lr * decoupled_decay
    step_size: float
    eps: float
