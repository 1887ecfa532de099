"""One small data set, written in every layout and as people really save it, must always read the same."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import detection

from helpers import refusal, run

NAMES = ["cat", "traffic light"]
# name: rows of label, x1, y1, x2, y2, in a image of 200x100
TRUTH = {"a": [(0, 10, 20, 110, 70), (1, 150, 0, 200, 100)], "b 1.v2": [(1, 20, 10, 40, 30)], "фото": []}
BOX_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def images(folder, suffix=".jpg"):
    folder.mkdir(parents=True, exist_ok=True)
    for name in TRUTH:
        Image.new("RGB", (200, 100), "red").save(folder / f"{name}{suffix}")


def voc_labels(folder):
    for name, rows in TRUTH.items():
        objects = "".join(
            f"<object><name>{NAMES[c]}</name>\n<bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
            f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
            for c, x1, y1, x2, y2 in rows
        )
        size = "<size><width>200</width><height>100</height></size>"
        write(folder / f"{name}.xml", f"<annotation><filename>{name}.jpg</filename>{size}\n{objects}</annotation>\n")


def yolo_labels(folder):
    for name, rows in TRUTH.items():
        lines = [
            f"{c} {(x1 + x2) / 400} {(y1 + y2) / 200} {(x2 - x1) / 200} {(y2 - y1) / 100}\n"
            for c, x1, y1, x2, y2 in rows
        ]
        write(folder / f"{name}.txt", "".join(lines))


def coco_labels(file):
    annotations = [
        {"image_id": 7 * number, "category_id": [3, 90][c], "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for number, rows in enumerate(TRUTH.values())
        for c, x1, y1, x2, y2 in rows
    ]
    annotations.append({"image_id": 0, "category_id": 3, "bbox": [0, 0, 50, 50], "iscrowd": 1})
    listed = [{"id": 7 * number, "file_name": f"{name}.jpg"} for number, name in enumerate(TRUTH)]
    categories = [{"id": 90, "name": NAMES[1]}, {"id": 3, "name": NAMES[0]}]
    return write(file, json.dumps({"images": listed, "annotations": annotations, "categories": categories}))


def name_file(path):
    write(path, "\n".join(NAMES) + "\n")


def voc(root):
    images(root / "JPEGImages")
    voc_labels(root / "Annotations")
    return root


def voc_with_sets(root):
    write(voc(root) / "ImageSets/Main/trainval.txt", "\n".join(TRUTH))
    write(root / "ImageSets/Main/cat_train.txt", "a 1\n")
    write(root / "ImageSets/Main/test.txt", "a\n")
    return root


def voc_devkit(root):
    for year, names in [("VOC2007", ["a"]), ("VOC2012", list(TRUTH)[1:])]:
        write(voc(root / year) / "ImageSets/Main/train.txt", "\n".join(names))
    return root


def voc_beside(root):
    for split in ("train", "valid"):
        images(root / split, ".JPG")
        voc_labels(root / split)
    (root / "train/фото.xml").unlink()
    return root


def voc_labels_alone(root):
    return voc(root) / "Annotations"


def yolo_beside(root):
    images(root, ".png")
    yolo_labels(root)
    name_file(root / "classes.txt")
    write(root / "README.txt", "Made with a labelling tool\n")
    (root / "фото.txt").unlink()
    return root


def yolo_folders(root):
    for split in ("train", "val"):
        images(root / "images" / split)
        yolo_labels(root / "labels" / split)
    name_file(root / "obj.names")
    return root


def yolo_images_alone(root):
    images(root / "images")
    yolo_labels(root / "labels")
    name_file(root / "classes.txt")
    return root / "images"


def yolo_yaml(root):
    text = "path: C:\\Users\\me\\sets\\pets\ntrain: images/train\nval: images/val\ntest:\n"
    text += "names:\n  1: traffic light\n  0: cat\n"
    return write(yolo_folders(root) / "data.yaml", text)


def yolo_exported(root):
    for split in ("train", "valid"):
        images(root / split / "images")
        yolo_labels(root / split / "labels")
    write(
        root / "data.yaml",
        f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\nnames: {NAMES}\n",
    )
    return root


def darknet(root):
    images(root / "obj")
    yolo_labels(root / "obj")
    name_file(root / "obj.names")
    write(root / "train.txt", "".join(f"data\\obj\\{name}.jpg\n" for name in TRUTH))
    return write(root / "obj.data", "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n")


def coco_download(root):
    for split in ("train2017", "val2017"):
        images(root / split)
        coco_labels(root / f"annotations/instances_{split}.json")
    write(root / "annotations/person_keypoints_val2017.json", '{"categories": []}')
    return root


def coco_file(root):
    images(root / "images")
    return coco_labels(root / "annotations/labels.json")


def coco_beside(root):
    for split in ("train", "valid"):
        images(root / split)
        coco_labels(root / split / "_annotations.coco.json")
    return root


def csv_pairs(root):
    yolo_images_alone(root)
    return write(root / "8examples.csv", "".join(f"{name}.jpg,{name}.txt\n" for name in TRUTH))


def csv_boxes(root):
    images(root / "images")
    rows = [
        f"{name}.jpg,200,100,{NAMES[c]},{x1},{y1},{x2},{y2}\n" for name in TRUTH for c, x1, y1, x2, y2 in TRUTH[name]
    ]
    return write(root / "data/train_labels.csv", BOX_HEADER + "".join(rows) + "фото.jpg,200,100,,,,,\n")


LAYOUTS = [
    *[
        voc,
        voc_with_sets,
        voc_devkit,
        voc_beside,
        voc_labels_alone,
        coco_download,
        coco_file,
        coco_beside,
        csv_pairs,
        csv_boxes,
    ],
    *[yolo_beside, yolo_folders, yolo_images_alone, yolo_yaml, yolo_exported, darknet],
]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "deep/test sets/pets"


def assert_reads_right(path):
    data = detection.read_dataset(path)
    assert data.names == NAMES and sorted(sample.path.stem for sample in data) == list(TRUTH)
    for sample in data:
        wanted = np.array(TRUTH[sample.path.stem]).reshape(-1, 5)
        assert sample.boxes == pytest.approx(wanted[:, 1:]) and sample.labels.tolist() == wanted[:, 0].tolist()
        assert sample.load().shape == (100, 200, 3)


def rewrite(root, pattern, old, new):
    changed = [
        file.write_text(text.replace(old, new), "utf-8")
        for file in root.rglob(pattern)
        if old in (text := file.read_text("utf-8"))
    ]
    assert changed


def contents(root):
    return {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_clean_and_as_windows_and_macs_leave_it(root, layout):
    path = layout(root)
    assert_reads_right(path)
    for file, content in contents(root).items():
        if file.suffix.lower() not in (".jpg", ".png"):
            file.write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b" \r\n\r\n"))
        (file.parent / f"._{file.name}").write_bytes(b"\0\5\x16\7\xff")
        (file.parent / ".DS_Store").write_bytes(b"\0\0\0\1Bud1\xff")
    before = contents(root)
    assert_reads_right(path)
    assert contents(root) == before


@pytest.mark.parametrize(
    ("layout", "pattern", "old", "new"),
    [
        (yolo_beside, "[ab]*.txt", " ", "\t"),
        (yolo_beside, "a.txt", "0 0.3", "0.0 0.3"),
        (yolo_beside, "b*.txt", "1 0.15 0.2 0.1 0.2", "1 0.1 0.1 0.2 0.15 0.15 0.3"),
        (voc, "*.xml", "<xmax>110<", "<xmax> 110.0 <"),
        (voc, "a.xml", "traffic light", "traffic\xa0light"),
        (voc, "*.xml", "<width>200<", "<width>0<"),
        (voc, "*.xml", "<width>200<", "<width>640<"),
        (voc, "*.xml", "<filename>a.jpg", "<filename>b 1.v2.jpg"),
        (voc, "*.xml", "<object>", "<object><part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"),
        (yolo_yaml, "*.yaml", "images/train", "Images\\Train"),
        (coco_file, "*.json", '"a.jpg"', '"A.JPG"'),
        (coco_file, "*.json", '"image_id": 7', '"image_id": "7"'),
        (coco_file, "*.json", '"a.jpg"', '"D:\\\\old\\\\a.jpg"'),
        (csv_pairs, "*.csv", "a.jpg", "image,text\na.jpg"),
        (csv_pairs, "*.csv", ",", ";"),
        (csv_boxes, "*.csv", ",", ";"),
        (csv_boxes, "*.csv", ",", "\t"),
        (csv_boxes, "*.csv", ",", ", "),
        (csv_boxes, "*.csv", BOX_HEADER, ""),
        (csv_boxes, "*.csv", BOX_HEADER, "Pets, March\n,,,,,,,\n" + BOX_HEADER.upper()),
    ],
)
def test_ordinary_variations(root, layout, pattern, old, new):
    path = layout(root)
    rewrite(root, pattern, old, new)
    assert_reads_right(path)


def test_columns_in_another_order_with_decimal_commas(root):
    rows = [line.split(",")[::-1] for line in csv_boxes(root).read_text("utf-8").splitlines()]
    text = "\n".join(";".join(f"{cell},0" if cell.isdecimal() else cell for cell in row) for row in rows)
    assert_reads_right(write(root / "data/train_labels.csv", text))


def test_yaml_class_names_stay_text(root):
    path = write(yolo_folders(root) / "data.yaml", "train: images/train\nnames: [no, 007]\n")
    assert detection.read_dataset(path).names == ["no", "007"]


def test_boxes_a_hair_outside_or_of_no_size_are_clipped_or_dropped_and_counted(root, capsys):
    write(yolo_beside(root) / "a.txt", "0 0.3 0.45 0.5 0.5\n1 0.88 0.5 0.26 1.01\n1 0.5 0.5 0 0.2\n")
    assert_reads_right(root)
    said = capsys.readouterr().err
    assert "1 box(es) clipped" in said and "1 box(es) of no size dropped" in said and "1 background" in said


@pytest.mark.parametrize(
    ("layout", "pattern", "old", "new", "message"),
    [
        (yolo_beside, "a.txt", "0.875", "175", "a.txt, line 2: 175 looks like pixels"),
        (yolo_beside, "a.txt", "0.875", "nan", "a.txt, line 2: a value is nan"),
        (yolo_beside, "a.txt", "0.875", "0,875", "a.txt, line 2: a value is '0,875', which is not a number"),
        (yolo_beside, "a.txt", " 0.875", "", "a.txt, line 2: expected `class x y width height`"),
        (
            yolo_beside,
            "a.txt",
            "0 0.3",
            "2 0.3",
            "a.txt, line 1: class id 2 is too large for 2 classes, and none is 0: the ids look 1-based",
        ),
        (yolo_beside, "a.txt", "0 0.3", "-1 0.3", "a.txt, line 1: the class id -1"),
        (yolo_beside, "a.txt", "0.25", "-0.25", "a.txt, line 2: .* negative width"),
        pytest.param(
            yolo_beside, "a.txt", "\n", "\n0 .5 .5 .1 .1" * 6000 + "\n", "the limit is 10,000", id="too many boxes"
        ),
        (yolo_yaml, "*.yaml", "images/val", "images/gone", "data.yaml: it names images/gone, which was not found"),
        (yolo_yaml, "*.yaml", "0: cat", "2: cat", "must run from 0"),
        (yolo_yaml, "*.yaml", "traffic light", "cat", "2 class.es. are called 'cat'"),
        (yolo_yaml, "*.yaml", "images/val", "valid/images", "valid/images, which was not found"),
        (yolo_yaml, "*.yaml", "test:", "test: [", r"data.yaml, line \d: this is not valid YAML"),
        (darknet, "train.txt", "a.jpg", "gone.jpg", "train.txt, line 1: its image .*gone.jpg' is not"),
        (voc, "a.xml", "</annotation>", "", r"a.xml, line \d: this is not well-formed XML"),
        (voc, "a.xml", "<xmax>200</xmax>", "", "a.xml, line 4: <xmax> is missing"),
        (voc, "a.xml", "<xmax>200<", "<xmax>900<", "a.xml, line 4: .* mostly outside its 200x100 image"),
        (coco_file, "*.json", "}]}", "", "labels.json, line 1: this is not valid JSON"),
        (coco_file, "*.json", '"category_id": 90', '"category_id": 4', r"annotations\[1\] has category_id 4"),
        (coco_file, "*.json", "[10, 20, 100, 50]", "[0.1, 0.2, 0.5, 0.5]", "looks like fractions"),
        (coco_file, "*.json", '"images"', '"photos"', "has no 'images'"),
        (csv_boxes, "*.csv", "xmin", "left", "line 1: the header must have"),
        (csv_boxes, "*.csv", "cat,10", "cat,ten", "line 2: xmin is 'ten'"),
    ],
)
def test_bad_labels_are_refused_with_file_line_and_cause(root, layout, pattern, old, new, message):
    path = layout(root)
    rewrite(root, pattern, old, new)
    with pytest.raises(detection.InputError, match=message):
        detection.read_dataset(path)


def test_text_in_another_encoding_is_named_as_the_cause(root):
    (yolo_beside(root) / "classes.txt").write_text("cat\nfeu à trois couleurs\n", "cp1252")
    with pytest.raises(detection.InputError, match=r"classes.txt, line 2: this is not UTF-8"):
        detection.read_dataset(root)


def test_check_lists_every_problem_and_train_refuses_before_making_a_folder(root, tmp_path, capsys):
    status, out, _ = run(capsys, "check", yolo_folders(root))
    assert status == 0 and "traffic light      2    2" in out
    rewrite(root, "a.txt", "0.875", "175")
    image = root / "images/val/фото.jpg"
    image.write_bytes(image.read_bytes()[:-200])
    status, out, _ = run(capsys, "check", root, "--json")
    report = json.loads(out)
    assert status == 1 and report["names"] == NAMES and report["splits"]["train"] == {"images": 3, "boxes": 2}
    found = [(problem["file"], problem["line"]) for problem in report["problems"]]
    assert found == [(str(root / "labels/train/a.txt"), 2), (str(root / "labels/val/a.txt"), 2), (str(image), None)]
    assert "cut off" in refusal(capsys, "train", "--model", "yolov1-small", "--data", root, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_set_with_no_boxes_cannot_be_trained_on(root, capsys):
    images(root)
    assert run(capsys, "check", root)[0] == 1
    assert "has a box" in refusal(capsys, "train", "--model", "yolov1-small", "--data", root)
    assert "no such file" in refusal(capsys, "check", root / "gone")


def test_with_no_validation_split_the_same_images_are_always_held_out(tmp_path, capsys):
    data = tmp_path / "data"
    for number in range(12):  # as BMP: the bytes decide the side, and a JPEG's change with its encoder
        write(data / f"{number}.txt", "0 0.5 0.5 0.5 0.5")
        Image.new("RGB", (64, 64), (16 * number, 0, 0)).save(data / f"{number}.bmp")
    first, second = (detection.read_for_training(shutil.copytree(data, tmp_path / name)) for name in "xy")
    assert "held out" in capsys.readouterr().err
    train, val = ({sample.path.name for sample in part} for part in first)
    assert (len(train), len(val), len(train | val)) == (10, 2, 12) and val == {sample.path.name for sample in second[1]}


def test_a_split_that_is_not_there_is_refused(shapes):
    with pytest.raises(detection.InputError, match="no test split, only train and val"):
        detection.read_dataset(shapes, "test")


def test_real_sets(real_data):
    splits = [detection.read_dataset(real_data / "bccd/BCCD", split) for split in ("train", "val", "test")]
    assert [len(data) for data in splits] == [205, 87, 72] and sum(
        data.class_counts().sum() for data in splits
    ) == 4888 - 2

    def objects(path):
        data = detection.read_dataset(real_data / "voc100" / path)
        return sorted(
            (s.path.name, data.names[label], *box.round(1))
            for s in data
            for label, box in zip(s.labels, s.boxes, strict=True)
        )

    wanted = objects("gts/pascalvoc_format")
    for path in ("gts/yolo_format/obj.data", "gts/coco_format_v1", "gts/coco_format_v2/instances_v2.json"):
        found = objects(path)
        assert len(found) == 273 and [row[:2] for row in found] == [row[:2] for row in wanted]
        assert np.array([row[2:] for row in found]) == pytest.approx(np.array([row[2:] for row in wanted]), abs=1.01)
