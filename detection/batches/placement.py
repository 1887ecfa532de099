"""Where each image lies on the network's input, and so where its boxes do. No pixel is touched here."""

from typing import NamedTuple

import numpy as np

from detection.boxes import Size


def for_both_corners(xy: np.ndarray) -> np.ndarray:
    """(..., 4) as x, y, x, y from (..., 2), to go with boxes as x1, y1, x2, y2."""
    return np.concatenate([xy, xy], axis=-1)


def clip_to(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """The part of each box (..., 4) that lies in its region (..., 4)."""
    return boxes.clip(for_both_corners(regions[..., :2]), for_both_corners(regions[..., 2:]))


class Placement(NamedTuple):
    """An image of `size`, stretched over `rect` on the canvas, of which only `visible` is drawn.

    Sides and corners are whole pixels. With a leading axis, the fields describe many images at once.
    """

    size: np.ndarray  # (..., 2): the image's width and height
    rect: np.ndarray  # (..., 4): x1, y1, x2, y2 on the canvas, which it may overhang
    visible: np.ndarray  # (..., 4): the part of `rect` that is drawn
    flip: np.ndarray  # (...): whether the image is mirrored left to right

    def take(self, index: int | np.ndarray) -> "Placement":
        """The placement at one index of the leading axis, or those at many."""
        return Placement(self.size[index], self.rect[index], self.visible[index], self.flip[index])

    @property
    def scales(self) -> np.ndarray:
        """(..., 4): pixels of the canvas for each pixel of the image, for x1, y1, x2 and y2."""
        return for_both_corners((self.rect[..., 2:] - self.rect[..., :2]) / self.size)

    def mirrored(self, boxes: np.ndarray) -> np.ndarray:
        """Boxes (..., 4) of the image, mirrored where `flip` is set."""
        if not self.flip.any():  # as in every prediction
            return boxes
        width = self.size[..., 0]
        x1, y1, x2, y2 = np.moveaxis(boxes, -1, 0)
        flipped = np.stack([width - x2, y1, width - x1, y2], axis=-1)
        return np.where(self.flip[..., None], flipped, boxes)

    def to_canvas(self, boxes: np.ndarray) -> np.ndarray:
        """Boxes (..., 4) in pixels of the canvas, from boxes in pixels of the image."""
        return self.mirrored(boxes) * self.scales + for_both_corners(self.rect[..., :2])

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        """Boxes (..., 4) in pixels of the image, and clipped to it, from boxes in pixels of the canvas."""
        unscaled = (boxes - for_both_corners(self.rect[..., :2])) / self.scales
        return self.mirrored(unscaled).clip(0, for_both_corners(self.size))

    @property
    def crop(self) -> np.ndarray:
        """(..., 4): the part of the image that is visible, as fractions of its sides."""
        return self.to_image(self.visible) / for_both_corners(self.size)


def fit(size: Size | np.ndarray, canvas: Size, resize: str) -> Placement:
    """The whole image, centred on the canvas: "stretch" fills it, and "letterbox" keeps the image's aspect ratio.

    `size` is a width and height, or (images, 2) of them.
    """
    size = np.asarray(size)
    scale = canvas / size
    if resize == "letterbox":
        scale = scale.min(axis=-1, keepdims=True)
    sides = np.maximum((size * scale).round(), 1).astype(int)
    corner = (canvas - sides) // 2
    rect = np.concatenate([corner, corner + sides], axis=-1)
    return Placement(size, rect, visible=rect, flip=np.zeros(size.shape[:-1], bool))


class Plan(NamedTuple):
    """How to paint a batch. It has a row for each image that shows, in the order of their canvases."""

    canvas: Size
    colours: np.ndarray  # (canvases, 3, 3): the matrix that multiplies each RGB value
    canvas_indices: np.ndarray  # (rows,): the canvas that the image is on
    samples: np.ndarray  # (rows,): the image's index in the data set
    placements: Placement  # with a leading axis of rows

    @property
    def batch_size(self) -> int:
        return len(self.colours)


def plain_plan(samples: np.ndarray, sizes: np.ndarray, canvas: Size, resize: str) -> Plan:
    """The plan with no augmentation: each image whole, on a canvas of its own. `sizes` is (images, 2)."""
    same_colours = np.tile(np.eye(3), (len(samples), 1, 1))
    return Plan(canvas, same_colours, np.arange(len(samples)), samples, fit(sizes, canvas, resize))
