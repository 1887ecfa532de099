"""Turns a Plan into pixels: with Pillow for a CPU, and with one kernel on a GPU. Both may run on any thread."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

import minidl
from detection.batches.decoding import decode, decoding_threads
from detection.batches.placement import Placement, Plan, for_both_corners
from detection.boxes import Size
from detection.data.images import ImageLike, read_image
from minidl import Array, cuda, to_device

GREY = 128  # where no image covers the canvas
HOST_CACHE_BYTES = 4 << 30
GPU_CACHE_FRACTION = 0.25  # of the card's memory
PAINT = cuda.Kernel(Path(__file__).with_name("paint.cu"), "paint").of(GREY=GREY)


class DecodedImage(NamedTuple):
    pixels: Any  # in its painter's form, and perhaps at a smaller scale than `size`
    size: Size  # of the image in its file, which is what boxes refer to
    nbytes: int


class Painter(Protocol):
    cache_bytes: int  # how much memory a Loader may fill with decoded images

    def each(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """function(item) for each item, on as many threads as suit a function that calls `read`."""

    def read(self, source: ImageLike, side: int, shrink: bool = False) -> DecodedImage:
        """The decoded image. `side` and `shrink` allow a smaller scale, as in read_image."""

    def paint(self, plan: Plan, images: Sequence[DecodedImage]) -> Array:
        """The batch, as (canvases, height, width, 3) uint8. `images` has one for each row of the plan."""


def painter_for(device: str) -> Painter:
    return GpuPainter() if device == "cuda" else HostPainter()


def paste(image: Image.Image, canvas: Image.Image, crop: np.ndarray, placement: Placement) -> None:
    """Draws `crop` of the image, which is in fractions of its sides, over the placement's visible rectangle."""
    x1, y1, x2, y2 = placement.visible.tolist()
    crop_in_pixels = tuple(crop * for_both_corners(np.array(image.size)))
    resized = image.resize((x2 - x1, y2 - y1), Image.Resampling.BILINEAR, crop_in_pixels, reducing_gap=3)
    if placement.flip:
        resized = resized.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    canvas.paste(resized, (x1, y1))


def recoloured(canvas: Image.Image, matrix: np.ndarray) -> Image.Image:
    """The canvas with each RGB value multiplied by a (3, 3) matrix."""
    with_offsets = np.column_stack([matrix, np.zeros(3)])  # Pillow takes a fourth column, which it adds
    return canvas.convert("RGB", tuple(with_offsets.ravel().tolist()))


class HostPainter:
    """A Painter whose images are Pillow's."""

    cache_bytes = HOST_CACHE_BYTES

    def each(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return [function(item) for item in items]  # on this thread: the other cores have the network to run

    def read(self, source: ImageLike, side: int, shrink: bool = False) -> DecodedImage:
        image, size = read_image(source, side, shrink)
        return DecodedImage(image, size, nbytes=4 * image.width * image.height)  # Pillow pads RGB to four bytes

    def paint(self, plan: Plan, images: Sequence[DecodedImage]) -> Array:
        canvases = [Image.new("RGB", plan.canvas, (GREY, GREY, GREY)) for _ in range(plan.batch_size)]
        crops = plan.placements.crop
        for row, image in enumerate(images):
            paste(image.pixels, canvases[plan.canvas_indices[row]], crops[row], plan.placements.take(row))
        if (plan.colours != np.eye(3)).any():
            canvases = [recoloured(canvas, matrix) for canvas, matrix in zip(canvases, plan.colours, strict=True)]
        return np.stack([np.asarray(canvas) for canvas in canvases])


class GpuPainter:
    """A Painter whose images are in the GPU's memory. Its copies and its kernel run beside the stream that trains."""

    def __init__(self) -> None:
        _, total_bytes = minidl.require_gpu().cuda.Device().mem_info
        self.cache_bytes = int(GPU_CACHE_FRACTION * total_bytes)
        self.side_stream = cuda.SideStream()

    def each(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return list(decoding_threads(minidl.get_num_threads()).map(function, items))

    def read(self, source: ImageLike, side: int, shrink: bool = False) -> DecodedImage:
        pixels, size = decode(source, side, shrink)
        with self.side_stream.stream():
            return DecodedImage(to_device(pixels, "cuda"), size, pixels.nbytes)

    def paint(self, plan: Plan, images: Sequence[DecodedImage]) -> Array:
        addresses = np.array([image.pixels.data.ptr for image in images], np.uint64)
        sides = np.array([(image.pixels.shape[1], image.pixels.shape[0]) for image in images]).reshape(-1, 2)
        crops = plan.placements.crop * for_both_corners(sides)
        placements = np.column_stack([plan.placements.visible, crops, sides, plan.placements.flip])  # as in paint.cu
        first_rows = np.searchsorted(plan.canvas_indices, np.arange(plan.batch_size + 1))
        width, height = plan.canvas
        pixel_count = plan.batch_size * height * width
        with self.side_stream.filling((plan.batch_size, height, width, 3), np.uint8) as canvases:
            PAINT.launch_over(
                pixel_count,
                to_device(addresses, "cuda"),
                to_device(placements.astype(np.float32), "cuda"),
                to_device(first_rows.astype(np.int32), "cuda"),
                to_device(plan.colours.astype(np.float32), "cuda"),
                canvases,
                width,
                height,
                pixel_count,
            )
        return canvases
