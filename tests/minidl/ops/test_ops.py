"""Every op against finite differences, and against PyTorch."""

import numpy as np
import pytest

import minidl
from minidl import Tensor, fused, nn, ops

from helpers import assert_close, host, leaf, optional_module, random

torch = optional_module("torch")
F = optional_module("torch.nn.functional")
IMAGES = (2, 7, 6, 4)
LABELS = np.array([2, 0, 1, 2])
MASK = random(3, 4) > 0
MEAN = random(4)
VAR = random(4) ** 2 + 0.5


def near(array, x):
    """The array on x's device."""
    return minidl.to_device(array, x.device)


def nchw(function):
    """A PyTorch function of images, made to take and give our layout."""
    return lambda x, *rest: function(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)


def convolution(size, stride, padding, groups, filters=8):
    return (
        lambda x, w, b: ops.conv2d(x, w, b, stride, padding, groups),
        nchw(lambda x, w, b: F.conv2d(x, w.permute(3, 2, 0, 1), b, stride, padding, groups=groups)),
        [IMAGES, (*size, 4 // groups, filters), (filters,)],
    )


ACTIVATIONS = {
    "linear": lambda z: z,
    "leaky": lambda z: F.leaky_relu(z, 0.1),
    "relu": F.relu,
    "relu6": F.relu6,
    "logistic": F.sigmoid,
    "swish": F.silu,
    "mish": F.mish,
}


def block(activation, training=True, pool=False, side=6):
    def ours(x, w, gamma, beta, shortcut):
        running = ops.Running(near(MEAN.copy(), x), near(VAR.copy(), x), training)
        options = {"padding": 1, "activation": activation, "pool": pool, "shortcut": shortcut}
        return fused.conv_block(x, w, beta, gamma=gamma * 3, running=running, **options)

    def theirs(x, w, gamma, beta, shortcut):
        y = F.conv2d(x, w.permute(3, 2, 0, 1), padding=1)
        z = ACTIVATIONS[activation](F.batch_norm(y, torch.tensor(MEAN), torch.tensor(VAR), gamma * 3, beta, training))
        return (F.max_pool2d(z, 2) if pool else z) + shortcut.permute(0, 3, 1, 2)

    return ours, nchw(theirs), [(2, side, 4, 3), (3, 3, 3, 4), (4,), (4,), (2, side // (1 + pool), 4 // (1 + pool), 4)]


def norm(training):
    return (
        lambda x, g, b: ops.batch_norm(x, near(MEAN.copy(), x), near(VAR.copy(), x), g, b, training),
        nchw(lambda x, g, b: F.batch_norm(x, torch.tensor(MEAN), torch.tensor(VAR), g, b, training)),
        [IMAGES, (4,), (4,)],
    )


def unfold(x):
    return F.unfold(x.permute(0, 3, 1, 2), 3, padding=1, stride=2).reshape(2, 4, 9, 4, 3).permute(0, 3, 4, 2, 1)


def both(function, *shapes):
    """A case that is written alike in minidl and in PyTorch."""
    return function, function, list(shapes)


PAIR = [(2, 1, 4), (3, 1)]
# name: (our function, PyTorch's, the shapes of their inputs)
CASES = {
    "add": both(lambda a, b: 1 + a + b, *PAIR),
    "subtract": both(lambda a, b: 1 - a - (-b), *PAIR),
    "multiply": both(lambda a, b: 2 * a * b, (3, 4), ()),
    "divide": both(lambda a, b: a / (b * b + 1) + 2 / (a * a + 1), *PAIR),
    "power": both(lambda a, b: (a * a + 1) ** b + a**3 + 2**b, *PAIR),
    "exp log sqrt abs": both(lambda a: a.exp() + (a * a + 1).log() + (abs(a) + 1).sqrt(), (3, 4)),
    "arctan": (ops.arctan, torch.atan, [(3, 4)]),
    "clip": both(lambda a: a.clip(-0.5, 0.7) + a.clip(min=0.1), (3, 4)),
    "maximum": (ops.maximum, torch.maximum, PAIR),
    "minimum": (ops.minimum, torch.minimum, PAIR),
    "where": (lambda a, b: ops.where(near(MASK, a), a, b), lambda a, b: torch.where(torch.tensor(MASK), a, b), PAIR),
    "matmul": both(lambda a, b: a @ b, (2, 1, 3, 4), (5, 4, 2)),
    "vector products": both(lambda a, b: (a @ b) @ (a @ b) + b.T @ a, (4,), (4, 3)),
    "sum": both(lambda a: a.sum((0, -1)) + a.sum() + a.sum(1, keepdims=True).sum(), (2, 3, 4)),
    "mean": both(lambda a: a.mean((0, 2), keepdims=True) + a.mean(), (2, 3, 4)),
    "max and min": (lambda a: a.max(1) + a.min(), lambda a: a.amax(1) + a.min(), [(2, 3, 4)]),
    "reshape": both(lambda a: a.reshape(4, -1) + a.reshape((4, 6)), (2, 3, 4)),
    "transpose": (lambda a: a.transpose(2, 0, -2), lambda a: a.permute(2, 0, 1), [(2, 3, 4)]),
    "transpose of two axes": both(lambda a: a.transpose(0, -1)[..., 0].transpose(0, 1), (2, 3, 4)),
    "permute": both(lambda a: a.permute(2, 0, 1) + a.permute((-1, 0, 1)), (2, 3, 4)),
    "flatten": both(lambda a: a.flatten(1).sum(0) + a.flatten()[:12] * a.flatten(0, 1)[5, 2], (2, 3, 4)),
    "squeeze and unsqueeze": both(lambda a: a.squeeze(0).squeeze(dim=0).unsqueeze(-2) * a.squeeze(), (1, 3, 1, 4)),
    "dim and keepdim": both(lambda a: a.sum(dim=1, keepdim=True) * a.mean(dim=[0, 1]), (2, 3, 4)),
    "stack": (lambda a, b: ops.stack([a, b, a], -2), lambda a, b: torch.stack([a, b, a], -2), [(2, 3), (2, 3)]),
    "pad": (lambda a: ops.pad(a, (1, 2, 0, 3), value=5), lambda a: F.pad(a, (1, 2, 0, 3), value=5), [(2, 3, 4)]),
    "pad by pairs": (lambda a: ops.pad(a, ((0, 3), (1, 2))), lambda a: F.pad(a, (1, 2, 0, 3)), [(3, 4)]),
    "tanh": both(lambda a: a.tanh(), (3, 4)),
    "silu": (nn.SiLU(), F.silu, [(3, 4)]),
    "clip between tensors": both(lambda a, b: a.clip(b, b + 1), (3, 4), (4,)),
    "ties": (lambda a: ops.maximum(a, a * 1) + ops.minimum(a, 0), lambda a: a + a.clamp(max=0), [(3, 4)]),
    "global average pool": (nn.AdaptiveAvgPool2d(1), nchw(lambda x: F.adaptive_avg_pool2d(x, 1)), [IMAGES]),
    "slices": both(lambda a: a[1, ::2, None, 1:] * a[..., 0, :3].sum(), (2, 3, 4)),
    "repeated indices": (lambda a: a[near(LABELS, a), 1:], lambda a: a[LABELS, 1:], [(3, 4)]),
    "mask": (lambda a: a[near(MASK, a)], lambda a: a[torch.tensor(MASK)], [(3, 4)]),
    "concat": (lambda a, b: ops.concat([a, b, a]), lambda a, b: torch.cat([a, b, a], -1), [(2, 3), (2, 1)]),
    "concat rows": (lambda a, b: ops.concat([a, b], 0), lambda a, b: torch.cat([a, b]), [(2, 3), (1, 3)]),
    "leaky_relu": (lambda a: ops.leaky_relu(a, 0.2), lambda a: F.leaky_relu(a, 0.2), [(3, 4)]),
    **{n: (lambda a, n=n: ops.activate(a * 5, n), lambda a, f=f: f(a * 5), [(9, 4)]) for n, f in ACTIVATIONS.items()},
    "conv 3x3": convolution((3, 3), 1, 1, 1),
    "conv 1x1": convolution((1, 1), 1, 0, 1),
    "conv 1x1 strided": convolution((1, 1), 2, 0, 1),
    "conv 1x1 padded": convolution((1, 1), 1, 2, 1),
    "conv 7x7 strided": convolution((7, 7), 2, 3, 1),
    "conv uneven": convolution((2, 3), (3, 2), (0, 2), 1),
    "conv groups": convolution((3, 3), 2, 1, 2),
    "conv depthwise": convolution((5, 5), 1, 2, 4, filters=4),
    "conv two filters for each channel": convolution((3, 3), 1, 0, 4),
    "linear": (ops.linear, lambda x, w, b: x @ w + b, [(2, 3, 4), (4, 5), (5,)]),
    "unfold": (lambda x: ops.unfold(x, 3, 2, 1), unfold, [IMAGES]),
    "batch norm": norm(training=True),
    "batch norm, running": norm(training=False),
    **{f"block {name}": block(name) for name in ACTIVATIONS},
    "block, running": block("leaky", training=False),
    "block, pooled": block("leaky", pool=True),
    "block, pooled at an odd side": block("leaky", pool=True, side=5),
    "block, pooled after mish": block("mish", pool=True),
    "max pool": (lambda x: ops.max_pool2d(x, 2, 2), nchw(lambda x: F.max_pool2d(x, 2)), [IMAGES]),
    "max pool overlapping": (lambda x: ops.max_pool2d(x, 3, 2, 1), nchw(lambda x: F.max_pool2d(x, 3, 2, 1)), [IMAGES]),
    "avg pool": (lambda x: ops.avg_pool2d(x, 3, 2, 1), nchw(lambda x: F.avg_pool2d(x, 3, 2, 1)), [IMAGES]),
    "upsample": (lambda x: ops.upsample(x, 3), nchw(lambda x: F.interpolate(x, scale_factor=3)), [IMAGES]),
    "softmax": (lambda a: ops.softmax(a) + ops.softmax(a, dim=0), lambda a: a.softmax(-1) + a.softmax(0), [(3, 4)]),
    "mse": (ops.mse_loss, F.mse_loss, [(3, 4), (3, 4)]),
    "bce": (
        lambda z, t: ops.binary_cross_entropy_with_logits(z * 9, t.sigmoid(), "sum"),
        lambda z, t: F.binary_cross_entropy_with_logits(z * 9, t.sigmoid(), reduction="sum"),
        [(3, 4), (3, 4)],
    ),
    "cross entropy": (
        lambda z: ops.cross_entropy(z, LABELS),
        lambda z: F.cross_entropy(z, torch.tensor(LABELS)),
        [(4, 3)],
    ),
}


def inputs_for(name):
    return [random(*shape, seed=position) for position, shape in enumerate(CASES[name][2])]


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    assert minidl.gradcheck(CASES[name][0], *map(leaf, inputs_for(name)))


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_pytorch(name, device):
    ours, theirs, _ = CASES[name]
    mine = [leaf(array, device) for array in inputs_for(name)]
    peers = [torch.tensor(array, requires_grad=True) for array in inputs_for(name)]
    found = ours(*mine)
    wanted = theirs(*peers)
    grad = random(*found.shape, seed=9)
    found.backward(grad)
    wanted.backward(torch.tensor(grad))
    assert_close(found, wanted.detach().numpy(), 1e-8)
    for x, peer in zip(mine, peers, strict=True):
        assert_close(x.grad, peer.grad.numpy(), 1e-8)


# Their cases copy arrays from the host, or use cuBLAS.
NOT_CAPTURED = ("where", "matmul", "vector", "repeated", "mask", "conv", "linear", "batch norm", "block", "cross")


@pytest.mark.filterwarnings("error:.*CUDA graph")
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(NOT_CAPTURED)])
def test_an_op_replays_as_a_cuda_graph_in_bfloat16(name, gpu):
    function = CASES[name][0]

    def output_and_grads(**arrays):
        inputs = [Tensor(array, requires_grad=True) for array in arrays.values()]
        output = function(*inputs)
        output.sum().backward()
        return output.data, *(x.grad for x in inputs)

    replay = minidl.Replay(output_and_grads, gpu)
    for scale in (0.5, 2, 1):
        inputs = [minidl.to_device(array.astype(np.float32) * scale, gpu) for array in inputs_for(name)]
        arrays = {f"input{position}": array.astype("bfloat16") for position, array in enumerate(inputs)}
        replayed = replay(**arrays)
    for found, wanted in zip(replayed, output_and_grads(**arrays), strict=True):
        assert found.dtype == "bfloat16"
        assert_close(found, wanted, 0)


def test_running_statistics_match_pytorch_far_from_zero(device):
    ours = nn.BatchNorm2d(4).to(device)
    theirs = pytest.importorskip("torch").nn.BatchNorm2d(4).double()
    for seed in range(3):
        x = random(*IMAGES, seed=seed, dtype=np.float32) + 300
        assert_close(ours(Tensor(x).to(device)), nchw(theirs)(torch.tensor(x).double()).detach().numpy(), 1e-4)
    assert_close(ours.running_mean, theirs.running_mean.numpy(), 1e-6)
    assert_close(ours.running_var, theirs.running_var.numpy(), 1e-5)


def test_a_tie_in_a_max_pool_goes_to_the_first(device):
    x = leaf(np.ones((1, 2, 2, 1), np.float32), device)
    ops.max_pool2d(x, 2).sum().backward()
    assert host(x.grad).ravel().tolist() == [1, 0, 0, 0]


@pytest.mark.filterwarnings("error")
def test_extreme_logits_stay_finite():
    z = leaf(np.array([[-1e4, 1e4]], np.float32))
    loss = ops.binary_cross_entropy_with_logits(z, np.array([[1, 0]], np.float32)) + ops.cross_entropy(z, [0])
    (loss + z.sigmoid().sum()).backward()
    assert loss.item() == 3e4 and z.grad.tolist() == [[-1.5, 1.5]]


def test_dropout_keeps_the_mean_and_draws_anew(device):
    layer = nn.Dropout(0.3).to(device)
    x = Tensor(np.ones(100_000, np.float32)).to(device)
    first = host(layer(x))
    second = host(layer(x))
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.01) and first.mean() == pytest.approx(1, abs=0.01)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.09, abs=0.01)
    assert (host(layer.eval()(x)) == 1).all()


