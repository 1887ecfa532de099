"""One training step: forward, loss, backward, update and averaging, replayed as a graph where the GPU allows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import minidl
from detection.heads import Targets, total
from detection.models.network import Network
from minidl import Array, Tensor, cuda, nn, ops, optim
from minidl.distributed import DataParallel, World

BETAS = (0.9, 0.99)
WEIGHT_DECAY = 0.05
MAX_GRAD_NORM = 10.0


class GroupSettings(NamedTuple):
    weight_decay: float
    lr_scale: float


def parameter_groups(network: Network, lr_scales: Sequence[float] | None = None) -> list[dict[str, Any]]:
    """The optimizer's parameter groups. `lr_scales` multiplies each layer's rate. Norms and biases don't decay."""
    groups: dict[GroupSettings, list[Tensor]] = defaultdict(list)
    for index, layer in enumerate(network.layers):
        if not isinstance(layer, nn.Module):
            continue
        lr_scale = 1.0 if lr_scales is None else lr_scales[index]
        for name, parameter in layer.named_parameters():
            weight_decay = WEIGHT_DECAY if name == "weight" else 0.0
            groups[GroupSettings(weight_decay, lr_scale)].append(parameter)
    return [{"params": parameters, **settings._asdict()} for settings, parameters in groups.items()]


@cuda.fuse
def total_and_values(parts: dict[str, Tensor]) -> tuple[Tensor, Array]:
    """The loss, and its parts as one array (parts,)."""
    values = ops.concat([part.detach().astype(np.float32).reshape(1) for part in parts.values()])
    return total(parts), values.data


class Step:
    """Trains a network on one batch at each call. `ema.model` is the moving average of its weights."""

    def __init__(
        self, network: Network, groups: list[dict[str, Any]], world: World | None = None, cautious: bool = False
    ) -> None:
        self.network = network
        self.optimizer = optim.AdamW(groups, betas=BETAS, max_grad_norm=MAX_GRAD_NORM, cautious=cautious)
        self.ema = optim.EMA(network, self.optimizer)
        self.data_parallel = DataParallel(self.optimizer, world) if world and world.size > 1 else None
        self.rounded_weights = cuda.RoundedWeights(network.parameters())
        self.replay = minidl.Replay(self.learn, network.device)
        self.loss_names: list[str] = []  # known after the first call

    def learn(self, images: Array, batch_weight: Array, update: bool, **targets: Array) -> Array:
        """The step itself. Returns the parts of the loss, (parts,)."""
        with self.rounded_weights.in_use():
            parts = self.network.head.loss_parts(self.network(images), targets)
            loss, values = total_and_values(parts)
            if update and self.data_parallel:
                self.data_parallel.backward(loss, batch_weight)
            else:
                loss.backward(batch_weight)
            if update:
                self.optimizer.step(zero_grad=True)
                self.ema.update()
        self.loss_names = list(parts)
        return values

    def take(self, images: Array, targets: Targets, batch_weight: float = 1, update: bool = True) -> Array:
        """Takes the step, and returns the parts of its loss, still on the device: (parts,).

        Without `update`, the gradients wait and add up with the next call's. `batch_weight` is these images' fraction
        of all that go into the update, in other calls and other processes.
        """
        self.rounded_weights.refresh()
        return self.replay(images=images, batch_weight=np.array(batch_weight, np.float32), update=update, **targets)

    def __call__(self, images: Array, targets: Targets, batch_weight: float = 1, update: bool = True) -> Array:
        """Takes the step, and returns its loss, still on the device."""
        return self.take(images, targets, batch_weight, update).sum()

    def state_dict(self) -> dict[str, Array]:
        """What training needs to go on, besides the averaged weights. These are the arrays themselves, not copies."""
        network = {f"network.{name}": array for name, array in self.network.state_dict().items()}
        optimizer = {f"optimizer.{name}": array for name, array in self.optimizer.state_dict().items()}
        return network | optimizer
