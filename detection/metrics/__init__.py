"""How good a detector is: mAP by the protocols of Pascal VOC and COCO, the best threshold, and its mistakes."""
