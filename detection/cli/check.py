"""minidl check"""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detection.cli.shared import add_flags, show, table
from detection.console import say
from detection.data.collection import Collection
from detection.data.dataset import Dataset
from detection.data.findings import Findings
from detection.data.readers import EXPECTED
from detection.data.splits import TOO_FEW_TO_HOLD_OUT
from detection.errors import InputError, noting
from detection.files import new_folder

EXAMPLE = "photos/ --out runs/check"


@dataclass
class Checked:
    """What is known of a data set after every file of it was read."""

    findings: Findings = field(default_factory=Findings)
    names: list[str] = field(default_factory=list)
    splits: dict[str, Dataset] = field(default_factory=dict)
    can_train: bool = False
    can_train_by_skipping: bool = False


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=EXPECTED)
    parser.add_argument("--out", metavar="DIR", help="draw a sheet of labelled images of each split into this folder")
    add_flags(parser, "--json")


def check(path: str) -> Checked:
    """Returns the data's splits and findings. Training does not read the test split, so its problems don't count."""
    try:
        collection = Collection(path)
    except InputError as problem:
        return Checked(Findings([problem]))
    checked = Checked(collection.findings, collection.classes.names)
    problems = collection.findings.problems
    for split in collection.records:
        if split != "test" or len(collection.records) == 1:
            checked.splits[split] = collection.read_to_train(split)
    if not problems:
        with noting(problems):
            train = checked.splits[collection.resolve("train")]
            if len(checked.splits) == 1 and sum(train.has_boxes()) < 2:
                raise InputError(TOO_FEW_TO_HOLD_OUT, path)
    checked.can_train = not problems
    checked.can_train_by_skipping = collection.can_skip_problems()
    if "test" in collection.records and "test" not in checked.splits:
        checked.splits["test"] = collection.read_verified("test")
    return checked


def as_json(checked: Checked, path: str) -> dict[str, Any]:
    counts = {split: data.class_counts().tolist() for split, data in checked.splits.items()}
    notes = checked.findings.notes
    return {
        "names": checked.names,
        "splits": {split: {"images": len(data), "boxes": sum(counts[split])} for split, data in checked.splits.items()},
        "class_counts": counts,
        "notes": {reason: len(files) for reason, files in notes.items()},
        "noted_files": {reason: list(dict.fromkeys(files)) for reason, files in notes.items()},
        "problems": [
            {"file": str(problem.file or path), "line": problem.line, "message": problem.message}
            for problem in checked.findings.problems
        ],
    }


def as_lines(checked: Checked) -> list[str]:
    """Returns the table of counts, a line for each note and each cause of problems, and the verdict."""
    counts = [data.class_counts().tolist() for data in checked.splits.values()]
    rows = [["", *checked.splits], ["images", *map(len, checked.splits.values())], ["boxes", *map(sum, counts)]]
    for label, name in enumerate(checked.names):
        rows.append([f"  {name}", *(column[label] for column in counts)])
    verdict = "training can start" if checked.can_train else "training cannot start"
    if checked.can_train_by_skipping:
        verdict += ", unless --skip-bad leaves those images out"
    findings = checked.findings
    counts_table = table(rows) if checked.splits else []
    return [
        *counts_table,
        *findings.note_lines(),
        *findings.problem_lines(),
        f"{len(findings.problems)} problem(s); {verdict}",
    ]


def draw_sheets(checked: Checked, folder: Path) -> None:
    """Saves labels_train.jpg and so on, from the images that can be read."""
    from detection.inference.drawing import draw_labelled_sheet  # only now, since it is slow to import

    for split, data in checked.splits.items():
        if data:
            file = folder / f"labels_{split}.jpg"
            draw_labelled_sheet(data).save(file, quality=90)
            say(f"labelled images of the {split} split are in {file}")


def run(args: Namespace) -> int:
    if not Path(args.data).expanduser().exists():
        raise InputError("there is no such file or folder", args.data)
    out = new_folder(args.out, "check", avoiding=["labels_*.jpg"]) if args.out else None
    checked = check(args.data)
    show(args, as_json(checked, args.data), *as_lines(checked))
    if out:
        draw_sheets(checked, out)
    return 0 if checked.can_train else 1
