import itertools
from dataclasses import replace

import numpy as np
import pytest
from detectors import COLOURS, colour_detector, frame, names_in, plain_image
from PIL import Image

import detection
import minidl
from detection.heads.yolov3 import AnchorHead
from detection.inference.selection import MAX_CANDIDATES
from detection.models.layers import Yolo

from helpers import lively


def test_boxes_are_in_the_pixels_of_the_image_whatever_form_it_has(tmp_path, device):
    detector = colour_detector(tmp_path, device)
    path = plain_image(tmp_path / "a.png", "green")
    for image in (path, str(path), Image.open(path), frame("green")):
        (found,) = detector(image)
        assert (found.name, found.label) == ("green", 1)
        assert found.box == pytest.approx([16, 12, 48, 36])
    assert not detector(path, score=1)


def test_a_letterbox_is_undone_and_boxes_on_its_bars_are_dropped(tmp_path):
    network = colour_detector(tmp_path, stride=8, anchor=8).network
    found = detection.Detector(network, "letterbox")(frame("red", (64, 32)), score=0.001, classes="red")
    assert sorted(found.boxes.tolist()) == [[x, y, x + 16, y + 16] for x in (0, 16, 32, 48) for y in (0, 16)]


def test_classes_go_by_name_spelling_or_number(tmp_path, device):
    detector = colour_detector(tmp_path, device, names=["Dining Table", "0", "sofa"])
    white = frame("white")
    assert names_in(detector(white)) == ["Dining Table", "0", "sofa"]
    assert names_in(detector(white, classes=["couch", "diningtable"])) == ["Dining Table", "sofa"]
    assert names_in(detector(white, classes="0")) == ["0"]
    assert names_in(detector(white, classes=0)) == ["Dining Table"]
    assert [names_in(found) for found in detector.stream([white] * 2, classes=iter(["2"]))] == [["sofa"]] * 2
    for unknown in ("cat", 3, -1):
        with pytest.raises(detection.InputError, match=r"no class .* are Dining Table, 0, sofa"):
            detector(white, classes=unknown)


def test_the_cap_speaks_once_and_unwanted_classes_do_not_fill_it(tmp_path, capsys):
    detector = colour_detector(tmp_path, side=48, stride=1, anchor=1)
    white = frame("white", (48, 48))
    assert len(detector(white, classes="blue")) == 48 * 48
    assert "4,096" not in capsys.readouterr().err
    assert [len(found) for found in detector.stream([white] * 2)] == [MAX_CANDIDATES] * 2
    assert capsys.readouterr().err.count("more than 4,096 candidate") == 1


@pytest.mark.parametrize(
    ("keys", "count"),
    [("", 2), ("nms_kind=greedynms\nbeta_nms=9", 4), ("nms_kind=diounms", 4), ("nms_kind=diounms\nbeta_nms=2", 2)],
)
def test_a_cfgs_kind_of_nms_is_obeyed(tmp_path, device, keys, count):
    """Of the four boxes, neighbours have IoU 0.5, and DIoU 0.36 with beta 0.6."""
    assert len(colour_detector(tmp_path, device, stride=16, anchor=48, more=keys)(frame("red"))) == count


@pytest.mark.parametrize("model", ["yolov3-tiny", "yolov1-small"])
@pytest.mark.parametrize("score", [0, 0.01, 0.2])
def test_the_fast_path_finds_what_the_plain_one_does(model, score):
    detector = detection.Detector(lively(detection.built_in(model, ["a", "b"], (64, 64))))
    images = list(np.random.default_rng(0).integers(256, size=(2, 40, 64, 3), dtype=np.uint8))
    with minidl.reference():
        wanted = [detector(image, score) for image in images]
    for fast, plain in zip(detector.stream(images, score), wanted, strict=True):
        assert score or len(plain)
        assert fast.labels.tolist() == plain.labels.tolist()
        assert fast.boxes == pytest.approx(plain.boxes, abs=0.01)


def test_a_users_own_head_decodes(tmp_path, device):
    class TopLeftHead(AnchorHead):
        def decode(self, outputs, size):
            boxes, scores = super().decode(outputs, size)
            return boxes - 8, scores

    class TopLeftYolo(Yolo):
        head_type = TopLeftHead

    network = colour_detector(tmp_path, device).network
    network.architecture = network.architecture.with_output_type(TopLeftYolo)
    assert detection.Detector(network)(frame("red")).boxes.tolist() == [[0, 0, 32, 24]]


def test_a_backbone_is_refused(tmp_path):
    architecture = colour_detector(tmp_path).network.architecture
    with pytest.raises(detection.InputError, match="detect"):
        detection.Detector(detection.Network(replace(architecture, layers=architecture.layers[:1])))


def test_a_live_frame_is_answered_before_the_next_is_taken(tmp_path):
    taken = []

    def camera():
        for colour in itertools.cycle(COLOURS):
            taken.append(colour)
            yield frame(colour)

    for number, found in enumerate(itertools.islice(colour_detector(tmp_path).stream(camera()), 5), 1):
        assert len(taken) == number
        assert names_in(found) == taken[-1:]


@pytest.mark.parametrize("batch", [None, 4])
@pytest.mark.parametrize("buffer", [frame("black"), Image.new("RGB", (64, 48))], ids=["array", "pillow"])
def test_a_reused_frame_buffer_gets_each_frame_its_own_result(tmp_path, device, buffer, batch):
    colours = list(COLOURS) * 5

    def camera():
        for colour in colours:
            if isinstance(buffer, np.ndarray):
                buffer[...] = COLOURS[colour]
            else:
                buffer.paste(COLOURS[colour], (0, 0, *buffer.size))
            yield buffer

    results = colour_detector(tmp_path, device).stream(camera(), batch=batch)
    assert [names_in(found) for found in results] == [[colour] for colour in colours]


def test_an_unreadable_image_raises_unless_problems_are_collected(tmp_path):
    detector = colour_detector(tmp_path)
    paths = [tmp_path / "gone.jpg"] * 9 + [plain_image(tmp_path / "a.png")]
    with pytest.raises(detection.InputError, match=r"gone\.jpg"):
        list(detector.stream(paths))
    problems = []
    *missing, found = detector.stream(paths, problems=problems)
    assert missing == [None] * 9
    assert len(problems) == 9
    assert names_in(found) == ["red"]


def test_a_stream_of_nothing_is_empty_and_one_path_is_refused(tmp_path):
    detector = colour_detector(tmp_path)
    assert list(detector.stream([])) == []
    with pytest.raises(detection.InputError, match="read_video"):
        list(detector.stream("clip.mp4"))
    with pytest.raises(detection.InputError, match="image"):
        list(detector.stream([None, frame("red")]))  # as a camera gives when it fails


@pytest.mark.parametrize("images", [np.zeros((48, 64, 3), np.uint8), 0], ids=["one image", "a camera's number"])
def test_a_stream_of_what_is_not_images_is_refused(tmp_path, images):
    with pytest.raises(detection.InputError, match="stream takes"):
        next(colour_detector(tmp_path).stream(images))
