"""The one image loader, for training and prediction: any image becomes upright 8-bit RGB."""

import functools
import io
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from detection.boxes import Size
from detection.data import jpeg
from detection.errors import InputError, needs_extra
from detection.files import read_bytes

HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".avif", *HEIC_SUFFIXES),
}
# Images that are named when they are met, but not read. Pillow would take a camera's raw file for its small preview.
UNREAD_IMAGE_SUFFIXES = {
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
    *(".dcm", ".jxl", ".psd", ".exr", ".svg"),
}
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")  # at byte 4 of the file
MAX_PIXELS = 160_000_000
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # EXIF's codes for an image that is stored with its width and height swapped
SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16, 32)

ImageLike = str | Path | Image.Image | np.ndarray


def refuse_unread_kinds(path: str | Path) -> None:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in UNREAD_IMAGE_SUFFIXES:
        raise InputError(f"{suffix} images are not read: convert it to JPEG, PNG or TIFF", path)


def open_file(path: str | Path, content: bytes | None) -> ImageFile.ImageFile:
    """Returns the image with only its header read. Its format is told by its content, not by its name."""
    refuse_unread_kinds(path)
    try:
        return Image.open(path if content is None else io.BytesIO(content))
    except Image.UnidentifiedImageError:
        start = read_bytes(path, 12)
        if not start:
            raise InputError("the file is empty", path) from None
        if start[4:] not in HEIC_BRANDS:
            raise
    try:
        with needs_extra("heic", "to read HEIC images"):
            from pillow_heif import register_heif_opener
    except InputError as error:
        raise InputError(error.message, path) from error
    register_heif_opener()
    return Image.open(path)


@contextmanager
def opened(path: str | Path, content: bytes | None = None) -> Iterator[ImageFile.ImageFile]:
    """Opens an image, from its `content` if that is at hand. What goes wrong in reading it becomes an InputError."""
    try:
        with open_file(path, content) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except InputError as error:
        raise InputError(error.message, path) from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"the image is over the limit of {MAX_PIXELS:,} pixels: scale it down", path) from error
    except Image.UnidentifiedImageError as error:
        raise InputError("this is not an image in a format that Pillow reads, or its start is damaged", path) from error
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        cause = getattr(error, "strerror", None) or f"the image is cut off or damaged ({str(error).strip()})"
        raise InputError(cause, path) from error


def orientation(image: Image.Image) -> int:
    """Returns EXIF's code for how the image is stored. 1 is upright."""
    if image.format == "PNG" and "exif" not in image.info:
        return 1  # Pillow would decode the whole PNG to look for EXIF after the pixels, where none is kept
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def upright_size(image: Image.Image) -> Size:
    """Returns the width and height that a viewer shows."""
    is_turned_by_pillow = image.format == "TIFF"
    if not is_turned_by_pillow and orientation(image) in SIDEWAYS_ORIENTATIONS:
        return image.height, image.width
    return image.size


def image_size(path: str | Path) -> Size:
    """Returns the upright width and height of an image file, from its header."""
    with opened(path) as image:
        return upright_size(image)


def verified_size(path: str | Path) -> Size:
    """Returns the upright width and height of an image file, having made sure that `read_image` can read all of it."""
    refuse_unread_kinds(path)
    content = read_bytes(path)
    header = jpeg.header_alone(content)
    if header is not None:
        with suppress(InputError):  # the whole file is then tried, for a message that names it
            return size_by_decoding_header(header)
    return size_by_decoding(path, content)


@functools.lru_cache(128)  # images from one camera or one export mostly have the very same header
def size_by_decoding_header(header: bytes) -> Size:
    return size_by_decoding("", header)


def size_by_decoding(path: str | Path, content: bytes) -> Size:
    """Returns the upright width and height of the image in `content`, having decoded it as cheaply as it can be."""
    with opened(path, content) as image:
        size = upright_size(image)
        image.draft("RGB", (1, 1))  # a JPEG is then decoded at an eighth of its width and height
        image.load()
        refuse_floats(image)
    return size


