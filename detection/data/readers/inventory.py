"""The one list of a data set's files. Each image and label file in it ends up used, or named with a reason.

Paths here are absolute and are plain strings, because a Path for each of a million files would take most of the time.
"""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from detection.data.findings import Findings
from detection.data.images import IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES
from detection.errors import InputError, noting
from detection.files import Listing, list_folder, read_bytes, walk_folders

ANY_IMAGE_SUFFIXES = IMAGE_SUFFIXES | UNREAD_IMAGE_SUFFIXES
LABEL_SUFFIXES = {".txt", ".xml", ".json", ".csv"}
# Files that exporters put beside the labels, and that hold none.
COMPANION_FILE = re.compile(r"(readme(\.\w+)?|(?-i:LICENSE)|requirements|labelmap)\.txt|notes\.json", re.IGNORECASE)
ROW_START = re.compile(rb"^\W*-?\d[\d.]*([ \t,]+-?[\d.][\d.e+-]*){4}", re.MULTILINE)


def name_of(path: str) -> str:
    """Returns the last part of a path."""
    return path.rpartition(os.sep)[2]


def stem_of(path: str) -> str:
    """Returns the file's name without its last suffix."""
    name = name_of(path)
    return name.rpartition(".")[0] or name


def suffix_of(path: str) -> str:
    """Returns the file's last suffix in lower case, with its dot, or ""."""
    _, dot, suffix = name_of(path).rpartition(".")
    return f".{suffix.lower()}" if dot else ""


def folder_of(path: str) -> str:
    """Returns the folder that holds a file or folder."""
    return path.rpartition(os.sep)[0] or os.sep


def loosely(name: str) -> str:
    """Returns the form in which file names are compared when no exact match is found.

    Labels from Windows may differ from a file's name in case, and those from a Mac in how accents are coded.
    """
    return unicodedata.normalize("NFC", name).lower()


