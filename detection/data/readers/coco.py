"""COCO JSON: one file for each split, with boxes as x, y, width, height in pixels."""

import re
from pathlib import Path
from typing import Any

from detection.data.readers.inventory import Inventory, beginning
from detection.data.readers.pairing import pair_named_images
from detection.data.readers.records import (
    ClassList,
    Corners,
    Label,
    Record,
    expecting,
    number,
    stated_size,
    wrong_shape,
)
from detection.errors import InputError
from detection.files import class_name, read_json

Id = int | str
COCO_KEYS = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[|"file_name"')


def is_coco(file: str) -> bool:
    """Returns whether a JSON file is laid out as COCO's. Label Studio's notes.json, with only categories, is not."""
    # The keys come in any order, so the whole file is searched if its start is not enough.
    return any(len(set(COCO_KEYS.findall(beginning(file, count)))) >= 2 for count in (1 << 16, -1))


def as_id(value: Any) -> Id:
    """Returns an id in one form: tools write the same one as 7, 7.0 or "7"."""
    if isinstance(value, int):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else str(value)
    return int(value) if value.isdecimal() and len(value) < 100 else str(value)


def in_id_order(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the images or categories sorted by id, numbers before text."""

    def order(item: dict[str, Any]) -> tuple[bool, Id]:
        key = as_id(item["id"])
        return isinstance(key, str), key

    return sorted(items, key=order)


def read_box(item: dict[str, Any], what: str, file: str | Path) -> Corners:
    """Returns the corners of an annotation's or a result's `bbox`."""
    values = item["bbox"]
    if len(values) != 4:
        raise InputError(f"{what} has a bbox of {len(values)} values, not 4", file)
    name = f"the bbox of {what}"
    x, y, width, height = [number(value, name, file, None) for value in values]
    return x, y, x + width, y + height


def read_categories(content: dict[str, Any], file: str) -> ClassList:
    """Returns the file's classes, in the order of their ids. Categories of the same name are one class.

    Roboflow adds a root category that is the parent of the others and has no boxes. That is not a class.
    """
    categories = in_id_order(content["categories"])
    names: dict[Id, str | None] = {}
    for category in categories:
        key = as_id(category["id"])
        name = "" if category.get("name") is None else class_name(str(category["name"]))
        if names.setdefault(key, name) != name:
            raise InputError(f"two categories have the id {key}: {names[key]!r} and {name!r}", file)
    used = {str(annotation.get("category_id")).removesuffix(".0") for annotation in content.get("annotations", [])}
    if len(categories) > 1:
        root, *others = categories
        root_id = as_id(root["id"])
        is_parent = all(category.get("supercategory") == root["name"] for category in others)
        if is_parent and root.get("supercategory") in ("none", "", None) and str(root_id) not in used:
            names[root_id] = None
    classes = dict.fromkeys(name for name in names.values() if name is not None)
    used_first = sorted(names, key=lambda key: str(key) not in used)  # a class's first id is the one for results
    return ClassList(list(classes), file, {key: names[key] for key in used_first})


def read_annotation(annotation: dict[str, Any], what: str, classes: ClassList) -> Label:
    """Returns the object that one entry of `annotations` describes."""
    category = as_id(annotation["category_id"])
    name = classes.category_names.get(category)
    if name is None:
        raise InputError(f"{what} has category_id {category}, which the file does not list", classes.file)
    area = number(annotation["area"], f"the area of {what}", classes.file, None) if annotation.get("area") else None
    is_crowd = annotation.get("iscrowd") in (1, "1")
    return Label(name, read_box(annotation, what, classes.file), crowd=is_crowd, area=area)


def read_coco(file: str, inventory: Inventory) -> list[Record]:
    """Returns a record for each image that the file lists, in the order of their ids."""
    content = read_json(file)
    if not isinstance(content, dict):
        raise InputError(
            "this JSON is not COCO's labels, which have `images`, `annotations` and `categories`. "
            "From Label Studio or CreateML, export as COCO, YOLO or Pascal VOC",
            file,
        )
    records: dict[Id, Record] = {}
    with expecting("the file", file):
        classes = read_categories(content, file)
        for image in in_id_order(content["images"]):
            key = as_id(image["id"])
            if key in records:
                inventory.findings.problems.append(InputError(f"two images have the id {key}", file))
            size = stated_size(image.get("width"), image.get("height"))
            records[key] = Record(file, image["file_name"].strip(), classes=classes, stated_size=size, id=key)
        annotations = list(content.get("annotations", []))

    for position, annotation in enumerate(annotations):
        what = f"annotations[{position}]"
        problems = inventory.findings.problems  # until it is known whose annotation this is
        try:
            owner = as_id(annotation["image_id"])
            if owner not in records:
                raise InputError(f"{what} has image_id {owner}, which the file does not list", file)
            problems = records[owner].problems
            records[owner].labels.append(read_annotation(annotation, what, classes))
        except InputError as problem:
            problems.append(problem)
        except (KeyError, TypeError, AttributeError) as error:
            problems.append(wrong_shape(error, what, file, "COCO"))
    pair_named_images(list(records.values()), file, inventory)
    return list(records.values())
