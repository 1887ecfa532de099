"""Detectors of one layer whose output is known, and images for them."""

import numpy as np
from PIL import Image

import detection

CFG = """[net]
width={side}
height={side}
letter_box=0
[convolutional]
filters={filters}
size=1
stride={stride}
activation=linear
[yolo]
anchors={anchor},{anchor}
classes={classes}
{more}
"""
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def colour_model(folder, names=tuple(COLOURS), side=32, stride=32, anchor=16, more=""):
    """Writes a detector, and returns its flags for the command.

    In the middle of each cell it finds a box of the anchor's size: of class 0, 1 or 2 if the cell's first pixel is
    red, green or blue, of all three if it is white, and of none if it is black.
    """
    folder = folder / "model"
    folder.mkdir(exist_ok=True)
    cfg = CFG.format(side=side, filters=8, stride=stride, anchor=anchor, classes=3, more=more)
    (folder / "colours.cfg").write_text(cfg)
    (folder / "colours.names").write_text("\n".join(names), "utf-8")
    biases = [0, 0, 0, 0, 9, -10, -10, -10]
    weights = np.vstack([np.zeros((5, 3)), np.diag([14, 13, 12])])
    header = np.array([0, 2, 0, 0, 0], "<i4")
    (folder / "colours.weights").write_bytes(header.tobytes() + np.array([*biases, *weights.flat], "<f4").tobytes())
    return ["--weights", folder / "colours.weights", "--model", folder / "colours.cfg", "--device", "cpu"]


def colour_detector(folder, device="cpu", **options):
    colour_model(folder, **options)
    return detection.load(folder / "model/colours.weights", folder / "model/colours.cfg", device=device)


def plain_image(path, colour="red", size=(64, 48)):
    """Writes an image of one colour, and returns its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, COLOURS.get(colour, colour)).save(path)
    return path


def frame(colour, size=(64, 48)):
    """Returns a (height, width, 3) array of one colour."""
    return np.array(Image.new("RGB", size, COLOURS.get(colour, colour)))


def names_in(found):
    return [one.name for one in found]
