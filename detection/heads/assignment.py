"""Which of YOLOv3's predictions are positives, each responsible for an object. It depends on the labels alone."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from detection.boxes import Size, shape_iou
from detection.heads.anchor_grid import Scale

NEAR_ANCHOR_IOU = 0.5
MAX_SIDE_RATIO = 2.5  # between an object and an anchor that suits it, in width and in height
MAX_CENTRE_GAP = 0.05  # between an object's centre and a cell that is near it, as a fraction of the object's side
LEAST_OBJECT_WEIGHT = 4.0  # the sum over its positives: a small object has few, and would be drowned out


class Objects(NamedTuple):
    """The ground truth of a whole batch."""

    boxes: np.ndarray  # (objects, 4): centre and size, in pixels
    labels: np.ndarray  # (objects,)
    images: np.ndarray  # (objects,): the image that each is in


class Assignment(NamedTuple):
    """Predictions are numbered through the batch: image * predictions per image + place in the anchor grid."""

    positives: np.ndarray  # (positives,)
    objects: np.ndarray  # (positives,): the object that each is responsible for
    ignored: np.ndarray  # other predictions that are not taught to be background
    weights: np.ndarray | None = None  # (positives,): of their losses; with None, each is 1


class Candidates(NamedTuple):
    """Each field is (objects, anchors)."""

    predictions: np.ndarray  # the prediction with that anchor, in the cell that holds the object's centre
    anchor_iou: np.ndarray  # of the object's shape with that anchor


class MapView(NamedTuple):
    """The objects as one output map sees them."""

    scale: Scale
    grid: np.ndarray  # (2,): its columns and rows
    first: np.ndarray  # (objects,): the number of its first prediction in each one's image
    centres: np.ndarray  # (objects, 2): in cells

    @property
    def own_cells(self) -> np.ndarray:
        """The column and row that hold each object's centre: (objects, 2)."""
        return self.centres.astype(int).clip(0, self.grid - 1)

    def predictions(self, cells: np.ndarray) -> np.ndarray:
        """The predictions (objects, anchors) of one cell for each object, given as columns and rows (objects, 2)."""
        columns, _ = self.grid
        anchors = len(self.scale.anchors)
        first_in_cell = self.first + (cells[:, 1] * columns + cells[:, 0]) * anchors
        return first_in_cell[:, None] + np.arange(anchors)


def map_views(objects: Objects, scales: Sequence[Scale], size: Size) -> Iterator[MapView]:
    first = objects.images * sum(scale.num_predictions(size) for scale in scales)
    for scale in scales:
        yield MapView(scale, np.array(scale.grid(size)), first, objects.boxes[:, :2] / scale.stride)
        first = first + scale.num_predictions(size)


def candidates(objects: Objects, scales: Sequence[Scale], size: Size) -> list[Candidates]:
    """The candidates on each output map."""
    return [
        Candidates(view.predictions(view.own_cells), shape_iou(objects.boxes[:, 2:], np.array(view.scale.anchors)))
        for view in map_views(objects, scales, size)
    ]


def joined(groups: Sequence[Candidates]) -> Candidates:
    """The candidates of several maps, as if they were on one."""
    predictions = np.hstack([group.predictions for group in groups])
    anchor_iou = np.hstack([group.anchor_iou for group in groups])
    return Candidates(predictions, anchor_iou)


def best_free(group: Candidates) -> np.ndarray:
    """For each object, its candidate of highest anchor IoU that no other object has taken, as (objects,).

    Objects that fit an anchor better choose first. One that finds all its candidates taken shares its first choice.
    """
    preference = np.argsort(-group.anchor_iou, axis=1, kind="stable")
    choices = np.take_along_axis(group.predictions, preference, axis=1)
    chosen = choices[:, 0].copy()
    taken = np.zeros(group.predictions.max(initial=0) + 1, bool)
    waiting = np.argsort(-group.anchor_iou.max(axis=1), kind="stable")
    for choice in choices.T:  # everyone's first choice, then the second choice of those who are left, and so on
        wanted, first_to_ask = np.unique(choice[waiting], return_index=True)
        served = first_to_ask[~taken[wanted]]
        chosen[waiting[served]] = choice[waiting[served]]
        taken[wanted] = True
        waiting = np.delete(waiting, served)
        if not len(waiting):
            break
    return chosen


