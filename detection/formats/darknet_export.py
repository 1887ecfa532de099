"""Writes a network as Darknet's .cfg, .weights and .names."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detection.errors import InputError
from detection.files import write_names
from detection.formats.darknet_cfg import DEFAULT_NMS_BETA, VOTING_COMMENT, branch_comment
from detection.formats.darknet_weights import file_views
from detection.heads.yolov1 import GridHead
from detection.heads.yolov1_logistic import LogisticGridHead
from detection.heads.yolov3 import AnchorHead
from detection.models import layers
from detection.models.architecture import Architecture
from detection.models.branches import labels_of
from detection.models.layers import Layer
from detection.models.network import Network
from minidl import fused

HEADER = np.array([0, 2, 0, 0, 0], "<i4")  # version 0.2.0, then 8 bytes for the number of images seen
LEAST_VARIANCE = 0.1


class CfgSection(NamedTuple):
    name: str
    keys: dict[str, Any]  # a key whose value is None is left out

    @property
    def text(self) -> str:
        lines = [f"{key}={value_text(value)}\n" for key, value in self.keys.items() if value is not None]
        return f"[{self.name}]\n{''.join(lines)}"


def value_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return ",".join(f"{number:.9g}" for number in np.ravel(value).astype(float))


def section(name: str, **keys: Any) -> CfgSection:
    return CfgSection(name, keys)


def yolo_section(layer: layers.Yolo, architecture: Architecture) -> CfgSection:
    """Each [yolo] lists the anchors of all the outputs, smallest first, and picks its own with a mask."""
    every = sorted(set(map(tuple, architecture.head.anchors.tolist())), key=lambda anchor: (np.prod(anchor), anchor))
    beta = architecture.nms_beta
    nms = {"nms_kind": "greedynms"} if beta == DEFAULT_NMS_BETA else {"nms_kind": "diounms", "beta_nms": beta}
    return section(
        "yolo",
        mask=[every.index(anchor) for anchor in layer.anchors],
        anchors=every,
        classes=layer.classes,
        num=len(every),
        ignore_thresh=layer.ignore_above,
        scale_x_y=layer.scale_x_y,
        new_coords=1 if layer.new_coords else None,
        **({} if beta is None else nms),
    )


def section_of(layer: Layer, architecture: Architecture) -> CfgSection | None:
    """The section that means just what the layer does, if Darknet has one."""
    if not layer.runs_as_built_in:
        return None
    match layer:
        case layers.Conv():
            return section(
                "convolutional",
                batch_normalize=layer.norm,
                filters=layer.filters,
                size=layer.size,
                stride=layer.stride,
                groups=layer.groups,
                pad=1 if layer.padding is None else None,
                padding=layer.padding,
                activation=layer.activation,
            )
        case layers.Connected():
            return section("connected", batch_normalize=layer.norm, output=layer.filters, activation=layer.activation)
        case layers.Local(padding=0) | layers.Local(padding=1, size=3):
            window = {"size": layer.size, "stride": layer.stride, "pad": layer.padding}
            return section("local", filters=layer.filters, **window, activation=layer.activation)
        case layers.MaxPool():
            padding = None if layer.padding == layer.size - 1 else layer.padding
            return section("maxpool", size=layer.size, stride=layer.stride, padding=padding)
        case layers.AvgPool():
            return section("avgpool")
        case layers.Route(groups=1):
            return section("route", layers=layer.layers)
        case layers.Route():
            return section("route", layers=layer.layers, groups=layer.groups, group_id=layer.group_id)
        case layers.Shortcut():
            return CfgSection("shortcut", {"from": layer.layers, "activation": layer.activation})
        case layers.Sam():
            return CfgSection("sam", {"from": layer.layer, "activation": layer.activation})
        case layers.ScaleChannels():
            return CfgSection("scale_channels", {"from": layer.layer, "activation": layer.activation})
        case layers.Upsample():
            return section("upsample", stride=layer.stride)
        case layers.Reorg():
            return section("reorg", stride=layer.stride)
        case layers.Dropout():
            return section("dropout", probability=layer.probability)
        case layers.Yolo(in_cells=False, softmax=False):
            return yolo_section(layer, architecture)
        case layers.Yolo(in_cells=True, new_coords=False, scale_x_y=1):
            boxes = {"anchors": layer.anchors, "num": len(layer.anchors), "coords": 4}
            return section("region", **boxes, classes=layer.classes, softmax=layer.softmax, thresh=layer.ignore_above)
        case layers.Detection(side=int()):
            boxes = {"num": layer.boxes, "coords": 4, "side": layer.side, "sqrt": layer.sqrt}
            return section("detection", **boxes, classes=layer.classes, softmax=layer.softmax)
    return None


def cfg_text(architecture: Architecture) -> str:
    head, _ = architecture.head.head_of(0)  # any branches have heads of the trunk's kind
    if head.decoder not in (AnchorHead, GridHead):
        advice = ": export it with --format onnx" if head.decoder is LogisticGridHead else ""
        raise InputError(f"Darknet's format can't hold the decoding of a {type(head).__name__}{advice}")
    if architecture.branches and head.decoder is GridHead:
        raise InputError("Darknet's YOLOv1 has one grid, but added classes have their own: export it as ONNX")
    width, height = architecture.size
    net = section(
        "net",
        batch=1,
        subdivisions=1,
        width=width,
        height=height,
        channels=3,
        letter_box=architecture.resize == "letterbox",
        flip=architecture.flip,
    )
    sections = [net]
    for index, layer in enumerate(architecture.layers):
        written = section_of(layer, architecture)
        if written is None:
            way_out = ": export it with --format onnx" if layer.runs_as_built_in else ""
            raise InputError(f"Darknet's format can't hold layer {index} ({type(layer).__name__}){way_out}")
        if written.keys.get("new_coords"):  # Darknet then leaves the sigmoid to the convolution
            sections[-1].keys["activation"] = "logistic"
        sections.append(written)
    comments = [branch_comment(first, labels_of(architecture, names)) for first, names in architecture.branches]
    if architecture.box_voting:
        comments.append(f"{VOTING_COMMENT}\n")
    return "\n".join([*(written.text for written in sections), *comments])


def lift_variances(block: fused.ConvBlock) -> None:
    """Scales up channels of tiny variance, which computes the same, so that readers with another epsilon agree."""
    norm = block.norm
    if norm is None:
        return
    variance = norm.running_var.data + norm.eps
    shortfall = np.maximum(LEAST_VARIANCE / variance, 1)
    gain = 2 ** np.ceil(np.log2(shortfall) / 2)  # a power of two rounds nothing
    block.weight.data *= gain
    norm.running_mean.data *= gain
    norm.running_var.data += variance * (gain**2 - 1)


def to_darknet_grid(network: Network, index: int, output: layers.Detection) -> None:
    """Changes the layer before YOLOv1's output to give Darknet's three blocks, with sizes as fractions of the image."""
    assert output.side is not None
    last = network.architecture.layers[index - 1]
    if not isinstance(last, layers.Connected) or last.norm or last.activation != "linear":
        raise InputError("Darknet's format needs a plain linear layer before the grid: export it with --format onnx")
    channels = network.architecture.output_channels(network.names)[index - 1]
    size_scale = output.side**-0.5 if output.sqrt else 1 / output.side
    scale = np.array([size_scale if channel.quantity in ("w", "h") else 1 for channel in channels], np.float32)
    for array in network.layers[index - 1].state_dict().values():
        array[..., output.darknet_order()] = array * scale


def write_darknet(network: Network, weights: Path, cfg: Path, names: Path) -> None:
    architecture = network.architecture
    text = cfg_text(architecture)
    written = Network.blank(architecture)  # a copy on the CPU, to change
    written.load_state_dict(network.state_dict())
    for index, output in architecture.outputs.items():
        if isinstance(output, layers.Detection) and not output.darknet:
            to_darknet_grid(written, index, output)
    for block in written.layers:
        if isinstance(block, fused.ConvBlock):
            lift_variances(block)
    with weights.open("wb") as file:
        file.write(HEADER.tobytes())
        for index in range(len(written.layers)):
            for view in file_views(written, index):
                file.write(view.astype("<f4").tobytes())
    cfg.write_text(text, "utf-8")
    write_names(names, network.names)
