import json
from fractions import Fraction

import numpy as np
import pytest
from detectors import colour_model, frame, names_in, plain_image

import detection

from helpers import refusal, run, run_json

av = pytest.importorskip("av")


def write_video(path, frames, matrix=None, pixel_aspect=None, codec="h264", title="", **options):
    with av.open(str(path), "w", options=options) as container:
        container.metadata["title"] = title
        stream = container.add_stream(codec, 10)
        stream.codec_context.height, stream.codec_context.width, _ = frames[0].shape
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        if matrix:
            a, b, c, d = (value << 16 for value in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def noise(count):
    return list(np.random.default_rng(0).integers(256, size=(count, 48, 64, 3), dtype=np.uint8))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_a_title_that_is_not_utf8_does_no_harm(tmp_path, suffix):
    clean = write_video(tmp_path / f"clean{suffix}", noise(3), title="cafes")
    assert b"cafes" in clean.read_bytes()
    latin = tmp_path / f"latin{suffix}"
    latin.write_bytes(clean.read_bytes().replace(b"cafes", "cafés".encode("latin-1")))
    assert np.array_equal(list(detection.read_video(latin)), list(detection.read_video(clean)))


def test_each_frame_has_its_own_result_and_time(tmp_path, capsys):
    from detection.inference.video import Video

    colours = ["red", "green", "blue"] * 4
    clip = write_video(tmp_path / "clip.mp4", [frame(colour) for colour in colours])
    flags = colour_model(tmp_path)
    results = run_json(capsys, "predict", clip, *flags, "--out", tmp_path / "out")
    assert [(result["frame"], result["seconds"]) for result in results] == [(n, n / 10) for n in range(12)]
    assert [result["detections"][0]["name"] for result in results] == colours
    written = list(Video(tmp_path / "out/clip.mp4").frames())
    assert [one.seconds for one in written] == pytest.approx(np.arange(12) / 10)
    assert written[0].pixels.std((0, 1)).max() > 20  # it has a box on it

    detector = detection.load(flags[1], flags[3], device="cpu")
    assert [names_in(found) for found in detector.stream(detection.read_video(clip))] == [[name] for name in colours]
    _, out, err = run(capsys, "predict", clip, *flags, "--out", tmp_path / "out", "--save", "json,yolo")
    assert "red in 4 of 12 frames" in out
    assert "1 video(s) get no yolo output" in err


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((1, 0, 0, 1), lambda pixels: pixels),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((-1, 0, 0, -1), lambda pixels: np.rot90(pixels, 2)),
        ((0, -1, 1, 0), np.rot90),
        ((0, 1, -1, 0), lambda pixels: np.rot90(pixels, -1)),
        ((0, 1, 1, 0), lambda pixels: np.fliplr(np.rot90(pixels, -1))),
        ((0, -1, -1, 0), lambda pixels: np.fliplr(np.rot90(pixels))),
    ],
)
def test_frames_are_turned_and_mirrored_as_a_player_shows_them(tmp_path, capsys, matrix, shown):
    pixels = frame("black")
    pixels[8:24, 8:24] = 255
    clip = write_video(tmp_path / "clip.mp4", [pixels] * 2, matrix)
    run_json(capsys, "predict", clip, *colour_model(tmp_path), "--score", 1, "--out", tmp_path / "out")
    for file in (clip, tmp_path / "out/clip.mp4"):
        for found in detection.read_video(file):
            assert np.array_equal(found > 128, shown(pixels) > 128)


@pytest.mark.parametrize(("matrix", "size"), [(None, (128, 48)), ((0, 1, -1, 0), (48, 128))])
def test_wide_pixels_keep_their_shape(tmp_path, capsys, matrix, size):
    clip = write_video(tmp_path / "clip.mp4", [frame("red")] * 2, matrix, Fraction(2))
    results = run_json(capsys, "predict", clip, *colour_model(tmp_path), "--out", tmp_path / "out")
    assert results[0]["detections"][0]["box"] == pytest.approx(np.tile(size, 2) * [0.25, 0.25, 0.75, 0.75])
    with av.open(str(tmp_path / "out/clip.mp4")) as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        assert (codec.width * (stream.sample_aspect_ratio or 1), codec.height) == size


