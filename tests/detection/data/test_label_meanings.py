"""Labels mean what their tool meant, and files past a limit get a quick refusal that names the cause."""

import subprocess
import sys

import pytest
from data_files import BOX, ROW, checked, classes_by_stem, coco, image, images, labelme, noted, put, voc_text, yolo

import detection
from detection.data.splits import read_splits


def boxes_of(path):
    return detection.read_dataset(path)[0].boxes.round(6).tolist()


@pytest.mark.parametrize("config", ["", "train: [monday, tuesday]\nnames: [cup, fork, Dining Table]"])
def test_class_lists_that_differ_are_joined_by_name(tmp_path, config):
    yolo(tmp_path / "monday", tmp_path / "monday", "a", ROW + ROW.replace("0 ", "1 ", 1))
    yolo(tmp_path / "tuesday", tmp_path / "tuesday", "b", ROW + ROW.replace("0 ", "1 ", 1))
    put(tmp_path / "monday/classes.txt", "cup\nDining Table\n")
    put(tmp_path / "tuesday/classes.txt", "diningtable\nfork\n")
    put(tmp_path / "data.yaml", config)
    assert classes_by_stem(tmp_path) == {"a": ["cup", "Dining Table"], "b": ["Dining Table", "fork"]}


def test_each_export_in_a_folder_goes_by_its_own_config(tmp_path):
    for name in ("cup", "fork"):
        yolo(tmp_path / name / "train/images", tmp_path / name / "train/labels", [name])
        put(tmp_path / name / "data.yaml", f"train: ../train/images\nnames: [{name}]")
    assert classes_by_stem(tmp_path) == {"cup": ["cup"], "fork": ["fork"]}


def test_a_config_may_rename_the_classes_but_not_silently_renumber_them(tmp_path):
    yolo(tmp_path, tmp_path, "a")
    put(tmp_path / "classes.txt", "cup\nfork\n")
    assert classes_by_stem(put(tmp_path / "data.yaml", "train: .\nnames: [Tasse, Gabel]")) == {"a": ["Tasse"]}
    with pytest.raises(detection.InputError, match="numbers the classes differently from"):
        detection.read_dataset(put(tmp_path / "data.yaml", "train: .\nnames: [fork, cup]"))


def test_pose_rows_keep_their_box(tmp_path):
    yolo(tmp_path, tmp_path, "a", "0 .5 .5 .4 .4 .45 .45 .55 .45")
    assert boxes_of(put(tmp_path / "data.yaml", "train: .\nkpt_shape: [2, 2]\nnames: [cup]")) == [BOX]
    with pytest.raises(detection.InputError, match="the 6 values of `kpt_shape`"):
        detection.read_dataset(put(tmp_path / "data.yaml", "train: .\nkpt_shape: [2, 3]\nnames: [cup]"))


@pytest.mark.parametrize("keypoints", [" .4 .4 2", " .4 .4 2 .6 .6 2"])
def test_pose_rows_with_no_config_name_what_is_missing(tmp_path, keypoints):
    yolo(tmp_path, tmp_path, "a", ROW.strip() + keypoints)
    with pytest.raises(detection.InputError, match="need `kpt_shape`"):
        detection.read_dataset(tmp_path)


def test_labelme_shapes(tmp_path):
    image(tmp_path / "a.jpg")
    shapes = [
        {"label": "cup", "shape_type": "circle", "points": [[50, 40], [53, 44]]},
        {"label": "cup", "shape_type": "polygon", "points": [[10, 10], [20, 5], [15, 20]], "group_id": 1},
        {"label": "cup", "shape_type": "point", "points": [[90, 70]], "group_id": 1},
        {"label": "cup", "points": [[30, 10], [40, 10], [35, 30]], "group_id": 1},
    ]
    put(tmp_path / "a.json", labelme("a.jpg", *shapes))
    assert boxes_of(tmp_path) == [[45, 35, 55, 45], [10, 5, 40, 30]]
    assert noted(checked(tmp_path), "points") == ["a.json"]


def test_a_stated_size_that_differs_is_reported_and_refused_if_the_boxes_are_for_it(tmp_path):
    image(tmp_path / "a.jpg")
    put(tmp_path / "a.xml", voc_text(size=(200, 160)))
    assert boxes_of(tmp_path) == [BOX] and noted(checked(tmp_path), "another size") == ["a.jpg"]
    put(tmp_path / "a.xml", voc_text(size=(200, 160), box=[30, 24, 120, 56]))
    with pytest.raises(detection.InputError, match="for an image of 200x160, but this is 100x80"):
        detection.read_dataset(tmp_path)


