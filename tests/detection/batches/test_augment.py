"""Plans, and the ground truth that follows from them."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

import detection
from detection.batches.augment import DRAWS, Augmentation, Planner
from detection.batches.painters import HostPainter
from detection.batches.placement import fit

from helpers import dataset, random_boxes, sample

NOTHING = Augmentation(mosaic=0, scale=1, shift=0, flip=0, hue=0, saturation=1, brightness=1)


@pytest.mark.parametrize("seed", range(8))
def test_augmented_boxes_follow_their_pixels(seed, tmp_path):
    """Each image is dark, with one box in its own colour. Large ones are decoded at a smaller scale."""
    rng = np.random.default_rng(seed)
    samples = []
    for label, colour in enumerate(["red", "lime", "blue"]):
        size = tuple(rng.integers(80, 500, 2).tolist())
        least = max(size) // 7
        corner = rng.integers(0, np.subtract(size, least) + 1)
        box = [*corner.tolist(), *rng.integers(corner + least, np.add(size, 1)).tolist()]
        image = Image.new("RGB", size)
        image.paste(colour, box)
        image.save(tmp_path / f"{label}.png")
        samples.append(sample([box], [label], size=size, path=tmp_path / f"{label}.png"))
    planner = Planner(dataset(samples, 3), ["letterbox", "stretch"][seed % 2])
    painter = HostPainter()
    images = [painter.read(one.path, 240, shrink=True) for one in samples]
    indices = np.arange(12) % 3
    canvas = tuple((32 * rng.integers(3, 6, 2)).tolist())
    moves = Augmentation(rng.random(), rng.uniform(1, 2), rng.uniform(0, 0.3), hue=0, saturation=1, brightness=1)

    boxes_seen = 0
    for augmentation in (None, moves):
        plan = planner.plan(indices, canvas, augmentation, rng.random((12, DRAWS)))
        assert all(index in plan.samples[plan.canvas_indices == number] for number, index in enumerate(indices))
        # With each image on a canvas of its own, a colour belongs to one box.
        apart = plan._replace(canvas_indices=np.arange(len(plan.samples)), colours=plan.colours[plan.canvas_indices])
        painted = painter.paint(apart, [images[index] for index in plan.samples])
        for pixels, (boxes, labels) in zip(painted, planner.ground_truth(apart), strict=True):
            for box, label in zip(boxes, labels, strict=True):
                rows, cols = np.nonzero(pixels[..., label] > 140)
                assert box == pytest.approx([cols.min(), rows.min(), cols.max() + 1, rows.max() + 1], abs=1.1)
                boxes_seen += 1
    assert boxes_seen > 15


@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
def test_boxes_come_back_from_the_canvas_as_they_went(resize):
    boxes = random_boxes(np.random.default_rng(0), 20)
    for flip in (False, True):
        placement = fit((130, 100), (64, 96), resize)._replace(flip=np.array(flip))
        assert placement.to_image(placement.to_canvas(boxes)) == pytest.approx(boxes)


def changes(augmentation):
    """The kinds of change that show in a plan of 40 canvases."""
    planner = Planner(dataset([sample([[10, 10, 40, 40]], size=(64, 64))]), "letterbox")
    plan = planner.plan(np.zeros(40, int), (64, 64), augmentation, np.random.default_rng(0).random((40, DRAWS)))
    rect = plan.placements.rect
    is_mosaic = len(plan.samples) > 40
    is_scaled = (rect[:, 2:] - rect[:, :2] != 64).any()
    on_grey = plan.colours @ np.ones(3)
    on_chroma = plan.colours @ np.array([1, -1, 0])
    found = {
        "mosaic": is_mosaic,
        "scale": is_scaled,
        "shift": rect[:, :2].any() and not is_mosaic and not is_scaled,
        "flip": plan.placements.flip.any(),
        "hue": not np.allclose(on_chroma[:, 2], 0),
        "saturation": not np.allclose(np.linalg.norm(on_chroma, axis=1), 2**0.5 * on_grey[:, 0]),
        "brightness": not np.allclose(on_grey, 1),
    }
    return {name for name, shows in found.items() if shows}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Augmentation)])
def test_each_augmentation_can_be_on_alone(name):
    assert changes(NOTHING) == set()
    assert changes(dataclasses.replace(NOTHING, **{name: getattr(Augmentation(), name)})) == {name}


@pytest.mark.parametrize(
    "option",
    [{"mosaic": 1.5}, {"flip": -0.1}, {"hue": np.nan}, {"shift": "0.1"}, {"scale": 0.5}, {"brightness": np.inf}],
)
def test_a_value_out_of_range_is_refused_by_name(option):
    (name,) = option
    with pytest.raises(detection.InputError, match=f"^{name} must be"):
        Augmentation(**option)
