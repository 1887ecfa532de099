"""The files that describe a YOLO data set: Ultralytics' data.yaml and Darknet's .data."""

import os
import re
from dataclasses import dataclass
from typing import Any

import yaml

from detection.data.names import listed, numbered_names
from detection.data.readers.inventory import Folder, Inventory, beginning, folder_of, suffix_of
from detection.data.readers.layout import SPLIT_OF_WORD, UNSPLIT, split_named, written_parts
from detection.errors import InputError
from detection.files import class_name, read_lines, read_names, read_text

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
MAX_CONFIG_CHARACTERS = 300_000
MAX_CLASSES = 10_000
MAX_ENTRIES = 1000  # folders or lists in one split
MAX_TEXT_LENGTH = 1000  # of a class name or a path
MAX_DEPTH = 32  # folders in a path that is searched for when it is not where it is written
YAML_NULLS = ("", "null", "~", "None")


def may_be_config(file: str) -> bool:
    """Returns whether a file may describe a data set, and not a model or a program."""
    start = beginning(file, MAX_CONFIG_CHARACTERS)
    keys = set(re.findall(rb"\b(names|nc|classes)[\"']?\s*[:=]", start))
    return b"names" in keys or (bool(keys) and b"train" in start)


def spelled_on_disk(path: str) -> str | None:
    """Returns an absolute path as the disk has it, or None if it is not there. One from Windows may differ in case."""
    if os.path.exists(path):
        return path
    parent, name = os.path.split(path)
    is_worth_searching = name and path.count(os.sep) < MAX_DEPTH
    found_parent = spelled_on_disk(parent) if is_worth_searching else None
    if found_parent is None:
        return None
    folder = Inventory().look_in(found_parent)
    return folder.subfolder(name) or folder.file(name)


def read_settings(file: str) -> dict[str, Any]:
    """Returns the file's settings by their keys in lower case. Each value is text, or a list or dict of values."""
    if suffix_of(file) == ".data":
        pairs = (text.partition("=") for _, text in read_lines(file) if text[0] not in "#;")
        return {key.strip().lower(): value.strip() for key, _, value in pairs}
    text = read_text(file)
    if len(text) > MAX_CONFIG_CHARACTERS:
        raise InputError(f"it is over the limit of {MAX_CONFIG_CHARACTERS:,} characters for a data set's YAML", file)
    try:
        # The base loader keeps every value as text, so a class called `no` or `007` stays that.
        settings = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", error)
        raise InputError(f"this is not valid YAML ({cause})", file, mark.line + 1 if mark else None) from error
    except RecursionError:
        raise InputError("its YAML is nested too deeply", file) from None
    return {key.lower(): value for key, value in settings.items()} if isinstance(settings, dict) else {}


