"""YOLOv1's layer lists: the paper's network, a small one for CPUs, and one on MobileNetV2.

Redmon, Divvala, Girshick and Farhadi, "You Only Look Once: Unified, Real-Time Object Detection", CVPR 2016.
"""

from typing import NamedTuple

from detection.models.layers import (
    Connected,
    Conv,
    Detection,
    Dropout,
    Layer,
    LogisticDetection,
    MaxPool,
    Route,
    Shortcut,
    Standardize,
    Upsample,
)

IMAGENET = Standardize(mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225))

HIDDEN_UNITS = 4096
HIDDEN_UNITS_PER_CELL = 42  # that a narrow model keeps: all that a cell predicts must pass through them


class Stage(NamedTuple):
    expansion: int
    filters: int
    repeats: int
    stride: int  # of its first block


MOBILENET_STAGES = [
    Stage(expansion=1, filters=16, repeats=1, stride=1),
    Stage(expansion=6, filters=24, repeats=2, stride=2),
    Stage(expansion=6, filters=32, repeats=3, stride=2),
    Stage(expansion=6, filters=64, repeats=4, stride=2),
    Stage(expansion=6, filters=96, repeats=3, stride=1),
    Stage(expansion=6, filters=160, repeats=3, stride=2),
    Stage(expansion=6, filters=320, repeats=1, stride=1),
]


def scaled(filters: int, width: float) -> int:
    """filters * width, as the nearest multiple of 8."""
    return max(round(filters * width / 8), 1) * 8


def backbone(width: float = 1) -> list[Layer]:
    """The 20 convolutions that the paper first trains as a classifier."""
    width = scaled(1024, width) / 1024  # so that the widest layer alone tells what all the others are

    def conv(filters: int, kernel_size: int, stride: int = 1) -> Conv:
        return Conv(scaled(filters, width), kernel_size, stride)

    return [
        conv(64, 7, stride=2), MaxPool(),
        conv(192, 3), MaxPool(),
        conv(128, 1), conv(256, 3), conv(256, 1), conv(512, 3), MaxPool(),
        *[conv(256, 1), conv(512, 3)] * 4, conv(512, 1), conv(1024, 3), MaxPool(),
        *[conv(512, 1), conv(1024, 3)] * 2,
    ]  # fmt: skip


def yolov1(classes: int, width: float = 1, grid: int = 7, boxes: int = 2, dropout: float = 0) -> list[Layer]:
    """The paper's figure 3, with batch norm after each convolution. The paper's dropout is 0.5."""
    filters = scaled(1024, width)
    fewest_hidden = min(HIDDEN_UNITS_PER_CELL * grid * grid, HIDDEN_UNITS)
    hidden = max(scaled(HIDDEN_UNITS, width), fewest_hidden)
    output = Detection(classes, boxes, side=grid)
    neck = [Conv(filters, 3), Conv(filters, 3, stride=2), Conv(filters, 3), Conv(filters, 3)]
    linear = [Connected(hidden), Dropout(dropout), Connected(output.filters, activation="linear")]
    return [*backbone(width), *neck, *linear, output]


def convolutional_output(classes: int, boxes: int) -> list[Layer]:
    """One 1x1 convolution for all the cells, in place of the paper's linear layers. It needs far fewer images."""
    output = LogisticDetection(classes, boxes)
    return [Conv(output.filters, norm=False, activation="linear"), output]


def yolov1_small(classes: int, width: float = 1, boxes: int = 2) -> list[Layer]:
    """Six 3x3 convolutions, to a stride of 16, and three blocks that widen the receptive field from 79 to 367 px."""
    filters_and_strides = [(16, 2), (32, 2), (64, 2), (64, 1), (128, 2), (128, 1)]
    body = [Conv(scaled(filters, width), 3, stride) for filters, stride in filters_and_strides]
    channels = scaled(128, width)
    # A depthwise 7x7 kernel adds 96 px at this stride, for a small fraction of a full convolution's FLOPs.
    context_block = [Conv(channels, 7, groups=channels), Conv(channels), Shortcut((-3,))]
    return [*body, *context_block * 3, *convolutional_output(classes, boxes)]


def inverted_residual(channels: int, filters: int, expansion: int, stride: int) -> list[Layer]:
    """MobileNetV2's block: expand, filter each channel on its own, and project."""
    expanded = channels * expansion
    block: list[Layer] = []
    if expansion > 1:
        block.append(Conv(expanded, activation="relu6"))
    block.append(Conv(expanded, 3, stride, groups=expanded, activation="relu6"))
    block.append(Conv(filters, activation="linear"))
    if stride == 1 and filters == channels:
        block.append(Shortcut((-len(block) - 1,)))
    return block


def yolov1_mobilenet(classes: int, width: float = 1, boxes: int = 2) -> list[Layer]:
    """Sandler, Howard, Zhu, Zhmoginov and Chen, "MobileNetV2: Inverted Residuals and Linear Bottlenecks", CVPR 2018."""
    channels = scaled(32, width)
    layers = [IMAGENET, Conv(channels, 3, stride=2, activation="relu6")]
    last_at_stride = {}  # the number of the last layer whose map has each stride
    map_stride = 2
    for stage in MOBILENET_STAGES:
        filters = scaled(stage.filters, width)
        for repeat in range(stage.repeats):
            stride = stage.stride if repeat == 0 else 1
            layers += inverted_residual(channels, filters, stage.expansion, stride)
            channels = filters
        map_stride *= stage.stride
        last_at_stride[map_stride] = len(layers) - 1
    layers.append(Conv(scaled(1280, width), activation="relu6"))

    # A classifier's last map says what is there, but hardly where. So two finer maps join it, at stride 16.
    coarse = [Conv(scaled(128, width)), Upsample()]
    fine = [Route((last_at_stride[8],)), Conv(scaled(64, width), 3, stride=2)]
    join = Route((-len(fine) - 1, -1, last_at_stride[16]))
    neck = [*coarse, *fine, join, Conv(scaled(128, width), 3), Conv(scaled(128, width), 3)]
    return [*layers, *neck, *convolutional_output(classes, boxes)]
