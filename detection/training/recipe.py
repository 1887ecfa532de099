"""The recipe of a run: its options, and defaults for the batch, learning rate and augmentation that need no tuning.

Messages name an option in backticks, as Python spells it. The command turns that into its flag.
"""

import math
import numbers
import os
from collections.abc import Container
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from detection.batches.augment import Augmentation
from detection.boxes import Size, parse_size
from detection.data.dataset import Dataset
from detection.data.readers import EXPECTED
from detection.data.splits import DataSources, as_list
from detection.errors import InputError
from detection.files import read_names
from detection.heads.yolov3 import ASSIGNMENTS, BOX_LOSSES
from detection.models import MODELS
from detection.models.architecture import Architecture
from detection.models.first_weights import cell_aligned_layers
from detection.models.network import Network
from minidl import optim

PEAK_LR = 2e-3  # at batch 16
LINEAR_PEAK_LR = 3e-4  # with linear layers, each of whose outputs feels thousands of weights move at once
FINAL_LR_FRACTION = 0.02
FULL_RATE_INPUTS = 190  # linear layers that start cell by cell learn at this over their number of inputs
ANCHOR_OUTPUT_LR_SCALE = 4.0  # new classes' weights start near 0, and must soon be as large as trained ones

# Multipliers of the learning rate for layers that already know the data's classes. Most of what they could do is
# forget, and the fewer the images, the more so.
KNOWN_CLASS_LR_SCALE = 0.1
LEAST_LR_SCALE = 0.01
AMPLE_IMAGES_PER_CLASS = 500

# The last epochs see images like those that the model will be used on: no mosaic, and the true size.
FINAL_EPOCHS_FRACTION = 0.2
FINAL_EPOCHS_SCALE = 1.25
MULTI_SCALE_FACTORS = (0.8, 0.9, 1.0, 1.1, 1.2)

# A run this short can't overfit its images, so strong augmentation would only slow it down.
SHORT_RUN_EPOCHS = 30
SHORT_RUN_AUGMENTATION: dict[str, Any] = {"mosaic": 0, "scale": 1.25, "multi_scale": False}

# What YOLOv2 and YOLOv3 get for new classes.
ANCHOR_HEAD_OPTIONS = {"assignment": "nearby", "box_loss": "ciou+l1"}
ANCHOR_SCHEDULE: dict[str, Any] = {"schedule": "linear", "settle": 0.3}
LINEAR_DECAY_FRACTION = 0.7  # of the run; before that, the rate stays at its peak
SETTLED_LIMITS = {"mosaic": 0, "scale": 1.05, "shift": 0.05, "hue": 0, "saturation": 1.1, "brightness": 1.1}
FEW_STEPS = 1000  # a run with fewer at the usual batch gains more from twice the steps than it loses to their noise

IN_MEMORY = "(a Dataset)"  # stands in options.json for data that was a Python object

USUAL_AUGMENTATION = Augmentation()
NO_AUGMENTATION = Augmentation(mosaic=0, scale=1, shift=0, flip=0, hue=0, saturation=1, brightness=1)


@dataclass(frozen=True)
class Rule:
    """What values an option takes, and its help. `minidl train` makes a flag from it."""

    kind: type
    help: str
    least: float = 0  # for numbers
    most: float = math.inf
    choices: tuple[str, ...] | None = None
    several: bool = False

    def check(self, name: str, value: Any) -> None:
        if self.kind in (int, float):
            is_number = isinstance(value, numbers.Integral if self.kind is int else numbers.Real)
            if not (is_number and self.least <= value < math.inf):
                wanted = "whole number" if self.kind is int else "number"
                raise InputError(f"`{name}` must be a {wanted} of at least {self.least:g}, not {value!r}")
            if value > self.most:
                raise InputError(f"`{name}` must be at most {self.most:g}, not {value!r}")
        if self.kind is bool and value not in (True, False):
            raise InputError(f"`{name}` must be True or False, not {value!r}")
        if self.choices and value not in self.choices:
            raise InputError(f"`{name}` must be one of {', '.join(self.choices)}, not {value!r}")


def option(default: Any, kind: type, help: str, **limits: Any) -> Any:
    """A field of Options, with its Rule."""
    return field(default=default, metadata={"rule": Rule(kind, help, **limits)})