@dataclass
class Config:
    file: str
    settings: dict[str, Any]

    @classmethod
    def read(cls, file: str) -> "Config":
        return cls(file, read_settings(file))

    def texts(self, key: str, values: Any, most: int) -> list[str]:
        """Returns a setting's values as a list of texts.

        YAML's aliases let a few lines stand for billions of nested values. They cost nothing unless they are
        visited, so nothing here looks further than one flat list.
        """
        values = values if isinstance(values, list) else [values]
        if not all(isinstance(value, str) for value in values):
            raise InputError(f"`{key}` must be a plain list, but has lists or mappings inside it", self.file)
        if len(values) > most or any(len(value) > MAX_TEXT_LENGTH for value in values):
            raise InputError(
                f"`{key}` is over the limit of {most:,} values of {MAX_TEXT_LENGTH:,} characters", self.file
            )
        return values

    def entries(self) -> dict[str, list[str]]:
        """Returns each split's folders and lists of images, as they are written."""
        entries: dict[str, list[str]] = {}
        for key, values in self.settings.items():
            if key in SPLIT_OF_WORD:
                paths = [path for path in self.texts(key, values, MAX_ENTRIES) if path not in YAML_NULLS]
                entries.setdefault(SPLIT_OF_WORD[key], []).extend(dict.fromkeys(paths))
        return {split: paths for split, paths in entries.items() if paths}

    def names(self) -> list[str] | None:
        """Returns the class names, or numbers if it only says how many classes there are, or else None."""
        names = self.settings.get("names") or []
        if isinstance(names, dict):
            ids = numbered_names(len(names))
            if set(names) != set(ids):
                message = f"the ids under `names` must run from 0 with no gap, but are {listed(list(names))}"
                raise InputError(message, self.file)
            names = [names[key] for key in ids]
        elif isinstance(names, str):  # Darknet keeps them in a file
            names = read_names(self.locate(names, [folder_of(self.file)]))
        names = [class_name(name) for name in self.texts("names", names, MAX_CLASSES)]

        count = self.settings.get("nc", self.settings.get("classes"))
        if not (isinstance(count, str) and count.isdecimal()):
            return names or None
        if float(count) > MAX_CLASSES:
            raise InputError(f"it has {count[:20]} classes; the limit is {MAX_CLASSES:,}", self.file)
        if names and len(names) != int(count):
            raise InputError(f"it gives {len(names)} class names, but says that there are {count} classes", self.file)
        return names or numbered_names(int(count)) or None

    def keypoint_values(self) -> int:
        """Returns how many values follow the box in each row of a pose data set, or 0 for any other."""
        if "kpt_shape" not in self.settings:
            return 0
        shape = self.texts("kpt_shape", self.settings["kpt_shape"], 2)
        if len(shape) != 2 or not all(value.isdecimal() for value in shape):
            raise InputError("`kpt_shape` must be two whole numbers, such as [17, 3]", self.file)
        keypoints, values_each = map(int, shape)
        return keypoints * values_each

    def bases(self) -> list[str]:
        """Returns the folders from which its paths may start: its `path`, and its own folder."""
        own_folder = folder_of(self.file)
        path = "".join(self.texts("path", self.settings.get("path", ""), 1))
        try:
            return [self.locate(path, [own_folder]), own_folder]
        except InputError:  # `path` is often where the data lay on another machine
            return [own_folder]

    def locate_entries(self) -> dict[str, list[str | InputError]]:
        """Returns each split's folders and lists of images, with a problem in place of one that is not there."""
        entries = self.entries()
        bases = self.bases()
        # Roboflow writes ../train/images for the train/images beside its yaml. One level up may be another export.
        stepped_up = [written_parts(path) for paths in entries.values() for path in paths if path.startswith("..")]
        is_roboflow = any(parts[1:2] not in ([], [".."]) and self.has_beside(parts[1:]) for parts in stepped_up)
        located: dict[str, list[str | InputError]] = {split: [] for split in entries}
        for split, paths in entries.items():
            for path in paths:
                try:
                    located[split].append(self.locate(path, bases, skip_step_up=is_roboflow))
                except InputError as problem:
                    located[split].append(problem)
        return located

    def has_beside(self, parts: list[str]) -> bool:
        return os.path.exists(os.path.join(folder_of(self.file), *parts))

    def locate(self, text: str, bases: list[str], skip_step_up: bool = False) -> str:
        """Returns the file or folder that a setting names.

        The path may start where a tool was once run, or on another machine, so its first folders can be left off.
        """
        parts = written_parts(os.path.expanduser(text[:MAX_TEXT_LENGTH]))
        stays_inside = skip_step_up and parts[:1] == [".."]
        if stays_inside:
            parts = parts[1:]
        candidates = [os.path.join(base, *parts) for base in bases]
        # Darknet is run from the folder above, so data/obj.data names data/train.txt.
        if len(parts) > 1 and parts[0] != ".." and not stays_inside and split_named(parts[0]) == UNSPLIT:
            candidates.append(os.path.join(folder_of(folder_of(self.file)), *parts))
        for start in range(max(len(parts) - MAX_DEPTH, 1), len(parts)):
            if start == len(parts) - 1 and split_named(parts[-2]) != UNSPLIT:
                break  # `images` alone is not test/images
            candidates += [os.path.join(base, *parts[start:]) for base in bases]
        for candidate in candidates:
            if found := spelled_on_disk(os.path.normpath(candidate)):
                return found
        searched = " or ".join(dict.fromkeys(bases))
        raise InputError(f"it names {text[:200]}, which was not found in {searched}", self.file)


def configs_in(folder: Folder) -> list[Config]:
    """Returns the configs in one folder."""
    files = [file for suffix in CONFIG_SUFFIXES for file in folder.by_suffix.get(suffix, [])]
    return [Config.read(file) for file in files if may_be_config(file)]
