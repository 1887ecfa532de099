"""The COCO weights that Joseph Redmon published for YOLOv2 and YOLOv3: where they are, and their class names."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from detection.errors import InputError, needs_extra

KEYWORD = "coco"  # given as the weights, it stands for these
ADDRESS = "https://data.pjreddie.com/files/"


class Release(NamedTuple):
    num_bytes: int
    sha256: str


RELEASES = {
    "yolov2": Release(203_934_260, "d9945162ed6f54ce1a901e3ec537bdba4d572ecae7873087bd730e5a7942df3f"),
    "yolov3": Release(248_007_048, "523e4e69e1d015393a1b0a441cef1d9c7659e3eb2d7e15f793f060a21b32f297"),
    "yolov3-tiny": Release(35_434_956, "dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4db75d5b7080a42c"),
}
# In Darknet's order and spelling.
COCO_NAMES = (
    "person", "bicycle", "car", "motorbike", "aeroplane", "bus", "train", "truck", "boat", "traffic light",
    "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow",
    "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee",
    "skis", "snowboard", "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard",
    "tennis racket", "bottle", "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple",
    "sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "sofa",
    "pottedplant", "bed", "diningtable", "toilet", "tvmonitor", "laptop", "mouse", "remote", "keyboard",
    "cell phone", "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors",
    "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip


def download(model: str | Path | None) -> Path:
    """That model's weights in the user's cache, fetched first unless they are there with the right checksum."""
    if model not in RELEASES:
        raise InputError(f"--weights {KEYWORD} needs one of these as --model: {', '.join(RELEASES)}")
    name = f"{model}.weights"
    address = ADDRESS + name
    with needs_extra("hub", f"download {address} and give its path; or to have that done for you"):
        import pooch
    cache = pooch.os_cache("minidl")
    try:
        return Path(pooch.retrieve(address, RELEASES[str(model)].sha256, name, cache, progressbar=True))
    except ValueError as error:
        raise InputError(
            "what came is not the official file (its checksum differs), and was not kept", address
        ) from error
    except OSError as error:
        raise InputError(f"it could not be downloaded to {cache} ({error})", address) from error


def model_of(file: Path) -> str | None:
    """The model whose official weights these are, under any file name; or None for any other file."""
    for model, release in RELEASES.items():
        if file.stat().st_size == release.num_bytes:
            with file.open("rb") as stream:
                if hashlib.file_digest(stream, "sha256").hexdigest() == release.sha256:
                    return model
    return None
