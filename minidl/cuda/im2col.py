"""im2col and col2im on a GPU. With matmul, they are the convolution that every GPU and dtype can run."""

from minidl.cuda.arrays import contiguous, empty
from minidl.cuda.launcher import VECTOR_BYTES, Kernel, kernel
from minidl.devices import Array
from minidl.ops.window import Window


def variant(name: str, dtype: object, channels: int, kernel_w: int) -> Kernel:
    return kernel("im2col", name, T=dtype, CHANNELS=channels, KERNEL_W=kernel_w)


def unfold(x: Array, window: Window, pitch: int) -> Array:
    """(batch, rows, cols, pitch): each position's patch of x, and then zeros."""
    patches = empty(x, len(x), window.rows, window.cols, pitch)
    vector_length = VECTOR_BYTES // x.dtype.itemsize
    if pitch % vector_length == 0:
        name = "im2col_vectorized"
        count = patches.size // vector_length
    else:
        name = "im2col"
        count = patches.size
    variant(name, x.dtype, x.shape[3], window.kernel_w).launch_over(count, contiguous(x), patches, window, pitch, count)
    return patches


def fold(patches: Array, window: Window, channels: int) -> Array:
    """(batch, height, width, channels): the gradient of `unfold`, for that of its patches."""
    x = empty(patches, len(patches), window.height, window.width, channels)
    pitch = patches.shape[3]
    function = variant("col2im", x.dtype, channels, window.kernel_w)
    function.launch_over(x.size, contiguous(patches), x, window, pitch, x.size)
    return x


def accepts(array: Array, window: Window) -> bool:
    return array.dtype.name in ("bfloat16", "float32", "float64")


def im2col(x: Array, window: Window) -> Array:
    channels = x.shape[3]
    patches = unfold(x, window, pitch=window.kernel_area * channels)
    return patches.reshape(len(x), window.rows, window.cols, window.kernel_area, channels)


def col2im(patches: Array, window: Window) -> Array:
    batch, rows, cols, kernel_area, channels = patches.shape
    return fold(patches.reshape(batch, rows, cols, kernel_area * channels), window, channels)