@dataclass(frozen=True)
class Options:
    """The keywords of `train`, and the flags of `minidl train`. None leaves the choice to the recipe or the model."""

    data: DataSources = option(None, str, f"{EXPECTED}. Several are joined by class name", several=True)
    val: DataSources | None = option(None, str, "validate on this data, and not on a split of --data", several=True)
    skip_bad: bool = option(False, bool, "leave out images that are damaged or have bad labels")

    model: str | Path | Architecture | Network | None = option(
        None, str, "a built-in model or a Darknet .cfg; a checkpoint as --weights brings its own"
    )
    weights: str | Path | None = option(
        None, str, "start from a checkpoint, Darknet weights, coco (the official ones), or timm's MobileNetV2"
    )
    names: str | Path | list[str] | None = option(
        None, str, "a file of class names, one on each line, for --weights or for data that has only numbers"
    )
    add_classes: bool = option(False, bool, "keep the classes of --weights as they are, and learn the data's as well")
    freeze: int = option(0, int, "keep this many first layers as they are, their batch-norm statistics too")
    size: int | str | Size | None = option(None, str, "the input, as 416 or 640x352; each model has its own default")
    resize: str | None = option(
        None, str, "how images get that size; by default the model's way", choices=("stretch", "letterbox")
    )

    epochs: int = option(100, int, "passes over the training images", least=1)
    patience: int | None = option(None, int, "stop after this many epochs with no better validation", least=1)
    validate_every: int = option(1, int, "epochs between validations; the last epoch always has one", least=1)
    batch: int | None = option(
        None, int, "images in a step, for each process: 16, or 8 if there are under 1000; half in short runs", least=1
    )
    accumulate: int = option(1, int, "batches whose gradients add up to one update", least=1)
    lr: float | None = option(
        None, float, "the peak learning rate; the default suits the model and the batch", least=1e-12
    )
    schedule: str | None = option(
        None, str, "how the rate decays: linear for YOLOv2 and YOLOv3 on new classes", choices=("cosine", "linear")
    )
    cautious: bool | None = option(
        None, bool, "a weight waits while its momentum opposes its gradient (in short runs of YOLOv2 and YOLOv3)"
    )
    seed: int = option(0, int, "for the first weights, the order and the augmentation")

    augment: bool = option(True, bool, "the eight kinds below; --no-augment leaves only those that you give")
    mosaic: float | None = option(
        None, float, f"the chance that four images are tiled into one ({USUAL_AUGMENTATION.mosaic:g}; 0 in short runs)"
    )
    flip: float | None = option(
        None, float, f"the chance of a mirror image; 0 for text, or left and right ({USUAL_AUGMENTATION.flip:g})"
    )
    scale: float | None = option(
        None,
        float,
        f"larger or smaller by up to this factor ({USUAL_AUGMENTATION.scale:g}; less in short runs)",
        least=1,
    )
    shift: float | None = option(
        None, float, f"moved by up to this fraction of the input ({USUAL_AUGMENTATION.shift:g})"
    )
    hue: float | None = option(None, float, f"turned by up to this fraction of a circle ({USUAL_AUGMENTATION.hue:g})")
    saturation: float | None = option(
        None, float, f"more or less by up to this factor ({USUAL_AUGMENTATION.saturation:g})", least=1
    )
    brightness: float | None = option(
        None, float, f"more or less by up to this factor ({USUAL_AUGMENTATION.brightness:g})", least=1
    )
    multi_scale: bool | None = option(None, bool, "each batch at 0.8 to 1.2 times the input size (not in short runs)")
    settle: float | None = option(
        None,
        float,
        "the last fraction of the epochs, with little augmentation (0.3 for YOLOv2 and YOLOv3 on new classes)",
        most=1,
    )

    width: float | None = option(None, float, "YOLOv1: multiplies every layer's filters", least=0.01)
    grid: int | None = option(None, int, "yolov1: S, the cells along each side (7)", least=1)
    boxes: int | None = option(None, int, "YOLOv1: B, the boxes in each cell (2)", least=1)
    dropout: float | None = option(None, float, "yolov1: between its linear layers (0; the paper has 0.5)")
    anchors: str = option(
        "auto",
        str,
        "the model's own; fitted to the data; or fitted if its own are untrained and cover the data badly",
        choices=("auto", "model", "fit"),
    )
    assignment: str | None = option(
        None, str, "YOLOv2 and YOLOv3: which predictions are responsible for an object (nearby)", choices=ASSIGNMENTS
    )
    box_loss: str | None = option(
        None, str, "YOLOv2 and YOLOv3: how a box's error is measured (ciou+l1)", choices=BOX_LOSSES
    )

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            rule = entry.metadata["rule"]
            if value is None and entry.default is None:
                continue
            rule.check(entry.name, value)
            if rule.kind in (int, float, bool):
                object.__setattr__(self, entry.name, rule.kind(value))  # JSON can't hold NumPy's scalars
        if self.size is not None:
            parse_size(self.size)
        replace(USUAL_AUGMENTATION, **self.augmentation_limits)  # which checks their ranges

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        """The options of a call to `train`, whose `augment` may be a whole Augmentation."""
        augment = keywords.get("augment")
        if isinstance(augment, Augmentation):
            keywords = asdict(augment) | keywords | {"augment": True}
        return cls(**keywords)

    def given(self, *names: str) -> dict[str, Any]:
        """Those of the named options that are not None."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def augmentation_limits(self) -> dict[str, float]:
        """The fields of Augmentation that were given."""
        return self.given(*asdict(USUAL_AUGMENTATION))

    def read_names(self) -> list[str] | None:
        """The `names` option as a list."""
        if isinstance(self.names, str | Path):
            return read_names(Path(self.names))
        return None if self.names is None else list(self.names)

    def to_json(self) -> dict[str, Any]:
        """The options as a run stores them. Paths are absolute, so that it can be resumed from any folder."""
        stored = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        for name in ("data", "val", "weights"):
            stored[name] = stored_source(stored[name])
        if isinstance(stored["data"], list) and len(stored["data"]) == 1:  # as the command gives it
            stored["data"] = stored["data"][0]
        stored["names"] = self.read_names()
        if isinstance(self.model, Architecture | Network):
            stored["model"] = None  # the checkpoints describe it
        elif self.model not in MODELS:
            stored["model"] = stored_source(self.model)
        if self.size is not None and not isinstance(self.size, int | str):
            stored["size"] = "{}x{}".format(*parse_size(self.size))
        return stored

    def check_data_is_stored(self) -> None:
        """Refuses stored options that lack their data, because that was a Python object."""
        for name in ("data", "val"):
            if IN_MEMORY in as_list(getattr(self, name)):
                raise InputError(f"this run's `{name}` was a Dataset, which no file holds: give it again with `resume`")

    def check_data_has_not_moved(self, given: Container[str]) -> None:
        """Refuses stored paths that lead nowhere. Those of the `given` options are new, and are checked as any are."""
        for name in ("data", "val"):
            for source in as_list(getattr(self, name)):
                if name not in given and not isinstance(source, Dataset) and not os.path.exists(source):
                    raise InputError(f"the run's data is no longer there: give its new place as `{name}`", source)


def stored_source(source: Any) -> Any:
    """An absolute path, a mark in place of a Dataset, or a list of those. A name such as "coco" stays as it is."""
    if isinstance(source, Dataset):
        return IN_MEMORY
    if isinstance(source, list | tuple):
        return [stored_source(item) for item in source]
    if source is None:
        return None
    return os.path.abspath(source) if os.path.exists(source) else os.fspath(source)


def for_new_run(
    options: Options, architecture: Architecture, knew_classes: bool, num_images: int, processes: int
) -> Options:
    """The options with the choices that suit this run filled in. The run stores them, and so resumes with them.

    Weights that know the classes go on with the loss that they learned by, and strong augmentation, which keeps
    them from overfitting a few images.
    """
    chosen: dict[str, Any] = {}
    if not knew_classes and len(architecture.head.anchors):
        chosen |= {name: architecture.head_options.get(name, usual) for name, usual in ANCHOR_HEAD_OPTIONS.items()}
        chosen |= ANCHOR_SCHEDULE
        if options.epochs <= SHORT_RUN_EPOCHS:
            chosen["cautious"] = True  # it fits the images in fewer steps
        usual_batch = batch_size(num_images)
        if num_images * options.epochs < FEW_STEPS * usual_batch:
            chosen["batch"] = usual_batch // 2
    if not knew_classes and options.augment and options.epochs <= SHORT_RUN_EPOCHS:
        chosen |= SHORT_RUN_AUGMENTATION
    if cell_aligned_layers(architecture):  # `linear_lr_scales` slows those, so the convolutions take the usual rate
        batch = options.batch or batch_size(num_images)
        chosen["lr"] = PEAK_LR * batch_factor(batch * options.accumulate * processes)
    return replace(options, **chosen | options.given(*chosen))


def batch_size(num_images: int) -> int:
    """The default batch. A small data set needs the extra steps more than it needs the steadier gradient."""
    return 8 if num_images < 1000 else 16


def peak_lr(architecture: Architecture, images_per_update: int) -> float:
    """The default learning rate at the end of the warm-up."""
    at_batch_16 = LINEAR_PEAK_LR if architecture.has_linear_layers else PEAK_LR
    return at_batch_16 * batch_factor(images_per_update)


def batch_factor(images_per_update: int) -> float:
    """The learning rate over that at batch 16. It grows with the square root of the batch, up to 64."""
    return math.sqrt(min(images_per_update, 64) / 16)


def linear_lr_scales(architecture: Architecture) -> dict[int, float]:
    """Learning-rate multipliers for the linear layers that start cell by cell, by their numbers.

    Adam moves every weight by about the rate, so at the full rate other cells' inputs would soon drown a cell's own.
    """
    linear = cell_aligned_layers(architecture)
    if not linear:
        return {}
    inputs = math.prod(architecture.input_shapes(linear[0])[0])
    return dict.fromkeys(linear, min(FULL_RATE_INPUTS / inputs, 1))


def lr_schedule(step: int, total_steps: int, schedule: str | None = None) -> float:
    """The fraction of the peak learning rate at a step: a linear warm-up over 5% of the run, and then decay."""
    warmup_steps = max(round(total_steps / 20), 20)
    warmup_steps = min(warmup_steps, total_steps // 2, 2000)
    if schedule == "linear":
        decay = min((1 - step / total_steps) / LINEAR_DECAY_FRACTION, 1)
    else:
        decay = optim.cosine(step, total_steps, FINAL_LR_FRACTION)
    return optim.warmup(step, warmup_steps) * decay


def known_class_lr_scale(images_per_class: float) -> float:
    """The learning-rate multiplier for weights that already know the data's classes."""
    evidence = min(images_per_class / AMPLE_IMAGES_PER_CLASS, 1)
    return max(KNOWN_CLASS_LR_SCALE * evidence, LEAST_LR_SCALE)


