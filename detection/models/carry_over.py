"""Copies trained weights into a network that may have other classes, other anchors or more layers."""

from collections.abc import Sequence
from typing import NamedTuple

from detection.heads import BiasShifts, Channel
from detection.models.network import Network
from minidl import nn


class Carried(NamedTuple):
    """The numbers of the target's layers that have weights, by what became of them."""

    whole: list[int]
    by_channel: list[int]  # output blocks, of which only some channels were copied, or some biases were shifted
    fresh: list[int]


def carry_over(
    source: Network, target: Network, count: int, source_names: Sequence[str], target_names: Sequence[str]
) -> Carried:
    """Copies what fits of the source's first `count` layers. Classes with equal names are the same class."""
    source_channels = source.architecture.output_channels(source_names)
    target_channels = target.architecture.output_channels(target_names)
    carried = Carried(whole=[], by_channel=[], fresh=[])
    for index, new in enumerate(target.layers):
        if not new.parameters():
            continue
        shifts = bias_shifts(source, target, index) if index < count else None
        if shifts is None:
            carried.fresh.append(index)
            continue
        old = source.layers[index]
        theirs = source_channels.get(index)
        ours = target_channels.get(index)
        if theirs == ours and not shifts and copy_whole(old, new):
            carried.whole.append(index)
        elif theirs and ours and copy_channels(old, new, theirs, ours, shifts):
            carried.by_channel.append(index)
        else:
            carried.fresh.append(index)
    return carried


def bias_shifts(source: Network, target: Network, index: int) -> BiasShifts | None:
    """What to add to the biases of that layer once it is copied, or None if it means something else in the target."""
    in_source = index in source.output_blocks
    in_target = index in target.output_blocks
    if in_source and in_target:
        target_head, target_output = target.head.head_of(target.output_blocks.index(index))
        source_head, source_output = source.head.head_of(source.output_blocks.index(index))
        return target_head.bias_shifts(target_output, source_head, source_output)
    return None if in_source or in_target else {}


def copy_whole(old: nn.Module, new: nn.Module) -> bool:
    """Whether the old layer's arrays fitted the new one, and so were copied."""
    state = old.state_dict()
    old_shapes = {name: array.shape for name, array in state.items()}
    new_shapes = {name: array.shape for name, array in new.state_dict().items()}
    if old_shapes != new_shapes:
        return False
    new.load_state_dict(state)
    return True


def copy_channels(
    old: nn.Module, new: nn.Module, theirs: list[Channel], ours: list[Channel], shifts: BiasShifts
) -> bool:
    """Whether the two layers differ only in their channels. If so, each goes to the one that predicts the same."""
    old_state = old.state_dict()
    new_state = new.state_dict()
    if old_state.keys() != new_state.keys():
        return False
    for name, array in new_state.items():
        if array.shape[-1] != len(ours) or old_state[name].shape != (*array.shape[:-1], len(theirs)):
            return False
    old_place = {channel: place for place, channel in enumerate(theirs)}
    new_places = [place for place, channel in enumerate(ours) if channel in old_place]
    old_places = [old_place[ours[place]] for place in new_places]
    for name, array in new_state.items():
        array[..., new_places] = old_state[name][..., old_places]
        if name.endswith("bias"):  # the layer's own, or its batch norm's
            for place in new_places:
                array[..., place] += shifts.get(ours[place], 0)
    return True