@pytest.mark.parametrize("content", [b"", b"not a video"])
def test_a_bad_video_costs_only_its_own_result(tmp_path, capsys, content):
    (tmp_path / "bad.mp4").write_bytes(content)
    good = [write_video(tmp_path / "good.mkv", noise(3)), plain_image(tmp_path / "a.png")]
    flags = colour_model(tmp_path)
    status, out, err = run(capsys, "predict", tmp_path / "bad.mp4", *good, *flags, "--json", "--out", tmp_path / "out")
    assert status == 2
    assert "bad.mp4: the video is empty, cut off, damaged" in err
    assert len(json.loads(out)) == 4
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["a.jpg", "good.mp4", "predictions.json"]
    assert "bad.mp4" in refusal(capsys, "predict", tmp_path / "bad.mp4", *flags, "--json")


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_video_that_is_cut_off_keeps_its_first_frames_and_is_named(tmp_path, capsys, name, options):
    clip = write_video(tmp_path / name, noise(40), **options)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    status, out, err = run(capsys, "predict", clip, *colour_model(tmp_path), "--json", "--out", tmp_path / "out")
    assert status == 2
    assert name in err
    assert "cut off" in err
    assert 10 < len(json.loads(out)) < 25
    assert len(list(detection.read_video(tmp_path / "out/a.mp4"))) == len(json.loads(out))


@pytest.mark.parametrize("name", ["a.avi", "a.mov", "a.mkv", "a.ts", "a.flv"])
def test_a_whole_video_is_not_taken_for_one_that_is_cut_off(tmp_path, name):
    assert len(list(detection.read_video(write_video(tmp_path / name, noise(7))))) == 7


def test_sound_that_outlasts_the_frames_is_no_damage(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        video = container.add_stream("h264", 10, width=64, height=48)
        sound = container.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.int16), "s16", "mono")
        silence.sample_rate = 8000
        silence.pts = 0
        container.mux(video.encode(av.VideoFrame.from_ndarray(frame("red"), "rgb24")) + video.encode())
        container.mux(sound.encode(silence) + sound.encode())
    assert len(list(detection.read_video(tmp_path / "a.mkv"))) == 1


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_damage_anywhere_is_read_past_or_named_and_never_stops_the_other_files(tmp_path, capsys, suffix):
    whole = np.fromfile(write_video(tmp_path / f"whole{suffix}", [frame("red")] * 4), np.uint8)
    rng = np.random.default_rng(0)
    files = [tmp_path / f"{number}{suffix}" for number in range(25)]
    for file in files:
        damaged = whole.copy()
        damaged[rng.integers(len(whole), size=12)] = rng.integers(256, size=12)
        damaged.tofile(file)
    flags = [*colour_model(tmp_path), "--json", "--out", tmp_path / "out"]
    _, out, err = run(capsys, "predict", *files, tmp_path / f"whole{suffix}", *flags)
    answered = {result["image"] for result in json.loads(out)}
    assert str(tmp_path / f"whole{suffix}") in answered
    assert all(str(file) in answered or str(file) in err for file in files)


def test_a_video_that_cannot_be_encoded_is_named(tmp_path, capsys):
    wide = write_video(tmp_path / "wide.avi", [frame("red", (40_000, 2))], codec="ffv1")
    flags = [*colour_model(tmp_path), "--out", tmp_path / "out"]
    status, _, err = run(capsys, "predict", wide, write_video(tmp_path / "good.mp4", noise(2)), *flags)
    assert status == 2
    assert "wide.avi: its results could not be written (the video could not be encoded" in err
    assert (tmp_path / "out/good.mp4").exists()
