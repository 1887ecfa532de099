"""Reads a Darknet .cfg as an Architecture: what each section means.

There are two Darknets: Joseph Redmon's original, and Alexey Bochkovskiy's fork, which YOLOv4 and YOLOv7 come from.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from detection.data.names import numbered_names
from detection.errors import InputError
from detection.files import read_lines
from detection.formats.darknet_sections import Section, read_sections
from detection.heads.anchor_grid import Anchors
from detection.models import layers
from detection.models.architecture import Architecture, LayerError
from detection.models.layers import Layer

DEFAULT_NMS_BETA = 0.6
# Darknet has no key for box voting or for a branch of added classes, and passes over comments.
VOTING_COMMENT = "# minidl: box voting"
BRANCH_COMMENT = re.compile(r"# minidl: the branch from layer (\d{1,9}) has the classes \[([\d, ]*)\]")
# A cfg that has any of these was written for the fork.
FORK_SECTIONS = {"sam", "scale_channels"}
FORK_ACTIVATIONS = {"mish", "swish", "relu6"}
FORK_KEYS = set(
    """
    mosaic cutmix mixup group_id scale_x_y new_coords nms_kind beta_nms iou_loss iou_thresh iou_normalizer
    cls_normalizer obj_normalizer max_delta objectness_smooth label_smooth_eps
    """.split()
)


def convolutional(section: Section) -> Layer:
    kernel_size = section.integer("size", 1)
    padding = section.integer("padding", 0, least=0)
    keeps_size = section.flag("pad") or padding == kernel_size // 2
    return layers.Conv(
        filters=section.integer("filters", 1),
        size=kernel_size,
        stride=section.stride(),
        groups=section.integer("groups", 1),
        norm=section.flag("batch_normalize"),
        activation=section.activation(),
        padding=None if keeps_size else padding,
    )


def connected(section: Section) -> Layer:
    return layers.Connected(section.integer("output", 1), section.flag("batch_normalize"), section.activation())


def local(section: Section) -> Layer:
    kernel_size = section.integer("size", 1)
    padded = section.flag("pad")
    if padded and kernel_size != 3:  # Darknet pads by one pixel, but sizes the output as if it were size // 2
        raise section.refusal("pad", "is supported only with size=3")
    padding = 1 if padded else 0
    return layers.Local(section.integer("filters", 1), kernel_size, section.stride(), padding, section.activation())


def maxpool(section: Section) -> Layer:
    kernel_size = section.integer("size", section.integer("stride", 1))
    return layers.MaxPool(kernel_size, section.stride(), section.integer("padding", kernel_size - 1, least=0))


def route(section: Section) -> Layer:
    return layers.Route(section.ints("layers"), section.integer("groups", 1), section.integer("group_id", 0, least=0))


def anchors(section: Section) -> Anchors:
    """The section's own anchors: those that its mask picks, or else the first `num`."""
    values = section.floats("anchors")
    if len(values) % 2 or min(values) <= 0:
        raise section.refusal("anchors", "must be pairs of positive numbers")
    pairs = tuple(zip(values[::2], values[1::2], strict=True))
    count = section.integer("num", len(pairs))
    if section.name != "yolo" or "mask" not in section.entries:
        return pairs[:count]
    mask = section.ints("mask")
    if not all(0 <= index < len(pairs) for index in mask):
        raise section.refusal("mask", f"names an anchor that is not among the {len(pairs)}")
    return tuple(pairs[index] for index in mask)


def nms_beta(section: Section) -> float | None:
    """The exponent of the distance in NMS. The fork's "greedynms" has one too, which beta_nms does not change."""
    stated = section.number("beta_nms", DEFAULT_NMS_BETA)
    if stated <= 0:
        raise section.refusal("beta_nms", "must be positive")
    betas = {"default": None, "cornersnms": None, "greedynms": DEFAULT_NMS_BETA, "diounms": stated}
    kind = section.text("nms_kind", "default")
    if kind not in betas:
        raise section.refusal("nms_kind", f"is not supported: use one of {', '.join(betas)}")
    return betas[kind]


def yolo(section: Section) -> Layer:
    section.used.add("thresh")  # only [region] acts on it
    return layers.Yolo(
        classes=section.integer("classes", 20),
        anchors=anchors(section),
        scale_x_y=section.number("scale_x_y", 1),
        ignore_above=section.number("ignore_thresh", 0.5),
        new_coords=section.flag("new_coords"),
    )


def region(section: Section) -> Layer:
    section.used.add("sqrt")  # only [detection] acts on it
    return layers.Yolo(
        classes=section.integer("classes", 20),
        anchors=anchors(section),
        in_cells=True,
        softmax=section.flag("softmax"),
        ignore_above=section.number("thresh", 0.5),
    )


