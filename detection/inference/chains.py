"""Runs a folded network on a CPU, with each unbroken chain of its convolutions replayed as one graph."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from detection.models.network import Network
from detection.models.steps import Step
from minidl import Array, Tensor, cpu, fused

Part = Callable[[dict[int, Tensor]], None]  # runs some steps, and adds their outputs to the maps


class Chain:
    """Steps that are all folded convolutions. Maps go by the numbers of their layers."""

    def __init__(self, network: Network, steps: list[Step]) -> None:
        made = [step.output for step in steps]
        finished = {source for step in steps for source in step.last_use_of}
        self.inputs = sorted({source for step in steps for source in step.inputs}.difference(made))
        self.outputs = [number for number in made if number not in finished]
        self.last_use_of = finished.intersection(self.inputs)
        self.blocks: list[Any] = [network.layers[step.layer] for step in steps]
        self.graph = cpu.Graph(functools.partial(run_steps, network, steps, self.inputs, self.outputs))

    def __call__(self, maps: dict[int, Tensor]) -> None:
        for block in self.blocks:  # a block that has new weights empties its cache, which the graph notices
            block.folded.cache_for(block.weight, block.shift)
        outputs = self.graph(*(maps[number].data for number in self.inputs))
        maps.update(zip(self.outputs, map(Tensor, outputs), strict=True))
        for number in self.last_use_of:
            del maps[number]


def run_steps(
    network: Network, steps: list[Step], inputs: list[int], outputs: list[int], *arrays: np.ndarray
) -> list[np.ndarray]:
    """The maps numbered `outputs`, from the arrays of those numbered `inputs`."""
    maps = dict(zip(inputs, map(Tensor, arrays), strict=True))
    network.run(steps, maps)
    return [maps[number].data for number in outputs]


class ChainedNetwork:
    """Gives the output maps that the folded `network` does. Call it under no_grad."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.parts: dict[int, list[Part]] = {}  # by the id of a list of steps, which the network's planner keeps

    def __call__(self, images: Array) -> list[Tensor]:
        if type(self.network) is not Network:  # a subclass may do anything in its forward
            return self.network.forward(images)
        steps, maps = self.network.start(images)
        if id(steps) not in self.parts:
            self.parts[id(steps)] = self.group(steps)
        for part in self.parts[id(steps)]:
            part(maps)
        return [maps[number] for number in self.network.outputs]

    def group(self, steps: list[Step]) -> list[Part]:
        """A Chain for each run of convolutions, and a plain call for each run of other steps."""
        parts: list[Part] = []
        for is_chain, members in itertools.groupby(steps, self.is_folded_block):
            run = list(members)
            parts.append(Chain(self.network, run) if is_chain else functools.partial(self.network.run, run))
        return parts

    def is_folded_block(self, step: Step) -> bool:
        module = self.network.layers[step.layer]
        return type(module) is fused.ConvBlock and module.folded is not None