def best_anchor(objects: Objects, scales: Sequence[Scale], size: Size) -> Assignment:
    """Darknet's rule: one positive for each object, with the best anchor of all the maps."""
    positives = best_free(joined(candidates(objects, scales, size)))
    return Assignment(positives, np.arange(len(positives)), ignored=np.zeros(0, int))


def each_scale(objects: Objects, scales: Sequence[Scale], size: Size) -> Assignment:
    """The rule of Aladdin Persson's tutorial: a positive on each map. Other anchors that fit well are ignored."""
    groups = candidates(objects, scales, size)
    positives = np.concatenate([best_free(group) for group in groups])
    owners = np.tile(np.arange(len(objects.labels)), len(scales))
    every = joined(groups)
    return Assignment(positives, owners, ignored=every.predictions[every.anchor_iou > NEAR_ANCHOR_IOU])


class Offers(NamedTuple):
    """Pairs of a prediction and an object that it could be responsible for. Each field is (pairs,)."""

    predictions: np.ndarray
    objects: np.ndarray
    distances: np.ndarray  # from the middle of the prediction's cell to the object's centre, in cells


def offers_on(view: MapView, objects: Objects) -> Iterator[Offers]:
    """The anchors that suit each object, in the cell of its centre and in a neighbour on each axis if that is near."""
    ratios = objects.boxes[:, None, 2:] / np.array(view.scale.anchors)
    suits = ((ratios < MAX_SIDE_RATIO) & (ratios > 1 / MAX_SIDE_RATIO)).all(axis=2)  # (objects, anchors)

    sides = objects.boxes[:, 2:] / view.scale.stride  # in cells
    own_cells = view.own_cells
    toward_nearer_edge = np.where(view.centres - own_cells < 0.5, -1, 1)
    for axes in ([0, 0], [1, 0], [0, 1]):
        cells = own_cells + toward_nearer_edge * axes
        offsets = np.abs(view.centres - (cells + 0.5))
        # A prediction's centre can't leave its cell, so across a wider gap its box would be a poor one.
        is_near = (offsets - 0.5 <= MAX_CENTRE_GAP * sides).all(axis=1)
        is_on_map = ((cells >= 0) & (cells < view.grid)).all(axis=1)
        owners, anchors = np.nonzero(suits & (is_near & is_on_map)[:, None])
        yield Offers(view.predictions(cells)[owners, anchors], owners, offsets[owners].sum(axis=1))


def nearby(objects: Objects, scales: Sequence[Scale], size: Size) -> Assignment:
    """Darknet's positive, and every other that `offers_on` finds, so that each step learns more from each object.

    A prediction that suits several objects goes to the nearest. The idea is that of Glenn Jocher's YOLOv5.
    """
    offers = [offer for view in map_views(objects, scales, size) for offer in offers_on(view, objects)]
    nearest_first = np.argsort(np.concatenate([offer.distances for offer in offers]), kind="stable")
    predictions = np.concatenate([offer.predictions for offer in offers])[nearest_first]
    owners = np.concatenate([offer.objects for offer in offers])[nearest_first]

    best = best_anchor(objects, scales, size)
    _, winners = np.unique(predictions, return_index=True)
    winners = winners[~np.isin(predictions[winners], best.positives)]
    positives = np.concatenate([best.positives, predictions[winners]])
    owners = np.concatenate([best.objects, owners[winners]])
    weights = np.maximum(LEAST_OBJECT_WEIGHT / np.bincount(owners)[owners], 1)
    return Assignment(positives, owners, best.ignored, weights)


RULES: dict[str, Callable[[Objects, Sequence[Scale], Size], Assignment]] = {
    "best-anchor": best_anchor,
    "each-scale": each_scale,
    "nearby": nearby,
}
