from dataclasses import replace

import numpy as np
import pytest

import detection
from detection.formats.darknet_cfg import read_cfg
from detection.models.carry_over import carry_over

from darknet_samples import FIRST_VERSION
from helpers import assert_close, lively


def carried(source, architecture):
    target = detection.Network(architecture).eval()
    return target, carry_over(source, target, len(source.layers), source.names, target.names)


def decoded(network):
    width, height = network.architecture.size
    images = np.random.default_rng(0).integers(256, size=(1, height, width, 3), dtype=np.uint8)
    return network.head.decode(network(images), (width, height))


@pytest.mark.parametrize("names", [["a", "b"], ["b", "new", "a"]])
def test_boxes_and_known_classes_stay_the_same_under_new_anchors(names):
    source = lively(detection.built_in("yolov3-tiny", ["a", "b"], (64, 64)))
    anchors = np.array([[3, 9], [8, 5], [10, 20], [22, 18], [30, 40], [60, 50]])
    target, result = carried(source, source.architecture.with_names(names).with_anchors(anchors))
    assert target.head.anchors.tolist() == [*anchors[3:].tolist(), *anchors[:3].tolist()]
    assert result.by_channel == target.output_blocks
    assert result.fresh == []
    boxes, scores = decoded(target)
    old_boxes, old_scores = decoded(source)
    assert_close(boxes, old_boxes, 1e-5)
    assert_close(scores[..., [names.index("a"), names.index("b")]], old_scores, 1e-5)


def test_classes_are_matched_by_name_in_darknets_yolov1_layout(tmp_path):
    (tmp_path / "model.cfg").write_text(FIRST_VERSION)
    source = lively(read_cfg(tmp_path / "model.cfg").with_names(["a", "b"]))
    target, _ = carried(source, source.architecture.with_names(["new", "b", "a"]))
    boxes, scores = decoded(target)
    old_boxes, old_scores = decoded(source)
    assert_close(boxes, old_boxes, 1e-5)
    assert_close(scores[..., [2, 1]], old_scores, 1e-5)


def test_an_output_that_reads_its_channels_in_another_way_starts_fresh():
    source = lively(detection.built_in("yolov3-tiny", ["a"], (64, 64)))
    scaled = {index: replace(layer, new_coords=True) for index, layer in source.architecture.outputs.items()}
    target, result = carried(source, source.architecture.with_layers(scaled))
    assert result.fresh == target.output_blocks
    assert target.architecture.with_anchors_of(source.architecture) == source.architecture
