import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import detection
from detection.formats.darknet_cfg import read_cfg
from detection.models import built_in
from minidl import nn, optim

from darknet_samples import FIRST_VERSION, IN_OPENCV, NET, START, conv, yolo
from helpers import assert_close, lively, refusal

IMAGE = np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8)


def cfg_file(tmp_path, text):
    (tmp_path / "given.cfg").write_text(text)
    return tmp_path / "given.cfg"


def weights_file(tmp_path, values, version=(0, 2, 0), seen=8):
    (tmp_path / "given.weights").write_bytes(
        np.array(version, "<i4").tobytes() + bytes(seen) + np.asarray(values, "<f4").tobytes()
    )
    return tmp_path / "given.weights"


def as_in_opencv(network):
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps = 1e-6
    return network.eval()


@pytest.mark.parametrize(
    ("reference", "weights", "model"),
    [
        ("yolov3-tiny", "yolov3_tiny/yolov3-tiny.weights", "yolov3_tiny/yolov3-tiny.cfg"),
        ("yolov3-tiny_mask123", "yolov3_tiny/yolov3-tiny.weights", None),
        (
            "yolo-fastest-1.1",
            *(f"yolo_fastest/yolo-fastest-1.1_coco/yolo-fastest-1.1.{kind}" for kind in ("weights", "cfg")),
        ),
    ],
)
def test_real_weights_give_opencvs_heads_and_detections(real_data, reference, weights, model):
    folder = real_data / "opencv_reference"
    network = as_in_opencv(detection.load_network(real_data / weights, real_data / model if model else "yolov3-tiny"))
    content = json.loads((folder / f"{reference}.json").read_text())
    side = content["input_size"]
    if model:
        heads = np.load(folder / f"{reference}_dog_raw_heads.npz")
        wanted = {heads[key].shape[-1]: heads[key].transpose(0, 2, 3, 1) for key in heads}
        for output in network(np.asarray(Image.open(folder / f"inputs/dog_{side}.png"))[None]):
            assert np.abs(output.data - wanted[output.shape[1]]).max() < 1e-3
    network.architecture = replace(network.architecture, nms_beta=None)  # OpenCV's NMS goes by plain IoU
    detector = detection.Detector(network)
    for name, wanted in content["detections"].items():
        size = Image.open(real_data / "darknet/data" / name).size * 2
        found = detector(folder / f"inputs/{name[:-4]}_{side}.png")
        assert [detector.names[label] for label in found.labels] == [d["class"] for d in wanted]
        assert found.scores == pytest.approx([d["score"] for d in wanted], abs=1e-3)
        assert found.boxes * size / side == pytest.approx(np.clip([d["box_xyxy"] for d in wanted], 0, size), abs=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_real_weights_give_the_same_detections_on_a_gpu(real_data, gpu):
    detectors = [
        detection.load(real_data / "yolov3_tiny/yolov3-tiny.weights", "yolov3-tiny", device=d) for d in ("cpu", gpu)
    ]
    wanted, found = (detector(real_data / "darknet/data/person.jpg", score=0.5) for detector in detectors)
    assert sorted(found.labels) == sorted(wanted.labels) and found.scores == pytest.approx(wanted.scores, abs=0.03)
    assert detection.iou(found.boxes, wanted.boxes).max(1).min() > 0.95


def test_built_in_models_equal_darknets_cfgs(real_data):
    cfgs = real_data / "darknet/cfg"
    for model in ("yolov3", "yolov3-tiny"):
        theirs = read_cfg(cfgs / f"{model}.cfg")
        assert built_in(model, list(theirs.names), theirs.size) == theirs
    for name, channels in [("yolov1", 1715), ("yolov1-tiny", 1470), ("yolov3-spp", 255), ("yolov3-voc", 75)]:
        assert list(read_cfg(cfgs / f"{name}.cfg").shapes.values())[-1][2] == channels
    with pytest.raises(detection.InputError, match=r"line \d+: the section \[softmax\] is not supported"):
        read_cfg(cfgs / "darknet53.cfg")


def opencv_outputs(cfg, weights, image):
    """Corners in pixels, and scores, of which OpenCV zeroes the low ones."""
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2.dnn, "readNetFromDarknet"):
        pytest.skip("OpenCV 5 has no Darknet importer")
    net = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    net.setInput(cv2.dnn.blobFromImage(image, 1 / 255))
    rows = np.concatenate(net.forward(net.getUnconnectedOutLayersNames()))
    return detection.to_corners(rows[:, :4]) * (image.shape[1::-1] * 2), rows[:, 5:]


