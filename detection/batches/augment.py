"""Augmentation: random plans, and the ground truth that follows from them.

A whole batch is planned in one set of array operations, because a GPU trains on images faster than Python can visit
them one by one.
"""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from detection.batches.placement import Placement, Plan, clip_to, fit, plain_plan
from detection.boxes import Size, area
from detection.data.dataset import Dataset
from detection.errors import InputError
from detection.heads import GroundTruth

MIN_VISIBLE = 0.25  # the fraction of a box that must stay on the canvas; with less, it can't be recognised
QUADRANTS = 4  # the images of a mosaic

# The random numbers of a canvas, and of each image on it, by name. All are uniform from 0 to 1. Their order decides
# the batches of a seed, so a run that is resumed relies on it.
IMAGE_DRAWS = np.dtype([("scale", "f8"), ("position", "f8", 2), ("shift", "f8", 2), ("flip", "f8"), ("sample", "f8")])
CANVAS_DRAWS = np.dtype(
    [
        ("mosaic", "f8"),
        ("centre", "f8", 2),
        ("quadrant", "f8"),
        ("hue", "f8"),
        ("saturation", "f8"),
        ("brightness", "f8"),
        ("images", IMAGE_DRAWS, QUADRANTS),
    ]
)
DRAWS = CANVAS_DRAWS.itemsize // np.dtype("f8").itemsize


