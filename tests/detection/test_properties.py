"""Seeded property tests: what must hold for any input, tried on many. A failure names the seed that repeats it."""

import csv
import json
from xml.sax.saxutils import escape

import numpy as np
import pytest
import yaml
from PIL import Image

import detection
from detection.batches.placement import fit

from helpers import random_boxes


@pytest.fixture(params=range(12), ids="seed {}".format)
def rng(request):
    return np.random.default_rng(request.param)


def pick(rng, *options):
    return options[rng.integers(len(options))]


def whole_boxes(rng, count, size, least=1):
    low = rng.integers(0, np.subtract(size, least) + 1, (count, 2))
    return np.hstack([low, rng.integers(low + least, np.add(size, 1))])


def test_iou_is_the_fraction_of_pixels_that_two_boxes_have_in_common(rng):
    boxes = whole_boxes(rng, 30, (24, 16))
    masks = np.zeros((30, 16, 24), bool)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes, strict=True):
        mask[y1:y2, x1:x2] = True
    wanted = (masks[:, None] & masks).sum((2, 3)) / (masks[:, None] | masks).sum((2, 3))
    assert detection.iou(boxes, boxes) == pytest.approx(wanted)
    moved = boxes * np.tile(rng.uniform(1e-3, 1e3, 2), 2) + np.tile(rng.uniform(-9, 9, 2), 2)
    assert detection.iou(moved, moved) == pytest.approx(wanted, abs=1e-9)


def test_boxes_come_back_from_centres_and_from_the_canvas(rng):
    size = rng.integers(1, 3000, 2)
    canvas = tuple(rng.integers(1, 20, 2) * 32)
    boxes = whole_boxes(rng, 20, size).astype(float)
    assert detection.to_corners(detection.to_centres(boxes)) == pytest.approx(boxes)
    placement = fit(size, canvas, pick(rng, "stretch", "letterbox"))._replace(flip=np.array(rng.random() < 0.5))
    there = placement.to_canvas(boxes)
    assert (there > -1e-9).all() and (there < np.tile(canvas, 2) + 1e-9).all()
    assert placement.to_image(there) == pytest.approx(boxes)


def test_nms_keeps_no_clash_and_drops_nothing_without_one(rng):
    count = rng.integers(1, 400)
    limit = pick(rng, 0, 0.2, 0.45, 0.7, 1)
    boxes = random_boxes(rng, count).round()
    scores = rng.permutation(count)
    labels = rng.integers(3, size=count)
    kept = detection.nms(boxes, scores, labels, limit)
    beats = (detection.iou(boxes, boxes) > limit) & (labels[:, None] == labels) & (scores[:, None] > scores)
    assert (beats[kept].any(0) != np.isin(np.arange(count), kept)).all() and (np.diff(scores[kept]) < 0).all()
    assert detection.nms(boxes[kept], scores[kept], labels[kept], limit).tolist() == list(range(len(kept)))
    order = rng.permutation(count)
    assert order[detection.nms(boxes[order], scores[order], labels[order], limit)].tolist() == kept.tolist()


NAMES = ["no", "007", "a, b", 'say "hi"', "<&>", "niño", "猫", "x: y", "#1", "Traffic Light", "=1+1", "it's"]
STEMS = ["a", "b 1.v2", "0012", "фото", "x,y", "IMG_9", "a&b", "é"]


def random_set(rng, root):
    """The class names, and for each image's stem its size and its rows of label and corners."""
    names = [str(name) for name in rng.permutation(NAMES)[: rng.integers(1, 6)]]
    images = {}
    (root / "images").mkdir()
    for stem in rng.permutation(STEMS)[: rng.integers(1, 6)].tolist():
        size = tuple(rng.integers(8, 300, 2).tolist())
        count = rng.integers(0 if images else 1, 6)
        Image.new("RGB", size).save(root / "images" / f"{stem}.jpg")
        rows = np.column_stack([rng.integers(len(names), size=count), whole_boxes(rng, count, size, 2)])
        images[stem] = size, rows.tolist()
    return names, images