@pytest.mark.parametrize("name", IN_OPENCV)
def test_sections_match_opencv_on_random_weights(tmp_path, name):
    cfg = cfg_file(tmp_path, IN_OPENCV[name])
    weights, written_cfg, _ = detection.export(lively(read_cfg(cfg)), tmp_path / "out.weights", "darknet")
    assert read_cfg(written_cfg) == read_cfg(cfg)
    _, boxes, scores = detection.Detector(as_in_opencv(detection.load_network(weights, cfg))).before_nms(IMAGE)
    their_boxes, their_scores = opencv_outputs(cfg, weights, IMAGE)
    assert_close(boxes, their_boxes, 1e-4)
    assert (their_scores > 0).any() and scores[their_scores > 0] == pytest.approx(
        their_scores[their_scores > 0], abs=1e-4
    )


def test_opencv_runs_an_export_with_faint_channels_to_the_same_boxes(tmp_path):
    network = lively(built_in("yolov3-tiny", ["a", "b"], (64, 32)))
    first = network.layers[0]
    first.weight.data = first.weight.data / 1000
    first.norm.running_mean.data = first.norm.running_mean.data / 1000
    first.norm.running_var.data /= 1e6
    weights, cfg, _ = detection.export(network, tmp_path / "out.weights", "darknet")
    assert_close(opencv_outputs(cfg, weights, IMAGE)[0], detection.Detector(network).before_nms(IMAGE)[1], 2e-4)


@pytest.mark.parametrize(("version", "seen"), [((0, 1, 0), 4), ((0, 2, 5), 8), ((1001, 0, 0), 4)])
def test_yolov1s_sections_read_the_file_in_darknets_order(tmp_path, version, seen):
    """OpenCV has no [local] or [detection], so the oracle reads the values by hand, channels first."""
    torch = pytest.importorskip("torch")
    F = torch.nn.functional
    cfg = cfg_file(tmp_path, FIRST_VERSION)
    rng = np.random.default_rng(0)
    written = []

    def take(*shape, low=-0.3, high=0.3):
        written.append(rng.uniform(low, high, shape).astype(np.float32))
        return torch.tensor(written[-1])

    def norm(count):
        return take(count, low=1, high=2), take(count), take(count, low=0.5, high=1)

    def matrix(outputs, inputs):
        return take(inputs, outputs).T if version[0] > 1000 else take(outputs, inputs)

    x = torch.tensor(IMAGE / 255).float().permute(2, 0, 1)[None]
    for filters, activation in [(8, lambda z: F.leaky_relu(z, 0.1)), (4, F.relu6)]:
        bias = take(filters)
        gamma, mean, var = norm(filters)
        x = activation(F.batch_norm(F.conv2d(x, take(filters, x.shape[1], 3, 3), None, 2, 1), mean, var, gamma, bias))
    x = F.leaky_relu(
        take(5, 32) + torch.einsum("pfk,kp->fp", take(32, 5, 36), F.unfold(x, 3, padding=1, stride=2)[0]), 0.1
    )
    bias = take(9)
    weight = matrix(9, 160)
    gamma, mean, var = norm(9)
    x = F.leaky_relu(F.batch_norm((weight @ x.ravel())[None], mean, var, gamma, bias), 0.1)[0]
    classes, confidences, boxes = np.split((take(48, low=0.3, high=0.6) + matrix(48, 9) @ x).numpy(), [8, 16])
    boxes = boxes.reshape(4, 2, 4)
    cells = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])[:, None]
    centres = np.concatenate([(boxes[..., :2] + cells) / 2, boxes[..., 2:] ** 2], -1).reshape(8, 4) * [64, 32, 64, 32]

    weights = weights_file(tmp_path, np.concatenate([values.ravel() for values in written]), version, seen)
    _, found, scores = detection.load(weights, cfg, device="cpu").before_nms(IMAGE)
    assert_close(found, detection.to_corners(centres), 1e-4)
    assert_close(
        scores, (confidences.reshape(4, 2, 1).clip(0, 1) * classes.reshape(4, 1, 2).clip(0, 1)).reshape(8, 2), 1e-4
    )


