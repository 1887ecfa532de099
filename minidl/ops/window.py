"""A window that slides over images: the geometry that convolution and pooling have in common.

Shapes in this folder's docstrings: N images of H x W pixels and C channels go in. The window is KH x KW pixels, and
stops at rows x cols positions. A convolution has F filters.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from minidl.devices import Array, array_module, device_of, widened
from minidl.dispatch import replaceable

Pair = int | tuple[int, int]  # one number for both directions, or (down, across)
Padding = int | tuple[Pair, Pair]  # all round, or (rows, columns), where each can be (before, after)

BAND_VALUES = {"cpu": 1 << 22, "cuda": 1 << 27}  # in one matrix of patches: 16 MB and 512 MB of float32


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return (dividend + divisor - 1) // divisor


def pair(value: Any) -> tuple[Any, Any]:
    """A pair as it is, and a single value twice."""
    if isinstance(value, tuple | list):
        first, second = value
        return first, second
    return value, value


class Window(NamedTuple):
    """At position (row, col), the window's first pixel is (row * stride_h - top, col * stride_w - left)."""

    height: int  # of the input
    width: int
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    top: int  # the padding before the first pixel; that after the last follows from rows and cols
    left: int
    rows: int  # of the output
    cols: int

    @classmethod
    def over(cls, shape: tuple[int, ...], size: Pair, stride: Pair = 1, padding: Padding = 0) -> "Window":
        """The window of that kernel size over images of `shape`, which is (N, H, W, C)."""
        if len(shape) != 4:
            raise ValueError(f"expected images as (batch, height, width, channels), not shape {shape}")
        _, height, width, _ = shape
        kernel_h, kernel_w = pair(size)
        stride_h, stride_w = pair(stride)
        padding_h, padding_w = pair(padding)
        top, bottom = pair(padding_h)
        left, right = pair(padding_w)
        if min(kernel_h, kernel_w, stride_h, stride_w) < 1 or min(top, bottom, left, right) < 0:
            raise ValueError(f"size {size} and stride {stride} must be positive, and padding {padding} not negative")

        rows = (top + height + bottom - kernel_h) // stride_h + 1
        cols = (left + width + right - kernel_w) // stride_w + 1
        if min(rows, cols) < 1:
            raise ValueError(
                f"a {kernel_h}x{kernel_w} window does not fit a {height}x{width} input with padding {padding}"
            )
        return cls(height, width, kernel_h, kernel_w, stride_h, stride_w, top, left, rows, cols)

    @property
    def kernel_area(self) -> int:
        return self.kernel_h * self.kernel_w

    @property
    def is_pointwise(self) -> bool:
        """Whether the window is one pixel that visits every pixel, so that the patches are the image itself."""
        is_one_pixel = self.kernel_h == self.kernel_w == 1
        skips_nothing = self.stride_h == self.stride_w == 1
        is_unpadded = self.top == self.left == 0 and self.rows == self.height and self.cols == self.width
        return is_one_pixel and skips_nothing and is_unpadded

    @property
    def padded_height(self) -> int:
        return max(self.top + self.height, (self.rows - 1) * self.stride_h + self.kernel_h)

    @property
    def padded_width(self) -> int:
        return max(self.left + self.width, (self.cols - 1) * self.stride_w + self.kernel_w)

    def canvas(self, like: Array, fill: float = 0) -> Array:
        """Blank padded images (N, padded_height, padded_width, C), with the N, C, dtype and device of `like`."""
        shape = (len(like), self.padded_height, self.padded_width, like.shape[-1])
        return array_module(like).full(shape, fill, like.dtype)

    def unpad(self, padded: Array) -> Array:
        """A view (N, H, W, C) of the pixels inside the padding."""
        return padded[:, self.top : self.top + self.height, self.left : self.left + self.width]

    def pad(self, x: Array, fill: float = 0) -> Array:
        """The images (N, padded_height, padded_width, C), with `fill` round them."""
        if self.padded_height == self.height and self.padded_width == self.width:
            return x
        padded = self.canvas(x, fill)
        self.unpad(padded)[...] = x
        return padded

    def offsets(self, padded: Array) -> Iterator[Array]:
        """For each kernel offset, in reading order, a view (N, rows, cols, C) of the pixels under it."""
        for down in range(self.kernel_h):
            for across in range(self.kernel_w):
                pixels = padded[:, down :: self.stride_h, across :: self.stride_w]
                yield pixels[:, : self.rows, : self.cols]


@replaceable
def im2col(x: Array, window: Window) -> Array:
    """The patches (N, rows, cols, KH * KW, C) that the window sees in images (N, H, W, C)."""
    padded = window.pad(x)
    return array_module(x).stack(list(window.offsets(padded)), axis=3)


@replaceable
def col2im(patches: Array, window: Window) -> Array:
    """Images (N, H, W, C) with each patch added onto the pixels that it came from. This is im2col's gradient."""
    wide_patches = widened(patches)
    padded = window.canvas(wide_patches)
    for offset, pixels in enumerate(window.offsets(padded)):
        pixels += wide_patches[:, :, :, offset]
    return window.unpad(padded).astype(patches.dtype)


class Band(NamedTuple):
    """A part of a batch: a few whole images, or some rows of one."""

    inputs: tuple[slice, slice]  # the images and the rows of pixels that it reads
    outputs: tuple[slice, slice]  # the images and the rows of positions that it makes
    window: Window  # over its own pixels


def bands(like: Array, window: Window, channels: int) -> Iterator[Band]:
    """Bands that cover a batch of `len(like)` images, and whose patches have at most about BAND_VALUES values.

    All the patches at once would be KH * KW times as large as the batch.
    """
    values_per_row = window.cols * window.kernel_area * max(channels, 1)
    rows_per_band = max(BAND_VALUES[device_of(like)] // values_per_row, 1)
    if rows_per_band >= window.rows:
        images_per_band = rows_per_band // window.rows
        for first in range(0, len(like), images_per_band):
            whole_images = (slice(first, first + images_per_band), slice(None))
            yield Band(whole_images, whole_images, window)
        return

    for image in range(len(like)):
        for first_row in range(0, window.rows, rows_per_band):
            rows = min(rows_per_band, window.rows - first_row)
            start = first_row * window.stride_h - window.top  # negative while it is in the padding
            stop = start + (rows - 1) * window.stride_h + window.kernel_h
            pixel_rows = range(window.height)[max(start, 0) : max(stop, 0)]
            yield Band(
                inputs=(slice(image, image + 1), slice(pixel_rows.start, pixel_rows.stop)),
                outputs=(slice(image, image + 1), slice(first_row, first_row + rows)),
                window=window._replace(height=len(pixel_rows), top=max(-start, 0), rows=rows),
            )