def test_dropout_gradient():
    assert minidl.gradcheck(lambda x: ops.dropout(x, 0.5, counter=Tensor(np.ones(1, np.uint64))), leaf(random(20)))


def test_a_fused_norm_keeps_the_variance_of_values_far_from_zero(device):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to(device)
    y = model(Tensor(random(4, 40, 40, 3, dtype=np.float32) + 1000).to(device))
    assert host(y).std((0, 1, 2)) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("first", [nn.Conv2d(4, 4, 1, bias=False), nn.Conv2d(4, 4, 1), nn.ReLU()], ids=range(3))
def test_a_norm_for_other_channels_is_refused(first):
    with pytest.raises(ValueError, match="there are 4 channels, but the norm or bias has shape"):
        nn.Sequential(first, nn.BatchNorm2d(5))(Tensor(random(*IMAGES)))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int64, bool])
def test_integer_reductions_and_max_pooling_are_exact(dtype):
    values = np.random.default_rng(0).integers(-128, 128, (2, 5, 4, 3)).astype(dtype)
    values[0, 0, 0] = 0
    x = Tensor(values)
    exact = values.astype(np.float64)
    for name in ("sum", "mean", "min", "max"):
        assert getattr(x, name)((1, 2)).numpy() == pytest.approx(getattr(exact, name)((1, 2)))
    assert (x[0].sum() - x.sum()).item() == -exact[1].sum()
    assert np.array_equal(x.argmax(dim=1).numpy(), exact.argmax(1))
    pooled = ops.max_pool2d(x, 3, 2, 1)
    assert pooled.dtype == dtype
    assert np.array_equal(pooled.numpy(), ops.max_pool2d(Tensor(exact), 3, 2, 1).numpy())