@pytest.mark.parametrize("sqrt", [False, True])
@pytest.mark.parametrize("averaged", [False, True])
def test_our_yolov1_survives_darknets_layout(tmp_path, sqrt, averaged):
    architecture = built_in("yolov1", ["a", "b"], (160, 144), width=0.05, grid=3)
    ((index, output),) = architecture.outputs.items()
    network = lively(architecture.with_layers({index: replace(output, sqrt=sqrt)}))
    wanted = detection.Detector(network).before_nms(IMAGE)[1:]
    if averaged:
        network = optim.EMA(network, optim.SGD(network.parameters(), 0.1)).model
    weights, cfg, _ = detection.export(network, tmp_path / "out.weights", "darknet")
    for detector in (detection.load(weights, cfg, device="cpu"), detection.Detector(network)):
        for found, before in zip(detector.before_nms(IMAGE)[1:], wanted, strict=True):
            assert_close(found, before, 1e-4)


@pytest.mark.parametrize(
    ("net", "output", "field", "value"),
    [
        ("", "", "nms_beta", None),
        ("", "nms_kind=default\nbeta_nms=0.6", "nms_beta", None),
        ("", "nms_kind=greedynms\nbeta_nms=0.9", "nms_beta", 0.6),
        ("", "nms_kind=diounms", "nms_beta", 0.6),
        ("", "nms_kind=diounms\nbeta_nms=0.9", "nms_beta", 0.9),
        ("", "", "flip", True),
        ("flip=0", "", "flip", False),
        ("", "", "resize", "letterbox"),
        ("letter_box=0", "", "resize", "stretch"),
        ("mosaic=1", "", "resize", "stretch"),
        ("", "iou_loss=ciou", "resize", "stretch"),
        ("letter_box=1", "iou_loss=ciou", "resize", "letterbox"),
    ],
)
def test_a_cfgs_settings_are_read_stored_and_exported(tmp_path, net, output, field, value):
    architecture = read_cfg(cfg_file(tmp_path, START.replace("[net]", f"[net]\n{net}") + yolo(output)))
    detection.Network(architecture).save(tmp_path / "saved")
    _, cfg, _ = detection.export(detection.load_network(tmp_path / "saved"), tmp_path / "out.weights", "darknet")
    assert getattr(architecture, field) == getattr(read_cfg(cfg), field) == value


def test_each_section_keeps_its_own_ignore_thresh(tmp_path):
    text = START + yolo("ignore_thresh=.3") + "[route]\nlayers=0\n" + yolo("ignore_thresh=.8")
    network = detection.Network(read_cfg(cfg_file(tmp_path, text)))
    _, cfg, _ = detection.export(network, tmp_path / "out.weights", "darknet")
    for head in (network.head, read_cfg(cfg).head):
        assert [scale.ignore_above for scale in head.scales] == [0.3, 0.8]


@pytest.mark.parametrize("name", ["attention", "new coords"])
def test_the_forks_layers_are_fine_tuned_and_run_in_opencv_afterwards(tmp_path, shapes, name):
    weights, cfg, _ = detection.export(
        lively(read_cfg(cfg_file(tmp_path, IN_OPENCV[name]))), tmp_path / "start.weights", "darknet"
    )
    run = detection.train(
        model=cfg, weights=weights, data=shapes, epochs=4, lr=0.02, augment=False, out=tmp_path / "run", device="cpu"
    )
    losses = [row["loss"] for row in run.history if row.get("loss") is not None]
    assert losses[-1] < losses[0]
    network = detection.load_network(run.last)
    weights, cfg, _ = detection.export(network, tmp_path / "tuned.weights", "darknet")
    assert_close(opencv_outputs(cfg, weights, IMAGE)[0], detection.Detector(network).before_nms(IMAGE)[1], 2e-4)


