"""Reads another program's detections, as COCO results, to be scored on a data set."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detection.console import say
from detection.data.dataset import Dataset, Sample
from detection.data.ids import ImageId, ImageIndex
from detection.data.names import listed, match_names
from detection.data.readers.coco import as_id, read_box
from detection.data.readers.records import expecting, number
from detection.errors import InputError
from detection.files import class_name, read_json
from detection.metrics.tables import DetectionTable

NOT_SCORED = -1  # in place of a label, or of an image's position


class Ids(NamedTuple):
    """What the ids in a results file stand for."""

    images: dict[ImageId, int]  # the position in the data set
    labels: dict[int | str, int]
    image_names: dict[ImageId, str]  # for messages, where the file has them
    class_names: dict[int | str, str]


def read_results(file: Path, data: Dataset, read_rest: Callable[[], Sequence[Sample]] = tuple) -> DetectionTable:
    """Returns the detections of a list of COCO results, or of a whole COCO file whose annotations have scores.

    Results for the images that `read_rest` gives, which are in the data but not in the split to score, are left out.
    """
    content = read_json(file)
    with expecting("the file", file):
        results = content["annotations"] if isinstance(content, dict) else content
        ids = meaning_of_ids(content, data)
        if any(as_id(result["image_id"]) not in ids.images for result in results):
            ids = with_rest(ids, content, data, read_rest())
        return read_rows(results, ids, file)


def meaning_of_ids(content: Any, data: Dataset) -> Ids:
    """Returns what the ids stand for, in either form of results."""
    if isinstance(content, dict):
        return ids_of_whole_file(content, data)
    images = {sample.id: index for index, sample in enumerate(data)}
    return Ids(images, data.label_of_category, {}, {})


def with_rest(ids: Ids, content: Any, data: Dataset, rest: Sequence[Sample]) -> Ids:
    """Returns the ids together with those of the rest of the data's images, which are not scored."""
    if not isinstance(content, dict) and any(sample.id in ids.images for sample in rest):
        return ids  # each split numbers its own images, so results for another one would be taken for this one's
    everything = meaning_of_ids(content, replace(data, samples=[*data, *rest]))
    images = {key: index if index < len(data) else NOT_SCORED for key, index in everything.images.items()}
    return ids._replace(images=images)


def ids_of_whole_file(content: dict[str, Any], data: Dataset) -> Ids:
    """Returns the meaning of a whole COCO file's own ids, which go by its file names and class names."""
    image_names = {as_id(image["id"]): str(image["file_name"]) for image in content["images"]}
    class_names = {as_id(category["id"]): class_name(str(category["name"])) for category in content["categories"]}
    # Each must be the other's best match, so that results for train/a.jpg are not taken for those of val/a.jpg.
    ours = ImageIndex([comparable(str(path)) for path in data.paths])
    theirs = ImageIndex([comparable(name) for name in image_names.values()])
    images = {}
    for their_position, key in enumerate(image_names):
        position = ours.find_name(str(theirs.paths[their_position]))
        if position is not None and theirs.find_name(str(ours.paths[position])) == their_position:
            images[key] = position
    labels = match_names(list(class_names.values()), data.names).tolist()
    return Ids(images, dict(zip(class_names, labels, strict=True)), image_names, class_names)


def comparable(name: str) -> Path:
    """Returns a path in one spelling: Windows has other slashes, and a Mac codes accents in another way."""
    return Path(unicodedata.normalize("NFC", name).replace("\\", "/"))


def read_rows(results: list[dict[str, Any]], ids: Ids, file: Path) -> DetectionTable:
    """Returns the table of the results, and says which it leaves out."""
    images = []
    labels = []
    boxes = []
    scores = []
    left_out: Counter[str] = Counter()
    other_images = set()
    for position, result in enumerate(results):
        what = f"result {position}"
        image = as_id(result["image_id"])
        category = as_id(result["category_id"])
        if image not in ids.images:
            name = f" ({ids.image_names[image]})" if image in ids.image_names else ""
            raise InputError(f"{what} has image_id {image}{name}, which is not one image of the split to score", file)
        if ids.images[image] == NOT_SCORED:
            other_images.add(image)
            continue
        if category not in ids.labels:
            raise InputError(f"{what} has category_id {category}, which is not in the data", file)
        if ids.labels[category] == NOT_SCORED:
            left_out[ids.class_names.get(category, f"of category_id {category}")] += 1
        else:
            images.append(ids.images[image])
            labels.append(ids.labels[category])
            boxes.append(read_box(result, what, file))
            scores.append(number(result["score"], f"the score of {what}", file, None))

    counts = [f"{count} {name}" for name, count in left_out.most_common()]
    if left_out and not scores:
        raise InputError(f"the data has none of the classes of its results: {listed(counts)}", file)
    if other_images and not scores:
        raise InputError("its results are all for images outside the split to score: give their --split", file)
    if other_images:
        say(f"{file}: not scored, being outside the split: the results for {len(other_images)} image(s)")
    if left_out:
        say(f"{file}: not scored, since the data has no such class: {', '.join(counts)}")
    return DetectionTable.ordered(
        np.array(images, int), np.array(labels, int), np.array(boxes, float).reshape(-1, 4), np.array(scores, float)
    )
