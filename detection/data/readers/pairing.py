"""The one way from labels to their images, for every format.

An image is looked for in three rings round its labels:
1. Close: the labels' own folder, and its mirror, such as images/train/day1 for labels/train/day1, at any depth.
2. Nearby: folders such as images/ or JPEGImages/ up to three levels above, and the split's own folder in those.
3. Anywhere else in the data, if only one image fits and it does not belong to another split.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from urllib.parse import unquote

from detection.data.ids import common_ending
from detection.data.images import HEIC_SUFFIXES, UNREAD_IMAGE_SUFFIXES
from detection.data.readers.inventory import (
    ANY_IMAGE_SUFFIXES,
    Folder,
    Inventory,
    folder_of,
    loosely,
    stem_of,
    suffix_of,
)
from detection.data.readers.layout import IMAGE_FOLDERS, LABEL_FOLDERS, UNSPLIT, split_named, written_parts
from detection.data.readers.records import Record
from detection.errors import InputError

LEVELS_ABOVE = 3
MOST_WRITTEN_FOLDERS = 32  # of a path in a label file, counted from its end
CAMERA_ORIGINAL_SUFFIXES = HEIC_SUFFIXES | UNREAD_IMAGE_SUFFIXES  # most labelling tools need a converted copy of these


def with_ancestors(folder: str, levels: int | None = None) -> list[str]:
    """Returns the folder and those above it, nearest first, up to so many levels above."""
    folders = [folder]
    while folders[-1] != os.path.dirname(folders[-1]) and (levels is None or len(folders) <= levels):
        folders.append(os.path.dirname(folders[-1]))
    return folders


def mirrors(inventory: Inventory, folder: str, own_words: Sequence[str], other_words: Sequence[str]) -> list[str]:
    """Returns the folders whose path is the same but for one word: a/images/train and a/labels/train."""
    own_word = re.compile(f"(?<![a-z])({'|'.join(own_words)})(?![a-z])")
    found = []
    for ancestor in with_ancestors(folder):
        name = os.path.basename(ancestor).lower()
        if own_word.search(name):
            parent = inventory.look_in(os.path.dirname(ancestor))
            twins = [parent.subfolder(own_word.sub(word, name, count=1)) for word in other_words]
            found += [twin + folder[len(ancestor) :] for twin in twins if twin]
    return found


def label_folders_for(inventory: Inventory, image_folder: str) -> list[str]:
    """Returns the mirrors in which the labels of a folder of images may be."""
    return mirrors(inventory, image_folder, IMAGE_FOLDERS, LABEL_FOLDERS)


class ImageFinder:
    """Finds the images of the labels in one folder.

    `subset` is the name of a label file that lists many images. They may be in a folder that is named after it.
    """

    def __init__(self, inventory: Inventory, label_folder: str, subset: str = "") -> None:
        self.inventory = inventory
        self.label_folder = label_folder
        self.split = split_named(os.path.join(*label_folder.split(os.sep)[-2:], subset))
        close = [label_folder, *mirrors(inventory, label_folder, LABEL_FOLDERS, IMAGE_FOLDERS)]
        self.close = [inventory.look_in(folder) for folder in close]
        self.image_trees: list[str] = []  # the nearest images/ and the like, which are searched to any depth
        nearby = []
        for ancestor in with_ancestors(label_folder, LEVELS_ABOVE):
            image_folders = list(filter(None, map(inventory.look_in(ancestor).subfolder, IMAGE_FOLDERS)))
            for folder in [*image_folders, ancestor]:
                nearby += self.subset_folders(folder, subset)
            nearby += image_folders
            self.image_trees = self.image_trees or image_folders
        self.places = list(dict.fromkeys([*close, *nearby, os.path.dirname(label_folder)]))
        self.places_for: dict[tuple[str, ...], list[str]] = {}
        self.best_folder_for: dict[tuple[str, ...], Folder] = {}

    def subset_folders(self, parent: str, subset: str) -> list[str]:
        """Returns the folders in `parent` that are named after the label file: val2017 for instances_val2017."""
        if not subset:
            return []
        folder = self.inventory.look_in(parent)
        names = [subset, subset.partition("_")[2], subset.rpartition("_")[2]]
        split = split_named(subset)
        if split != UNSPLIT:
            names += [name for name in folder.subfolders if split_named(name) == split]
        found = list(filter(None, map(folder.subfolder, names)))
        return found + list(filter(None, (self.inventory.look_in(path).subfolder("images") for path in found)))

    def find(self, name: str) -> list[str]:
        """Returns the images that a name or path in the labels may mean: none, one, or several that fit alike."""
        for spelling in dict.fromkeys([name, unquote(name)]):  # web tools write a space as %20
            *folders, file_name = written_parts(spelling)[-MOST_WRITTEN_FOLDERS:] or [""]
            for place in self.places_with(tuple(folders)):
                if images := self.inventory.look_in(place).images_called(file_name):
                    return images
            if images := self.find_anywhere(folders, file_name):
                return images
        return []

    def places_with(self, folders: tuple[str, ...]) -> list[str]:
        """Returns where to look for an image whose written path has those folders before its name.

        The whole path is tried first and then ever less of it, because it may come from another machine.
        """
        if folders not in self.places_for:
            endings = [folders[start:] for start in range(len(folders) + 1)]
            paths = [os.path.normpath(os.path.join(place, *ending)) for ending in endings for place in self.places]
            self.places_for[folders] = [path for path in dict.fromkeys(paths) if os.path.isdir(path)]
        return self.places_for[folders]

    def find_anywhere(self, folders: list[str], file_name: str) -> list[str]:
        """Returns the images of that name, in the data or below the nearest images folder, whose path is most alike."""
        # Video frames repeat their names in every folder, so the folder that won by its path is tried first.
        known = self.best_folder_for.get(tuple(folders))
        if known and (images := known.images_called(file_name)):
            return images
        stem = stem_of(file_name) if suffix_of(file_name) in ANY_IMAGE_SUFFIXES else file_name
        wanted = folders or self.label_folder.split(os.sep)
        likeness = {}
        for folder in self.inventory.folders_with_image(stem, self.image_trees):
            if not self.is_of_another_split(folder.path):
                likeness[folder] = common_ending(wanted, folder.path.split(os.sep))
        most_alike = max(likeness.values(), default=0)
        best = [folder for folder, count in likeness.items() if count == most_alike]
        if len(best) == 1 and most_alike > 0:
            self.best_folder_for[tuple(folders)] = best[0]
        return [image for folder in best for image in folder.images_called(file_name)]

    def is_of_another_split(self, folder: str) -> bool:
        """Returns whether the folder is named for one of train, val and test, and these labels for another."""
        splits = {self.split, split_named(os.sep.join(folder.split(os.sep)[-2:]))}
        return len(splits - {UNSPLIT, "trainval"}) > 1

    def find_close(self, stem: str) -> list[str]:
        """Returns the images close to a label file with that stem. Both a.txt and a.jpg.txt go with a.jpg."""
        for folder in self.close:
            if images := folder.images_with_stem(stem) or folder.images_called(stem):
                return images
        return []


def choose_image(record: Record, images: list[str], listed: Collection[str] = ()) -> None:
    """Gives the record its image. Of several, it takes the one that the labels or a list name, and never guesses."""
    if len(images) > 1:
        stated = loosely("".join(written_parts(record.image_name)[-1:]))
        images = [image for image in images if loosely(os.path.basename(image)) == stated] or images
        images = [image for image in images if image in listed] or images
        images = [image for image in images if suffix_of(image) not in CAMERA_ORIGINAL_SUFFIXES] or images
    if len(images) > 1:
        message = f"its labels fit both '{images[0]}' and '{images[1]}': rename or remove one"
        record.problems.append(InputError(message, record.file, record.line))
    record.image = images[0] if images else None


def pair_named_images(records: Sequence[Record], file: str, inventory: Inventory) -> None:
    """Gives each record the image that it names. All are from one `file`: a COCO file, a table or a list."""
    finder = ImageFinder(inventory, folder_of(file), stem_of(file))
    by_image = defaultdict(list)
    for record in records:
        choose_image(record, finder.find(record.image_name))
        if record.image:
            by_image[record.image].append(record)
    for image, rivals in by_image.items():
        if len(rivals) > 1:
            settle_rival_names(image, rivals)


def settle_rival_names(image: str, rivals: list[Record]) -> None:
    """Leaves an image to the record whose name fits it best: a missing cam2/a.jpg must not be taken for cam1/a.jpg."""
    paths = [written_parts(record.image_name) for record in rivals]
    likeness = [common_ending(path, image.split(os.sep)) for path in paths]
    best = likeness.index(max(likeness))
    winner = rivals[best]
    for record, path, count in zip(rivals, paths, likeness, strict=True):
        if count < likeness[best] and count < len(path):
            record.image = None
        elif record.image_name != winner.image_name and record.labels:
            message = f"'{winner.image_name}' and '{record.image_name}' are the same image: spell its name one way"
            record.problems.append(InputError(message, record.file, record.line))


def pair_label_files(records: Sequence[Record], inventory: Inventory, listed: Collection[str]) -> None:
    """Gives each record, which is one label file, the image that has the same stem or else the one that it names."""
    finders = {folder: ImageFinder(inventory, folder) for folder in {folder_of(record.file) for record in records}}
    for record in records:
        choose_image(record, finders[folder_of(record.file)].find_close(stem_of(record.file)), listed)

    # A label file with no image close by must not take one from a folder that has labels of its own.
    taken_folders = {folder_of(record.image) for record in records if record.image}
    for record in records:
        if not record.image:
            stem = stem_of(record.file)
            written = written_parts(record.image_name)
            name = record.image_name if written and stem_of(written[-1]) == stem else stem
            images = finders[folder_of(record.file)].find(name)
            choose_image(record, [image for image in images if folder_of(image) not in taken_folders], listed)

    # Files get renamed in pairs, which leaves the name inside stale. So it comes last, and only for a free image.
    taken = {record.image for record in records}
    for record in records:
        if not record.image and record.image_name:
            images = finders[folder_of(record.file)].find(record.image_name)
            choose_image(record, [image for image in images if image not in taken], listed)


def one_record_for_each_image(records: Sequence[Record], inventory: Inventory) -> list[Record]:
    """Returns the records without second label files for an image. One in a `labels` folder wins."""
    by_image = defaultdict(list)
    for record in records:
        by_image[record.image or record.file].append(record)
    kept = []
    for rivals in by_image.values():
        if len(rivals) > 1:
            best = [record for record in rivals if "labels" in record.file.lower().split(os.sep)] or rivals
            for record in rivals:
                if record is not best[0]:
                    inventory.pass_over(record.file, "label file(s) passed over, their image having another")
            if any(record.labels != best[0].labels for record in best):
                message = f"'{best[1].file}' has other labels for the same image: keep one"
                best[0].problems.append(InputError(message, best[0].file))
            rivals = best
        kept.append(rivals[0])
    return kept
