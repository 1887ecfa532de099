"""Adds classes to a trained detector without changing what it finds of the old ones.

The trained layers, the trunk, stay as they are. The new classes get a branch: a copy of the trunk's later layers, with
outputs of its own, which reads the trunk's earlier layers. Only the branch needs to learn.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detection.data.names import match_names
from detection.errors import InputError
from detection.models.architecture import Architecture
from detection.models.carry_over import carry_over
from detection.models.layers import Layer, Route
from detection.models.network import Network

# Down to this stride, features are edges and textures, which suit any class. Sharing more costs the new ones accuracy.
SHARED_STRIDE = 8


def trunk_of(architecture: Architecture) -> Architecture:
    """The model without its branches."""
    end = min((first_layer for first_layer, _ in architecture.branches), default=len(architecture.layers))
    return replace(architecture, layers=architecture.layers[:end], branches=())


def renamed(architecture: Architecture, names: Sequence[str]) -> Architecture:
    """The model with new names for the same classes, in the same order. Each branch keeps its own."""
    branches = []
    for first_layer, own_names in architecture.branches:
        labels = labels_of(architecture, own_names)
        branches.append((first_layer, tuple(names[label] for label in labels)))
    return replace(architecture, names=tuple(names), branches=tuple(branches))


def labels_of(architecture: Architecture, own_names: Sequence[str]) -> list[int]:
    """The labels of those of a branch's classes that the model still has."""
    return np.flatnonzero(match_names(architecture.names, own_names) >= 0).tolist()


def most_shared(architecture: Architecture) -> int:
    """The most layers that a branch can share with the trunk: it needs its own of every layer that makes an output."""
    return min(architecture.outputs) - 1


def usual_shared(architecture: Architecture) -> int:
    """The number of layers down to the first feature map of SHARED_STRIDE, or as many as can be shared."""
    most = most_shared(architecture)
    return next((index + 1 for index in range(most) if architecture.stride(index) >= SHARED_STRIDE), most)


def with_branch(source: Network, new_names: list[str], shared: int) -> Network:
    """A new network: the source's layers, then a branch for the new classes that reads the first `shared` of them."""
    trunk = trunk_of(source.architecture)
    if not 1 <= shared <= most_shared(trunk):
        raise InputError(f"a branch of this model can share from 1 to {most_shared(trunk)} layers, not {shared}")
    if not trunk.output_channels(trunk.names):
        raise InputError("classes can't be added to this model: its head does not say what its channels predict")
    names = source.names + new_names
    old = with_absent_classes(source, names)
    new = with_absent_classes(with_weights_of(source, trunk.with_names(new_names)), names)

    first_layer = len(old.layers)
    layers = old.architecture.layers + branch_layers(new.architecture, shared, first_layer)
    branches = (*old.architecture.branches, (first_layer, tuple(new_names)))
    network = Network.blank(replace(old.architecture, layers=layers, branches=branches))
    opening_route = network.layers[first_layer]
    network.layers = [*old.layers, opening_route, *new.layers[shared:]]
    return network


def branch_layers(trunk: Architecture, shared: int, first_layer: int) -> tuple[Layer, ...]:
    """The layers of a branch that begins at number `first_layer`: a route to the last shared layer, then the copies."""
    offset = first_layer + 1 - shared

    def moved(index: int) -> int:
        return index if index < shared - 1 else index + offset  # the route stands in for the last shared layer

    layers: list[Layer] = [Route((shared - 1,))]
    for index in range(shared, len(trunk.layers)):
        steps_back = tuple(moved(source) - moved(index) for source in trunk.inputs_of(index))
        layers.append(trunk.layers[index].with_inputs(steps_back))
    return tuple(layers)


def with_weights_of(source: Network, architecture: Architecture) -> Network:
    """A network of that architecture, with whatever fits of the source's weights."""
    network = Network(architecture)
    carry_over(source, network, len(source.layers), source.names, network.names)
    return network


def with_absent_classes(source: Network, names: list[str]) -> Network:
    """A copy with outputs for all of `names`, which never predicts a class that the source lacks."""
    network = with_weights_of(source, source.architecture.with_names(names))
    absent = set(names) - set(source.names)
    for index, channels in network.architecture.output_channels(names).items():
        places = [place for place, channel in enumerate(channels) if channel.name in absent]
        for name, parameter in network.layers[index].named_parameters():
            parameter.data[..., places] = network.head.absent_class_bias if name.endswith("bias") else 0
    return network
