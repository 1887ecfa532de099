"""Turns a list of layers into the steps that run it. This is the one place where a Network's layers are fused."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from detection.boxes import Size
from detection.errors import InputError
from detection.models.architecture import Architecture, LayerError, size_text
from detection.models.layers import Epilogue, Shape

CHANNELS_IN_A_STORE = 8  # a GPU's convolution writes this many at a time


class Place(NamedTuple):
    """Where a step's output should go on a GPU: some channels of a wider map, so that nothing copies it afterwards."""

    owner: int  # the layer that gives that map
    shape: Shape
    channels: slice


class Step(NamedTuple):
    """One call of a layer's module. Maps go by the number of the layer that gives them."""

    layer: int
    inputs: list[int]
    options: dict[str, bool]
    output: int  # a later layer's number, if the call does that layer's work too
    last_use_of: list[int]  # the maps that no later step reads
    place: Place | None = None


class Planner:
    """Plans the steps once for each input size, since a pool can be fused only where its input's sides are even."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.plans: dict[tuple[Size, tuple[int, ...], bool], list[Step]] = {}

    def steps(self, size: Size, outputs: Sequence[int], fuse: bool) -> list[Step]:
        key = (size, tuple(outputs), fuse)
        if key not in self.plans:
            try:
                self.plans[key] = plan(replace(self.architecture, size=size), set(outputs), fuse)
            except LayerError as error:
                raise InputError(f"this model can't take images of {size_text(size)} ({error})") from error
        return self.plans[key]


def wiring(architecture: Architecture, outputs: set[int], skip_identities: bool) -> dict[int, list[int]]:
    """The layers to run, each with the maps that it reads. Those who read a skipped layer read its input."""
    same_as: dict[int, int] = {}
    inputs_of = {}
    for index, layer in enumerate(architecture.layers):
        inputs = [same_as.get(source, source) for source in architecture.inputs_of(index)]
        if skip_identities and layer.is_identity and index not in outputs:
            (same_as[index],) = inputs
        else:
            inputs_of[index] = inputs
    return inputs_of


def plan(architecture: Architecture, outputs: set[int], fuse: bool) -> list[Step]:
    """The steps, in order, which keep the maps of `outputs`. Without `fuse` there is one for each layer."""
    shapes = architecture.shapes
    inputs_of = wiring(architecture, outputs, skip_identities=fuse)
    consumers = defaultdict(list)
    for index, inputs in inputs_of.items():
        for source in inputs:
            consumers[source].append(index)

    def epilogue_of(index: int, following: int) -> Epilogue | None:
        """The epilogue with which a layer can do the next one's work, if nothing else needs its own output."""
        if not architecture.layers[index].takes_epilogue or index in outputs or consumers[index] != [following]:
            return None
        return architecture.layers[following].as_epilogue(*(shapes[source] for source in inputs_of[following]))

    steps = []
    waiting = deque(inputs_of)
    while waiting:
        index = waiting.popleft()
        epilogue = epilogue_of(index, waiting[0]) if fuse and waiting else None
        output = index if epilogue is None else waiting.popleft()
        inputs = list(inputs_of[index])
        options = {}
        if epilogue is Epilogue.POOL:
            options["pool"] = True
        elif epilogue is Epilogue.RESIDUAL:
            inputs += [source for source in inputs_of[output] if source != index]
        finished = {source for source in inputs if consumers[source][-1] <= output}
        steps.append(Step(index, inputs, options, output, last_use_of=sorted(finished - outputs)))

    # Code that we don't know may change a map in place, or expect it to be contiguous.
    if not fuse or not all(layer.runs_as_built_in for layer in architecture.layers):
        return steps
    places = places_of(architecture, steps, outputs)
    return [step._replace(place=places.get(step.output)) for step in steps]


def places_of(architecture: Architecture, steps: list[Step], outputs: set[int]) -> dict[int, Place]:
    """The Places of maps, by their numbers: in the concatenation that they join, or for a head in a padded map."""
    shapes = architecture.shapes
    movable = {step.output for step in steps if architecture.layers[step.layer].takes_out} - outputs
    places = {}
    for step in steps:
        if architecture.layers[step.layer].concatenates:
            places[step.output] = Place(step.output, shapes[step.output], slice(None))
            start = 0
            for source in step.inputs:
                _, _, channels = shapes[source]
                if source in movable:
                    places.setdefault(source, Place(step.output, shapes[step.output], slice(start, start + channels)))
                start += channels
        elif step.layer in architecture.outputs and step.inputs[0] in movable:
            (source,) = step.inputs
            height, width, channels = shapes[source]
            padded = math.ceil(channels / CHANNELS_IN_A_STORE) * CHANNELS_IN_A_STORE
            places.setdefault(source, Place(source, (height, width, padded), slice(None)))
    return places
