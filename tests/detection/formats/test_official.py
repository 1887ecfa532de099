"""`--weights coco`, against a server on this machine that has a made-up file in place of the official one."""

import functools
import hashlib
import http.server
import threading
from types import SimpleNamespace

import pytest

import detection
from detection.formats import official
from detection.formats.weights import architecture_of, pretrained

from helpers import refusal, run_json


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    network = detection.Network(architecture_of("yolov3-tiny", None))
    file, _, names = detection.export(network, tmp_path_factory.mktemp("served") / "yolov3-tiny.weights", "darknet")
    names.unlink()
    return file


@pytest.fixture
def server(weights, tmp_path, monkeypatch):
    pooch = pytest.importorskip("pooch")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=weights.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        content = weights.read_bytes()
        release = official.Release(len(content), hashlib.sha256(content).hexdigest())
        monkeypatch.setitem(official.RELEASES, "yolov3-tiny", release)
        monkeypatch.setattr(official, "ADDRESS", f"http://127.0.0.1:{listening.server_port}/")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield SimpleNamespace(requests=requests, cache=tmp_path / "cache")
        listening.shutdown()


def test_the_weights_are_fetched_once_and_know_their_names(server, capsys):
    (server.cache.parent / "coco").mkdir()  # a data set of that name is not in the way
    assert detection.load_network("coco", "yolov3-tiny").names[16] == "dog"
    assert "100%" in capsys.readouterr().err
    assert pretrained("coco", "yolov3-tiny").network.names[0] == "person"
    assert run_json(capsys, "summary", "--weights", "coco", "--model", "yolov3-tiny")["names"][79] == "toothbrush"
    assert server.requests == ["/yolov3-tiny.weights"]


def test_a_damaged_copy_in_the_cache_is_fetched_again(server, weights):
    server.cache.mkdir()
    (server.cache / weights.name).write_bytes(b"cut off")
    assert official.download("yolov3-tiny").read_bytes() == weights.read_bytes()


def test_a_failed_download_names_its_cause_and_keeps_nothing(server, capsys, monkeypatch):
    summary = "summary", "--weights", "coco", "--model"
    assert "404" in refusal(capsys, *summary, "yolov2")
    assert "yolov2, yolov3, yolov3-tiny" in refusal(capsys, *summary, "yolov1")
    monkeypatch.setitem(official.RELEASES, "yolov3-tiny", official.Release(1, "0" * 64))
    assert "checksum differs" in refusal(capsys, *summary, "yolov3-tiny")
    assert not list(server.cache.iterdir())


def test_other_weights_of_the_same_size_are_not_given_cocos_names(weights):
    assert weights.stat().st_size == official.RELEASES["yolov3-tiny"].num_bytes
    assert detection.load_network(weights, "yolov3-tiny").names[16] == "16"


@pytest.mark.parametrize("model", official.RELEASES)
def test_each_release_has_its_models_size(model):
    header = official.RELEASES[model].num_bytes - 4 * sum(architecture_of(model, None).num_values())
    assert header in (16, 20)


def test_the_real_file_needs_no_model_and_no_names(real_data, tmp_path):
    (tmp_path / "download").symlink_to(real_data / "yolov3_tiny/yolov3-tiny.weights")
    detector = detection.load(tmp_path / "download", device="cpu")
    assert detector.names == (real_data / "darknet/data/coco.names").read_text().splitlines()
    assert "dog" in [detector.names[label] for label in detector(real_data / "darknet/data/dog.jpg").labels]
