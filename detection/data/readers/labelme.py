"""LabelMe's JSON: one file for each image, with shapes as lists of points in pixels."""

import math
from typing import Any

from detection.data.findings import Findings
from detection.data.readers.inventory import beginning
from detection.data.readers.records import Corners, Label, Record, bounding_box, expecting, number, stated_size
from detection.errors import InputError, noting
from detection.files import class_name, read_json

SHAPES_WITH_NO_AREA = ("point", "points", "line", "linestrip")
IGNORED_REGION = "__ignore__"  # LabelMe's own label for what is not to be learned


def is_labelme(file: str) -> bool:
    start = beginning(file)
    return b'"shapes"' in start or b'"imagedata"' in start


def read_shape(shape: dict[str, Any], what: str, file: str) -> Corners:
    """Returns the box round a shape. A rectangle's points are its corners, in the order in which it was dragged."""
    points = shape["points"]
    if len(points) < 2 or any(len(point) != 2 for point in points):
        raise InputError(f"{what} does not have two or more points, each with x and y", file)
    xs = [number(x, f"an x of {what}", file, None) for x, _ in points]
    ys = [number(y, f"a y of {what}", file, None) for _, y in points]
    if shape.get("shape_type") == "circle":  # its centre, and then a point on it
        radius = math.hypot(xs[1] - xs[0], ys[1] - ys[0])
        return xs[0] - radius, ys[0] - radius, xs[0] + radius, ys[0] + radius
    return bounding_box(xs, ys)


def read_labelme(file: str, findings: Findings) -> Record:
    """Returns the labels in one LabelMe file. Shapes with the same label and `group_id` are parts of one object."""
    record = Record(file)
    objects: dict[tuple[str, str], Label] = {}
    with noting(record.problems), expecting("the file", file, "LabelMe"):
        content = read_json(file)
        record.image_name = (content.get("imagePath") or "").strip()
        record.stated_size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
        for position, shape in enumerate(content["shapes"]):
            what = f"shapes[{position}]"
            with noting(record.problems), expecting(what, file, "LabelMe"):
                name = class_name(shape["label"] or "")
                if shape.get("shape_type") in SHAPES_WITH_NO_AREA or name == IGNORED_REGION:
                    findings.note(f"shape(s) passed over, being points, lines or {IGNORED_REGION}", file)
                    continue
                corners = read_shape(shape, what, file)
                key = (name, what if shape.get("group_id") is None else str(shape["group_id"]))
                if key in objects:
                    values = corners + objects[key].corners
                    corners = bounding_box(values[::2], values[1::2])
                objects[key] = Label(name, corners, difficult=shape.get("difficult") is True)
    record.labels = list(objects.values())
    return record
