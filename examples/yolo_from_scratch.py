"""A whole YOLOv1 in one file, on minidl's engine alone: data, targets, model, loss, decoding, NMS and mAP.

It follows Redmon, Divvala, Girshick and Farhadi, "You Only Look Once: Unified, Real-Time Object Detection", CVPR 2016,
and learns to find discs, squares and triangles in small drawn images.

Boxes are fractions of the image, either as corners (x1, y1, x2, y2) or in centre form (x, y, w, h).
"""

import argparse
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

import minidl
from minidl import Tensor, nn, optim

CLASS_NAMES = ("disc", "square", "triangle")
IMAGE_SIZE = 56  # pixels along each side

S = 7  # cells along each side of the grid
B = 2  # boxes that each cell predicts
C = len(CLASS_NAMES)

LAMBDA_COORD = 5.0  # the weight of a box's position and size
LAMBDA_NOOBJ = 0.5  # the weight of the many boxes that hold no object

BATCH_SIZE = 32
PEAK_LEARNING_RATE = 5e-3


# ---- Data


class Sample(NamedTuple):
    image: np.ndarray  # (IMAGE_SIZE, IMAGE_SIZE, 3), from 0 to 1
    boxes: np.ndarray  # (objects, 4) corners
    labels: np.ndarray  # (objects,) indices into CLASS_NAMES