@dataclass(frozen=True)
class Augmentation:
    """How far each change may go. 0 turns off a probability or a fraction, and 1 a factor."""

    mosaic: float = 1.0  # the probability that four images are on the canvas
    scale: float = 1.5  # larger or smaller by up to this factor
    shift: float = 0.1  # as a fraction of the canvas
    flip: float = 0.5  # the probability of a left-right mirror
    hue: float = 0.02  # as a fraction of a full turn
    saturation: float = 1.5  # more or less by up to this factor
    brightness: float = 1.4  # likewise

    def __post_init__(self) -> None:
        for name in ("mosaic", "shift", "flip", "hue"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
                raise InputError(f"{name} must be from 0 (none) to 1, not {value!r}")
        for name in ("scale", "saturation", "brightness"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 1 <= float(value) < math.inf):
                raise InputError(f"{name} must be a factor of 1 (no change) or more, not {value!r}")


def signed(draws: np.ndarray) -> np.ndarray:
    """Numbers from -1 to 1, for numbers from 0 to 1."""
    return 2 * draws - 1


def colour_matrices(augmentation: Augmentation, draws: np.ndarray) -> np.ndarray:
    """(canvases, 3, 3) matrices on RGB, from (canvases,) CANVAS_DRAWS.

    Hue turns colours round the grey axis, saturation moves them away from it, and brightness scales them.
    """
    angle = 2 * np.pi * augmentation.hue * signed(draws["hue"])[:, None, None]
    saturation = augmentation.saturation ** signed(draws["saturation"])[:, None, None]
    brightness = augmentation.brightness ** signed(draws["brightness"])[:, None, None]
    grey = np.full((3, 3), 1 / 3)  # projects a colour onto the grey axis
    chroma = np.eye(3) - grey  # leaves the rest
    quarter_turn = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / 3**0.5
    turned = np.cos(angle) * chroma + np.sin(angle) * quarter_turn
    return brightness * (grey + saturation * turned)


def quadrants(centres: np.ndarray, canvas: Size) -> np.ndarray:
    """(canvases * 4, 4): the four rectangles that meet at each canvas's centre (canvases, 2), in reading order."""
    width, height = canvas
    x, y, left, top, right, bottom = np.broadcast_arrays(centres[:, 0], centres[:, 1], 0, 0, width, height)
    corners = np.array([[left, top, x, y], [x, top, right, y], [left, y, x, bottom], [x, y, right, bottom]])
    return np.moveaxis(corners, -1, 0).reshape(-1, 4)


def random_placements(
    fitted: Placement, regions: np.ndarray, max_shifts: np.ndarray, augmentation: Augmentation, draws: np.ndarray
) -> Placement:
    """Each image at a random scale and place: inside its region or covering it, give or take a shift.

    `regions` is (images, 4), `max_shifts` is (images,) fractions of them, and `draws` is (images,) IMAGE_DRAWS.
    """
    region_corner = regions[:, :2]
    region_sides = regions[:, 2:] - region_corner
    scale = augmentation.scale ** signed(draws["scale"])[:, None]
    sides = np.maximum((fitted.rect[:, 2:] - fitted.rect[:, :2]) * scale, 1).round()
    offset = (region_sides - sides) * draws["position"]
    shift = region_sides * max_shifts[:, None] * signed(draws["shift"])
    corner = (region_corner + offset + shift).round()
    rect = np.hstack([corner, corner + sides]).astype(int)
    return Placement(fitted.size, rect, visible=clip_to(rect, regions), flip=draws["flip"] < augmentation.flip)


class Planner:
    """Plans batches of one data set, whose boxes it holds in one table."""

    def __init__(self, data: Dataset, resize: str) -> None:
        self.resize = resize
        self.sizes = np.array([sample.size for sample in data])
        self.boxes = np.concatenate([sample.boxes for sample in data])
        self.labels = np.concatenate([sample.labels for sample in data])
        self.box_counts = np.array([len(sample.boxes) for sample in data])
        self.first_boxes = self.box_counts.cumsum() - self.box_counts

    def plan(self, indices: np.ndarray, canvas: Size, augmentation: Augmentation | None, draws: np.ndarray) -> Plan:
        """The plan of a canvas for each of these samples. `draws` is (len(indices), DRAWS): nothing else is random."""
        if augmentation is None:
            return plain_plan(indices, self.sizes[indices], canvas, self.resize)
        canvas_draws = np.ascontiguousarray(draws, np.float64).view(CANVAS_DRAWS).reshape(-1)
        image_draws = canvas_draws["images"].reshape(-1)
        is_mosaic = canvas_draws["mosaic"] < augmentation.mosaic

        # A single image is a mosaic whose centre lies in the far corner, which leaves the other three no room.
        mosaic_centres = (0.25 + canvas_draws["centre"] / 2) * canvas
        regions = quadrants(np.where(is_mosaic[:, None], mosaic_centres, canvas).astype(int), canvas)

        # One quadrant has the canvas's own sample, and the others have any.
        samples = (image_draws["sample"] * len(self.sizes)).astype(int)
        own_quadrant = np.where(is_mosaic, QUADRANTS * canvas_draws["quadrant"], 0).astype(int)
        samples[QUADRANTS * np.arange(len(indices)) + own_quadrant] = indices

        max_shifts = np.where(is_mosaic, 0, augmentation.shift).repeat(QUADRANTS)
        fitted = fit(self.sizes[samples], canvas, self.resize)
        placements = random_placements(fitted, regions, max_shifts, augmentation, image_draws)
        showing = np.flatnonzero(area(placements.visible) > 0)
        colours = colour_matrices(augmentation, canvas_draws)
        return Plan(canvas, colours, showing // QUADRANTS, samples[showing], placements.take(showing))

    def ground_truth(self, plan: Plan) -> list[GroundTruth]:
        """For each canvas, the boxes on it in its own pixels, and their labels."""
        # Every box of every image in the plan: its row of the plan, and its index in our table.
        counts = self.box_counts[plan.samples]
        rows = np.repeat(np.arange(len(counts)), counts)
        number_in_image = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        in_table = self.first_boxes[plan.samples][rows] + number_in_image

        placements = plan.placements.take(rows)
        moved = placements.to_canvas(self.boxes[in_table])
        clipped = clip_to(moved, placements.visible)
        kept = area(clipped) > MIN_VISIBLE * area(moved)

        canvas_starts = np.searchsorted(plan.canvas_indices[rows[kept]], np.arange(1, plan.batch_size))
        boxes = np.split(clipped[kept], canvas_starts)
        labels = np.split(self.labels[in_table[kept]], canvas_starts)
        return [GroundTruth(*pair) for pair in zip(boxes, labels, strict=True)]
