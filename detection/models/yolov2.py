"""YOLOv2's layer list. Its numbers match Darknet's cfg file, so its weights load.

Redmon and Farhadi, "YOLO9000: Better, Faster, Stronger", CVPR 2017.
"""

from detection.models.layers import Conv, Layer, MaxPool, Reorg, Route, Yolo
from detection.models.yolov3 import bottlenecks, prediction

ANCHORS = ((0.57273, 0.677385), (1.87446, 2.06253), (3.33843, 5.47434), (7.88282, 3.52778), (9.77052, 9.16828))


def yolov2(classes: int) -> list[Layer]:
    """Darknet-19, a passthrough of its map of stride 16, and predictions at stride 32."""
    layers: list[Layer] = [Conv(32, 3)]
    for filters, repeats in [(64, 0), (128, 1), (256, 1), (512, 2), (1024, 2)]:
        layers += [MaxPool(), *bottlenecks(filters, repeats), Conv(filters, 3)]
    layers += [Conv(1024, 3), Conv(1024, 3)]
    passthrough = [Route((-9,)), Conv(64), Reorg(), Route((-1, -4))]
    output = Yolo(classes, ANCHORS, in_cells=True, softmax=True, ignore_above=0.6)
    return [*layers, *passthrough, *prediction(1024, output)]
