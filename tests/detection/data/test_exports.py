"""Each labelling tool's export, laid out as the tool writes it. All have a and b to train on, and most have c too."""

import pytest
from data_files import BOX, ROW, checked, coco, image, images, labelme, put, voc, voc_text, yolo

from detection.data.splits import read_splits

SPLITS = {"train": "ab", "valid": "c"}
CSV_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
ROBOFLOW_CATEGORIES = [
    {"id": 0, "name": "kitchen", "supercategory": "none"},
    {"id": 1, "name": "cup", "supercategory": "kitchen"},
]


def jpgs(stems):
    return [f"{stem}.jpg" for stem in stems]


def roboflow_readmes(root):
    put(root / "README.roboflow.txt", "kitchen - v1 2024-01-01\n")
    put(root / "README.dataset.txt", "# kitchen\n")
    return root


def roboflow_yolo(root):
    for split, stems in SPLITS.items():
        yolo(root / split / "images", root / split / "labels", stems)
    text = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 1\nnames: ['cup']\n"
    put(root / "data.yaml", text + "roboflow:\n  version: 1\n")
    return roboflow_readmes(root)


def roboflow_yolo_beside_another_export(root):
    for split in ("train", "valid", "test"):
        yolo(root.parent / split / "images", root.parent / split / "labels", "xy")
    return roboflow_yolo(root) / "data.yaml"


def roboflow_yolo_one_folder_down(root):
    roboflow_yolo(root / "kitchen.v1i.yolov8")
    return root


def roboflow_darknet(root):
    for split, stems in SPLITS.items():
        yolo(root / split, root / split, stems)
        put(root / split / "_darknet.labels", "cup")
    return roboflow_readmes(root)


def roboflow_coco(root):
    for split, stems in SPLITS.items():
        images(root / split, stems)
        put(root / split / "_annotations.coco.json", coco(jpgs(stems), ROBOFLOW_CATEGORIES))
    return roboflow_readmes(root)


def roboflow_csv(root):
    for split, stems in SPLITS.items():
        images(root / split, stems)
        rows = "".join(f"{stem}.jpg,100,80,cup,30,24,70,56\n" for stem in stems)
        put(root / split / "_annotations.csv", CSV_HEADER + rows)
    return roboflow_readmes(root)


def roboflow_retinanet(root):
    for split, stems in SPLITS.items():
        images(root / split, stems)
        put(root / split / "_annotations.csv", "".join(f"{stem}.jpg,30,24,70,56,cup\n" for stem in stems))
    return root


def cvat_yolo(root):
    for split, stems in SPLITS.items():
        yolo(root / f"obj_{split}_data", root / f"obj_{split}_data", stems)
        put(root / f"{split}.txt", "".join(f"data/obj_{split}_data/{stem}.jpg\n" for stem in stems))
    put(root / "obj.names", "cup\n")
    put(root / "obj.data", "classes = 1\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n")
    return root


def cvat_ultralytics(root):
    for split, stems in [("Train", "ab"), ("Validation", "c")]:
        yolo(root / "images" / split, root / "labels" / split, stems)
        put(root / f"{split}.txt", "".join(f"data/images/{split}/{stem}.jpg\n" for stem in stems))
    put(root / "data.yaml", "Train: Train.txt\nValidation: Validation.txt\nnames:\n  0: cup\npath: .\n")
    return root


def cvat_coco(root):
    for split, stems in [("Train", "ab"), ("Validation", "c")]:
        images(root / "images" / split / "day1", stems)
        put(root / f"annotations/instances_{split}.json", coco([f"day1/{stem}.jpg" for stem in stems]))
    return root


