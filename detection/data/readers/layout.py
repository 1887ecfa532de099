"""What the names of folders and files say: which hold images or labels, and which split they belong to."""

import functools
import os
import re
from collections.abc import Iterable

IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img", "image", "pictures", "photos", "data")
LABEL_FOLDERS = ("labels", "annotations", "label", "annotation", "xmls", "xml", "anns", "ann")
BACKGROUND_FOLDER = re.compile(r"(backgrounds?|negatives?|neg|bg|empty|no[ _-]?objects?)([ _-]?images)?[ _-]?\d*")

UNSPLIT = "all"  # stands for the split of what is in none
SPLIT_OF_WORD = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "trainval": "trainval",
}
# These folders are the validation split only beside another split, because people also call other things so.
ALSO_VAL = ("eval", "evaluation", "dev")
# Words that may follow a split's name without changing what it means, as in train_images or test-dev.
PLAIN_WORDS = {*IMAGE_FOLDERS, *LABEL_FOLDERS, "set", "dataset", "split", "dev", "coco", "json", "csv", "txt"}


def words_of(name: str) -> list[str]:
    """Returns the words in a file or folder name, in lower case: "myTrain_val2017" has "my" and "trainval"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+", re.sub(r"train[ _+-]val", "trainval", spaced))


@functools.lru_cache(4096)
def split_named(path: str, anywhere: bool = False) -> str:
    """Returns the split that the last such part of a path names, or UNSPLIT.

    The split's word must end the name, as in pets_train but not train_station, unless it may be `anywhere`.
    """
    for name in reversed(path.split(os.sep)):
        if anywhere and name.lower() in ALSO_VAL:
            return "val"
        words = [word for word in words_of(name) if word not in PLAIN_WORDS]
        for word in reversed(words if anywhere else words[-1:]):
            if word in SPLIT_OF_WORD:
                return SPLIT_OF_WORD[word]
    return UNSPLIT


def splits_named(paths: Iterable[str]) -> dict[str, str]:
    """Returns the split of each path. train_day is a split if there is also a val_day, but test_tubes alone is not."""
    splits = {path: split_named(path, anywhere=True) for path in paths}
    if len(set(splits.values()) - {UNSPLIT}) > 1:
        return splits
    return {path: split_named(path) for path in splits}


def is_inside(path: str, folder: str) -> bool:
    """Returns whether an absolute path is that folder or lies below it."""
    return path == folder or path.startswith(os.path.join(folder, ""))


def below(path: str, root: str) -> str:
    """Returns the part of a path that is below `root`, or "" if it lies elsewhere."""
    return path[len(root) :] if is_inside(path, root) else ""


def data_folder(folder: str) -> str:
    """Returns the folder of the whole data set that this is a part of: `pets` for pets/images/train."""
    for _ in range(2):
        name = os.path.basename(folder).lower()
        if name in ("images", "jpegimages", "labels") or name.rstrip("0123456789") in SPLIT_OF_WORD:
            folder = os.path.dirname(folder)
    return folder


def is_background_folder(path: str) -> bool:
    """Returns whether a part of the path says that its images have no objects."""
    return any(BACKGROUND_FOLDER.fullmatch(name.lower()) for name in path.split(os.sep))


def written_parts(text: str) -> list[str]:
    """Returns the parts of a path that a file gives, perhaps from Windows. An absolute path's first part is "/"."""
    path = text.strip().strip('"').replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    return ["/", *parts] if path.startswith("/") else parts
