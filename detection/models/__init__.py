"""The built-in models, by name."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from detection.boxes import Size
from detection.errors import InputError
from detection.models import yolov1, yolov2, yolov3
from detection.models.architecture import Architecture
from detection.models.layers import AvgPool, Connected, Layer


class Model(NamedTuple):
    layers: Callable[..., list[Layer]]  # of the class count, and of the model's own options
    side: int  # of its usual input
    resize: str = "letterbox"


MODELS = {
    "yolov1": Model(yolov1.yolov1, 448, "stretch"),  # it has too few cells to spend any on grey bars
    "yolov1-small": Model(yolov1.yolov1_small, 112),
    "yolov1-mobilenet": Model(yolov1.yolov1_mobilenet, 448),
    "yolov2": Model(yolov2.yolov2, 608),
    "yolov3": Model(yolov3.yolov3, 416),
    "yolov3-tiny": Model(yolov3.yolov3_tiny, 416),
}


def built_in(model: str, names: list[str], size: Size | None = None, **options: Any) -> Architecture:
    """That model for these classes. `options` are those of its function: width, boxes, grid or dropout."""
    if model not in MODELS:
        raise InputError(f"there is no model {model!r}: use one of {', '.join(MODELS)}, or a Darknet .cfg file")
    chosen = MODELS[model]
    unknown = options.keys() - inspect.signature(chosen.layers).parameters
    if unknown:
        raise InputError(f"{model} has no option {' or '.join(sorted(unknown))}")
    layers = chosen.layers(len(names), **options)
    architecture = Architecture(tuple(layers), (chosen.side, chosen.side), tuple(names), chosen.resize)
    return architecture.at_size(size or architecture.size)


def yolov1_classifier(names: list[str], side: int = 224, width: float = 1) -> Architecture:
    """YOLOv1's backbone under an average pool and one linear layer."""
    layers = [*yolov1.backbone(width), AvgPool(), Connected(len(names), activation="linear")]
    architecture = Architecture(tuple(layers), (side, side), tuple(names), "stretch")
    architecture.check()
    return architecture