def draw_sample(rng: np.random.Generator) -> Sample:
    """Returns a noisy image with up to three shapes that don't overlap."""
    background = rng.integers(0, 90, (IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
    image = Image.fromarray(background)
    canvas = ImageDraw.Draw(image)
    boxes = np.zeros((0, 4))
    labels = []
    for _ in range(3):
        side = rng.integers(12, 26)
        left, top = rng.integers(0, IMAGE_SIZE - side + 1, 2)
        box = np.array([left, top, left + side, top + side]) / IMAGE_SIZE
        if (compute_iou(box, boxes) > 0).any():
            continue
        label = rng.integers(C)
        colour = tuple(rng.integers(120, 256, 3))
        right = left + side - 1  # Pillow includes the last pixel
        bottom = top + side - 1
        if CLASS_NAMES[label] == "disc":
            canvas.ellipse((left, top, right, bottom), colour)
        elif CLASS_NAMES[label] == "square":
            canvas.rectangle((left, top, right, bottom), colour)
        else:
            canvas.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
        boxes = np.vstack([boxes, box])
        labels.append(label)
    return Sample(np.asarray(image, np.float32) / 255, boxes, np.array(labels))


# ---- Boxes


def convert_to_corners(centres: np.ndarray) -> np.ndarray:
    """Returns (..., 4) corners for (..., 4) boxes in centre form."""
    half_size = centres[..., 2:] / 2
    return np.concatenate([centres[..., :2] - half_size, centres[..., :2] + half_size], -1)


def compute_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the (...) intersection over union of (..., 4) corners that broadcast against each other."""
    top_left = np.maximum(a[..., :2], b[..., :2])
    bottom_right = np.minimum(a[..., 2:], b[..., 2:])
    intersection = (bottom_right - top_left).clip(min=0).prod(-1)
    area_a = (a[..., 2:] - a[..., :2]).prod(-1)
    area_b = (b[..., 2:] - b[..., :2]).prod(-1)
    union = area_a + area_b - intersection
    return intersection / np.where(union > 0, union, 1)


# ---- Targets (section 2 of the paper)


class Targets(NamedTuple):
    """What each cell should predict. The axis of length 1 broadcasts over the cell's B boxes."""

    has_object: np.ndarray  # (images, S, S, 1): 1 or 0
    classes: np.ndarray  # (images, S, S, C): 1 for the object's class
    xy: np.ndarray  # (images, S, S, 1, 2): the centre within its cell, from 0 to 1
    wh: np.ndarray  # (images, S, S, 1, 2): the size, as a fraction of the image


def build_targets(samples: list[Sample]) -> Targets:
    """Gives each object to the cell that holds its centre. A cell has room for one object."""
    grid = (len(samples), S, S)
    shapes = [(*grid, 1), (*grid, C), (*grid, 1, 2), (*grid, 1, 2)]
    targets = Targets(*(np.zeros(shape, np.float32) for shape in shapes))
    for image_index, sample in enumerate(samples):
        for box, label in zip(sample.boxes, sample.labels, strict=True):
            centre_in_cells = (box[:2] + box[2:]) / 2 * S
            column, row = centre_in_cells.astype(int)
            cell = (image_index, row, column)
            targets.has_object[cell] = 1
            targets.classes[cell] = np.arange(C) == label
            targets.xy[cell] = centre_in_cells - (column, row)
            targets.wh[cell] = box[2:] - box[:2]
    return targets


# ---- Model (section 2.1)


def build_block(in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.LeakyReLU(0.1))


def build_model() -> nn.Sequential:
    """Returns a network from (images, 56, 56, 3) to (images, S, S, C + 5 * B).

    The paper's has 24 convolutions and two linear layers. A last 1x1 convolution needs far fewer images to learn.
    """
    return nn.Sequential(
        build_block(3, 16, stride=2),
        build_block(16, 32, stride=2),
        build_block(32, 64, stride=2),
        build_block(64, 64, stride=1),
        build_block(64, 64, stride=1),
        nn.Conv2d(64, C + 5 * B, 1),
    )


class Predictions(NamedTuple):
    classes: Tensor  # (images, S, S, C): the score of each class, if the cell has an object
    confidence: Tensor  # (images, S, S, B): the IoU that each box expects with an object
    xy: Tensor  # (images, S, S, B, 2): as in Targets
    root_wh: Tensor  # (images, S, S, B, 2): the square roots of the sizes


def split_output(output: Tensor) -> Predictions:
    """A cell's channels are its C class scores, and then B times (confidence, x, y, root w, root h)."""
    boxes = output[..., C:].reshape(len(output), S, S, B, 5)
    return Predictions(output[..., :C], boxes[..., 0], boxes[..., 1:3], boxes[..., 3:5])


# ---- Loss (section 2.2, equation 3)


def find_responsible_boxes(predicted: Predictions, targets: Targets) -> tuple[np.ndarray, np.ndarray]:
    """Returns 1 for the box that is responsible for its cell's object, and each box's IoU with that object.

    Both are (images, S, S, B). They are plain arrays, so no gradient flows through this choice.
    """
    # A box and its object share a cell, so the cell's own position does not matter.
    boxes = np.concatenate([predicted.xy.data / S, predicted.root_wh.data**2], -1)
    objects = np.concatenate([targets.xy / S, targets.wh], -1)
    iou = compute_iou(convert_to_corners(boxes), convert_to_corners(objects))
    distance = ((boxes - objects) ** 2).sum(-1)
    best = np.where(iou > 0, iou, -distance).argmax(-1)  # the nearest box, if none overlaps
    is_best = best[..., None] == np.arange(B)
    return is_best * targets.has_object, iou


def sum_squared_errors(prediction: Tensor, target: np.ndarray | float, mask: np.ndarray) -> Tensor:
    error = prediction - target
    return (error * error * mask).sum()


def compute_loss(output: Tensor, targets: Targets) -> Tensor:
    """Returns the paper's five terms, added up, as a mean over the images."""
    predicted = split_output(output)
    responsible, iou = find_responsible_boxes(predicted, targets)

    centre = sum_squared_errors(predicted.xy, targets.xy, responsible[..., None])
    # With square roots, an error of a few pixels counts for more in a small box than in a large one.
    size = sum_squared_errors(predicted.root_wh, np.sqrt(targets.wh), responsible[..., None])
    objectness = sum_squared_errors(predicted.confidence, iou, responsible)
    background = sum_squared_errors(predicted.confidence, 0, 1 - responsible)
    classes = sum_squared_errors(predicted.classes, targets.classes, targets.has_object)

    total = LAMBDA_COORD * (centre + size) + objectness + LAMBDA_NOOBJ * background + classes
    return total / len(output)


def train_model(model: nn.Module, step_count: int, rng: np.random.Generator) -> None:
    """Trains on new images at every step."""
    optimizer = optim.Adam(model.parameters())
    for step in range(step_count):
        samples = [draw_sample(rng) for _ in range(BATCH_SIZE)]
        images = Tensor(np.stack([sample.image for sample in samples]))
        loss = compute_loss(model(images), build_targets(samples))

        optimizer.lr = PEAK_LEARNING_RATE * optim.warmup(step, step_count // 20) * optim.cosine(step, step_count)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


# ---- Inference (section 2.3)


class Detections(NamedTuple):
    """The objects that were found in one image."""

    boxes: np.ndarray  # (count, 4) corners
    scores: np.ndarray  # (count,)
    labels: np.ndarray  # (count,)


def decode_output(output: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Returns (images, S * S * B, 4) corners, and their (images, S * S * B, C) scores by the paper's equation 1."""
    predicted = split_output(output)
    columns, rows = np.meshgrid(np.arange(S), np.arange(S))
    cell_corners = np.stack([columns, rows], -1)[:, :, None]  # (S, S, 1, 2)
    centres = (cell_corners + predicted.xy.data) / S
    boxes = convert_to_corners(np.concatenate([centres, predicted.root_wh.data**2], -1))
    scores = predicted.confidence.data.clip(0, 1)[..., None] * predicted.classes.data.clip(0, 1)[..., None, :]
    return boxes.reshape(len(output), -1, 4), scores.reshape(len(output), -1, C)


def suppress_non_maxima(candidates: Detections, max_iou: float = 0.45) -> list[int]:
    """Returns the indices that NMS keeps, best first: those that overlap no better kept box of their class."""
    kept: list[int] = []
    for index in np.argsort(-candidates.scores, kind="stable"):
        overlaps = compute_iou(candidates.boxes[index], candidates.boxes[kept]) > max_iou
        has_same_class = candidates.labels[kept] == candidates.labels[index]
        if not (overlaps & has_same_class).any():
            kept.append(int(index))
    return kept


def detect_objects(model: nn.Module, images: np.ndarray, min_score: float = 0.01) -> list[Detections]:
    """Returns the detections in each of (images, IMAGE_SIZE, IMAGE_SIZE, 3)."""
    with minidl.no_grad():
        output = model.eval()(Tensor(images))
    results = []
    for boxes, scores in zip(*decode_output(output), strict=True):
        box_indices, labels = np.nonzero(scores > min_score)
        candidates = Detections(boxes[box_indices], scores[box_indices, labels], labels)
        kept = suppress_non_maxima(candidates)
        results.append(Detections(candidates.boxes[kept], candidates.scores[kept], candidates.labels[kept]))
    return results


# ---- Evaluation (section 4, by the protocol of Pascal VOC 2012)


def find_true_positives(detections: Detections, sample: Sample) -> np.ndarray:
    """Returns (count,) booleans for detections that come best first. Each object can be found only once."""
    is_true_positive = np.zeros(len(detections.scores), bool)
    is_found = np.zeros(len(sample.labels), bool)
    for index, (box, label) in enumerate(zip(detections.boxes, detections.labels, strict=True)):
        iou = compute_iou(box, sample.boxes) * (sample.labels == label)
        best = iou.argmax()
        if iou[best] >= 0.5 and not is_found[best]:
            is_true_positive[index] = True
            is_found[best] = True
    return is_true_positive


def compute_average_precision(scores: np.ndarray, is_true_positive: np.ndarray, object_count: int) -> float:
    """Returns the area under one class's precision-recall curve, from its (count,) detections in all the images."""
    ranked = is_true_positive[np.argsort(-scores, kind="stable")]
    precision = np.cumsum(ranked) / np.arange(1, len(ranked) + 1)
    best_from_here_on = np.maximum.accumulate(precision[::-1])[::-1]
    return float(best_from_here_on[ranked].sum() / object_count)  # each true positive adds 1 / object_count of recall


def compute_map50(results: list[Detections], samples: list[Sample]) -> float:
    """Returns the mean average precision over the classes, where a match needs an IoU of 0.5."""
    is_true_positive = np.concatenate(list(map(find_true_positives, results, samples)))
    scores = np.concatenate([detections.scores for detections in results])
    labels = np.concatenate([detections.labels for detections in results])
    true_labels = np.concatenate([sample.labels for sample in samples])
    precisions = []
    for label, object_count in zip(*np.unique(true_labels, return_counts=True), strict=True):
        in_class = labels == label
        precisions.append(compute_average_precision(scores[in_class], is_true_positive[in_class], object_count))
    return float(np.mean(precisions))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="training steps")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    minidl.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    model = build_model()
    train_model(model, args.steps, rng)

    unseen = [draw_sample(rng) for _ in range(300)]
    results = detect_objects(model, np.stack([sample.image for sample in unseen]))
    print(f"mAP50 {compute_map50(results, unseen):.3f} on {len(unseen)} unseen images")


if __name__ == "__main__":
    main()
