"""Text files that name an image on each line: Darknet's train.txt, and VOC's ImageSets."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from detection.data.ids import common_ending
from detection.data.readers.formats import choose_split_files
from detection.data.readers.inventory import Inventory, beginning, folder_of, has_label_rows, name_of, stem_of
from detection.data.readers.layout import SPLIT_OF_WORD, is_inside, written_parts
from detection.data.readers.pairing import pair_named_images
from detection.data.readers.records import Record
from detection.files import read_lines

# VOC's car_train.txt and the like don't match: they are for classification.
LIST_NAME = re.compile(rf"(autosplit_)?({'|'.join(SPLIT_OF_WORD)})(_?list|_?files)?(20\d\d)?\.txt", re.IGNORECASE)


def folder_listed(file: str) -> str:
    """Returns the folder whose images a list is about: the one that holds its ImageSets folder, or else its own."""
    own_folder = folder_of(file)
    for folder in (own_folder, folder_of(own_folder)):
        if name_of(folder).lower() == "imagesets":
            return folder_of(folder)
    return own_folder


def find_lists(root: str, inventory: Inventory) -> dict[str, str]:
    """Returns the split of each list of images in a folder."""
    lists = []
    for file in inventory.open_files(".txt"):
        if "imagesets" in file.lower() and folder_listed(file) != folder_of(file):
            inventory.use([file])  # the others there are for other tasks, or list everything
            if name_of(folder_of(file)).lower() not in ("main", "imagesets"):
                continue
        if LIST_NAME.fullmatch(name_of(file)) and beginning(file).strip() and not has_label_rows(file):
            lists.append(file)
    inventory.use(lists)
    # Lists beside an ImageSets folder were made from it, for Darknet.
    with_image_sets = {folder_listed(file) for file in lists if folder_listed(file) != folder_of(file)}
    return choose_split_files([file for file in lists if folder_of(file) not in with_image_sets], root, inventory)


def read_list(file: str, inventory: Inventory) -> list[Record]:
    """Returns a record for each line, with its image and no labels yet."""
    entries = [Record(file, name, line=line) for line, name in read_lines(file) if not name.startswith("#")]
    pair_named_images(entries, file, inventory)
    inventory.use([file])
    return entries


def label_folders_of_list(entries: Sequence[Record]) -> list[str]:
    """Returns folders beside a list that may hold its labels even when its images lie elsewhere, as in CVAT's."""
    names = {(entry.file, name) for entry in entries for name in ["labels", *written_parts(entry.image_name)[-2:-1]]}
    return [os.path.normpath(os.path.join(folder_of(file), name)) for file, name in sorted(names) if name != "/"]


class LabelIndex:
    """Finds the labels of an image that a list or a config names."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.by_image = {record.image: record for record in records if record.image}
        self.by_stem = defaultdict(list)
        for record in records:
            self.by_stem[stem_of(record.file)].append(record)

    def record_for(self, entry: Record) -> Record:
        """Returns the entry's labelled record. With none, the entry stands for a background or missing image."""
        if entry.image and not entry.problems:
            return self.by_image.get(entry.image, entry)
        # VOC's lists name label files as much as images, so these can be found when the image can't.
        *folders, name = written_parts(entry.image_name) or [""]
        candidates = self.by_stem.get(name) or self.by_stem.get(stem_of(name), [])
        listed_folder = folder_listed(entry.file)
        inside = [record for record in candidates if is_inside(record.file, listed_folder)]
        free = [record for record in inside if not record.image or listed_folder != folder_of(entry.file)]
        return max(free, key=lambda record: common_ending(folders, record.file.split(os.sep)[:-1]), default=entry)
