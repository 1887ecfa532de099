"""Writes small data sets for the tests of the readers. Each image is 100x80, and no two are identical."""

import json
import zlib

import numpy as np
from PIL import Image

import detection
from detection.cli.check import as_json, check

BOX = [30, 24, 70, 56]
ROW = "0 0.5 0.5 0.4 0.4\n"  # BOX, as YOLO has it


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def image(path, size=(100, 80), seed=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode()) if seed is None else seed)
    Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize(size).save(path, **options)
    return path


def images(folder, stems):
    for stem in stems:
        image(folder / f"{stem}.jpg")


def yolo(image_folder, label_folder, stems, row=ROW):
    images(image_folder, stems)
    for stem in stems:
        put(label_folder / f"{stem}.txt", row)


def voc_text(name="cup", filename="", size=(100, 80), box=BOX):
    x1, y1, x2, y2 = box
    corners = f"<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
    stated = f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{stated}<object><name>{name}</name><bndbox>{corners}</bndbox></object></annotation>"


def voc(image_folder, label_folder, stems, name="cup"):
    images(image_folder, stems)
    for stem in stems:
        put(label_folder / f"{stem}.xml", voc_text(name, f"{stem}.jpg"))


def coco(file_names, categories=None):
    """Each image has BOX, of the last category."""
    categories = categories or [{"id": 1, "name": "cup"}]
    listed = [{"id": key, "file_name": name, "width": 100, "height": 80} for key, name in enumerate(file_names, 1)]
    boxes = [{"image_id": one["id"], "category_id": categories[-1]["id"], "bbox": [30, 24, 40, 32]} for one in listed]
    return {"images": listed, "categories": categories, "annotations": boxes}


def labelme(image_path, *shapes):
    shapes = shapes or [{"label": "cup", "points": [BOX[2:], BOX[:2]], "shape_type": "rectangle"}]
    return {"version": "5.4.1", "shapes": shapes, "imagePath": image_path, "imageData": None}


def checked(path):
    """The value of `minidl check --json`."""
    return as_json(check(str(path)), str(path))


def noted(report, words):
    """The names of the files that are noted for the one reason with those words."""
    (files,) = [files for reason, files in report["noted_files"].items() if words in reason]
    return sorted(file.rpartition("/")[2] for file in files)


def classes_by_stem(path, split="train"):
    data = detection.read_dataset(path, split)
    return {sample.path.stem: [data.names[label] for label in sample.labels] for sample in data}
