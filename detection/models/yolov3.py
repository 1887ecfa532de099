"""The layer lists of YOLOv3 and YOLOv3-tiny. Their numbers match Darknet's cfg files, so its weights load.

Redmon and Farhadi, "YOLOv3: An Incremental Improvement", 2018.
"""

from detection.models.layers import Conv, Layer, MaxPool, Route, Shortcut, Upsample, Yolo

ANCHORS = ((10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326))
TINY_ANCHORS = ((10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319))


def prediction(filters: int, output: Yolo) -> list[Layer]:
    """The two convolutions that make an output map, and its output layer."""
    return [Conv(filters, 3), Conv(output.filters, norm=False, activation="linear"), output]


def upsample_and_join(filters: int, finer_layer: int) -> list[Layer]:
    """Takes the features from before the last `prediction` to twice their resolution, and joins a finer map on."""
    return [Route((-4,)), Conv(filters), Upsample(), Route((-1, finer_layer))]


def bottlenecks(filters: int, repeats: int) -> list[Layer]:
    """Pairs of a 3x3 convolution and a 1x1 one of half its filters."""
    return [Conv(filters, 3), Conv(filters // 2)] * repeats


def residual_stage(filters: int, repeats: int) -> list[Layer]:
    """One of Darknet-53's five stages: it halves the resolution, and then has residual blocks."""
    block = [Conv(filters // 2), Conv(filters, 3), Shortcut((-3,))]
    return [Conv(filters, 3, stride=2), *block * repeats]


def yolov3(classes: int) -> list[Layer]:
    """Darknet-53, and predictions at strides 32, 16 and 8."""
    layers = [Conv(32, 3), *residual_stage(64, 1), *residual_stage(128, 2), *residual_stage(256, 8)]
    stride_8 = len(layers) - 1
    layers += residual_stage(512, 8)
    stride_16 = len(layers) - 1
    layers += residual_stage(1024, 4)

    layers += [Conv(512), *bottlenecks(1024, 2), *prediction(1024, Yolo(classes, ANCHORS[6:9]))]
    layers += upsample_and_join(256, stride_16)
    layers += [Conv(256), *bottlenecks(512, 2), *prediction(512, Yolo(classes, ANCHORS[3:6]))]
    layers += upsample_and_join(128, stride_8)
    layers += [Conv(128), *bottlenecks(256, 2), *prediction(256, Yolo(classes, ANCHORS[0:3]))]
    return layers


def yolov3_tiny(classes: int, as_released: bool = False) -> list[Layer]:
    """Predictions at strides 32 and 16.

    The released weights were trained with anchors 1, 2 and 3 on the fine map, though Darknet's cfg says 0, 1 and 2.
    """
    fine_anchors = TINY_ANCHORS[1:4] if as_released else TINY_ANCHORS[0:3]
    layers: list[Layer] = []
    for filters in (16, 32, 64, 128, 256):
        layers += [Conv(filters, 3), MaxPool()]
    stride_16 = len(layers) - 2
    layers += [Conv(512, 3), MaxPool(stride=1), Conv(1024, 3), Conv(256)]
    layers += prediction(512, Yolo(classes, TINY_ANCHORS[3:6]))
    layers += upsample_and_join(128, stride_16)
    layers += prediction(256, Yolo(classes, fine_anchors))
    return layers
