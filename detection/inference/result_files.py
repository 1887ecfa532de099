"""The files that `minidl predict` writes: their names, and detections as JSON, YOLO labels and COCO results."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detection.boxes import Detections, Size, to_centres
from detection.console import say
from detection.data.dataset import Dataset
from detection.data.ids import ImageId, ImageIndex, image_ids
from detection.data.names import listed, match_names, numbered_names
from detection.errors import InputError

Json = dict[str, Any]


class OutputNames:
    """Hands out file names in a folder, never one that exists or that it has handed out before.

    A file is `pattern.format(stem)`, as in "labels/{}.txt". All the files of one source have the same stem.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.taken: set[str] = set()  # without case, which some file systems ignore

    def file(self, stem: str, pattern: str) -> Path:
        """Returns the file's path, and makes its folder."""
        path = self.folder / pattern.format(stem)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def claim(self, stem: str, patterns: Sequence[str]) -> bool:
        """Takes the stem's files if all are free, and returns whether they were."""
        names = [pattern.format(stem) for pattern in patterns]
        if any(name.casefold() in self.taken or os.path.lexists(self.folder / name) for name in names):
            return False
        self.taken.update(name.casefold() for name in names)
        return True

    def claim_all(self, wanted: Sequence[tuple[str, Sequence[str]]]) -> list[str]:
        """Returns a stem for each wanted (stem, patterns): its own if that is free, or else that with a number.

        Numbers are given last, so a second "a" can't take "a-2" from a source that is really called so.
        """
        has_own = [self.claim(stem, patterns) for stem, patterns in wanted]
        numbers: dict[str, itertools.count[int]] = defaultdict(lambda: itertools.count(2))
        stems = []
        for (stem, patterns), is_own in zip(wanted, has_own, strict=True):
            numbered = (f"{stem}-{number}" for number in numbers[stem])
            stems.append(stem if is_own else next(name for name in numbered if self.claim(name, patterns)))
        return stems

    def new_file(self, name: str) -> Path:
        """Returns a path for a file that stands alone."""
        stem, suffix = os.path.splitext(name)
        pattern = "{}" + suffix
        (stem,) = self.claim_all([(stem, [pattern])])
        return self.file(stem, pattern)


def as_json(found: Detections) -> list[Json]:
    """Returns the detections as predictions.json lists them."""
    return [
        {"label": label, "name": found.names[label], "score": round(score, 6), "box": [round(v, 3) for v in box]}
        for label, score, box in zip(found.labels.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
    ]


def as_yolo_labels(found: Detections, size: Size) -> str:
    """Returns the text of a YOLO label file: a label and a box in centre form, as fractions of the image's sides."""
    width, height = size
    rows = zip(found.labels, to_centres(found.boxes) / [width, height, width, height], strict=True)
    return "".join(f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for label, (x, y, w, h) in rows)


class CocoImage(NamedTuple):
    split: str
    id: ImageId


class CocoResults:
    """Collects COCO results. With `splits`, an image and its classes have the ids of the split that it is in.

    Without them, an image's id comes from its file name, and a category's id is the model's label.
    """

    def __init__(self, paths: Sequence[Path], names: list[str], splits: dict[str, Dataset] | None) -> None:
        self.names = names
        self.images: dict[Path, CocoImage] = {}
        self.category_ids: dict[str, list[int | str | None]] = {}  # in each split, for each of the model's classes
        self.results: dict[str, list[Json]] = defaultdict(list)
        self.left_out: Counter[str] = Counter()  # detections of each class that has no category id
        if splits is None:
            self.images = {path: CocoImage("", key) for path, key in zip(paths, image_ids(paths), strict=True)}
            self.category_ids[""] = list(range(len(names)))
        else:
            self.look_up(paths, splits)

    def look_up(self, paths: Sequence[Path], splits: dict[str, Dataset]) -> None:
        """Finds the ids of the images and the classes, and says which images the data set lacks."""
        # An image that is in two splits gets the ids of the one that `minidl eval` scores.
        order = sorted(splits, key=lambda split: (split != "val", split != "test"))
        known: dict[Path, CocoImage] = {}
        for split in order:
            self.category_ids[split] = category_ids_in(splits[split], self.names)
            for sample in splits[split]:
                known.setdefault(sample.path, CocoImage(split, sample.id))
        index = ImageIndex(list(known))
        owners: dict[CocoImage, Path] = {}
        for path in paths:
            position = index.find_file(path)
            if position is not None:
                owners.setdefault(known[index.paths[position]], path)  # a copy would count each detection twice
        self.images = {path: image for image, path in owners.items()}

        unknown = [str(path) for path in paths if path not in self.images]
        if unknown and not self.images:
            raise InputError(f"none of the images is in the data set given with --ids: {listed(unknown, 3)}")
        if unknown:
            say(
                f"{len(unknown)} image(s) are left out of the COCO results, since they are not in the data set given "
                f"with --ids, or are copies of others: {listed(unknown, 3)}"
            )

    def add(self, path: Path, detections: list[Json]) -> None:
        """Adds an image's detections, as `as_json` gives them."""
        if path not in self.images:
            return
        image = self.images[path]
        for detection in detections:
            category_id = self.category_ids[image.split][detection["label"]]
            if category_id is None:
                self.left_out[detection["name"]] += 1
                continue
            x1, y1, x2, y2 = detection["box"]
            bbox = [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)]
            result = {"image_id": image.id, "category_id": category_id, "bbox": bbox, "score": detection["score"]}
            self.results[image.split].append(result)

    def files(self) -> dict[str, list[Json]]:
        """Returns the content of each file by its name, and says what was left out. Each split has its own ids."""
        if self.left_out:
            counts = [f"{count} {name}" for name, count in self.left_out.most_common()]
            say(f"left out of the COCO results, since the data set has no such class: {', '.join(counts)}")
        used = {image.split for image in self.images.values()}
        first, *others = [split for split in self.category_ids if split in used] or [""]
        names = {first: "coco_results.json"} | {split: f"coco_results_{split}.json" for split in others}
        if others:
            say(f"each split has its own ids, and so its own COCO results; coco_results.json is for the {first} split")
        return {name: self.results[split] for split, name in names.items()}


def category_ids_in(data: Dataset, names: list[str]) -> list[int | str | None]:
    """Returns the data's category id for each of the model's classes, or None where it has none."""
    if data.names == numbered_names(len(names)):
        return list(data.category_ids)
    labels = match_names(names, data.names)
    if (labels < 0).all():
        raise InputError(
            f"the data set given with --ids has none of the model's classes: it has {listed(data.names)}, "
            f"and the model has {listed(names)}. If only the names differ, give the data's with --names"
        )
    return [data.category_ids[label] if label >= 0 else None for label in labels]
