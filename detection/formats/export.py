"""Hands a trained network on to other programs."""

import contextlib
from pathlib import Path

from detection.errors import InputError, needs_extra
from detection.formats.darknet_export import write_darknet
from detection.models.network import Network
from minidl.checkpoint import atomic_path

FORMATS = ("onnx", "darknet")
DEFAULT_SCORE = 0.25
DEFAULT_IOU = 0.45


def export(
    network: Network,
    out: str | Path,
    format: str,
    *,
    nms: bool = False,
    score: float | None = None,
    iou: float | None = None,
) -> list[Path]:
    """The files written, all of them new: `out`, and for "darknet" also a .cfg and a .names file beside it.

    With `nms`, an "onnx" model gives final detections, for these thresholds.
    """
    if format not in FORMATS:
        raise InputError(f"the format must be {' or '.join(FORMATS)}, not {format!r}")
    if nms and format != "onnx":
        raise InputError("only an ONNX model can have NMS inside")
    if not nms and (score is not None or iou is not None):
        raise InputError("the score and IoU thresholds are those of NMS: add --nms")
    score = DEFAULT_SCORE if score is None else score
    iou = DEFAULT_IOU if iou is None else iou
    if not (0 <= score <= 1 and 0 <= iou <= 1):
        raise InputError(f"score and iou must be from 0 to 1, not {score} and {iou}")
    network.architecture.require_detector()

    files = new_files(Path(out), format)
    with contextlib.ExitStack() as stack:
        partial = [stack.enter_context(atomic_path(file)) for file in files]
        if format == "darknet":
            write_darknet(network, *partial)
        else:
            with needs_extra("onnx", "to write ONNX"):
                from detection.formats.onnx_export import Thresholds, write_onnx
            write_onnx(network, partial[0], Thresholds(score, iou) if nms else None)
    return files


def new_files(out: Path, format: str) -> list[Path]:
    """The files of an export, none of which exists yet, in a folder that does."""
    files = [out] if format == "onnx" else [out, out.with_suffix(".cfg"), out.with_suffix(".names")]
    if len(set(files)) < len(files):
        raise InputError("--out names the weights, so end it in .weights; the .cfg goes beside it", out)
    for file in files:
        if file.exists():
            raise InputError("it already exists, and export replaces nothing: remove it, or give another --out", file)
    out.parent.mkdir(parents=True, exist_ok=True)
    return files
