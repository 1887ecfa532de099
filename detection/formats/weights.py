"""Turns --model and --weights into a Network: whole for prediction, or as a starting point for training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detection.boxes import Size, parse_size
from detection.data.names import numbered_names
from detection.errors import InputError
from detection.files import is_stray, read_names
from detection.formats import darknet_cfg, darknet_weights, official, timm
from detection.formats.darknet_weights import Pretrained
from detection.models import branches, built_in
from detection.models.architecture import Architecture, size_text
from detection.models.network import Network

Names = str | Path | list[str] | tuple[str, ...]  # a file of them, or the names themselves


def weights_file(weights: str | Path, model: str | Path | None = None) -> Path:
    """The file that `weights` stands for: itself, a directory's best or else last checkpoint, or a download."""
    path = Path(weights)
    if path.is_dir():
        best = path / "best.safetensors"
        last = path / "last.safetensors"
        path = last if last.is_file() and not best.is_file() else best
    if path.is_file():
        return path
    if str(weights) == official.KEYWORD:  # also beside a folder of that name that holds a data set
        return official.download(model)
    if str(weights) == timm.MOBILENET:
        return timm.download()
    raise InputError("there is no such file", path)


def is_safetensors(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(10)
    return file.suffix == ".safetensors" or start[8:] == b'{"'  # 8 bytes of length, and then JSON


def is_cfg(model: str | Path) -> bool:
    return Path(model).suffix.lower() == ".cfg"


def architecture_of(
    model: str | Path, names: list[str] | None, size: Size | None = None, **options: Any
) -> Architecture:
    """A built-in model, or one from a .cfg file. Without names it has its usual classes, numbered."""
    if names is not None and not names:
        raise InputError("the list of class names is empty")
    if not is_cfg(model):
        architecture = built_in(str(model), names or numbered_names(len(official.COCO_NAMES)), size, **options)
    elif options:
        raise InputError(f"a cfg sets its own layers, so it takes no {' or '.join(options)}", model)
    else:
        architecture = darknet_cfg.read_cfg(Path(model))
        if names and len(names) == len(architecture.names):
            architecture = branches.renamed(architecture, names)
        elif names:
            architecture = architecture.with_names(names)
        if size is None:
            return architecture  # a cfg is followed as written
        architecture = architecture.at_size(size)
    architecture.check_feature_map()
    return architecture


def names_for(weights: Path, model: str | Path, count: int) -> Sequence[str]:
    """The one list of that length in the .names files beside the weights and the cfg; or else COCO's; or numbers."""
    folders = [weights.parent, Path(model).parent] if is_cfg(model) else [weights.parent]
    files = [file for folder in folders for file in folder.glob("*.names") if not is_stray(file.name)]
    lists = {tuple(read_names(file)) for file in files}
    fitting = [names for names in lists if len(names) == count]
    if len(fitting) == 1:
        return fitting[0]
    if count == len(official.COCO_NAMES) and official.model_of(weights):
        return official.COCO_NAMES
    return numbered_names(count)


def read_darknet(file: Path, model: str | Path | None, backbone: bool, find_names: bool) -> Pretrained:
    """The network for Darknet's weights. With `backbone`, the file may hold only its first layers."""
    darknet_weights.read_header(file)  # a file of another kind should be refused as that, before anything else
    model = model or official.model_of(file)
    if model is None:
        raise InputError("Darknet weights don't describe their network: give its .cfg or its name with --model", file)
    architecture = architecture_of(model, None)
    if backbone or not is_cfg(model):
        architecture = darknet_weights.with_classes_of(file, architecture)
    classes = len(architecture.names)
    if model == "yolov3-tiny" and classes == len(official.COCO_NAMES):
        architecture = built_in("yolov3-tiny", list(architecture.names), as_released=True)
    if find_names:
        architecture = branches.renamed(architecture, names_for(file, model, classes))
    return darknet_weights.read_weights(file, architecture, backbone)


def rename_classes(network: Network, names: Names | None) -> None:
    """Gives the network's classes these names, if there are any."""
    if names is None:
        return
    file = Path(names) if isinstance(names, str | Path) else None
    listed = read_names(file) if file else list(names)  # type: ignore[arg-type]
    if len(listed) != len(network.names):
        raise InputError(f"there are {len(listed)} names, but the model has {len(network.names)} classes", file)
    network.architecture = branches.renamed(network.architecture, listed)


def load_network(
    weights: str | Path,
    model: str | Path | None = None,
    names: Names | None = None,
    size: int | str | Size | None = None,
    resize: str | None = None,
) -> Network:
    """The whole network, on the CPU. A checkpoint needs nothing else; most Darknet weights need `model`."""
    file = weights_file(weights, model)
    if is_safetensors(file):
        network = Network.load(file)
    else:
        network = read_darknet(file, model, backbone=False, find_names=names is None).network
    rename_classes(network, names)
    architecture = network.architecture.with_resize(resize)
    if size is not None and parse_size(size) != architecture.size:
        if not architecture.takes_any_size:
            raise InputError(f"this model has linear layers, so it takes only {size_text(architecture.size)}", file)
        architecture = architecture.at_size(parse_size(size))
    network.architecture = architecture
    return network


def pretrained(weights: str | Path, model: str | Path | None, names: Names | None = None) -> Pretrained:
    """A network to start training from. `names` are those of the classes that the weights know."""
    file = weights_file(weights, model)
    if not is_safetensors(file):
        start = read_darknet(file, model, backbone=True, find_names=names is None)
    elif timm.is_timm(file):
        start = timm.read_mobilenet(file)
    else:
        network = Network.load(file)
        start = Pretrained(network, num_trained=len(network.layers))
    rename_classes(start.network, names)
    return start
