"""What someone with PyTorch's or NumPy's habits types. It works as they expect, or says what to write."""

import copy
import operator
import pickle

import numpy as np
import pytest

import minidl
from minidl import Tensor, nn, ops, optim, to_device

from helpers import host, leaf, random

IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow, operator.imatmul]


def test_comparisons_are_elementwise_from_either_side(device):
    x = leaf([0.0, 1, 2], device)
    other = to_device(np.array([0.0, 5, 1]), device)
    assert host(ops.where(x == 0, 9.0, x)).tolist() == [9, 1, 2]
    for compare in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
        assert (host(compare(x, Tensor(other))) == compare(host(x), host(other))).all()
        assert (host(compare(other, x)) == compare(host(other), host(x))).all()


def test_tensors_with_equal_values_are_still_different_keys():
    a = leaf([1.0, 2.0])
    b = leaf([1.0, 2.0])
    assert {a: "a", b: "b"}[b] == "b"
    assert a in [None, a]


def test_an_array_or_a_numpy_number_on_the_left_keeps_the_gradient_and_the_dtype(device):
    x = leaf(np.ones(2, np.float32), device)
    y = np.float64(2) * (to_device(np.array([3, 4], np.float32), device) * x)
    y.sum().backward()
    assert y.dtype == np.float32
    assert host(x.grad).tolist() == [6, 8]


@pytest.mark.parametrize("update", IN_PLACE)
def test_an_update_under_no_grad_changes_the_parameter_itself(device, update):
    layer = nn.Linear(2, 2).to(device)
    layer.weight.data[...] = 2
    array = layer.weight.data
    step = np.array([[1, 2], [3, 4]], np.float32)
    with minidl.no_grad():
        update(layer.weight, to_device(step, device))
    assert layer.weight.data is array and layer.weight.requires_grad
    assert host(array) == pytest.approx(update(np.full((2, 2), 2.0), step))


def test_part_of_a_parameter_can_be_set_under_no_grad_only():
    x = leaf([1.0, 2.0, 3.0])
    with minidl.no_grad():
        x[0] -= 1
        x[x > 2] = 9
        element = x[1]
        element *= 2
    assert x.data.tolist() == [0, 4, 9]
    with pytest.raises(RuntimeError, match="no_grad"):
        x[0] = 1
    with pytest.raises(RuntimeError, match="no_grad"):
        x -= 1
    with pytest.raises(RuntimeError, match=r"ops\.where"):
        Tensor(np.zeros(3))[0] = x[0]


@pytest.mark.parametrize("update", IN_PLACE)
def test_an_update_of_a_result_has_the_right_gradient_under_every_name(update):
    def function(a, b):
        out = ops.linear(a, a).exp().reshape(2, 2)
        other_name = out
        update(out, b)
        return other_name

    a = leaf(random(2, 2) / 3)
    b = leaf(random(2, 2, seed=1))
    assert function(a, b).numpy() == pytest.approx(update(np.exp(a.data @ a.data), b.data))
    assert minidl.gradcheck(function, a, b)


def test_an_update_that_could_not_be_seen_everywhere_is_refused():
    y = leaf([1.0, 2.0]) * 2
    view = y.reshape(2, 1)
    with pytest.raises(RuntimeError, match="write `x = x"):
        view += 1
    for x, other in [(Tensor([1, 2]), 0.5), (Tensor([1.0]), np.ones(2))]:
        with pytest.raises(ValueError, match="write `x = x"):
            x += other


def step_of_an_optimizer(layer, x):
    optim.SGD(layer.parameters()).step()


def step_by_hand(layer, x):
    with minidl.no_grad():
        layer.weight -= 1


def change_through_a_view(layer, x):
    layer.weight.detach().T[0] = 0


def change_of_the_input(layer, x):
    x *= 2


def loading(layer, x):
    layer.load_state_dict(nn.Linear(2, 1).state_dict())


@pytest.mark.parametrize(
    "change", [step_of_an_optimizer, step_by_hand, change_through_a_view, change_of_the_input, loading]
)
def test_a_change_between_forward_and_backward_is_refused(change):
    layer = nn.Linear(2, 1)
    x = Tensor(np.ones((1, 2), np.float32))
    loss = layer(x).sum()
    change(layer, x)
    with pytest.raises(RuntimeError, match=r"call backward\(\) before optimizer.step"):
        loss.backward()
    layer(x).sum().backward()


def test_a_step_of_other_parameters_does_no_harm():
    first = nn.Linear(2, 2)
    second = nn.Linear(2, 2)
    loss = first(Tensor(np.ones((1, 2), np.float32))).sum()
    optim.SGD(second.parameters()).step()
    loss.backward()
    assert (first.weight.grad == 1).all()


@pytest.mark.parametrize(
    "function",
    [
        *[np.exp, np.sum, np.mean, np.max, np.asarray, np.linalg.norm, np.ravel],
        lambda x: np.stack([x, x]),
        lambda x: np.concatenate([x, x]),
        lambda x: np.dot(x, x),
        lambda x: np.where(x > 0, x, 0),
        lambda x: np.maximum(x, 0),
        lambda x: np.clip(x, 0, 1),
        lambda x: np.array([x[0], x[1]]),
        lambda x: Tensor([x[0], x[1]]),
        lambda x: operator.iadd(np.ones(3), x),
    ],
)
def test_numpy_cannot_cut_a_gradient_off(function):
    with pytest.raises((TypeError, RuntimeError), match=r"\.numpy\(\)"):
        function(leaf(np.ones(3)))


def test_numpy_takes_a_tensor_that_needs_no_gradient():
    x = leaf([1.0, 2.0])
    assert np.stack([x.detach(), x.detach()]).shape == (2, 2)
    with minidl.no_grad():
        assert np.allclose(x, [1, 2])


def test_keywords_that_mean_something_else_in_pytorch_are_refused():
    x = Tensor(np.ones((2, 3)))
    with pytest.raises(TypeError, match="use argmax"):
        x.max(dim=1)
    with pytest.raises(TypeError, match="keep_dims"):
        x.sum(keep_dims=True)


def test_integers_have_no_gradient_and_a_scalar_has_no_elements():
    assert not leaf([1.5]).astype(int).requires_grad
    with pytest.raises(TypeError):
        sum(leaf(1.0))


def test_a_copy_is_independent_of_its_original():
    x = leaf([1.0, 2.0])
    view = x.detach()
    loss = (x * x).sum()
    for twin in (copy.deepcopy(view), pickle.loads(pickle.dumps(view))):
        twin += 1
    loss.backward()
    assert x.grad.tolist() == [2, 4]


def test_a_result_names_the_function_that_made_it():
    x = leaf([1.0])
    assert type((x * x).grad_fn).__name__ == "Mul"
    assert x.grad_fn is None


def test_a_single_value_formats_and_converts_as_a_number():
    loss = Tensor(2.5, requires_grad=True) * 1.5
    assert f"{loss:.1e}" == "3.8e+00" and f"{loss}" == repr(loss)
    assert int(Tensor([0.0, 7.0]).argmax()) == 1
