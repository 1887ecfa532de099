"""Draws labelled boxes on images, and puts images together as sheets."""

import colorsys
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detection.boxes import Detections
from detection.data.dataset import Dataset, Sample
from detection.data.images import ImageLike, read_image
from detection.inference.detector import Detector
from detection.inference.fonts import drawn_name, escaped, text_runs

Colour = tuple[int, int, int]
WHITE = (255, 255, 255)
GREY = (190, 190, 190)
MARGIN = 4  # pixels between the images of a sheet
CAPTION_SIZE = 14


class Mark(NamedTuple):
    """A box to draw."""

    box: Sequence[float]  # x1, y1, x2, y2
    colour: Colour
    text: str = ""
    dashed: bool = False  # a dashed box has its text at the bottom, clear of that of a solid box in the same place


class Scaled(NamedTuple):
    image: Image.Image
    scale: float  # from the file's pixels to the image's


def colour_of(label: int) -> Colour:
    """Returns a class's colour. Steps of the golden ratio keep neighbouring classes far apart in hue."""
    hue = (0.13 + 0.618034 * label) % 1
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.7, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def font_size(image: Image.Image) -> int:
    return max(max(image.size) // 55, 10)


@functools.lru_cache(32)
def load_font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@functools.lru_cache(512)
def text_mask(text: str, size: int) -> Image.Image:
    """Returns a line of text as a mask. Drawing text is slow, and the same words come in image after image."""
    runs = [(run.text, load_font(run.font, size)) for run in text_runs(text)]
    width = sum(font.getlength(piece) for piece, font in runs)
    mask = Image.new("L", (math.ceil(width), math.ceil(1.25 * size)))
    pen = ImageDraw.Draw(mask)
    x = 0.0
    for piece, font in runs:
        pen.text((x, round(0.97 * size)), piece, 255, font, anchor="ls")  # on the baseline, which all fonts share
        x += font.getlength(piece)
    return mask


def tag(text: str, size: int, colour: Colour) -> Image.Image:
    """Returns black text on a strip of colour."""
    words = [text_mask(word, size) for word in text.rsplit(" ", 1)]  # so that a name and a score are cached apart
    space = size // 3
    width = sum(word.width + space for word in words) - space
    strip = Image.new("RGB", (width + 4, words[0].height + 1), colour)
    x = 2
    for word in words:
        strip.paste("black", (x, 0), word)
        x += word.width + space
    return strip


def outline(image: Image.Image, mark: Mark) -> None:
    """Draws a mark's box, in place."""
    pen = ImageDraw.Draw(image)
    width = max(max(image.size) // 300, 2)
    x1, y1, x2, y2 = mark.box
    if not mark.dashed:
        pen.rectangle((x1, y1, x2, y2), outline=mark.colour, width=width)
        return
    dash = 4 * width
    for x in np.arange(x1, x2, 2 * dash).tolist():
        for y in (y1, y2 - width + 1):
            pen.rectangle((x, y, min(x + dash, x2), y + width - 1), mark.colour)
    for y in np.arange(y1, y2, 2 * dash).tolist():
        for x in (x1, x2 - width + 1):
            pen.rectangle((x, y, x + width - 1, min(y + dash, y2)), mark.colour)


def draw_marks(image: Image.Image, marks: Sequence[Mark], text_size: int | None = None) -> None:
    """Draws the marks, in place. The first are drawn last, so they stay on top."""
    for mark in reversed(marks):
        outline(image, mark)
    tags = []
    taken: set[tuple[int, int]] = set()  # where tags start, in steps of their height
    for mark in marks:
        if not mark.text:
            continue
        strip = tag(mark.text, text_size or font_size(image), mark.colour)
        left, top, _, bottom = map(round, mark.box)
        x = max(min(left, image.width - strip.width), 0)
        y = max(min(bottom if mark.dashed else top - strip.height, image.height - strip.height), 0)
        column = x // strip.height
        if (column, y // strip.height) in taken:  # as when one box is found under two classes
            y += strip.height
        taken.add((column, y // strip.height))
        tags.append((strip, (x, y)))
    for strip, position in reversed(tags):
        image.paste(strip, position)


def draw_boxes(image: Image.Image, boxes: np.ndarray, labels: np.ndarray, texts: Sequence[str] = ()) -> Image.Image:
    """Returns a copy of the image with (count, 4) boxes in the colours of their (count,) labels, and any texts."""
    marks = [
        Mark(box, colour_of(label), drawn_name(text, label))
        for box, label, text in zip(boxes.tolist(), labels.tolist(), texts or [""] * len(boxes), strict=True)
    ]
    image = image.copy()
    draw_marks(image, marks)
    return image


def detection_marks(found: Detections, names: Sequence[str], scale: float = 1) -> list[Mark]:
    """Returns a mark for each detection, with its name and score."""
    marks = []
    for box, score, label, own_name in found:
        name = drawn_name(names[label] if names else own_name, label)
        marks.append(Mark((box * scale).tolist(), colour_of(label), f"{name} {score:.2f}"))
    return marks


def read_to_draw_on(source: ImageLike, side: int | None) -> Scaled:
    """Returns an image that is not the caller's own. Given `side`, its longer side is brought to that."""
    image, (width, height) = read_image(source, side)
    if side is None:
        return Scaled(image.copy() if image is source else image, 1)
    scale = side / max(width, height)
    return Scaled(image.resize((max(round(width * scale), 1), max(round(height * scale), 1))), scale)


def draw_detections(
    image: ImageLike, found: Detections, names: Sequence[str] = (), side: int | None = None
) -> Image.Image:
    """Returns the image with labelled boxes. Given `side`, its longer side is brought to that first."""
    canvas, scale = read_to_draw_on(image, side)
    draw_marks(canvas, detection_marks(found, names, scale))
    return canvas


def draw_ground_truth(sample: Sample, names: Sequence[str], side: int | None = None) -> Image.Image:
    """Returns the sample's image with its labels. Difficult objects and crowds are dashed."""
    canvas, scale = read_to_draw_on(sample.path, side)
    marks = []
    for box, label, difficult in zip(sample.boxes * scale, sample.labels.tolist(), sample.difficult, strict=True):
        name = drawn_name(names[label], label)
        marks.append(Mark(box.tolist(), colour_of(label), f"{name} (difficult)" if difficult else name, difficult))
    for box, label in zip(sample.crowds * scale, sample.crowd_labels.tolist(), strict=True):
        marks.append(Mark(box.tolist(), GREY, f"{drawn_name(names[label], label)} (crowd)", dashed=True))
    draw_marks(canvas, marks)
    return canvas


def with_caption(image: Image.Image, lines: Sequence[str], width: int) -> Image.Image:
    """Returns the image under some lines of text, on white that is at least `width` wide."""
    width = max(width, image.width)
    strips = [tag(line, CAPTION_SIZE, WHITE) for line in lines]
    result = Image.new("RGB", (width, image.height + sum(strip.height for strip in strips)), WHITE)
    y = 0
    for strip in strips:
        result.paste(strip, (min(width - strip.width, 0), y))  # of a long file name, the end tells most
        y += strip.height
    result.paste(image, (0, y))
    return result


def file_caption(path: Path) -> str:
    """Returns a file's name with its folder, as it is drawn."""
    return escaped("/".join(path.parts[-2:]))


def contact_sheet(images: Sequence[Image.Image], columns: int = 4) -> Image.Image:
    """Returns the images in rows, on white."""
    rows = [images[start : start + columns] for start in range(0, len(images), columns)]
    cell_width = max(image.width for image in images) + MARGIN
    row_heights = [max(image.height for image in row) + MARGIN for row in rows]
    sheet = Image.new("RGB", (MARGIN + cell_width * len(rows[0]), MARGIN + sum(row_heights)), WHITE)
    y = MARGIN
    for row, height in zip(rows, row_heights, strict=True):
        for column, image in enumerate(row):
            sheet.paste(image, (MARGIN + column * cell_width, y))
        y += height
    return sheet


def draw_sheet(detector: Detector, paths: Sequence[Path], side: int = 400) -> Image.Image:
    """Returns a sheet of the images with what the detector finds in them."""
    results = zip(paths, detector.stream(paths), strict=True)
    return contact_sheet([draw_detections(path, found, side=side) for path, found in results])


def draw_labelled_sheet(data: Dataset, count: int = 16, side: int = 400) -> Image.Image:
    """Returns a sheet of `count` of the data's images, with their file names and ground truth."""
    samples = [data[index] for index in varied_images(data, count)]
    images = [with_caption(draw_ground_truth(s, data.names, side), [file_caption(s.path)], side) for s in samples]
    return contact_sheet(images)


def varied_images(data: Dataset, count: int) -> list[int]:
    """Returns the positions of `count` images: some that show each class, rarest first, then others from all over."""
    first_with = {label: index for index in reversed(range(len(data))) for label in data[index].labels.tolist()}
    chosen = []
    shown: set[int] = set()
    for label in np.argsort(data.class_counts(), kind="stable").tolist():
        if label in first_with and label not in shown:
            chosen.append(first_with[label])
            shown.update(data[first_with[label]].labels.tolist())
    shuffled = np.random.default_rng(0).permutation(len(data))[:count].tolist()
    return sorted(list(dict.fromkeys(chosen + shuffled))[:count])