def cvat_voc(root):
    for split, stems in [("Train", "ab"), ("Validation", "c")]:
        voc(root / "JPEGImages/day1", root / "Annotations/day1", stems)
        for task in ("Main", "Layout", "Action", "Segmentation"):
            put(root / f"ImageSets/{task}/{split}.txt", "".join(f"day1/{stem}\n" for stem in stems))
    put(root / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncup:1,2,3::\n")
    return root


def cvat_xml(root):
    images(root / "images", "ab")
    shapes = {
        "a": '<box label="cup" xtl="34" ytl="20" xbr="66" ybr="60" rotation="90"/>',
        "b": '<polygon label="cup" points="30,40;50,24;70,40;50,56"/>',
    }
    listed = "".join(f'<image name="{stem}.jpg" width="100" height="80">{shapes[stem]}</image>' for stem in "ab")
    meta = "<meta><task><labels><label><name>cup</name></label></labels></task></meta>"
    put(root / "annotations.xml", f'<?xml version="1.0"?>\n<annotations>{meta}{listed}</annotations>')
    return root


def label_studio_yolo(root):
    yolo(root / "images", root / "labels", "ab")
    put(root / "classes.txt", "cup\n")
    put(root / "notes.json", {"categories": [{"id": 0, "name": "cup"}], "info": {"contributor": "Label Studio"}})
    return root


def label_studio_coco(root):
    images(root / "images/my day", "ab")
    names = ["/data/local-files/?d=my%20day/a.jpg", "..\\..\\label-studio\\media\\upload\\1\\b.jpg"]
    put(root / "result.json", coco(names, [{"id": 0, "name": "cup"}]))
    return root


def labelme_beside(root):
    for split, stems in SPLITS.items():
        images(root / split, stems)
        for stem in stems:
            put(root / split / f"{stem}.json", labelme(f"{stem}.jpg"))
    return root


def labelme_in_another_folder(root):
    images(root / "shots", "ab")
    for stem in "ab":
        put(root / "out" / f"{stem}.json", labelme(f"..\\shots\\{stem}.jpg"))
    return root / "out"


def labelimg_yolo_in_a_save_folder(root):
    for split, stems in SPLITS.items():
        yolo(root / f"{split}_images", root / f"{split}_labels", stems)
    put(root / "train_labels/classes.txt", "cup\n")
    return root


def labelimg_voc_in_a_save_folder(root):
    voc(root / "phone 2024", root / "saved", "ab")
    return root


def labelimg_voc_with_renamed_labels(root):
    images(root, "ab")
    put(root / "1.xml", voc_text(filename="a.jpg"))
    put(root / "2.xml", voc_text(filename="C:\\shots\\b.jpg"))
    return root


def labelimg_switched_format_halfway(root):
    voc(root, root, "a")
    yolo(root, root, "b")
    put(root / "classes.txt", "cup\n")
    return root


def ultralytics_deep(root):
    yolo(root / "images/train", root / "labels/train", "a")
    yolo(root / "images/train/1/2/3/4/5", root / "labels/train/1/2/3/4/5", "b")
    yolo(root / "images/val", root / "labels/val", "c")
    put(root / "labels/train.cache", b"\x93NUMPY")
    put(root / "classes.txt", "cup\n")
    return root


def ultralytics_config_elsewhere(root):
    ultralytics_deep(root / "datasets/cups")
    text = "path: ../datasets/cups\ntrain: [images/train]\nvalidation: images/val\ntest:\nnames: [cup]\n"
    return put(root / "configs/cups.yaml", text)


def ultralytics_autosplit(root):
    yolo(root / "images", root / "labels", "abc")
    put(root / "autosplit_train.txt", "./images/a.jpg\n./images/b.jpg\n")
    put(root / "autosplit_val.txt", "./images/c.jpg\n")
    put(root / "data.yaml", "names: [cup]\n")
    return root


def ultralytics_pose(root):
    for split, stems in SPLITS.items():
        yolo(root / "images" / split, root / "labels" / split, stems, ROW.strip() + " .4 .4 2 .6 .45 1\n")
    return put(root / "pose.yaml", "train: images/train\nval: images/valid\nkpt_shape: [2, 3]\nnames: [cup]\n")


def split_images_with_labels_in_one_folder(root):
    for split, stems in SPLITS.items():
        yolo(root / "images" / split, root / "labels", stems)
    return put(root / "data.yaml", "train: images/train\nval: images/valid\nnames: [cup]\n")


def split_labels_with_images_in_one_folder(root):
    for split, stems in SPLITS.items():
        voc(root / "images", root / "annotations" / split, stems)
    return root


def darknet_with_paths_from_another_machine(root):
    yolo(root / "data/obj", root / "data/obj", "abc")
    put(root / "data/train.txt", "/content/darknet/data/obj/a.jpg\n/content/darknet/data/obj/b.jpg\n")
    put(root / "data/test.txt", "/content/darknet/data/obj/c.jpg\n")
    put(root / "data/obj.names", "cup\n")
    return put(root / "cfg/obj.data", "classes=1\ntrain=data/train.txt\nvalid=data/test.txt\nnames=data/obj.names\n")


def darknet_among_other_sets_names(root):
    config = darknet_with_paths_from_another_machine(root)
    put(root / "data/coco.names", "person\n")
    put(root / "data/obj/classes.txt", "杯子\n".encode("gbk"))
    return config.rename(root / "data/obj.data")


def labels_in_a_tree_of_another_name(root):
    for clip, stems in [("clip1", "a"), ("clip2", "b")]:
        yolo(root / "frames" / clip, root / "gt" / clip, stems)
    put(root / "classes.txt", "cup\n")
    put(root / "compose.yaml", "namespace: a\n---\nnamespace: b\n")
    return root


def voc_devkit(root):
    for year, lists in [("VOC2007", {"train": "a", "val": "c", "trainval": "ac"}), ("VOC2012", {"trainval": "b"})]:
        voc(root / year / "JPEGImages", root / year / "Annotations", lists["trainval"])
        put(root / year / "ImageSets/Main/cup_train.txt", "a  1\n")
        for split, stems in lists.items():
            put(root / year / f"ImageSets/Main/{split}.txt", "\n".join(stems))
    return root


def voc_annotations_folder(root):
    voc(root / "JPEGImages", root / "Annotations", "abc")
    put(root / "ImageSets/Main/train.txt", "a\nb\n")
    put(root / "ImageSets/Main/val.txt", "c\n")
    return root / "Annotations"


def coco_2017(root):
    for split, stems in [("train2017", "ab"), ("val2017", "c")]:
        images(root / "images" / split, stems)
        put(root / f"annotations/instances_{split}.json", coco(jpgs(stems)))
    return root


def coco_in_batches(root):
    for number, stem in enumerate("ab"):
        images(root / "images", stem)
        put(root / f"batch{number}.json", coco(jpgs(stem)))
    return root


def one_batch_in_each_format(root):
    voc(root / "monday", root / "monday", "a")
    image(root / "tuesday/b.jpg")
    put(root / "tuesday/labels.json", coco(["b.jpg"]))
    return root


WITH_VAL = [
    *[roboflow_yolo, roboflow_yolo_beside_another_export, roboflow_yolo_one_folder_down, roboflow_darknet],
    *[roboflow_coco, roboflow_csv, roboflow_retinanet, cvat_yolo, cvat_ultralytics, cvat_coco, cvat_voc],
    *[labelme_beside, labelimg_yolo_in_a_save_folder, ultralytics_deep, ultralytics_config_elsewhere],
    *[ultralytics_autosplit, ultralytics_pose, split_images_with_labels_in_one_folder],
    *[split_labels_with_images_in_one_folder, darknet_with_paths_from_another_machine, voc_devkit, coco_2017],
    *[voc_annotations_folder, darknet_among_other_sets_names],
]
WITHOUT_VAL = [
    *[cvat_xml, label_studio_yolo, label_studio_coco, labelme_in_another_folder, labelimg_voc_in_a_save_folder],
    *[labelimg_voc_with_renamed_labels, labelimg_switched_format_halfway, coco_in_batches, one_batch_in_each_format],
    labels_in_a_tree_of_another_name,
]


@pytest.mark.parametrize("export", WITH_VAL + WITHOUT_VAL)
def test_an_export_is_read_whole_with_nothing_to_remark_on(tmp_path, export):
    path = export(tmp_path / "downloads/export")
    report = checked(path)
    assert (report["names"], report["problems"], report["noted_files"]) == (["cup"], [], {})
    splits = read_splits(path)
    stems = {split: "".join(sorted(sample.path.stem for sample in data)) for split, data in splits.items()}
    assert stems == ({"train": "ab", "val": "c"} if export in WITH_VAL else {"train": "ab"})
    for data in splits.values():
        assert len({sample.id for sample in data}) == len(data)
        for sample in data:
            assert sample.boxes.round(6).tolist() == [BOX]
