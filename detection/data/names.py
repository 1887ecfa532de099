"""Class names: when two spellings mean one class, and what unnamed classes are called."""

from collections.abc import Sequence

import numpy as np

# Darknet's and Pascal VOC's spellings, and what COCO calls the same class.
COCO_SPELLINGS = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdryer": "hairdrier",
}


def numbered_names(count: int) -> list[str]:
    """Returns "0", "1" and so on: what classes are called when no file names them."""
    return [str(label) for label in range(count)]


def canonical(name: str) -> str:
    """Returns the form in which class names are compared: "Dining_Table" and "diningtable" have the same one."""
    if len(name) == 1:  # in character recognition, "A" and "a" are two classes
        return name
    words = name.casefold().replace("_", " ").replace("/", " ").split()
    joined = "".join(words)
    return COCO_SPELLINGS.get(joined, joined)


def match_names(names: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """Returns, for each of `names`, the index of the same class in `others`, or -1. Shape (len(names),).

    Exact matches come first, so a list that has both "sofa" and "couch" keeps them apart.
    """
    exact = {name: index for index, name in enumerate(others)}
    taken = set(names)
    loose = {canonical(name): index for index, name in enumerate(others) if name not in taken}
    return np.array([exact.get(name, loose.get(canonical(name), -1)) for name in names], int)


def join_names(name_lists: Sequence[Sequence[str]]) -> list[str]:
    """Returns every class of the lists once, in the order and the spelling in which it first appears."""
    joined: list[str] = []
    for names in name_lists:
        matches = match_names(names, joined)
        joined += [name for name, match in zip(names, matches, strict=True) if match < 0]
    return joined


def listed(names: Sequence[str], most: int = 10) -> str:
    """Returns the first few names with commas between them, for a message."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown}, ..."
