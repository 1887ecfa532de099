"""MobileNetV2's ImageNet weights as timm publishes them, for the backbone of yolov1-mobilenet."""

from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.numpy

from detection.errors import InputError, needs_extra
from detection.formats.darknet_weights import Pretrained
from detection.models import built_in
from detection.models.network import Network
from detection.models.yolov1 import MOBILENET_STAGES
from minidl import fused

MOBILENET = "timm/mobilenetv2_100.ra_in1k"
NORM_ARRAYS = ("weight", "bias", "running_mean", "running_var")


class TimmNames(NamedTuple):
    """What timm calls the two parts of one of our ConvBlocks."""

    conv: str
    norm: str


def download() -> Path:
    """The file in Hugging Face's cache, fetched first if it is not there."""
    with needs_extra("hub", f"give the path of its model.safetensors; or to download {MOBILENET}"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(MOBILENET, "model.safetensors"))
    except Exception as error:  # the hub's errors come from several HTTP libraries
        raise InputError(f"it could not be downloaded from huggingface.co ({error})", MOBILENET) from error


def is_timm(file: Path) -> bool:
    try:
        with safetensors.safe_open(file, "numpy") as content:
            return "conv_stem.weight" in content.keys()  # noqa: SIM118 (not a dict)
    except safetensors.SafetensorError:
        return False


def backbone_names() -> list[TimmNames]:
    """timm's names for the backbone's convolutions, in order."""
    names = [TimmNames("conv_stem", "bn1")]
    for number, stage in enumerate(MOBILENET_STAGES):
        convs = ["conv_pw", "conv_dw", "conv_pwl"] if stage.expansion > 1 else ["conv_dw", "conv_pw"]
        for repeat in range(stage.repeats):
            block = f"blocks.{number}.{repeat}"
            names += [TimmNames(f"{block}.{conv}", f"{block}.bn{place}") for place, conv in enumerate(convs, 1)]
    return [*names, TimmNames("conv_head", "bn2")]


def read_mobilenet(file: Path) -> Pretrained:
    """A yolov1-mobilenet with the file's weights in its backbone."""
    arrays = safetensors.numpy.load_file(file)
    network = Network(built_in("yolov1-mobilenet", ["0"]))
    names = backbone_names()
    indices = [index for index, block in enumerate(network.layers) if isinstance(block, fused.ConvBlock)][: len(names)]
    try:
        for index, timm in zip(indices, names, strict=True):
            state = {f"norm.{key}": arrays[f"{timm.norm}.{key}"] for key in NORM_ARRAYS}
            state["weight"] = arrays[f"{timm.conv}.weight"].transpose(2, 3, 1, 0)  # from PyTorch's OIHW
            network.layers[index].load_state_dict(state)
    except (KeyError, ValueError) as error:
        raise InputError(f"of timm's models, only {MOBILENET} and its like fit ({error})", file) from error
    return Pretrained(network, num_trained=indices[-1] + 1)
