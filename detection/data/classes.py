"""Images that each have one class, for training a backbone as a classifier."""

from pathlib import Path

from detection.data.custom import make_dataset
from detection.data.dataset import Dataset
from detection.data.images import IMAGE_SUFFIXES, image_size
from detection.errors import InputError
from detection.files import walk, with_suffix


def read_class_folders(folder: str | Path) -> Dataset:
    """Returns the images of a folder that has a subfolder for each class. Each image's one box is all of it."""
    files = [file for file in with_suffix(walk(Path(folder)), *IMAGE_SUFFIXES) if file.parent != Path(folder)]
    classes = [file.relative_to(folder).parts[0] for file in files]
    if len(set(classes)) < 2 or len(files) < 5:
        raise InputError("expected two or more folders, one for each class, with five or more images in all", folder)
    boxes = [[(0, 0, *image_size(file))] for file in files]
    return make_dataset(files, boxes, [[name] for name in classes])
