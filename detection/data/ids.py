"""Image ids for COCO results, and the way from a file's path back to its place in a data set."""

import filecmp
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

ImageId = int | str


def image_id(path: Path) -> ImageId:
    """Returns the file's stem, as a number if it is one, as in COCO's own 000000000139.jpg."""
    stem = path.stem
    return int(stem) if stem.isdecimal() else stem


def image_ids(paths: Sequence[Path]) -> list[ImageId]:
    """Returns an id for each of the images that no COCO file numbers. Different files get different ids.

    An id is the file's stem. Files whose stems are alike get their path from the folder that they have in common.
    """
    ids = [image_id(path) for path in paths]
    counts = Counter(ids)
    clashes = defaultdict(list)
    for index, key in enumerate(ids):
        if counts[key] > 1:
            clashes[key].append(index)
    for indices in clashes.values():
        common = os.path.commonpath([os.path.abspath(paths[index].parent) for index in indices])
        for index in indices:
            ids[index] = Path(os.path.relpath(paths[index], common)).as_posix()
    return ids


def common_ending(first: Sequence[str], second: Sequence[str]) -> int:
    """Returns how many last parts two paths have in common."""
    count = 0
    while count < min(len(first), len(second)) and first[-1 - count] == second[-1 - count]:
        count += 1
    return count


class ImageIndex:
    """Finds images among `paths`, which are usually those of a data set's samples."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self.by_path = {os.path.abspath(path): index for index, path in enumerate(paths)}
        self.by_stem: dict[str, list[int]] = defaultdict(list)
        for index, path in enumerate(paths):
            self.by_stem[path.stem].append(index)

    def find_file(self, file: Path) -> int | None:
        """Returns the position of a file on this machine, or None. Another image of the same name is not taken for it.

        A copy counts as the file itself. Where the data set's own image is absent, only names can be compared.
        """
        path = os.path.abspath(file)
        if path in self.by_path:
            return self.by_path[path]
        copies = []
        absent = []
        for index in self.by_stem.get(file.stem, []):
            if not self.paths[index].is_file():
                absent.append(index)
            elif filecmp.cmp(self.paths[index], file, shallow=False):
                copies.append(index)
        return self.closest(path, copies or absent)

    def find_name(self, name: str) -> int | None:
        """Returns the position of the image that another file calls `name`, or None if none or several fit."""
        name = name.replace("\\", "/")
        return self.closest(name, self.by_stem.get(PurePosixPath(name).stem, []))

    def closest(self, name: str, candidates: list[int]) -> int | None:
        """Returns the one candidate whose path ends most like `name`, or None."""
        path = Path(name)
        likeness = {}
        for index in candidates:
            other = self.paths[index]
            likeness[index] = (common_ending(path.parent.parts, other.parent.parts), path.suffix == other.suffix)
        most_alike = max(likeness.values(), default=None)
        best = [index for index in candidates if likeness[index] == most_alike]
        return best[0] if len(best) == 1 else None
