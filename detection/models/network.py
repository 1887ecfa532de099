"""Network: the one module that runs any Architecture."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import minidl
from detection.errors import InputError
from detection.heads import Head
from detection.models.architecture import IMAGE, Architecture
from detection.models.steps import Place, Planner, Step
from detection.models.summary import summary
from minidl import Array, Tensor, array_module, cuda, nn, on_gpu


class Network(nn.Module):
    """`layers` has a module for each layer of the architecture, by the same number."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.layers = [
            layer.build(*architecture.input_shapes(index)) for index, layer in enumerate(architecture.layers)
        ]
        self.outputs = list(architecture.outputs) or [len(self.layers) - 1]
        self.planner = Planner(architecture)
        self.set_initial_biases()

    @classmethod
    def blank(cls, architecture: Architecture) -> "Network":
        """A network whose weights are about to be loaded, so that no time goes on drawing random ones."""
        with nn.skip_init():
            return cls(architecture)

    def forward(self, images: Tensor | Array) -> list[Tensor]:
        """The output maps, for images as (count, height, width, 3): either uint8, or floats from 0 to 1."""
        steps, maps = self.start(images)
        with cuda.weights_rounded_once():
            self.run(steps, maps)
        return [maps[index] for index in self.outputs]

    def start(self, images: Tensor | Array) -> tuple[list[Step], dict[int, Tensor]]:
        """The steps for images of this size, and the one map that there is so far: the images, as floats."""
        x = images if isinstance(images, Tensor) else Tensor(images)
        if x.ndim != 4:
            raise ValueError(f"expected images as (count, height, width, 3), not shape {x.shape}")
        if x.dtype == np.uint8:
            x = Tensor(minidl.scale_pixels(x.data))
        _, height, width, _ = x.shape
        return self.planner.steps((width, height), self.outputs, fuse=minidl.fast_paths_enabled()), {IMAGE: x}

    def run(self, steps: Sequence[Step], maps: dict[int, Tensor]) -> None:
        """Adds each step's output to `maps`, and drops the maps that are no longer needed."""
        unfinished: dict[int, Array] = {}
        for step in steps:
            inputs = [maps[source] for source in step.inputs]
            options = step.options
            if step.place and on_gpu(inputs[0].data):
                options = options | {"out": memory_at(step.place, unfinished, like=inputs[0].data)}
            maps[step.output] = self.layers[step.layer](*inputs, **options)
            unfinished.pop(step.output, None)
            for source in step.last_use_of:
                del maps[source]

    @property
    def head(self) -> Head:
        return self.architecture.head

    @head.setter
    def head(self, head: Head) -> None:
        raise AttributeError(
            "a network's head is made by its output layers, so that a checkpoint can make it again: "
            "use architecture.with_output_type or with_head_options, as docs/extending.md shows"
        )

    @property
    def names(self) -> list[str]:
        return list(self.architecture.names)

    @property
    def device(self) -> str:
        return next((tensor.device for layer in self.layers for tensor in layer.named_tensors().values()), "cpu")

    @property
    def output_blocks(self) -> list[int]:
        """The numbers of the layers that compute the output maps: those just before the output layers."""
        return [index - 1 for index in self.architecture.outputs]

    def __repr__(self) -> str:
        return summary(self.architecture, self.layers)

    def set_initial_biases(self) -> None:
        """Starts each output near the head's guess, so that the first steps are not spent unlearning noise."""
        architecture = self.architecture
        for index, channels in architecture.output_channels(self.names).items():
            guess = self.head.initial_bias(architecture.size, self.output_blocks.index(index))
            bias = np.array([guess.get(channel.quantity, 0) for channel in channels])
            architecture.layers[index].start_from(self.layers[index], bias)

    def freeze(self, count: int) -> None:
        """Stops the first `count` layers from learning, and their batch norms' statistics from moving."""
        for layer in self.layers[:count]:
            for module in layer.requires_grad_(False).modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.frozen = True

    def folded(self) -> "Network":
        """A copy for inference alone, with each batch norm folded into its convolution."""
        pairs = [layer.folded(module) for layer, module in zip(self.architecture.layers, self.layers, strict=True)]
        twin = copy.copy(self)
        twin.architecture = replace(self.architecture, layers=tuple(layer for layer, _ in pairs))
        twin.layers = [module for _, module in pairs]
        twin.planner = Planner(twin.architecture)
        return twin.eval()

    def save(self, path: str | Path, more_arrays: dict[str, Array] | None = None, **description: Any) -> None:
        """Writes a checkpoint that holds all that `load` needs, and any other arrays and JSON values given."""
        state = self.state_dict()
        if not all(map(minidl.is_finite, state.values())):
            raise InputError(
                "the weights hold NaN or infinity, so they were not saved: try a lower learning rate", path
            )
        arrays = {f"model.{name}": array for name, array in state.items()} | (more_arrays or {})
        minidl.checkpoint.save(path, arrays, {"architecture": self.architecture.to_json(), **description})

    @classmethod
    def load(cls, path: str | Path) -> "Network":
        """The network in a checkpoint, on the CPU. Its description is checked before any memory is taken for it."""
        state, description = minidl.checkpoint.load(path, "model.")
        try:
            architecture = Architecture.from_json(description["architecture"])
            needed = sum(architecture.num_values())
            held = sum(array.size for array in state.values())
            if needed > held:
                raise ValueError(f"its layers need {needed:,} values, and it has {held:,}")
            network = cls.blank(architecture)
            network.load_state_dict(state)
        except KeyError as error:
            raise InputError(f"this checkpoint does not hold a whole network: {error} is missing", path) from error
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"this checkpoint's network can't be loaded: {error}", path) from error
        return network


def memory_at(place: Place, unfinished: dict[int, Array], like: Array) -> Array:
    """The place's channels of its map. The first step that asks makes the map, and leaves it in `unfinished`."""
    if place.owner not in unfinished:
        unfinished[place.owner] = array_module(like).empty((len(like), *place.shape), like.dtype)
    return unfinished[place.owner][..., place.channels]