@pytest.mark.parametrize(
    "op",
    [
        ops.avg_pool2d,
        ops.softmax,
        ops.dropout,
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 4, 1),
        nn.Linear(4, 4),
        fused.ConvBlock(4, 4, 1),
        lambda x: ops.mse_loss(x, x),
    ],
    ids=range(8),
)
def test_ops_that_would_cut_integers_short_refuse_them(op):
    with pytest.raises(TypeError, match=r"astype\(np.float32\)"):
        op(Tensor(np.full(IMAGES, 200, np.uint8)))


def test_narrow_dtypes_do_not_overflow_on_the_way():
    assert Tensor(np.uint8(20)).exp().item() == pytest.approx(np.exp(20))
    halves = Tensor(np.full((1, 20, 20, 1), 1000, np.float16))
    assert halves.mean().item() == ops.avg_pool2d(halves, 20).item() == 1000


@pytest.mark.parametrize("loss", [ops.mse_loss, ops.binary_cross_entropy_with_logits])
def test_a_loss_refuses_a_target_that_would_spread_the_prediction(loss):
    for shape, target_shape in [((4, 1), (4,)), ((4,), (4, 1)), ((1, 4), (4, 4)), ((), (4,))]:
        with pytest.raises(ValueError, match="give them one shape"):
            loss(Tensor(np.ones(shape)), np.ones(target_shape))
    assert loss(Tensor(np.ones((4, 2))), 1).item() == loss(Tensor(np.ones((4, 2))), np.ones((4, 1))).item()