class Folder:
    """One folder's listing, indexed so that each look-up takes constant time."""

    def __init__(self, listing: Listing) -> None:
        self.path = listing.path
        prefix = os.path.join(listing.path, "")
        self.files = {name: prefix + name for name in listing.files}
        self.subfolders = {name: prefix + name for name in listing.subfolders}

    @functools.cached_property
    def by_suffix(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for name, path in self.files.items():
            files[suffix_of(name)].append(path)
        return files

    @functools.cached_property
    def images(self) -> list[str]:
        return sorted(path for suffix in ANY_IMAGE_SUFFIXES for path in self.by_suffix.get(suffix, []))

    @functools.cached_property
    def images_by_stem(self) -> dict[str, list[str]]:
        images = defaultdict(list)
        for path in self.images:
            images[loosely(stem_of(path))].append(path)
        return images

    @functools.cached_property
    def loose_files(self) -> dict[str, str]:
        return {loosely(name): path for name, path in self.files.items()}

    @functools.cached_property
    def loose_subfolders(self) -> dict[str, str]:
        return {loosely(name): path for name, path in self.subfolders.items()}

    def file(self, name: str) -> str | None:
        """Returns the path of the file with that name, or None."""
        return self.files.get(name) or self.loose_files.get(loosely(name))

    def subfolder(self, name: str) -> str | None:
        """Returns the path of the folder with that name, or None."""
        return self.subfolders.get(name) or self.loose_subfolders.get(loosely(name))

    def images_with_stem(self, stem: str) -> list[str]:
        """Returns the images with that stem. If some have it to the letter, it returns only those."""
        images = self.images_by_stem.get(loosely(stem), [])
        if len(images) < 2:
            return images
        return [image for image in images if stem_of(image) == stem] or images

    def images_called(self, name: str) -> list[str]:
        """Returns the images that `name` may mean: a whole file name, a stem, or a name with another image suffix."""
        has_image_suffix = suffix_of(name) in ANY_IMAGE_SUFFIXES
        if has_image_suffix and (image := self.file(name)):
            return [image]
        return self.images_with_stem(name) or (self.images_with_stem(stem_of(name)) if has_image_suffix else [])


class Inventory:
    """The folders that belong to the data, and which of their files have been accounted for."""

    def __init__(self) -> None:
        self.findings = Findings()
        self.folders: dict[str, Folder] = {}  # those of the data
        self.image_folders: dict[str, Folder] = {}  # those, and others in which its images were found
        self.listed: dict[str, Folder] = {}  # those, and others that were only searched
        self.unreadable: dict[str, InputError] = {}
        self.accounted_for: set[str] = set()
        # An index of images by stem, which is built only if some image is not where it is expected.
        self.indexed_count = 0
        self.searched_trees: set[str] = set()
        self.searched_folders: set[str] = set()
        self.folders_by_stem: dict[str, list[Folder]] = defaultdict(list)

    def look_in(self, path: str) -> Folder:
        """Returns a folder's listing, without taking it to be part of the data. Each folder is listed once."""
        if path not in self.listed:
            try:
                listing = list_folder(path)
            except InputError as problem:
                self.unreadable[path] = problem
                listing = Listing(path, [], [])
            self.listed[path] = Folder(listing)
        return self.listed[path]

    def add(self, path: str) -> Folder:
        """Takes one folder into the data, and returns its listing."""
        if path not in self.folders:
            self.folders[path] = self.add_images(path)
            if path in self.unreadable:
                self.findings.problems.append(self.unreadable[path])
        return self.folders[path]

    def add_images(self, path: str) -> Folder:
        """Takes a folder's images into the data, but not its other files, and returns its listing."""
        return self.image_folders.setdefault(path, self.look_in(path))

    def add_tree(self, root: str, skip: Sequence[str] = ()) -> list[Folder]:
        """Takes a folder and all below it into the data, and returns their listings."""
        unreadable: list[InputError] = []
        folders = []
        for listing in walk_folders(root, unreadable, skip):
            self.listed.setdefault(listing.path, Folder(listing))
            folders.append(self.add(listing.path))
        for problem in unreadable:
            self.add(str(problem.file))
        return folders

    def folders_with_image(self, stem: str, other_trees: Sequence[str]) -> list[Folder]:
        """Returns the folders that have an image with that stem, of the data's own and those below `other_trees`."""
        new_folders = []
        if self.indexed_count < len(self.folders):
            self.indexed_count = len(self.folders)
            new_folders += list(self.folders)
        for tree in set(other_trees) - self.searched_trees:
            self.searched_trees.add(tree)
            new_folders += [listing.path for listing in walk_folders(tree, [])]
        for path in sorted(set(new_folders) - self.searched_folders):
            self.searched_folders.add(path)
            for image_stem in self.look_in(path).images_by_stem:
                self.folders_by_stem[image_stem].append(self.look_in(path))
        return self.folders_by_stem.get(loosely(stem), [])

    def images(self) -> list[str]:
        """Returns every image of the data."""
        return [image for folder in self.image_folders.values() for image in folder.images]

    def open_files(self, suffix: str) -> list[str]:
        """Returns the files with that suffix that may hold labels and are not yet accounted for."""
        files = (file for folder in self.folders.values() for file in folder.by_suffix.get(suffix, []))
        return [file for file in files if file not in self.accounted_for and not is_companion(file)]

    def use(self, files: Iterable[str | None]) -> None:
        self.accounted_for.update(filter(None, files))

    def pass_over(self, file: str, reason: str) -> None:
        """Notes why a file is not used, unless it already has been used or noted."""
        if file not in self.accounted_for:
            self.accounted_for.add(file)
            self.findings.note(reason, file)

    def account_for_the_rest(self, reason_for_images: str) -> None:
        """Notes every image and possible label file that nothing has used or noted."""
        for image in self.images():
            self.pass_over(image, reason_for_images)
        for suffix in sorted(LABEL_SUFFIXES):
            for file in self.open_files(suffix):
                with noting(self.findings.problems):  # what can't be opened may well be labels
                    cause = "in no label format that minidl reads" if read_bytes(file, 1) else "empty"
                    self.pass_over(file, f"{suffix} file(s) passed over, being {cause}")


def beginning(file: str, count: int = 4096) -> bytes:
    """Returns the start of a file in lower case, to tell its format by. It is empty if the file can't be read.

    Zero bytes are taken out, so that a UTF-16 file reaches its reader, which names the encoding as the fault.
    """
    with noting([]):
        return read_bytes(file, count).replace(b"\0", b"").lower()
    return b""


def has_label_rows(file: str) -> bool:
    """Returns whether a text file has a line of five or more numbers, which a README or a list of images does not."""
    return ROW_START.search(beginning(file)) is not None


def is_companion(file: str) -> bool:
    """Returns whether a file is a README or the like. The labels of LICENSE.jpg or notes.jpg are not."""
    if not COMPANION_FILE.fullmatch(name_of(file)):
        return False
    has_labelme_shapes = b'"shapes"' in beginning(file)
    return not (has_label_rows(file) or has_labelme_shapes)
