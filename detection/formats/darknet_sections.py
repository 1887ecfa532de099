"""The syntax of a Darknet .cfg: sections of keys. A key is used, or is known only to tune training, or is refused."""

import math
from pathlib import Path
from typing import NamedTuple

from detection.errors import InputError
from detection.files import read_lines
from minidl import ops

MAX_BYTES = 1_000_000  # the largest of Darknet's own cfgs has 30,000
ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool", "conn": "connected"}
TRAINING_KEYS = """
    stopbackward onlyforward dont_update burnin_update train_only_bn learning_rate smooth clip assisted_excitation
    dropblock dropblock_size_rel dropblock_size_abs jitter resize random max max_delta rescore bias_match absolute
    truth_thresh iou_thresh iou_thresh_kind iou_loss iou_normalizer cls_normalizer obj_normalizer delta_normalizer
    object_scale noobject_scale class_scale coord_scale mask_scale forced reorg focal_loss label_smooth_eps
    counters_per_class objectness_smooth show_details classfix map grad_centr cbn
""".split()
SWITCHES = """
    binary xnor bin_output flipped antialiasing dot sway rotate stretch stretch_sway deform coordconv maxpool_depth
    reverse flatten extra scale_wh background log dontload dontloadscales numload
""".split()
# Keys for features that minidl lacks, each with the value at which it is off.
OFF = {
    **dict.fromkeys(SWITCHES, 0),
    **dict.fromkeys(["dilation", "scale", "alpha", "beta", "out_channels"], 1),
    **dict.fromkeys(["weights_type", "weights_normalization"], "none"),
    "coords": 4,
}


class Entry(NamedTuple):
    text: str
    line: int


class Section:
    """Reads values by key, and remembers which keys were read. A key with no default must be there."""

    def __init__(self, name: str, file: Path, line: int) -> None:
        self.name = ALIASES.get(name, name)
        self.file = file
        self.line = line
        self.entries: dict[str, Entry] = {}
        self.used: set[str] = set()

    def refusal(self, key: str, cause: str) -> InputError:
        """The error to raise, with the key's value and line."""
        if key not in self.entries:
            return InputError(f"[{self.name}] {key} {cause}", self.file, self.line)
        entry = self.entries[key]
        return InputError(f"[{self.name}] {key}={entry.text[:80]} {cause}", self.file, entry.line)

    def text(self, key: str, default: object = None) -> str:
        self.used.add(key)
        if key in self.entries:
            return self.entries[key].text
        if default is None:
            raise self.refusal(key, "is missing")
        return str(default)

    def floats(self, key: str, default: object = None) -> list[float]:
        parts = self.text(key, default).rstrip(",").split(",")
        try:
            values = [float(part) for part in parts]
        except ValueError:
            raise self.refusal(key, "is not a number") from None
        if not all(map(math.isfinite, values)):
            raise self.refusal(key, "is not a number")
        return values

    def number(self, key: str, default: float) -> float:
        value, *more = self.floats(key, default)
        if more:
            raise self.refusal(key, "must be one number, with a point before any decimals")
        return value

    def ints(self, key: str, default: object = None) -> tuple[int, ...]:
        values = self.floats(key, default)
        if not all(value.is_integer() for value in values):
            raise self.refusal(key, "is not a whole number")
        return tuple(map(int, values))

    def integer(self, key: str, default: int | None = None, least: int | None = 1) -> int:
        value, *more = self.ints(key, default)
        if more:
            raise self.refusal(key, "must be one number")
        if least is not None and value < least:
            raise self.refusal(key, f"must be {least} or more")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return self.integer(key, int(default), least=0) > 0

    def stride(self) -> int:
        both = self.integer("stride", 1)
        across = self.integer("stride_x", both)
        down = self.integer("stride_y", both)
        if across != down:
            key = "stride_x" if "stride_x" in self.entries else "stride_y"
            raise self.refusal(key, "is not supported: strides must be equal")
        return across

    def activation(self, default: str = "logistic") -> str:
        name = self.text("activation", default)
        try:
            ops.Activation(name)
        except ValueError as error:
            raise self.refusal("activation", f"is not supported ({error})") from error
        return name

    def is_off(self, key: str) -> bool:
        """Whether the key names a feature that minidl lacks, and turns it off."""
        if key not in OFF:
            return False
        if isinstance(OFF[key], str):
            return self.text(key) == OFF[key]
        return self.floats(key) == [OFF[key]]

    def refuse_unused_keys(self) -> None:
        """Raises InputError for a key that was not read, and might change the output."""
        for key in self.entries:
            if key not in self.used and key not in TRAINING_KEYS and not self.is_off(key):
                raise self.refusal(key, "is not supported")


def read_sections(file: Path) -> list[Section]:
    if file.is_file() and file.stat().st_size > MAX_BYTES:
        raise InputError(f"it has {file.stat().st_size:,} bytes; the limit for a cfg is {MAX_BYTES:,}", file)
    sections: list[Section] = []
    for line, raw in read_lines(file, errors="replace"):  # only comments can be more than ASCII
        uncommented = raw.partition("#")[0].partition(";")[0]
        text = "".join(uncommented.split())
        key, equals, value = text.partition("=")
        if text.startswith("[") and text.endswith("]"):
            sections.append(Section(text[1:-1], file, line))
        elif equals and sections:
            sections[-1].entries.setdefault(key, Entry(value, line))  # of a repeated key, Darknet reads the first
        elif text:
            raise InputError(f"expected [section] or key=value after one, not {raw[:40]!r}", file, line)
    return sections