@pytest.mark.parametrize("centre", [(0, 0.5), (1, 0.5), (0.5, 0), (0.5, 1), (1, 1)])
def test_a_box_half_outside_is_clipped_on_every_side_alike(tmp_path, centre):
    sides = [side / 100 for side in range(10, 50)]
    yolo(tmp_path, tmp_path, "a", "".join(f"0 {centre[0]} {centre[1]} {side} {side}\n" for side in sides))
    boxes = detection.read_dataset(tmp_path)[0].boxes
    inside = [1 if position == 0.5 else 0.5 for position in centre]
    for box, side in zip(boxes, sides, strict=True):
        assert box[2:] - box[:2] == pytest.approx([100 * side * inside[0], 80 * side * inside[1]])


def table(folder, delimiter, corners):
    image(folder / "a.jpg", (1300, 1100))
    rows = [["filename", "class", "xmin", "ymin", "xmax", "ymax"], ["a.jpg", "cup", *corners]]
    return put(folder / "set.csv", "\n".join(delimiter.join(f'"{cell}"' for cell in row) for row in rows))


@pytest.mark.parametrize(
    ("delimiter", "corners", "wanted"),
    [
        (",", ["1,100", "10", "1,225", "50"], [1100, 10, 1225, 50]),
        (",", ["1,100", "1,010", "1,225", "1,050"], [1100, 1010, 1225, 1050]),
        (";", ["1.101", "1.011", "1.225", "1.051"], [1101, 1011, 1225, 1051]),
        (",", ["1.100", "10", "1225", "50"], [1.1, 10, 1225, 50]),
        (",", ["1,125", "10.5", "1,225.5", "50"], [1125, 10.5, 1225.5, 50]),
        (",", ["1,125", "10,5", "1225", "50"], [1.125, 10.5, 1225, 50]),
        ("\t", ["1,100", "10", "1,225", "50"], [1100, 10, 1225, 50]),
        (";", ["1.100", "10", "1.225", "50"], [1100, 10, 1225, 50]),
        (";", ["1.125", "10,5", "1.225,5", "50"], [1125, 10.5, 1225.5, 50]),
        (";", ["1,100", "10,000", "122,500", "50,000"], [1.1, 10, 122.5, 50]),
        (";", ["1\xa0100", "10", "1'225", "50"], [1100, 10, 1225, 50]),
    ],
)
def test_thousands_and_decimals(tmp_path, delimiter, corners, wanted):
    assert boxes_of(table(tmp_path, delimiter, corners)) == [wanted]


def test_a_number_that_could_be_either_is_refused(tmp_path):
    with pytest.raises(detection.InputError, match="line 2: xmin is '1,125', whose mark may be"):
        detection.read_dataset(table(tmp_path, ";", ["1,125", "10", "1,225", "50"]))


def test_category_ids_are_each_splits_own(tmp_path):
    categories = {"train": [(1, "cup"), (2, "fork")], "val": [(0, "fork"), (7, "fork")]}
    for split, listed in categories.items():
        images(tmp_path / split, "a")
        put(tmp_path / split / "set.json", coco(["a.jpg"], [{"id": key, "name": name} for key, name in listed]))
    splits = read_splits(tmp_path)
    assert splits["train"].category_ids == [1, 2] and splits["val"].category_ids == [None, 7]
    assert splits["val"].label_of_category == {0: 1, 7: 1} and splits["val"][0].labels.tolist() == [1]


def test_a_root_category_is_a_class_only_if_it_has_boxes(tmp_path):
    root = {"id": 0, "name": "kitchen", "supercategory": "none"}
    cup = {"id": 1, "name": "cup", "supercategory": "kitchen"}
    image(tmp_path / "a.jpg")
    data = detection.read_dataset(put(tmp_path / "set.json", coco(["a.jpg"], [root, cup])))
    assert data.names == ["cup"] and data.label_of_category == {0: -1, 1: 0}
    assert detection.read_dataset(put(tmp_path / "set.json", coco(["a.jpg"], [cup, root]))).names == ["kitchen", "cup"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", ROW),
        ("set.json", '{"images": [], "categories": []}'),
        ("a.json", '{"shapes": []}'),
        ("set.csv", "filename,class,xmin,ymin,xmax,ymax\n"),
        ("data.yaml", "train: .\nnames: [cup]"),
    ],
)
def test_utf_16_is_named_as_the_cause(tmp_path, name, text, encoding):
    image(tmp_path / "a.jpg")
    put(tmp_path / name, text.encode(encoding))
    with pytest.raises(detection.InputError, match=f"{name}: .*UTF-16"):
        detection.read_dataset(tmp_path)


