"""Times every feature, through the command and through Python, on a small and a large input. Prints a Markdown table.

    python benchmarks/features.py [--device cuda] [--only predict]

The images are drawn shapes, as 640x640 JPEGs. The model is yolov3-tiny at 320 px, trained for a moment so that it
finds about as much as a real one. A command's time includes starting Python; a call's does not.
"""

import argparse
import contextlib
import io
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

from PIL import Image

import detection
from detection.cli.check import check, draw_sheets
from detection.inference.video import VideoWriter
from detection.training.anchors import box_sizes, fit_anchors

ROOT = Path(__file__).parent.parent
NUMBERS = itertools.count()


def new(suffix=""):
    return f"out{next(NUMBERS)}{suffix}"


def copies(count):
    """A data set with that many images to train on, and a quarter as many to validate on."""
    for split, length in [("train", count), ("val", count // 4)]:
        Path(f"set{count}", split).mkdir(parents=True)
        for number, suffix in itertools.product(range(length), ("jpg", "txt")):
            os.link(f"shapes/train/{number % 200:05}.{suffix}", f"set{count}/{split}/{number}.{suffix}")
    shutil.copy("shapes/classes.txt", f"set{count}")


def write_video(name, frames, size):
    image = Image.open("shapes/train/00000.jpg").resize(size)
    with contextlib.closing(VideoWriter(Path(name), Fraction(25))) as writer:
        for number in range(frames):
            writer.write(image.rotate(number), number / 25)


def prepare(device):
    detection.draw_shapes("shapes", train=200, val=8, side=640)
    for count in (40, 400, 2000, 20_000):
        copies(count)
    names = Path("shapes/classes.txt").read_text().split()
    Path("others.names").write_text("".join(f"other {name}\n" for name in names))
    detection.train(model="yolov3-tiny", data="shapes", size=96, epochs=4, device=device, out="run")
    detection.load_network("run", size=320).save("tiny.safetensors")
    detection.load_network("run", size=320, names="others.names").save("others.safetensors")
    detection.Network(detection.built_in("yolov3", list("abcde"))).save("full.safetensors")
    Image.open("shapes/train/00000.jpg").resize((6000, 4000)).save("large.jpg")
    write_video("short.mp4", 25, (640, 360))
    write_video("long.mp4", 250, (1920, 1080))


def rows(device):
    """(feature, input, the command's arguments, the same in Python). NEW in a command is a name that is not in use."""
    detector = detection.load("tiny.safetensors", device=device)
    on = f"--device {device}"
    weights = f"--weights tiny.safetensors {on}"
    yield "start", "`--help`; `import minidl`", "--help", lambda: python("-c", "import minidl")
    for count in (40, 20_000):
        data = f"set{count}"
        label = f"{count:,} images"
        yield "read", label, None, lambda data=data: detection.read_dataset(data)
        both_splits = f"{count * 5 // 4:,} images"
        yield "check --out", both_splits, f"check {data} --out NEW", lambda data=data: check_and_draw(data)
        yield "anchors", label, f"anchors {data}", lambda data=data: anchors(data)
    for count in (40, 400):
        options = {"model": "yolov3-tiny", "data": f"set{count}", "size": 320, "epochs": 1, "device": device}
        flags = " ".join(f"--{key} {value}" for key, value in options.items())
        yield "train", f"an epoch of {count}", f"train {flags}", lambda options=options: detection.train(**options)
        adding = options | {"model": None, "weights": "others.safetensors", "add_classes": True}
        command = f"train --weights others.safetensors --add-classes --data set{count} --epochs 1 {on}"
        yield "train --add-classes", f"an epoch of {count}", command, lambda options=adding: detection.train(**options)
    for count in (40, 2000):
        data = f"set{count}"
        label = f"{count // 4} images"
        yield "eval", label, f"eval --data {data} {weights}", lambda data=data: evaluate(detector, data)
        command = f"eval --data {data} {weights} --out NEW"
        yield "eval --out", label, command, lambda data=data: evaluate(detector, data, new())
    for label, file in [("an image", "set40/val/0.jpg"), ("24 megapixels", "large.jpg")]:
        yield "predict", label, f"predict {file} {weights}", lambda file=file: detector(file)
    files = list(Path("set2000/val").glob("*.jpg"))
    yield "predict", "500 images", f"predict set2000/val {weights}", lambda: list(detector.stream(files))
    for label, file in [("25 frames, 360p", "short.mp4"), ("250 frames, 1080p", "long.mp4")]:
        yield "video", label, f"predict {file} {weights}", lambda file=file: watch(detector, file)
    for label, file in [("`yolov3-tiny`", "tiny.safetensors"), ("`yolov3`", "full.safetensors")]:
        network = detection.load_network(file)
        yield "summary", label, f"summary --weights {file}", lambda network=network: str(network)
        for kind, suffix in [("onnx", ".onnx"), ("darknet", ".weights")]:
            command = f"export --weights {file} --format {kind} --out NEW{suffix}"
            yield f"export {kind}", label, command, lambda n=network, s=suffix, k=kind: detection.export(n, new(s), k)
        yield "save", label, None, lambda network=network: network.save(new())
        yield "load", label, None, lambda file=file: detection.load(file, device=device)


def anchors(data):
    fit_anchors(box_sizes(detection.read_dataset(data), (416, 416)), 9)


def check_and_draw(data):
    folder = Path(new())
    folder.mkdir()
    draw_sheets(check(data), folder)


def evaluate(detector, data, out=None):
    detection.evaluate(detector, detection.read_dataset(data, "val"), out=out)


def watch(detector, file):
    list(detector.stream(detection.read_video(file), batch=8))


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=environment)


def run_command(command):
    python("-m", "detection", *command.replace("NEW", new()).split())


def seconds(action):
    """Short ones are the best of three."""
    times = []
    while not times or (len(times) < 3 and times[0] < 1.5):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return f"{min(times):.2f}" if min(times) < 10 else f"{min(times):.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="the features whose names have this in them")
    args = parser.parse_args()
    print("| Feature | Input | Command, s | Python, s |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stderr(io.StringIO()):
        prepare(args.device)
        for feature, label, command, call in rows(args.device):
            if args.only in feature:
                whole = seconds(lambda command=command: run_command(command)) if command else ""
                print(f"| {feature} | {label} | {whole} | {seconds(call)} |", flush=True)


if __name__ == "__main__":
    main()