def test_a_cfg_as_people_write_it_reads_like_a_clean_one(tmp_path):
    clean = read_cfg(cfg_file(tmp_path, START + yolo()))
    text = (START + "stopbackward=1\ndilation=1\n; a comment\nfilters=99\n" + yolo("random=1")).replace(
        "size=3", " size = 3 # odd"
    )
    (tmp_path / "given.cfg").write_bytes(
        text.replace("[convolutional]", "[conv]").replace("\n", "\r\n\r\n").encode("utf-8-sig")
    )
    assert read_cfg(tmp_path / "given.cfg") == clean
    (tmp_path / "given.cfg").write_text("# 训练\n" + START + yolo().replace("num=3", "num=9"), "gbk")
    assert read_cfg(tmp_path / "given.cfg") == clean
    assert read_cfg(cfg_file(tmp_path, START.replace("[net]", "[net]\nletter_box=0") + yolo())) == replace(
        clean, resize="stretch"
    )
    assert read_cfg(cfg_file(tmp_path, START + yolo().replace("num=3", "num=2"))) == clean
    assert read_cfg(cfg_file(tmp_path, NET + "[convolutional]\n" + yolo())).layers[0].activation == "logistic"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (START + "[lstm]\noutput=8\n" + yolo(), r"line 12: the section \[lstm\]"),
        (START + "dilation=2\n" + yolo(), r"line 12: \[convolutional\] dilation=2 is not supported"),
        (START + "wobble=1\n" + yolo(), "line 12: .* wobble=1 is not supported"),
        (START + yolo("new_coords=1"), "line 19: .* new_coords=1 needs .* activation=logistic"),
        (START + yolo("nms_kind=soft"), "line 24: .* nms_kind=soft is not supported"),
        (START + yolo("ignore_thresh=0,7"), "line 24: .* must be one number"),
        (START + conv(4) + "[sam]\nfrom=-2\n" + yolo(), r"line 19: .* needs factors of shape \(16, 32, 8\)"),
        (NET + conv(8, activation="selu") + yolo(), "line 10: .* activation=selu"),
        (NET + conv("many") + yolo(), "line 6: .* filters=many is not a number"),
        (NET + conv(8, stride=0) + yolo(), "line 8: .* 1 or more"),
        (START + "[route]\nlayers=5\n" + yolo(), "line 12: .* not before it"),
        (START + "[route]\nlayers=-2\n" + yolo(), "line 12: .* not before it"),
        (START + yolo().replace("classes=2", "classes=3"), "line 19: .* 3 classes need 16 filters"),
        (START + yolo().replace("0,2", "0,3"), "line 20: .* mask"),
        (START + conv(100_000) + conv(100_000) + yolo(), "the limit is 1,000,000,000"),
        (NET + conv(8, stride=10**30) + yolo(), "line 5: .* at most 4096"),
        (START, "not a detector"),
        (yolo(), r"must start with \[net\]"),
    ],
)
def test_what_is_unsupported_is_refused_by_name_and_line(tmp_path, text, message):
    with pytest.raises(detection.InputError, match=message):
        read_cfg(cfg_file(tmp_path, text))


@pytest.mark.parametrize(("values", "hint"), [(373, "cut off"), (375, "another model"), (248, "a backbone")])
def test_weights_of_the_wrong_size_are_refused_with_both_sizes(tmp_path, capsys, values, hint):
    weights = weights_file(tmp_path, np.ones(values))
    cfg = cfg_file(tmp_path, START + yolo())
    message = refusal(capsys, "predict", "--weights", weights, "--model", cfg, cfg)
    assert f"given.weights: it has {20 + 4 * values:,} bytes, but the model needs 1,516" in message and hint in message


def test_a_backbone_file_starts_a_run(tmp_path, shapes, capsys):
    weights = weights_file(tmp_path, np.full(248, 0.25))
    cfg = cfg_file(tmp_path, START + conv(8, stride=2) + yolo())
    run = detection.train(
        model=cfg, weights=weights, data=shapes, epochs=1, freeze=1, out=tmp_path / "run", device="cpu"
    )
    assert "these layers start fresh: 1, 2" in capsys.readouterr().err
    assert all((array == 0.25).all() for array in detection.Network.load(run.last).layers[0].state_dict().values())
