"""Draws a data set that needs no download: overlapping shapes on textured backgrounds, as a YOLO folder."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from detection.boxes import area, intersection, to_centres
from detection.console import progress

MAX_COVERED = 0.35  # the fraction of a box that another may hide
MAX_TURN = 0.25  # radians
OVERSAMPLING = 2  # images are drawn this much larger and then reduced, for smooth edges
JPEG_QUALITY = 92


def polygon(corners: int, inner_radius: float = 1) -> np.ndarray:
    """Returns a regular polygon, or a star if every other corner is drawn in to `inner_radius`. Shape (corners, 2)."""
    angles = 2 * np.pi * np.arange(corners) / corners
    radii = np.resize([1, inner_radius], corners)
    return np.stack([radii * np.sin(angles), -radii * np.cos(angles)], 1)


def cross() -> np.ndarray:
    """Returns a cross, as one arm turned four ways. Shape (12, 2)."""
    arm = np.array([(-0.3, -1), (0.3, -1), (0.3, -0.3)])
    quarter_turn = np.array([[0, 1], [-1, 0]])
    return np.concatenate([arm @ np.linalg.matrix_power(quarter_turn, turns) for turns in range(4)])


OUTLINES = {
    "disc": polygon(40),
    "square": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]),
    "triangle": polygon(3),
    "star": polygon(10, inner_radius=0.45),
    "cross": cross(),
}
NAMES = list(OUTLINES)


class Drawing(NamedTuple):
    image: Image.Image
    labels: list[int]
    boxes: np.ndarray  # (shapes, 4) corners, in fractions of the image

    def yolo_rows(self) -> str:
        """Returns the text of its label file."""
        rows = []
        for label, centre_box in zip(self.labels, to_centres(self.boxes), strict=True):
            x, y, width, height = centre_box
            rows.append(f"{label} {x:.5f} {y:.5f} {width:.5f} {height:.5f}\n")
        return "".join(rows)


def texture(side: int, rng: np.random.Generator) -> Image.Image:
    """Returns a square background of muted blotches at two scales."""
    coarse_side, fine_side = rng.integers([2, 16], [6, 40])
    coarse = Image.fromarray(rng.integers(30, 170, (coarse_side, coarse_side, 3), np.uint8))
    fine = Image.fromarray(rng.integers(30, 170, (fine_side, fine_side, 3), np.uint8))
    blend = Image.blend(coarse.resize(fine.size, Image.Resampling.BILINEAR), fine, 0.35)
    return blend.resize((side, side), Image.Resampling.BILINEAR)


def draw_image(side: int, rng: np.random.Generator, single: bool = False) -> Drawing:
    """Returns a square image of several shapes, or of a `single` one that is twice as large."""
    image = texture(OVERSAMPLING * side, rng)
    labels = []
    boxes = np.zeros((0, 4))
    attempts = 1 if single else rng.integers(4, 9)
    for _ in range(attempts):
        label = int(rng.integers(len(NAMES)))
        turn = rng.uniform(-MAX_TURN, MAX_TURN)
        box_size = rng.uniform(0.17, 0.38) * rng.uniform(0.85, 1.15, 2)
        if single:
            box_size *= 2
        top_left = rng.random(2) * (1 - box_size)
        box = np.concatenate([top_left, top_left + box_size])
        if (intersection(boxes, box) > MAX_COVERED * np.minimum(area(boxes), area(box))).any():
            continue

        rotation = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
        points = OUTLINES[NAMES[label]] @ rotation
        points = top_left + (points - points.min(0)) / np.ptp(points, axis=0) * box_size  # stretched to fill the box
        colour = f"hsv({rng.integers(360)},{rng.integers(30, 101)}%,{rng.integers(75, 101)}%)"
        ImageDraw.Draw(image).polygon((points * OVERSAMPLING * side).ravel().tolist(), colour, "black")
        labels.append(label)
        boxes = np.vstack([boxes, box])
    return Drawing(image.reduce(OVERSAMPLING), labels, boxes)


def draw_shapes(folder: str | Path, train: int, val: int, side: int, seed: int = 0) -> Path:
    """Draws so many images to train on and to validate on, with their labels, and returns the folder."""
    folder = Path(folder)
    rng = np.random.default_rng(seed)
    for split, count in [("val", val), ("train", train)]:  # val first, so that it is the same for any `train`
        (folder / split).mkdir(parents=True)
        for number in progress(range(count), f"drawing {split}", delay=1):
            drawing = draw_image(side, rng)
            drawing.image.save(folder / split / f"{number:05}.jpg", quality=JPEG_QUALITY)
            (folder / split / f"{number:05}.txt").write_text(drawing.yolo_rows())
    (folder / "classes.txt").write_text("\n".join(NAMES) + "\n")
    return folder


def draw_single_shapes(folder: str | Path, count: int, side: int, seed: int = 0) -> Path:
    """Draws images of one large shape each, into a subfolder for each class, and returns the folder."""
    rng = np.random.default_rng(seed)
    for number in progress(range(count), "drawing", delay=1):
        drawing = draw_image(side, rng, single=True)
        class_folder = Path(folder, NAMES[drawing.labels[0]])
        class_folder.mkdir(parents=True, exist_ok=True)
        drawing.image.save(class_folder / f"{number:05}.jpg", quality=JPEG_QUALITY)
    return Path(folder)
