"""The network that a run starts with, fresh or from trained weights, and how fast each of its layers may learn."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import minidl
from detection.batches.placement import fit
from detection.boxes import Size, parse_size
from detection.console import say
from detection.data.dataset import Dataset
from detection.data.fingerprint import lists_images, recorded, seen_in
from detection.data.names import listed, match_names, numbered_names
from detection.data.splits import TrainingData
from detection.errors import InputError
from detection.formats import timm
from detection.formats.weights import architecture_of, is_cfg, is_safetensors, pretrained, weights_file
from detection.heads import GroundTruth
from detection.heads.yolov1_logistic import LogisticGridHead
from detection.models import branches
from detection.models.architecture import Architecture
from detection.models.carry_over import Carried, carry_over
from detection.models.first_weights import start_cell_by_cell
from detection.models.network import Network
from detection.training import recipe
from detection.training.anchors import box_sizes, coverage, fit_anchors
from detection.training.recipe import Options
from minidl import nn

SHAPE_OPTIONS = ("width", "grid", "boxes", "dropout")
POOR_RECALL = 0.4  # of anchors, under which new ones are fitted
KNOWING_MAP50 = 0.1  # weights that score less don't know these objects, whatever their classes are called
FIRST_LAYERS = 3  # with weights: if these don't fit, the weights are for another model


class Source(NamedTuple):
    """Trained weights to start from."""

    network: Network
    num_trained: int  # its first so many layers: Darknet weights may hold only a backbone
    origin: str  # what messages call it
    description: dict[str, Any]  # of its checkpoint, if it came from one

    @property
    def is_whole_detector(self) -> bool:
        return self.network.architecture.is_detector and self.num_trained == len(self.network.layers)


class StartingPoint(NamedTuple):
    network: Network
    carried: Carried  # which layers came trained
    known: np.ndarray  # (classes,): whether each class's channels came trained
    description: dict[str, Any]  # of the checkpoint that they came from, if any

    @property
    def can_detect(self) -> bool:
        """Whether its outputs came trained, at least in part, so that it is worth validating."""
        return not set(self.network.output_blocks) <= set(self.carried.fresh)


class LayerPlan(NamedTuple):
    """How each layer learns. A run stores this, to resume with."""

    lr_scales: list[float]  # for each layer, a multiplier of the learning rate
    frozen_parameters: list[str]
    frozen_norms: list[int]  # the layers whose batch norms keep their running statistics
    knew_classes: bool  # whether the run only adjusts weights that had learned its classes from other images

    @classmethod
    def of(cls, network: Network, lr_scales: list[float], knew_classes: bool = False) -> "LayerPlan":
        """The plan that leaves frozen whatever is frozen in `network`."""
        parameters = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]
        norms = [index for index, layer in enumerate(network.layers) if any(norm.frozen for norm in norms_of(layer))]
        return cls(lr_scales, parameters, norms, knew_classes)

    def freeze(self, network: Network) -> None:
        for name, parameter in network.named_parameters():
            if name in self.frozen_parameters:
                parameter.requires_grad = False
        for index in self.frozen_norms:
            for norm in norms_of(network.layers[index]):
                norm.frozen = True


def norms_of(layer: nn.Module) -> list[nn.BatchNorm2d]:
    return [module for module in layer.modules() if isinstance(module, nn.BatchNorm2d)]


def is_numbered(names: list[str]) -> bool:
    """Whether no file has named these classes."""
    return names == numbered_names(len(names))


def starting_network(data: Dataset, **options: Any) -> Network:
    """The network that `train` would start from, on the CPU, for a loop of your own. `options` are those of `train`."""
    return starting_point(Options(**options), data).network


def starting_point(options: Options, data: Dataset) -> StartingPoint:
    """The network for `data` that the options describe, on the CPU, with whatever fits of the starting weights."""
    if options.model is None and options.weights is None:
        raise InputError("training needs `model` or `weights`")
    source = read_source(options)
    name_source_classes(options, source, data)
    minidl.manual_seed(options.seed)
    if options.add_classes:
        return with_added_classes(options, source, data)

    architecture = choose_architecture(options, source, data.names)
    most_frozen = min(source.num_trained if source else 0, max(architecture.outputs) - 1)
    if options.freeze and source is None:
        raise InputError("`freeze` keeps trained layers as they are, so it needs `weights`")
    if options.freeze > most_frozen:
        raise InputError(
            f"`freeze` needs `weights` for those layers, and one left to train: here at most {most_frozen}"
        )
    start = build(options, architecture, source, data)
    predicts_duplicates = len(architecture.head.anchors) or isinstance(architecture.head, LogisticGridHead)
    if predicts_duplicates and not start.known.all():  # a model that only adjusts predicts as it did
        start.network.architecture = replace(start.network.architecture, box_voting=True)
    start.network.freeze(options.freeze)
    if isinstance(options.model, Network):
        LayerPlan.of(options.model, []).freeze(start.network)
    return start


def read_source(options: Options) -> Source | None:
    """The weights to start from, if any."""
    if isinstance(options.model, Network):
        if options.weights:
            raise InputError("a Network brings its own weights: with other `weights`, give only its architecture")
        if type(options.model) is not Network:
            raise InputError("a checkpoint can't describe a subclass of Network: put your code in a Layer or a Head")
        return Source(copy.deepcopy(options.model).to("cpu"), len(options.model.layers), "the Network", {})
    if not options.weights:
        return None
    model = None if isinstance(options.model, Architecture) else options.model
    start = pretrained(options.weights, model)
    file = weights_file(options.weights, model)
    is_ours = is_safetensors(file) and not timm.is_timm(file)
    description = minidl.checkpoint.read_header(file).description if is_ours else {}
    return Source(start.network, start.num_trained, str(options.weights), description)


def with_given_names(data: TrainingData, options: Options) -> TrainingData:
    """The data with the `names` option in place of its classes' numbers, if there are just as many."""
    names = options.read_names()

    def named(side: Dataset) -> Dataset:
        if names and side.names == numbered_names(len(names)):
            return replace(side, names=names)
        return side

    return data._replace(train=named(data.train), val=named(data.val))


