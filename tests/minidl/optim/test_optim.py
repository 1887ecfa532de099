import copy

import numpy as np
import pytest

from minidl import Tensor, nn, ops, optim

from helpers import assert_close, host, leaf, optional_module, random

torch = optional_module("torch")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {"betas": (0.8, 0.9)}),
    ],
)
@pytest.mark.parametrize("limit", [None, 50])
def test_updates_match_pytorch(device, name, options, limit):
    arrays = [random(*shape, dtype=np.float32) for shape in [(3, 5), (7,), (400, 400)]]
    mine = [leaf(a, device) for a in arrays]
    peers = [torch.tensor(a, requires_grad=True) for a in arrays]
    ours = getattr(optim, name)(
        [{"params": mine[:1], "weight_decay": 0}, {"params": mine[1:]}], max_grad_norm=limit, **options
    )
    theirs = getattr(torch.optim, name)([{"params": peers[:1], "weight_decay": 0}, {"params": peers[1:]}], **options)
    for step in range(4):
        ours.lr = 0.1 / (step + 1)
        for group in theirs.param_groups:
            group["lr"] = ours.lr
        for parameters in (mine, peers):
            sum(((x + 9) ** 2).sum() for x in parameters).backward()
        torch.nn.utils.clip_grad_norm_(peers, limit or np.inf)
        theirs.step()
        theirs.zero_grad()
        ours.step(zero_grad=True)
    for x, peer in zip(mine, peers, strict=True):
        assert_close(x, peer.detach().numpy(), 2e-5)
        assert not host(x.grad).any()


def test_a_cautious_weight_waits_while_its_momentum_opposes_its_gradient(device):
    def second_step(cautious):
        x = leaf(np.zeros(4, np.float32), device)
        optimizer = optim.Adam([x], lr=0.1, cautious=cautious)
        for grad in ([1, -1, 1, 1], [0.5, -0.5, -0.5, -3]):  # the last gradient is enough to turn its momentum
            before = host(x).copy()
            (x * Tensor(np.float32(grad)).to(device)).sum().backward()
            optimizer.step(zero_grad=True)
        return host(x) - before

    plain = second_step(cautious=False)
    assert np.sign(plain).tolist() == [-1, 1, -1, 1]
    assert_close(second_step(cautious=True), plain * [1.5, 1.5, 0, 1.5], 1e-5)


def test_accumulated_halves_equal_the_whole_batch():
    layer = nn.Linear(4, 3)
    x = random(6, 4, dtype=np.float32)
    optimizer = optim.SGD(layer.parameters())
    (layer(Tensor(x)) ** 2).sum().backward()
    whole = optimizer.grads.copy()
    optimizer.zero_grad()
    for half in np.split(x, 2):
        (layer(Tensor(half)) ** 2).sum().backward()
    assert_close(optimizer.grads, whole, 1e-6)


def test_assigning_data_or_grad_does_not_cut_a_parameter_off():
    x = leaf([1.0])
    optimizer = optim.SGD([x], lr=1)
    x.data = np.array([5.0])
    x.grad = None
    (x * 2).sum().backward()
    optimizer.step()
    assert x.data.tolist() == [3]


def test_moving_the_model_after_making_the_optimizer_is_refused(gpu):
    layer = nn.Linear(2, 2)
    optimizer = optim.SGD(layer.parameters())
    layer.to(gpu)
    with pytest.raises(RuntimeError, match="before making the optimizer"):
        optimizer.step()


def test_schedules():
    assert [optim.warmup(step, 4) for step in (0, 3, 9)] == [0.25, 1, 1]
    assert [optim.cosine(step, 10, final=0.2) for step in (0, 5, 10, 20)] == pytest.approx([1, 0.6, 0.2, 0.2])


def test_the_average_follows_weights_and_statistics(device):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm2d(3)).to(device)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    ema = optim.EMA(model, optimizer, decay=0.2)
    wanted = {k: host(v) for k, v in model.state_dict().items()}
    for step in range(1, 5):
        ops.mse_loss(model(Tensor(random(6, 4, seed=step, dtype=np.float32)).to(device)), 1).backward()
        optimizer.step(zero_grad=True)
        ema.update()
        decay = min(0.2, step / (step + 9))
        wanted = {k: decay * wanted[k] + (1 - decay) * host(v) for k, v in model.state_dict().items()}
    assert not ema.model.training and model.training
    for name, array in ema.model.state_dict().items():
        assert_close(array, wanted[name], 1e-5)