def is_final_epoch(epoch: int, epochs: int, fraction: float = FINAL_EPOCHS_FRACTION) -> bool:
    """Whether `epoch`, counted from 0, is in that last fraction of the run."""
    return epoch >= round(epochs * (1 - fraction))


def augmentation(options: Options, architecture: Architecture, epoch: int) -> Augmentation | None:
    """The augmentation of an epoch. With None, each image is only resized."""
    limits = USUAL_AUGMENTATION if options.augment else NO_AUGMENTATION
    if not architecture.flip:
        limits = replace(limits, flip=0)
    limits = replace(limits, **options.augmentation_limits)
    if is_final_epoch(epoch, options.epochs):
        limits = replace(limits, mosaic=0, scale=min(limits.scale, FINAL_EPOCHS_SCALE))
    if is_final_epoch(epoch, options.epochs, options.settle or 0):
        limits = replace(limits, **{name: min(getattr(limits, name), most) for name, most in SETTLED_LIMITS.items()})
    return None if limits == NO_AUGMENTATION else limits


def input_sizes(options: Options, architecture: Architecture, epoch: int) -> list[Size]:
    """The sizes from which each batch of an epoch draws its own."""
    multi_scale = options.augment if options.multi_scale is None else options.multi_scale
    if not multi_scale or not architecture.takes_any_size or is_final_epoch(epoch, options.epochs):
        return [architecture.size]
    stride = architecture.size_step

    def scaled(side: int, factor: float) -> int:
        return max(round(side * factor / stride), 1) * stride

    width, height = architecture.size
    return [(scaled(width, factor), scaled(height, factor)) for factor in MULTI_SCALE_FACTORS]