def save(rng, path, text):
    """As any editor might."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        text + pick(rng, "", "\n", "\n\n"), pick(rng, "utf-8", "utf-8-sig"), newline=pick(rng, "\n", "\r\n")
    )
    return path


def write_voc(rng, root, names, images):
    for stem, (_, rows) in images.items():
        text = "<annotation>"
        for label, x1, y1, x2, y2 in rows:
            corners = {"xmin": x1 + 1, "ymin": y1 + 1, "xmax": x2, "ymax": y2}
            tags = [f"<{tag}>{pick(rng, value, float(value))}</{tag}>" for tag, value in corners.items()]
            box = f"<bndbox>{''.join(rng.permutation(tags))}</bndbox>"
            text += f"\n<object>{box}<name>{escape(names[label])}</name></object>"
        save(rng, root / "annotations" / f"{stem}.xml", text + "</annotation>")
    return root


def write_yolo(rng, root, names, images):
    for stem, (size, rows) in images.items():
        centres = [(row[0], *(detection.to_centres(np.array(row[1:])) / (size * 2))) for row in rows]
        lines = [pick(rng, " ", "\t", "  ").join(map(str, values)) for values in centres]
        save(rng, root / "labels" / f"{stem}.txt", "\n".join(lines))
    save(rng, root / "obj.names", "\n".join(names))
    return root


def write_yaml(rng, root, names, images):
    (write_yolo(rng, root, names, images) / "obj.names").unlink()
    settings = {"train": "images", "names": pick(rng, names, dict(enumerate(names)))}
    text = yaml.dump(settings, allow_unicode=pick(rng, True, False), default_flow_style=pick(rng, None, False))
    return save(rng, root / "data.yaml", text)


def write_darknet(rng, root, names, images):
    save(rng, write_yolo(rng, root, names, images) / "list.txt", "\n".join(f"images/{stem}.jpg" for stem in images))
    return save(rng, root / "obj.data", f"classes = {len(names)}\ntrain=list.txt\nnames = obj.names")


def write_coco(rng, root, names, images):
    ids = rng.permutation(99)[: len(names)].tolist()
    listed = []
    annotations = []
    for key, (stem, (_, rows)) in zip(rng.permutation(99).tolist(), images.items(), strict=False):
        listed.append({"id": key, "file_name": f"{stem}.jpg"})
        for label, x1, y1, x2, y2 in rows:
            box = [x1, y1, x2 - x1, y2 - y1]
            annotations.append({"image_id": pick(rng, key, str(key)), "category_id": ids[label], "bbox": box})
    categories = [{"id": key, "name": name} for key, name in zip(ids, names, strict=True)]
    content = {"images": listed, "annotations": rng.permutation(annotations).tolist(), "categories": categories}
    return save(
        rng, root / "labels.json", json.dumps(content, ensure_ascii=pick(rng, True, False), indent=pick(rng, None, 2))
    )


def write_table(rng, path, rows):
    with path.open("w", newline="", encoding=pick(rng, "utf-8", "utf-8-sig")) as file:
        csv.writer(file, delimiter=pick(rng, *",;\t"), quoting=pick(rng, csv.QUOTE_ALL, csv.QUOTE_MINIMAL)).writerows(
            rows
        )
    return path


def write_csv_pairs(rng, root, names, images):
    rows = [["img", "label"]] * rng.integers(2) + [[f"{stem}.jpg", f"{stem}.txt"] for stem in images]
    return write_table(rng, write_yolo(rng, root, names, images) / "set.csv", rows)


def write_csv_boxes(rng, root, names, images):
    rows = [["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]]
    for stem, (size, boxes) in images.items():
        objects = [[names[label], *corners] for label, *corners in boxes] or [[""] * 5]
        rows += [[f"{stem}.jpg", *size, *values] for values in objects]
    order = rng.permutation(8)
    return write_table(rng, root / "set.csv", [[row[column] for column in order] for row in rows])


WRITERS = [write_voc, write_yolo, write_yaml, write_darknet, write_coco, write_csv_pairs, write_csv_boxes]


@pytest.mark.parametrize("write", WRITERS)
def test_a_reader_gives_back_what_was_written(rng, write, tmp_path):
    names, images = random_set(rng, tmp_path)
    data = detection.read_dataset(write(rng, tmp_path, names, images))
    assert sorted(one.path.stem for one in data) == sorted(images)
    for one in data:
        size, rows = images[one.path.stem]
        found = zip(one.labels, one.boxes.round(6).tolist(), strict=True)
        assert one.size == size
        assert sorted((data.names[label], box) for label, box in found) == sorted((names[c], box) for c, *box in rows)


def damaged(rng, content):
    start = rng.integers(len(content) + 1)
    length = pick(rng, 0, 1, 1, 4, 40, len(content))
    junk = [b"", b"", b"-", b"9" * 30, b"nan", b"1e999", b"\0", b"\xff", b"\n", b",", b'"', b"[", b"null", b"0", b"{}"]
    return content[:start] + pick(rng, *junk) + content[start + length :]


@pytest.mark.parametrize("write", WRITERS)
def test_damaged_labels_are_refused_or_give_sound_boxes(rng, write, tmp_path):
    path = write(rng, tmp_path, *random_set(rng, tmp_path))
    files = sorted(file for file in tmp_path.rglob("*.*") if file.suffix != ".jpg")
    for _ in range(15):
        file = pick(rng, *files)
        file.write_bytes(damaged(rng, original := file.read_bytes()))
        try:
            data = detection.read_dataset(path)
        except detection.InputError as error:
            assert error.file
        else:
            for one in data:
                low = one.boxes[:, :2]
                high = one.boxes[:, 2:]
                assert ((low >= 0) & (low < high) & (high <= one.size)).all() and (one.labels < len(data.names)).all()
        file.write_bytes(original)