def small_model():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm2d(3), nn.Linear(3, 3))


def learn(model, optimizer, seed=0):
    x = Tensor(random(6, 4, seed=seed, dtype=np.float32)).to(model[0].weight.device)
    (model(x) ** 3).mean().backward()
    optimizer.step(zero_grad=True)


def values(model):
    return {name: host(array) for name, array in model.state_dict().items()}


@pytest.mark.parametrize("kind", [optim.AdamW, lambda params, lr: optim.SGD(params, lr, 0.9, weight_decay=0.1)])
def test_a_frozen_parameter_stops_moving_despite_momentum_and_decay(device, kind):
    model = small_model().to(device)
    optimizer = kind(model.parameters(), 0.1)
    learn(model, optimizer)
    model[1].requires_grad_(False)
    before = values(model)
    learn(model, optimizer)
    moved = {name for name, array in values(model).items() if (array != before[name]).any()}
    assert not moved & {"layers.1.weight", "layers.1.bias"}
    assert moved >= {"layers.0.weight", "layers.2.weight"}


@pytest.mark.parametrize("frozen_from_the_start", [True, False])
def test_unfreezing_asks_for_a_new_optimizer(frozen_from_the_start):
    model = small_model()
    model[0].requires_grad_(not frozen_from_the_start)
    optimizer = optim.Adam(model.parameters())
    model[0].requires_grad_(False)
    learn(model, optimizer)
    model.requires_grad_(True)
    with pytest.raises(RuntimeError, match="make a new optimizer"):
        learn(model, optimizer)
    before = model[0].weight.numpy().copy()
    learn(model, optim.Adam(model.parameters()))
    assert (model[0].weight.numpy() != before).all()


def test_two_optimizers_can_take_turns_on_one_model():
    model = small_model()
    twin = copy.deepcopy(model)
    taking_turns = [optim.SGD(model.parameters(), 0.1) for _ in range(2)]
    alone = optim.SGD(twin.parameters(), 0.1)
    for step in range(4):
        learn(model, taking_turns[step % 2], step)
        learn(twin, alone, step)
    assert_close(model[0].weight, twin[0].weight, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_two_averages_both_follow_the_model_and_outlive_the_optimizer(device, dtype):
    model = small_model().to(device)
    for tensor in model.named_tensors().values():
        tensor.data = tensor.data.astype(dtype)
    model[2].bias.requires_grad = False
    optimizer = optim.SGD(model.parameters(), 0.1)
    averages = {decay: optim.EMA(model, optimizer, decay) for decay in (0.15, 0.9)}
    wanted = {decay: values(model) for decay in averages}
    for step in range(1, 6):
        if step == 3:
            optimizer = optim.Adam(model.requires_grad_(True).parameters(), 0.1)
        learn(model, optimizer, step)
        for limit, average in averages.items():
            average.update()
            decay = min(limit, step / (step + 9))
            for name, value in values(model).items():
                wanted[limit][name] = decay * wanted[limit][name] + (1 - decay) * value
    for limit, average in averages.items():
        assert len(average.model.parameters()) == len(model.parameters())
        for name, value in values(average.model).items():
            assert_close(value, wanted[limit][name], 1e-5)


def test_an_optimizer_refuses_what_it_could_never_train():
    x = leaf([1.0, 2.0])
    with pytest.raises(TypeError, match=r"write \[tensor\]"):
        optim.SGD(x)
    with pytest.raises(ValueError, match="only train leaves"):
        optim.SGD([x * 0.1])
    with pytest.raises(ValueError, match="given once"):
        optim.SGD([x, x])


def test_the_stored_state_keeps_its_names_and_layout():
    frozen = Tensor(np.ones(20))
    optimizer = optim.Adam([leaf(np.ones(3)), frozen, leaf(np.ones((3, 3)))])
    shapes = {name: array.shape for name, array in optimizer.state_dict().items()}
    assert shapes == {"steps": (), "mean": (24,), "square": (24,)}