def name_source_classes(options: Options, source: Source | None, data: Dataset) -> None:
    """Gives the `names` option to the weights, if it fits them. It must fit either them or the data."""
    names = options.read_names()
    if names is None:
        return
    if source and source.is_whole_detector and len(names) == len(source.network.names):
        source.network.architecture = branches.renamed(source.network.architecture, names)
    elif names != data.names:
        weights = f"the weights have {len(source.network.names)} classes, and " if source else ""
        own = f"has {len(data.names)}" if is_numbered(data.names) else "has names of its own"
        file = options.names if isinstance(options.names, str | Path) else None
        raise InputError(f"there are {len(names)} names, but {weights}the data {own}", file)


def choose_architecture(options: Options, source: Source | None, names: list[str]) -> Architecture:
    """The layers, input and resizing that the options ask for, with outputs for these classes."""
    size = None if options.size is None else parse_size(options.size)
    shape = options.given(*SHAPE_OPTIONS)
    has_branches = source is not None and bool(source.network.architecture.branches)
    is_from_cfg = source is not None and not source.description  # Darknet's weights were read by `model` already
    if isinstance(options.model, str | Path) and not (has_branches and is_from_cfg):
        if source and has_branches:
            raise InputError("its added classes have layers of their own: leave `model` out", source.origin)
        if source and options.model == "yolov1" and not source.network.architecture.is_detector:
            shape.setdefault("width", backbone_width(source.network.architecture))
        architecture = architecture_of(options.model, names, size, **shape)
        if source and source.is_whole_detector and not is_cfg(options.model):
            architecture = with_settings_of(source.network.architecture, architecture, size)
    else:
        own = source.network.architecture if source else None
        if isinstance(options.model, Architecture):
            own = options.model
        assert own is not None
        if shape:
            raise InputError(f"`{next(iter(shape))}` changes a built-in model's layers: give its name as `model`")
        if not own.is_detector:
            raise InputError("this is only a backbone: give a detector as `model`", options.weights)
        if len(names) == len(own.names) and (is_numbered(names) or is_numbered(list(own.names))):
            own = branches.renamed(own, names)  # as in `match_classes`, these are the same classes
        architecture = own.with_names(names).at_size(size or own.size)
        if architecture.size != own.size:
            architecture.check_feature_map()
    if options.flip is not None:  # so that fine-tuning from this run, and its Darknet cfg, do as it did
        architecture = replace(architecture, flip=options.flip > 0)
    return architecture.with_resize(options.resize)


