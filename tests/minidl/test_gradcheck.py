"""How to check a gradient, and proof that the check can fail. ops/test_ops.py puts every op through it."""

import numpy as np
import pytest

import minidl
from minidl import Tensor, fused, nn, ops

from helpers import leaf, random


def cube(spoil=lambda grad: grad):
    """x ** 3 as a Function of our own, whose gradient `spoil` may get wrong."""

    class Cube(minidl.Function):
        def forward(self, x):
            self.x = x
            return x**3

        def backward(self, grad):
            return spoil(3 * self.x**2 * grad)

    return Cube.apply


def test_a_right_gradient_passes():
    assert minidl.gradcheck(cube(), leaf(random(3, 4)))


def test_inputs_and_outputs_may_be_tuples_as_in_pytorch():
    images = leaf(random(1, 5, 5, 2))
    weight = leaf(random(3, 3, 2, 4))
    assert minidl.gradcheck(ops.conv2d, (images, weight, None, 2))
    with pytest.raises(AssertionError, match="input 1"):
        minidl.gradcheck(lambda a, b: (a * 2, cube(np.negative)(b)), (images, weight))


@pytest.mark.parametrize("training", [True, False])
def test_a_whole_model_passes_and_is_left_as_it_was(training):
    model = nn.Sequential(
        *[nn.Conv2d(2, 3, 3), nn.LeakyReLU(0.1), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.MaxPool2d(2)],
        *[fused.ConvBlock(3, 3, 1), nn.Flatten(), nn.Dropout(), nn.Linear(12, 2)],
    ).train(training)
    images = leaf(random(2, 6, 6, 2, dtype=np.float32))
    before = {name: array.copy() for name, array in model.state_dict().items()}
    assert minidl.gradcheck(model, images)
    assert all(np.array_equal(array, before[name]) for name, array in model.state_dict().items())
    assert minidl.gradcheck(lambda x, *_: model.eval()(x), images.detach(), *model.parameters())
    assert all(x.grad is None and x.dtype == np.float32 for x in [images, *model.parameters()])


def one_element_off(grad):
    grad.flat[7] += 0.01
    return grad


@pytest.mark.parametrize("size", [10, 5000])
@pytest.mark.parametrize("spoil", [lambda g: g * 1.001, lambda g: g * np.nan, lambda g: None, one_element_off])
def test_a_wrong_gradient_fails_and_its_input_is_named(spoil, size):
    with pytest.raises(AssertionError, match="input 1"):
        minidl.gradcheck(lambda a, b: a + cube(spoil)(b), leaf(random(size)), leaf(random(size, seed=1)))


def test_float32_that_it_cannot_reach_is_not_called_a_wrong_gradient():
    layer = nn.Linear(2, 2)
    x = Tensor(np.ones((1, 2), np.float32))
    with pytest.raises(ValueError, match="pass gradcheck every float tensor"):
        minidl.gradcheck(lambda _: layer(x), layer.weight)


def test_a_random_function_is_not_called_a_wrong_gradient():
    dropout = nn.Dropout(0.5)
    with pytest.raises(ValueError, match="another output each time"):
        minidl.gradcheck(lambda x: dropout(x), leaf(random(8, 8)))


class WronglyScaled(minidl.Function):
    def forward(self, x, weight):
        self.x = x
        self.weight = weight
        return x * weight

    def backward(self, grad):
        return grad * self.weight, -5 * grad * self.x


class ScaleLayer(minidl.nn.Module):
    def __init__(self):
        self.weight = minidl.nn.Parameter(np.array([1, 2, 3], np.float32))

    def forward(self, x):
        return WronglyScaled.apply(x, self.weight)


def test_wrong_gradient_of_a_module_parameter_is_detected():
    layer = ScaleLayer()
    for function in (layer, layer.forward):
        with pytest.raises(AssertionError, match="wrong gradient for parameter weight"):
            minidl.gradcheck(function, minidl.Tensor([1.0, 2.0, 3.0], requires_grad=True))
    assert layer.weight.dtype == np.float32 and layer.weight.grad is None