def refuse_floats(image: Image.Image) -> None:
    if image.mode == "F":
        raise InputError("floating-point pixels have no fixed range: save it with 8 or 16 bits")


def to_eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Returns wider integer pixels as uint8, in the same shape.

    Cameras store 10, 12 or 14 bits in 16 without scaling them up, so the depth is the least that holds every pixel.
    """
    pixels = pixels.clip(min=0)
    used_bits = int(pixels.max()).bit_length()
    depth = min(bits for bits in SENSOR_BIT_DEPTHS if bits >= used_bits)
    return (pixels >> (depth - 8)).astype(np.uint8)


def raw_mode(image: ImageFile.ImageFile) -> str:
    """Returns Pillow's name for how a PNG or TIFF that is not yet decoded stores its pixels, such as "RGB;16B"."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def read_sixteen_bit_colour(image: ImageFile.ImageFile, path: str | Path) -> np.ndarray:
    """Returns the upright pixels of an image with 16 bits in each channel. Shape (height, width, 3 or 4), uint16.

    Pillow keeps the high byte of each value, which leaves 12-bit data nearly black. Told that the bytes are in the
    other order, it keeps the low one, so two readings give all 16 bits.
    """
    stored = raw_mode(image)  # its last letter is the byte order: Big, Little or Native
    is_big_endian = stored.endswith("B") or (stored.endswith("N") and sys.byteorder == "big")
    swapped = stored[:-1] + ("L" if is_big_endian else "B")
    high_bytes = np.asarray(ImageOps.exif_transpose(image), np.uint16)
    with opened(path) as again:
        again.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in again.tile
        ]
        low_bytes = np.asarray(ImageOps.exif_transpose(again))
    return high_bytes << 8 | low_bytes


def to_rgb(image: Image.Image) -> Image.Image:
    """Returns the image upright, as 8-bit RGB, with transparent pixels laid on white. One that is so is not copied."""
    is_turned = image.format != "TIFF" and orientation(image) != 1  # Pillow turns a TIFF as it loads it
    image.load()
    refuse_floats(image)
    if is_turned:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # integers of 16 or 32 bits, which convert() would clip to white
        image = Image.fromarray(to_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def from_array(array: np.ndarray) -> Image.Image:
    """Returns the image in a uint8 or uint16 array of shape (height, width) or (height, width, 1, 3 or 4)."""
    has_image_shape = array.size > 0 and array.ndim >= 2 and array.shape[2:] in [(), (1,), (3,), (4,)]
    if array.dtype not in (np.uint8, np.uint16) or not has_image_shape:
        raise InputError(
            f"an image array must be uint8 or uint16, as (height, width) or (height, width, 3 or 4), "
            f"not {array.dtype} {array.shape}"
        )
    pixels = array[..., 0] if array.shape[2:] == (1,) else array
    if pixels.dtype == np.uint8:
        return Image.fromarray(pixels)
    if pixels.shape[2:] == (4,):  # opacity fills its range whatever the colours' depth
        return Image.fromarray(np.dstack([to_eight_bits(pixels[..., :3]), to_eight_bits(pixels[..., 3])]))
    return Image.fromarray(to_eight_bits(pixels))


def read_image(source: ImageLike, side: int | None = None, shrink: bool = False) -> tuple[Image.Image, Size]:
    """Returns the image as upright 8-bit RGB, and its full width and height.

    Given `side`, a large JPEG is decoded at a fraction of its size, with neither side below that. With `shrink` too,
    any file that is still much larger is scaled down to it, so that it takes little memory to keep.
    """
    if not isinstance(source, str | Path):
        image = to_rgb(source if isinstance(source, Image.Image) else from_array(np.asarray(source)))
        return image, image.size
    with opened(source) as file:
        size = upright_size(file)
        if side:
            file.draft("RGB", (side, side))
        if raw_mode(file).startswith(("RGB;16", "RGBA;16")):
            image = to_rgb(from_array(read_sixteen_bit_colour(file, source)))
        else:
            image = to_rgb(file)
    if side and shrink and max(image.size) > 1.5 * side:
        image.thumbnail((side, side), Image.Resampling.BILINEAR)
    return image, size