@pytest.mark.parametrize("label", [-100, -1, 200])
def test_a_label_out_of_range_is_refused(device, label):
    with pytest.raises(ValueError, match=f"from 0 to 199, but one is {label}"):
        ops.cross_entropy(Tensor(random(2, 200)).to(device), np.array([1, label]))


def test_a_label_out_of_range_makes_a_replayed_loss_nan(tensor_core_gpu):
    loss = minidl.Replay(lambda logits, labels: ops.cross_entropy(Tensor(logits), labels).data, tensor_core_gpu)
    logits = random(2, 3, dtype=np.float32)
    losses = [host(loss(logits=logits, labels=np.array([1, label]))) for label in (0, 0, -1)]
    assert losses[0] == losses[1] and np.isnan(losses[2])


def test_a_linear_mismatch_does_not_speak_of_images():
    with pytest.raises(ValueError, match=r"linear layer .*\(5, 2\).*\(3, 4\)") as error:
        nn.Linear(5, 2)(Tensor(random(3, 4)))
    assert "image" not in str(error.value)


def test_a_power_is_flat_at_zero_to_the_zero():
    base = leaf([0.0, 2.0])
    exponent = leaf([0.0, 3.0])
    (base**exponent + base**0).sum().backward()
    assert base.grad.tolist() == [0, 12]
    assert exponent.grad == pytest.approx([0, 8 * np.log(2)])
