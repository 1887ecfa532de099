"""Adds a layer and an anchor-free head, trains a detector with them, and loads it again.

The head is a small relative of CenterNet (Zhou, Wang and Krähenbühl, "Objects as Points", 2019): each cell predicts one
box, and for each class whether an object's centre is in the cell. docs/extending.md explains the parts.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import detection
from detection.models.layers import Conv, Layer, Output, OutputMap, Shape
from minidl import Array, Tensor, array_module, cuda, fused, nn, ops

BOX_WEIGHT = 2.0
FIRST_CLASS_LOGIT = -4.0  # nearly every cell is empty


class Gate(nn.Module):
    """Squeeze and excitation: scales each channel by a factor that it works out from the whole map."""

    def __init__(self, channels: int, hidden: int) -> None:
        self.squeeze = fused.ConvBlock(channels, hidden, 1, norm=False, activation="relu")
        self.excite = fused.ConvBlock(hidden, channels, 1, norm=False, activation="logistic")

    def forward(self, x: Tensor) -> Tensor:
        means = x.mean((1, 2), keepdims=True)
        return x * self.excite(self.squeeze(means))


@dataclass(frozen=True)
class ChannelGate(Layer):
    """The description of a Gate. A checkpoint stores this class's name and its fields."""

    hidden: int = 16

    def build(self, *inputs: Shape) -> nn.Module:
        _, _, channels = inputs[0]
        return Gate(channels, self.hidden)


@dataclass(frozen=True)
class CentreHead(detection.Head):
    """A cell's channels are x and y within the cell, the logs of w and h in cells, and a logit for each class."""

    classes: int
    stride: int

    def targets(self, ground_truth: Sequence[detection.GroundTruth], size: tuple[int, int]) -> dict[str, Array]:
        width, height = size
        columns = width // self.stride
        rows = height // self.stride
        boxes = np.zeros((len(ground_truth), rows, columns, 4), np.float32)
        centres = np.zeros((len(ground_truth), rows, columns, self.classes), np.float32)
        for image, (corners, labels) in enumerate(ground_truth):
            for (x, y, w, h), label in zip(detection.to_centres(corners) / self.stride, labels, strict=True):
                column = min(int(x), columns - 1)
                row = min(int(y), rows - 1)
                boxes[image, row, column] = x - column, y - row, np.log(w), np.log(h)
                centres[image, row, column, label] = 1
        return {"boxes": boxes, "centres": centres}

    @cuda.fuse
    def loss_parts(self, outputs: list[Tensor], targets: dict[str, Array]) -> dict[str, Tensor]:
        cells = outputs[0].astype(np.float32)
        has_object = targets["centres"].max(axis=-1, keepdims=True)
        box = ((cells[..., :4] - targets["boxes"]).abs() * has_object).sum()
        centre = ops.binary_cross_entropy_with_logits(cells[..., 4:] + FIRST_CLASS_LOGIT, targets["centres"], "sum")
        return {"box": BOX_WEIGHT * box / len(cells), "centre": centre / len(cells)}

    @cuda.fuse
    def decode(self, outputs: list[Tensor], size: tuple[int, int]) -> tuple[Array, Array]:
        cells = outputs[0].astype(np.float32)
        images, rows, columns, _ = cells.shape
        xp = array_module(cells.data)  # NumPy or CuPy
        boxes = cells.data[..., :4].copy()
        boxes[..., 0] += xp.arange(columns)
        boxes[..., 1] += xp.arange(rows)[:, None]
        boxes[..., 2:] = xp.exp(xp.minimum(boxes[..., 2:], 8))
        scores = (cells[..., 4:] + FIRST_CLASS_LOGIT).sigmoid().data
        corners = detection.to_corners(boxes * self.stride)
        return corners.reshape(images, -1, 4), scores.reshape(images, -1, self.classes)


@dataclass(frozen=True)
class Centres(Output):
    """Marks the map that a CentreHead reads."""

    @property
    def filters(self) -> int:
        return 4 + self.classes

    def make_head(self, maps: Sequence[OutputMap]) -> detection.Head:
        return CentreHead(self.classes, maps[0].stride)


def centre_net(names: list[str], side: int) -> detection.Architecture:
    output = Centres(len(names))
    body = [Conv(16, 3, stride=2), Conv(32, 3, stride=2), Conv(64, 3, stride=2), Conv(64, 3), ChannelGate()]
    neck = [Conv(128, 3, stride=2), Conv(128, 3), Conv(output.filters, norm=False, activation="linear")]
    return detection.Architecture((*body, *neck, output), (side, side), tuple(names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a data set; by default, drawn shapes")
    parser.add_argument("--epochs", type=detection.positive, default=5, help="passes over the training images (5)")
    parser.add_argument("--size", type=detection.positive, default=112, help="the input's side (112)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default the GPU, if one works")
    parser.add_argument("--out", help="a new folder for the results")
    args = parser.parse_args()

    out = detection.new_folder(args.out, "custom")
    data = args.data or detection.draw_shapes(out / "shapes", train=2000, val=200, side=args.size)
    train, unseen = detection.read_for_training(data)
    model = centre_net(train.names, args.size)
    run = detection.train(model=model, data=data, epochs=args.epochs, out=out / "run", device=args.device)

    detector = detection.load(run.best, device=args.device)  # this program has defined the classes that it names
    print(detector.network)
    print(f"mAP50 {detection.evaluate(detector, unseen)['voc12']:.3f} on {len(unseen)} unseen images")


if __name__ == "__main__":
    raise SystemExit(detection.exit_status(main))
