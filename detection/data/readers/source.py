"""Reads a folder, a config or one label file into splits, and accounts for every file that is in none of them."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detection.data.findings import Findings
from detection.data.readers import EXPECTED
from detection.data.readers.config import CONFIG_SUFFIXES, Config, configs_in
from detection.data.readers.formats import FILE_READERS, LabelReader, take_into_inventory
from detection.data.readers.inventory import Folder, Inventory, beginning, folder_of, name_of, stem_of, suffix_of
from detection.data.readers.layout import UNSPLIT, below, data_folder, is_background_folder, is_inside, splits_named
from detection.data.readers.lists import LabelIndex, find_lists, label_folders_of_list, read_list
from detection.data.readers.pairing import CAMERA_ORIGINAL_SUFFIXES, label_folders_for
from detection.data.readers.records import ClassList, Record
from detection.errors import InputError, noting

SKIPPED_FOLDERS = ("runs", "venv")  # with `--data .`, our own predictions are not labels
IN_NO_SPLIT = "image(s) left out, being in none of the train, val and test splits"
IN_NO_LABEL_FILE = "image(s) left out, which no label file lists"
NO_LABELS_IN_FOLDER = (
    "image(s) left out, with no labels in their folder (call it `backgrounds` if they show no objects)"
)

Splits = dict[str, list[Record]]


@dataclass
class Source:
    splits: Splits  # some of train, val and test. Data that is not split is all train.
    findings: Findings
    configured_classes: ClassList | None = None
    is_one_file: bool = False  # of labels or of image names, which is one split of some larger data


def read_source(location: str | Path) -> Source:
    """Returns the records of each split of the data at `location`."""
    path = os.path.abspath(os.path.expanduser(location))  # not resolved: images lie beside a link, too
    suffix = suffix_of(path)
    inventory = Inventory()
    if not os.path.exists(path):
        raise InputError("there is no such file or folder", location)
    if os.path.isdir(path):
        return read_folder(path, inventory)
    if suffix in CONFIG_SUFFIXES:
        return read_config(Config.read(path), inventory)
    if suffix == ".txt":
        splits = read_named({"train": [path]}, folder_of(path), None, inventory)
        return Source(splits, inventory.findings, is_one_file=True)
    if suffix not in FILE_READERS:
        raise InputError(f"expected {EXPECTED}", location)
    records = FILE_READERS[suffix](path, inventory)
    take_into_inventory(records, inventory)
    inventory.account_for_the_rest(f"image(s) left out, which {name_of(path)} does not list")
    return Source(settled({"train": records}, inventory), inventory.findings, is_one_file=True)


def read_folder(root: str, inventory: Inventory) -> Source:
    """Returns the data in a folder: as its config describes it if it has one, and otherwise as its files lie."""
    inventory.add_tree(root, SKIPPED_FOLDERS)
    top = inventory.look_in(root)
    if "runs" in top.subfolders:
        inventory.findings.note("folder(s) passed over, being where results are written", top.subfolders["runs"])
    if config := config_with_splits(top):
        return read_config(config, inventory)
    add_parts_beside(top, inventory)

    lists = find_lists(root, inventory)
    entries: Splits = defaultdict(list)
    for file, split in lists.items():
        entries[split] += read_list(file, inventory)
    records = LabelReader(inventory, root, None, images_of(entries)).read()
    has_split_files = bool(records) and records[0].split is not None
    if has_split_files:
        entries.clear()
        for file in lists:
            inventory.findings.note("list(s) of images passed over, as the label files give the splits", file)

    splits = labelled_entries(entries, records, inventory)
    for split, members in split_by_folder(not_in(splits, records), records, root, inventory).items():
        has_list = split in entries or (split == UNSPLIT and not entries.keys().isdisjoint({"train", "trainval"}))
        if has_list:
            leave_out(members, inventory)
        else:
            splits[split] = members

    inventory.account_for_the_rest(IN_NO_LABEL_FILE if has_split_files else NO_LABELS_IN_FOLDER)
    if not records and not splits:
        inventory.findings.problems.append(nothing_found(root, inventory))
    return Source(settled(splits, inventory), inventory.findings)


def add_parts_beside(top: Folder, inventory: Inventory) -> None:
    """Takes in what belongs to a folder that is only part of a data set: labels/ for images/, and VOC's ImageSets."""
    for folder in list(inventory.folders.values()):
        if not has_labels_for(folder, folder):
            add_mirrored_labels(folder, inventory)
    image_sets = inventory.look_in(folder_of(top.path)).subfolder("ImageSets")
    if image_sets and (".xml" in top.by_suffix or name_of(top.path).lower() == "jpegimages"):
        inventory.add_tree(image_sets)


def not_in(splits: Splits, records: Sequence[Record]) -> list[Record]:
    """Returns the records that are in none of the splits."""
    placed = {id(record) for members in splits.values() for record in members}
    return [record for record in records if id(record) not in placed]


