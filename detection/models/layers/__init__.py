"""The kinds of layer that a model lists. Each knows its output's shape and its cost, and builds what runs it."""

from detection.models.layers.base import KINDS, MAX_SIDE, Epilogue, Layer, Shape, require
from detection.models.layers.outputs import Detection, LogisticDetection, Output, OutputMap, Yolo
from detection.models.layers.weighted import Connected, Conv, Dense, Local, LocalBlock
from detection.models.layers.weightless import (
    AvgPool,
    Dropout,
    MaxPool,
    Reorg,
    Route,
    Sam,
    ScaleChannels,
    Shortcut,
    Standardize,
    Upsample,
)