def detection(section: Section) -> Layer:
    return layers.Detection(
        classes=section.integer("classes", 1),
        boxes=section.integer("num", 1),
        side=section.integer("side", 7),
        sqrt=section.flag("sqrt"),
        softmax=section.flag("softmax"),
        darknet=True,
    )


def factor_source(section: Section) -> int:
    return section.integer("from", least=None)


SECTIONS: dict[str, Callable[[Section], Layer]] = {
    "convolutional": convolutional,
    "connected": connected,
    "local": local,
    "maxpool": maxpool,
    "avgpool": lambda section: layers.AvgPool(),
    "route": route,
    "shortcut": lambda section: layers.Shortcut(section.ints("from"), section.activation("linear")),
    "scale_channels": lambda section: layers.ScaleChannels(factor_source(section), section.activation("linear")),
    "sam": lambda section: layers.Sam(factor_source(section), section.activation("linear")),
    "upsample": lambda section: layers.Upsample(section.integer("stride", 2)),
    "reorg": lambda section: layers.Reorg(section.integer("stride", 1)),
    "dropout": lambda section: layers.Dropout(section.number("probability", 0.5)),
    "yolo": yolo,
    "region": region,
    "detection": detection,
}


def read_layer(section: Section) -> Layer:
    if section.name not in SECTIONS:
        raise InputError(f"the section [{section.name}] is not supported", section.file, section.line)
    return SECTIONS[section.name](section)


def is_for_the_fork(section: Section) -> bool:
    has_fork_activation = "activation" in section.entries and section.entries["activation"].text in FORK_ACTIVATIONS
    return section.name in FORK_SECTIONS or has_fork_activation or not FORK_KEYS.isdisjoint(section.entries)


def resize_of(net: Section, sections: list[Section]) -> str:
    """How the cfg's own Darknet resizes: the original letterboxes, except for YOLOv1, and the fork stretches."""
    stretches = sections[-1].name == "detection" or any(map(is_for_the_fork, [net, *sections]))
    return "letterbox" if net.flag("letter_box", default=not stretches) else "stretch"


def with_logits(architecture: Architecture) -> Architecture:
    """The model with linear convolutions before its new_coords outputs.

    There a cfg has the convolution apply the sigmoid. Our head does that, because its loss needs the logits.
    """
    changed: dict[int, Layer] = {}
    for index, output in architecture.outputs.items():
        if isinstance(output, layers.Yolo) and output.new_coords:
            last = architecture.layers[index - 1]
            is_sigmoid = isinstance(last, layers.Conv) and last.activation == "logistic"
            if not is_sigmoid or architecture.consumers[index - 1] != [index]:
                raise LayerError(
                    index, "new_coords=1 needs a convolution of its own before it, with activation=logistic"
                )
            changed[index - 1] = replace(last, activation="linear")  # type: ignore[call-arg]
    return architecture.with_layers(changed)


def branch_comment(first_layer: int, labels: list[int]) -> str:
    """The line that `read_branches` reads."""
    return f"# minidl: the branch from layer {first_layer} has the classes {labels}\n"


def read_branches(file: Path) -> tuple[tuple[int, tuple[str, ...]], ...]:
    """The first layer and the numbered classes of each branch that an export noted in the file."""
    matches = (BRANCH_COMMENT.fullmatch(text) for _, text in read_lines(file, errors="replace"))
    return tuple((int(match[1]), tuple(re.findall(r"\d+", match[2]))) for match in matches if match)


def read_cfg(file: Path) -> Architecture:
    """The model that the file describes, with numbered classes."""
    sections = read_sections(file)
    if not sections or sections[0].name != "net":
        raise InputError("a Darknet cfg must start with [net]", file)
    net, *sections = sections
    if net.integer("channels", 3) != 3:
        raise net.refusal("channels", "is not supported: the input must be RGB")
    listed = []
    beta = None
    for section in sections:
        listed.append(read_layer(section))
        if section.name == "yolo":
            beta = nms_beta(section)  # Darknet goes by the last
        section.refuse_unused_keys()
    if not any(isinstance(layer, layers.Output) for layer in listed):
        raise InputError("it has no [yolo], [region] or [detection] section, so it is not a detector", file)
    size = (net.integer("width"), net.integer("height"))
    resize = resize_of(net, sections)
    flip = net.flag("flip", default=True)
    voting = any(text.startswith(VOTING_COMMENT) for _, text in read_lines(file, errors="replace"))
    try:
        architecture = Architecture(
            tuple(listed), size, (), resize, flip, beta, branches=read_branches(file), box_voting=voting
        )
        architecture.check()
        architecture = with_logits(architecture)
    except LayerError as error:
        section = sections[error.index]
        raise InputError(f"[{section.name}], layer {error.index}: {error.cause}", file, section.line) from error
    except InputError as error:
        raise InputError(error.message, file) from error
    return architecture.with_names(numbered_names(architecture.output_maps[0].layer.classes))