def test_xml_may_be_utf_16_and_otherwise_names_its_encoding(tmp_path):
    image(tmp_path / "a.jpg")
    put(tmp_path / "a.xml", voc_text("café").encode("utf-16"))
    assert classes_by_stem(tmp_path) == {"a": ["café"]}
    put(tmp_path / "a.xml", voc_text("café").encode("cp1252"))
    with pytest.raises(detection.InputError, match="not UTF-8"):
        detection.read_dataset(tmp_path)


ALIASES = "a0: &a0 [x, x, x]\n" + "".join(f"a{i}: &a{i} [{','.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 11))
ENTITIES = "".join(f'<!ENTITY e{i} "{f"&e{i - 1};" * 10}">' for i in range(1, 11))
PAST_A_LIMIT = {
    **{
        f"{key}.yaml": (f"{ALIASES}train: .\n{key}: *a10", "plain list")
        for key in ("names", "val", "path", "kpt_shape")
    },
    "long.yaml": (f"a: &a {'x' * 100_000}\ntrain: .\nnames: [{'*a,' * 9000}]", "over the limit"),
    "circle.yaml": ("train: .\nnames: &a [*a]", "not valid YAML"),
    "deep.yaml": ("names: " + "[" * 2000 + "]" * 2000, "nested too deeply"),
    "large.yaml": ("names: [" + "a," * 1_000_000 + "]", "over the limit"),
    "count.yaml": ("train: .\nnc: 200000000", "the limit is 10,000"),
    "deep.json": ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
    "digits.json": ("9" * 100_000, "thousands of digits"),
    "entities.xml": (f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><annotations>&e10;</annotations>', "XML entities"),
}
CAPPED_READING = """
import resource, sys
from detection.data.splits import read_dataset
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
for path in sys.argv[1:]:
    try:
        print(read_dataset(path))
    except ValueError as error:
        print(type(error).__name__, error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_files_past_a_limit_are_refused_under_caps_on_memory_and_time(tmp_path):
    yolo(tmp_path, tmp_path, "a")
    files = [put(tmp_path / name, text) for name, (text, _) in PAST_A_LIMIT.items()]
    done = subprocess.run([sys.executable, "-c", CAPPED_READING, *files], capture_output=True, text=True, check=True)
    for line, (name, (_, cause)) in zip(done.stdout.splitlines(), PAST_A_LIMIT.items(), strict=True):
        assert line.startswith("InputError") and name in line and cause in line


def test_an_ordinary_alias_works(tmp_path):
    yolo(tmp_path, tmp_path, "a")
    assert classes_by_stem(put(tmp_path / "d.yaml", "mine: &n [cup]\ntrain: .\nnames: *n")) == {"a": ["cup"]}


def test_a_class_typed_in_two_ways_is_one_class_but_letters_keep_their_case(tmp_path):
    for stem, name in zip("abcde", ["Tea_Cup", "tea cup", "tea cup", "A", "a"], strict=True):
        image(tmp_path / f"{stem}.jpg")
        put(tmp_path / f"{stem}.xml", voc_text(name))
    report = checked(tmp_path)
    assert (report["names"], report["class_counts"]["train"]) == (["A", "a", "tea cup"], [1, 1, 3])
    assert noted(report, "spelling") == ["'Tea_Cup' with 'tea cup'"]


@pytest.mark.parametrize("name", ["", None])
def test_a_class_with_no_name_is_refused(tmp_path, name):
    image(tmp_path / "a.jpg")
    put(tmp_path / "a.json", labelme("a.jpg", {"label": name, "points": [[0, 0], [9, 9]]}))
    with pytest.raises(detection.InputError, match="has no class name"):
        detection.read_dataset(tmp_path)
    with pytest.raises(detection.InputError, match="give each its own name"):
        detection.read_dataset(put(tmp_path / "set.json", coco(["a.jpg"], [{"id": 1, "name": name}])))
