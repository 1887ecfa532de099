"""YOLOv1's linear layers start as a convolution would."""

import numpy as np
import pytest

import detection
from detection.models.first_weights import cell_aligned_layers
from minidl import Tensor

from helpers import assert_close

OPTIONS = {"model": "yolov1", "width": 0.02, "size": 128, "grid": 2}


def test_each_cell_starts_by_reading_its_own_features_as_the_others_do(shapes):
    network = detection.starting_network(detection.read_dataset(shapes), **OPTIONS)
    hidden, last = (network.layers[index] for index in cell_aligned_layers(network.architecture))

    def by_cell(features):
        return last(hidden(Tensor(features.reshape(1, 2, 2, -1)))).data.reshape(4, -1)

    features = np.random.default_rng(0).normal(size=(4, 24)).astype(np.float32)
    order = [2, 0, 3, 1]
    assert_close(by_cell(features[order]), by_cell(features)[order], 1e-5)
    changed = features.copy()
    changed[1] += 1
    assert (by_cell(changed) != by_cell(features)).any(axis=1).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("model", "side", "layers"), [("yolov1", 448, [28, 30]), ("yolov1", 256, []), ("yolov1-small", 112, [])]
)
def test_only_a_map_with_a_pixel_for_each_cell_is_aligned(model, side, layers):
    assert cell_aligned_layers(detection.built_in(model, ["a"], (side, side))) == layers


def test_a_narrow_model_keeps_hidden_units_for_each_cell():
    assert detection.built_in("yolov1", ["a"], width=0.125).shapes[28] == (1, 1, 42 * 49)


def test_trained_weights_are_not_started_again(shapes, tmp_path):
    data = detection.read_dataset(shapes)
    trained = detection.Network(detection.starting_network(data, **OPTIONS).architecture)
    trained.save(tmp_path / "w.safetensors")
    state = detection.starting_network(data, weights=tmp_path / "w.safetensors").state_dict()
    assert all(np.array_equal(state[name], parameter.data) for name, parameter in trained.named_parameters())