def config_with_splits(folder: Folder) -> Config | None:
    """Returns the folder's one config that names splits, if it has one."""
    configs = [config for config in configs_in(folder) if config.entries()]
    if len(configs) > 1:
        raise InputError(
            f"it holds both {name_of(configs[0].file)} and {name_of(configs[1].file)}: name one", folder.path
        )
    return configs[0] if configs else None


def read_config(config: Config, inventory: Inventory) -> Source:
    """Returns the data that a data.yaml or a .data file describes."""
    names = config.names()
    located = config.locate_entries()
    if not located:
        raise InputError("it has no `train`, `val` or `test` entry", config.file)
    places: dict[str, list[str]] = defaultdict(list)
    for split, found in located.items():
        for place in found:
            if not isinstance(place, InputError):
                places[split].append(place)
            elif split != "test":  # exporters list a test folder whether or not they made one
                inventory.findings.problems.append(place)
    splits = read_named(places, folder_of(config.file), config, inventory)
    return Source(splits, inventory.findings, ClassList(names, config.file) if names else None)


def read_named(places: dict[str, list[str]], root: str, config: Config | None, inventory: Inventory) -> Splits:
    """Returns the splits, given each one's folders of images and lists of images."""
    entries: Splits = defaultdict(list)
    for split, paths in places.items():
        for path in paths:
            with noting(inventory.findings.problems):
                entries[split] += entries_in(path, config.file if config else path, inventory)
    listed = images_of(entries)
    bases = config.bases() if config else [root]
    image_folders = [inventory.add(path) for path in dict.fromkeys(map(folder_of, listed))]
    for folder in image_folders:
        add_mirrored_labels(folder, inventory)
    # The rest of the data's own folder is taken in too, to be named if nothing uses it.
    for path in dict.fromkeys(data_folder(folder.path) for folder in image_folders):
        if any(is_inside(path, base) for base in bases):
            inventory.add_tree(path, SKIPPED_FOLDERS)
    find_lists(root, inventory)  # so that other lists are not taken for labels

    records = LabelReader(inventory, root, config, listed, has_named_splits=True).read()
    splits = labelled_entries(entries, records, inventory)
    leave_out(not_in(splits, records), inventory)
    inventory.account_for_the_rest(IN_NO_SPLIT)
    return settled(splits, inventory)


def entries_in(path: str, named_by: str, inventory: Inventory) -> list[Record]:
    """Returns a record with no labels yet for each image in a list, or in and below a folder."""
    if os.path.isdir(path):
        images = [image for folder in inventory.add_tree(path) for image in folder.images]
        if not images:
            inventory.findings.note(f"folder(s) with no images, though {name_of(named_by)} names them", path)
        return [Record(image, image=image) for image in images]
    if suffix_of(path) in FILE_READERS.keys() - {".csv"}:
        raise InputError(f"it names {path}, which is not a folder or a list of images: give that file itself", named_by)
    entries = read_list(path, inventory)
    for folder in label_folders_of_list(entries):
        inventory.add(folder)
    return entries


def images_of(entries: Splits) -> dict[str, None]:
    """Returns the images that the entries clearly name, as an ordered set."""
    found = (entry for members in entries.values() for entry in members if not entry.problems)
    return dict.fromkeys(entry.image for entry in found if entry.image)


def has_labels_for(labels: Folder, images: Folder) -> bool:
    """Returns whether one folder has a label file that is named after an image in the other."""
    files = (file for suffix in (".txt", ".xml", ".json") for file in labels.by_suffix.get(suffix, []))
    return any(images.images_called(stem_of(file)) for file in files)


def add_mirrored_labels(images: Folder, inventory: Inventory) -> None:
    """Takes the folder that mirrors a folder of images into the data, wherever it lies, if it has their labels."""
    for path in label_folders_for(inventory, images.path) if images.images else []:
        if has_labels_for(inventory.look_in(path), images) or path in inventory.unreadable:
            inventory.add(path)


def labelled_entries(entries: Splits, records: Sequence[Record], inventory: Inventory) -> Splits:
    """Returns each split's entries with their labels. An image that has no label file is a background image."""
    index = LabelIndex(records)
    backgrounds = BackgroundRule(records, inventory)
    splits: Splits = {}
    for split, members in entries.items():
        by_image: dict[str, Record] = {}
        for entry in members:
            record = index.record_for(entry)
            is_unlabelled_in_folder = record is entry and entry.line is None
            if is_unlabelled_in_folder and not backgrounds.admit(entry.file):
                continue
            key = record.image or f"{record.file}: {record.name}"
            if key in by_image and entry.line is not None:
                inventory.findings.note("repeated line(s) passed over", entry.file)
            by_image[key] = record
        splits[split] = list(by_image.values())
        take_into_inventory(splits[split], inventory)
    return splits