def backbone_width(classifier: Architecture) -> float:
    """The `width` of a yolov1_classifier, read off the input of its last layer."""
    _, _, channels = classifier.input_shapes(len(classifier.layers) - 1)[0]
    return channels / 1024


def with_settings_of(trained: Architecture, built_in: Architecture, size: Size | None) -> Architecture:
    """A built-in model with the anchors, resizing, mirroring, NMS and loss that its weights were trained for.

    It takes their input size too, unless `size` is given, or their outputs show that they are of another model.
    """
    if size is None and trained.outputs.keys() == built_in.outputs.keys():
        built_in = built_in.at_size(trained.size)
    return replace(
        built_in.with_anchors_of(trained),
        resize=trained.resize,
        flip=trained.flip,
        nms_beta=trained.nms_beta,
        box_voting=trained.box_voting,
        head_options=trained.head_options,
    )


def build(options: Options, architecture: Architecture, source: Source | None, data: Dataset) -> StartingPoint:
    """A network of that architecture, with anchors that suit the data, and the source's weights where they fit."""
    has_trained_boxes = source is not None and source.is_whole_detector
    architecture = with_suitable_anchors(architecture, data, options.anchors, has_trained_boxes)
    ground_truth = (
        GroundTruth(fit(sample.size, architecture.size, architecture.resize).to_canvas(sample.boxes), sample.labels)
        for sample in data
    )
    for warning in architecture.head.warnings(ground_truth, architecture.size):
        say(warning)

    network = Network(architecture)
    start_cell_by_cell(network)
    if source is None:
        everything = list(range(len(network.layers)))
        return StartingPoint(network, Carried([], [], everything), np.zeros(len(network.names), bool), {})
    return transfer(source, network)


def with_suitable_anchors(
    architecture: Architecture, data: Dataset, choice: str, has_trained_boxes: bool
) -> Architecture:
    """The architecture with anchors fitted to the data, if `choice` calls for that.

    Trained outputs have learned which anchor is responsible for what, so theirs change only on request. `carry_over`
    then shifts their biases, so that they predict the same boxes as before.
    """
    own = architecture.head.anchors
    if not len(own) or choice == "model" or (choice == "auto" and has_trained_boxes):
        return architecture
    sizes = box_sizes(data, architecture.size, architecture.resize)
    before = coverage(sizes, own).recall
    if choice == "auto" and before >= POOR_RECALL:
        return architecture
    if has_trained_boxes and not architecture.head.anchor_change_is_exact:
        raise InputError("this model's trained boxes can't be kept under other anchors: leave `anchors` out")
    fitted = fit_anchors(sizes, len(own))
    after = coverage(sizes, fitted).recall
    say(f"anchors fitted to the data: recall at IoU 0.5 goes from {before:.2f} to {after:.2f}")
    return architecture.with_anchors(fitted)


def match_classes(names: list[str], trained_names: list[str]) -> np.ndarray:
    """For each class, its label in the trained weights, or -1: (classes,).

    Class 0 of one data set is not that of another, unless the number of classes suggests that it is the same set.
    """
    if not (is_numbered(names) or is_numbered(trained_names)):
        return match_names(names, trained_names)
    return np.arange(len(names)) if len(names) == len(trained_names) else np.full(len(names), -1)


def transfer(source: Source, network: Network) -> StartingPoint:
    """Copies what fits of the source into `network`, and says what that was."""
    matches = match_classes(network.names, source.network.names)
    source_keys = [str(label) for label in range(len(source.network.names))]
    target_keys = [str(match) for match in matches]
    carried = carry_over(source.network, network, source.num_trained, source_keys, target_keys)

    with_weights = sorted(carried.whole + carried.by_channel + carried.fresh)
    first = [index for index in with_weights[:FIRST_LAYERS] if index < source.num_trained]
    misfits = set(first) & (set(carried.fresh) - set(network.output_blocks))
    if misfits or carried.fresh == with_weights:
        raise InputError("its first layers don't fit this model: it is for another model or `width`", source.origin)

    start = StartingPoint(network, carried, matches >= 0, source.description)
    if not start.can_detect:
        start.known[:] = False
    say(f"{source.origin}: loaded {len(carried.whole)} of the model's {len(with_weights)} layers with weights")
    if carried.by_channel:
        kept = "boxes and objectness"
        if start.known.any():
            kept = f"boxes, objectness and {start.known.sum()} class(es) of the same name"
        say(f"replaced the heads (layers {joined(carried.by_channel)}) for {len(matches)} classes; {kept} carry over")
    if carried.fresh:
        say(f"these layers start fresh: {joined(carried.fresh)}")
    return start


