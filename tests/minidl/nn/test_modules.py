"""Modules, and Sequential's fusion."""

import copy

import numpy as np
import pytest

import minidl
from minidl import Tensor, nn
from minidl.fused.sequential import FusedStep, flattened, plan_steps

from helpers import assert_close, host, random


def test_a_shared_layer_is_listed_once_and_a_bad_state_changes_nothing():
    layer = nn.Linear(2, 2)
    model = nn.Sequential(layer, nn.BatchNorm2d(2), layer)
    before = layer.weight.data.copy()
    assert len(model.parameters()) == 4 and len(model.state_dict()) == 6
    state = {name: array + 1 for name, array in model.state_dict().items()} | {"layers.1.bias": np.zeros(3)}
    with pytest.raises(ValueError, match=r"layers.1.bias has shape \(3,\)"):
        model.load_state_dict(state)
    assert (layer.weight.data == before).all()


def test_a_module_list_holds_parameters_and_slices():
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(2)).append(nn.Identity())
    x = Tensor(random(1, 2))
    assert len(layers) == 3 and len(layers.parameters()) == 4 and len(layers[1:].parameters()) == 2
    assert layers[-1](x) is x
    assert_close(nn.Sequential(*layers)[:1](x), layers[0](x), 0)


def test_repr_shows_the_tree_and_its_settings():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Sequential(nn.LeakyReLU(0.1)), nn.Linear(8, 2))
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (layers.0): Conv2d(3, 8, kernel_size=(3, 3), stride=1, padding=1, bias=True)",
        "  (layers.1): Sequential(",
        "    (layers.0): LeakyReLU(negative_slope=0.1)",
        "  )",
        "  (layers.2): Linear(in_features=8, out_features=2, bias=True)",
        ")",
    ]


def test_an_inner_modules_own_train_has_its_say():
    class FrozenNorm(nn.Sequential):
        def train(self, mode=True):
            return super().train(False)

    model = nn.Sequential(nn.Dropout(), FrozenNorm(nn.BatchNorm2d(2))).train()
    assert [module.training for module in model.modules()] == [True, True, False, False]


def test_skip_init_draws_nothing():
    with nn.skip_init():
        assert not nn.Linear(2, 2).weight.data.any()
    first = nn.Linear(2, 2).weight.data
    minidl.manual_seed(0)
    assert first.all() and (first == nn.Linear(2, 2).weight.data).all()


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def separate_layers():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.LeakyReLU(0.2)), nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.ReLU(),
        nn.Conv2d(8, 8, 3, padding=1), nn.SiLU(), nn.MaxPool2d(2, 1),
        Doubled(8, 8, 1), nn.ReLU6(), nn.Conv2d(8, 4, 1, bias=False), nn.Sigmoid(),
    )  # fmt: skip


def results(model, x):
    y = model(x)
    y.sum().backward()
    return [y, *model.state_dict().values(), *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize("training", [True, False])
def test_a_sequential_runs_fused_to_the_same_values_gradients_and_statistics(device, training):
    x = Tensor(random(3, 12, 14, 3, dtype=np.float32)).to(device)
    model = separate_layers().train(training)
    unfused = copy.deepcopy(model)
    with minidl.reference():
        wanted = results(unfused.to(device), x)
    for found, right in zip(results(model.to(device), x), wanted, strict=True):
        assert host(found) == pytest.approx(host(right), rel=1e-3, abs=1e-5)
    assert sum(isinstance(step, FusedStep) for step in plan_steps(list(flattened(model.layers)))) == 4


def test_fusion_follows_changes_to_the_layers():
    x = Tensor(random(1, 4, 4, 3, dtype=np.float32))
    inner = nn.Sequential(nn.Conv2d(3, 4, 1), nn.LeakyReLU())
    model = nn.Sequential(inner)
    assert type(model(x).grad_fn).__name__ == "Block"
    inner[1].negative_slope = 1.0
    assert_close(model(x), inner[0](x), 1e-6)

    inner[0] = nn.Conv2d(3, 5, 1)
    assert list(model.state_dict()) == ["layers.0.layers.0.weight", "layers.0.layers.0.bias"]
    assert_close(model(x), inner[0](x), 1e-6)


def test_a_patched_layer_is_not_fused_away():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())
    model[1].forward = lambda x: x * 0 - 1
    assert (model(Tensor(np.ones((1, 2, 2, 3), np.float32))) == -1).all()


def test_parameter_cannot_be_replaced_by_an_untrained_tensor():
    layer = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="`weight` is a parameter"):
        layer.weight = layer.weight * 0.1
    with minidl.no_grad(), pytest.raises(TypeError, match="`weight` is a parameter"):
        layer.weight = layer.weight * 0.1
    layer.weight = nn.Parameter(layer.weight * 0.1)
    assert layer.weight in set(layer.parameters()) and "weight" in layer.state_dict()


def test_sequential_rejects_a_layer_that_it_would_not_run():
    model = nn.Sequential(nn.Linear(2, 2))
    model.first = model[0]
    with pytest.raises(TypeError, match="never run `activation`"):
        model.activation = nn.ReLU()