class BackgroundRule:
    """Tells an image with no objects from one that only seems to have none, because its labels went to another file."""

    def __init__(self, records: Sequence[Record], inventory: Inventory) -> None:
        self.inventory = inventory
        self.labelled = {record.image for record in records if record.image}
        self.labelled_suffixes = set(map(suffix_of, self.labelled))
        self.label_folders = defaultdict(set)  # for each folder of images
        for record in records:
            if record.image:
                self.label_folders[folder_of(record.image)].add(folder_of(record.file))
        self.unread_files = defaultdict(list)  # by stem
        for file in inventory.open_files(".json") + inventory.open_files(".xml"):
            self.unread_files[stem_of(file)].append(file)

    def has_unread_labels(self, image: str) -> bool:
        """Returns whether a file that no reader took is named after the image, and lies where its labels would."""
        places = {folder_of(image), *self.label_folders[folder_of(image)]}
        files = self.unread_files.get(stem_of(image), [])
        return any(folder_of(file) in places and beginning(file).strip() for file in files)

    def admit(self, image: str) -> bool:
        """Returns whether an image with no label file is a background image. If it is not, that is noted."""
        twins = self.inventory.look_in(folder_of(image)).images_with_stem(stem_of(image))
        suffix = suffix_of(image)
        if not self.labelled.isdisjoint(twins):
            self.inventory.pass_over(image, "image(s) left out, as the labels of that name are for another image")
        elif self.has_unread_labels(image):
            self.inventory.pass_over(image, "image(s) left out, as a file of that name may hold unread labels")
        elif suffix in CAMERA_ORIGINAL_SUFFIXES and suffix not in self.labelled_suffixes:
            reason = f"{suffix[1:].upper()} image(s) left out, having no labels: most labelling tools can't open them"
            self.inventory.pass_over(image, reason)
        else:
            return True
        return False


def split_by_folder(unlisted: Sequence[Record], records: Sequence[Record], root: str, inventory: Inventory) -> Splits:
    """Returns the records that no list names, and the background images, in the splits that their paths name."""

    def folders_of(record: Record) -> str:
        return below(folder_of(record.image or record.file), root) + below(folder_of(record.file), root)

    paths = [folders_of(record) for record in unlisted]
    named = splits_named({*paths, *(below(path, root) for path in inventory.image_folders)})
    splits: Splits = defaultdict(list)
    for record, path in zip(unlisted, paths, strict=True):
        splits[record.split or named[path]].append(record)

    # For each folder of images with a label file each: the folders of those labels, and the splits that they are in.
    label_folders = defaultdict(set)
    for record in records:
        if record.image and record.split is None:
            label_folders[folder_of(record.image)].add(folder_of(record.file))
    rule = BackgroundRule(records, inventory)
    for path, folder in inventory.image_folders.items():
        images = [image for image in folder.images if image not in inventory.accounted_for]
        if not images:
            continue
        split = named[below(path, root)]
        if path in label_folders:
            # Images outside the data's folder may have labels outside it too, unless theirs mirror them.
            if not is_inside(path, root) and label_folders[path].isdisjoint(label_folders_for(inventory, path)):
                continue
            own_splits = {named.get(below(path, root) + below(labels, root), UNSPLIT) for labels in label_folders[path]}
            split = own_splits.pop() if len(own_splits) == 1 else "train"
        elif not (records and is_background_folder(below(path, root))):
            continue
        elif split == UNSPLIT and "train" in splits:
            split = "train"
        backgrounds = list(filter(rule.admit, images))
        splits[split] += [Record(image, image=image) for image in backgrounds]
        inventory.use(backgrounds)
    return splits


def leave_out(records: Sequence[Record], inventory: Inventory) -> None:
    """Notes records that are in no split."""
    for record in records:
        if record.image or record.split is not None:
            inventory.findings.note(IN_NO_SPLIT, record.name)
        else:
            inventory.findings.note("label file(s) passed over, their image not being found", record.file)


def settled(splits: Splits, inventory: Inventory) -> Splits:
    """Returns only train, val and test, in that order, having placed trainval and what is in no split."""
    splits = {split: records for split, records in splits.items() if records}
    if "trainval" in splits:
        placed = {record.name for split in ("train", "val") for record in splits.get(split, [])}
        rest = [record for record in splits["trainval"] if record.name not in placed]
        splits["train"] = splits.get("train", []) + rest
    unsplit = splits.get(UNSPLIT, [])
    if splits.get("train") and splits.keys() & {"val", "test"}:
        leave_out(unsplit, inventory)
    else:  # so a folder called train, beside car and bus, is a class and not a split
        splits["train"] = splits.get("train", []) + unsplit
    return {split: splits[split] for split in ("train", "val", "test") if splits.get(split)}


def nothing_found(root: str, inventory: Inventory) -> InputError:
    """Returns the problem of a folder in which no labels were found, which says where they were looked for."""
    images = inventory.images()
    message = f"no labels or images were found: expected {EXPECTED}"
    if images:
        message = f"none of its {len(images)} images has a box: {where_labels_belong(images[0])}"
    passed_over = [line for line in inventory.findings.note_lines() if "passed over" in line]
    return InputError("; ".join([message, *passed_over]), root)


def where_labels_belong(image: str) -> str:
    """Returns a sentence that says where an image's labels were looked for."""
    return (
        f"the labels of {image} were looked for as {stem_of(image)}.txt, .xml or .json beside it, in a `labels` or "
        "`annotations` folder that mirrors its `images` folder, and in the rest of the data"
    )