def joined(indices: list[int]) -> str:
    return ", ".join(map(str, indices))


def with_added_classes(options: Options, source: Source | None, data: Dataset) -> StartingPoint:
    """The source network, frozen whole, with a branch that learns those of the data's classes that it lacks.

    The images are labelled with the new classes alone, so any layer that learned from them would be taught that the old
    classes are background. None that the old outputs read learns, and so their detections stay as they are.
    """
    if source is None or not source.is_whole_detector:
        raise InputError("`add_classes` needs the `weights` of a whole detector, to add them to")
    old_names = source.network.names
    if is_numbered(old_names) and is_numbered(data.names):
        raise InputError("`add_classes` goes by name, but the weights and the data have only numbers: give `names`")
    is_new = match_names(data.names, old_names) < 0
    new_names = [name for name, new in zip(data.names, is_new, strict=True) if new]
    if not data.class_counts()[is_new].any():
        raise InputError("the weights have all of the data's classes already: leave `add_classes` out")
    if options.anchors == "fit":
        raise InputError("`add_classes` keeps the model's anchors: leave `anchors` out")

    old = choose_architecture(replace(options, model=None), source, old_names)
    if old.size != source.network.architecture.size and not old.takes_any_size:
        raise InputError("its linear layers can't be kept at another `size`", source.origin)
    source.network.architecture = old
    shared = options.freeze or branches.usual_shared(old)
    network = branches.with_branch(source.network, new_names, shared)
    network.freeze(len(old.layers))
    say(f"keeping the {len(old_names)} classes of {source.origin} exactly as they are")
    say(f"adding {listed(new_names)}, on a copy of its layers from number {shared} on")
    new_blocks = [index for index in network.output_blocks if index >= len(old.layers)]
    others = [index for index in range(len(network.layers)) if index not in new_blocks]
    carried = Carried(whole=others, by_channel=new_blocks, fresh=[])
    return StartingPoint(network, carried, np.zeros(len(network.names), bool), source.description)


def plan_layers(start: StartingPoint, options: Options, data: TrainingData, start_map50: float) -> LayerPlan:
    """How fast each layer learns, by how well the starting weights know the data's classes."""
    network = start.network
    has_boxes = data.train.class_counts() > 0
    known = start.known[has_boxes]
    knows_most = known.mean() > 0.5 and start_map50 >= KNOWING_MAP50
    could_forget = knows_most and not continues_own_training(start, data)

    trained = set(start.carried.whole)
    if not knows_most:
        scale = 1.0
    elif could_forget and options.lr is None:
        scale = recipe.known_class_lr_scale(len(data.train) / has_boxes.sum())
    else:
        scale = recipe.KNOWN_CLASS_LR_SCALE
    if knows_most and known.all():
        trained |= set(start.carried.by_channel)  # they have no new class to learn
    lr_scales = [float(scale) if index in trained else 1.0 for index in range(len(network.layers))]
    if not knows_most and len(network.head.anchors):
        for index in network.output_blocks:
            lr_scales[index] = recipe.ANCHOR_OUTPUT_LR_SCALE
    for index, linear_scale in recipe.linear_lr_scales(network.architecture).items():
        lr_scales[index] *= linear_scale

    plan = LayerPlan.of(network, lr_scales, knew_classes=bool(could_forget))
    if not could_forget:
        return plan
    say(f"the weights know these classes, so trained layers learn at {scale:.2g} of the rate, with frozen batch norms")
    return plan._replace(frozen_norms=sorted(trained.union(plan.frozen_norms)))


def continues_own_training(start: StartingPoint, data: TrainingData) -> bool:
    """Whether the weights learned their classes from images that are mostly still here, and so have little to lose."""
    record = start.description.get("split")
    if not lists_images(record) or start.description.get("knew_classes"):
        return False
    still_here = seen_in(recorded(data.record, "train"), recorded(record, "train"))
    return bool(np.mean(still_here) > 0.5)
