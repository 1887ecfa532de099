"""What `minidl eval --out` saves: plots, a row for each image, possible label errors, and the worst images."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from detection.console import say
from detection.errors import InputError, noting
from detection.files import new_folder
from detection.inference.drawing import (
    CAPTION_SIZE,
    WHITE,
    Colour,
    Mark,
    contact_sheet,
    draw_marks,
    file_caption,
    font_size,
    outline,
    read_to_draw_on,
    text_mask,
    with_caption,
)
from detection.inference.fonts import drawn_name
from detection.metrics.analysis import Evaluation

FILES = ("score_curves.png", "precision_recall.png", "confusion.png", "images.csv", "label_errors.csv", "worst*")
WORST_COUNT = 12
SHEET_SIDE = 520  # of each image on a sheet
FULL_SIDE = 1200
HIT_COLOUR = (60, 220, 130)
FALSE_ALARM_COLOUR = (255, 90, 90)
MISS_COLOUR = (255, 215, 0)
IGNORED_COLOUR = (90, 170, 255)
KEY_BACKGROUND = (50, 50, 50)
KEY_SIZE = (1100, 36)
KEY = [
    ("detection: hit", HIT_COLOUR, False),
    ("detection: false alarm", FALSE_ALARM_COLOUR, False),
    ("ground truth: found", WHITE, True),
    ("ground truth: missed", MISS_COLOUR, True),
    ("ground truth: difficult or crowd", IGNORED_COLOUR, True),
]


def report_folder(out: str | Path) -> Path:
    """Returns the folder, made if need be. One that holds a report is refused."""
    return new_folder(out, "eval", avoiding=FILES)


def save_report(evaluation: Evaluation, folder: Path) -> None:
    from detection.metrics import plots

    write_image_rows(evaluation, folder / "images.csv")
    write_label_errors(evaluation, folder / "label_errors.csv")
    plots.save_score_curves(evaluation, folder / "score_curves.png")
    plots.save_precision_recall(evaluation, folder / "precision_recall.png")
    plots.save_confusion(evaluation, folder / "confusion.png")
    save_worst_images(evaluation, folder)
    say(f"the plots and the lists of mistakes are in {folder}")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def as_text(cell: str) -> str:
    """Returns a name that a spreadsheet shows as it is, and does not run as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_image_rows(evaluation: Evaluation, path: Path) -> None:
    counts = evaluation.image_counts()
    rows = ([str(evaluation.data[index].path), *counts.at(index)] for index in evaluation.worst_first().tolist())
    write_csv(path, ["image", "hits", "misses", "false_alarms"], rows)


def write_label_errors(evaluation: Evaluation, path: Path) -> None:
    data = evaluation.data
    rows = []
    for error in evaluation.label_errors():
        labelled_as = "" if error.labelled_as is None else data.names[error.labelled_as]
        box = error.box.round(1).tolist()
        rows.append([str(data[error.image].path), data.names[error.label], round(error.score, 3), *box, labelled_as])
    write_csv(path, ["image", "detected", "score", "x1", "y1", "x2", "y2", "labelled_as"], rows)


def save_worst_images(evaluation: Evaluation, folder: Path) -> None:
    """Saves the images with the most mistakes: all on worst.jpg, and each one larger under worst/."""
    counts = evaluation.image_counts()
    mistakes = counts.misses + counts.false_alarms
    worst = [index for index in evaluation.worst_first()[:WORST_COUNT].tolist() if mistakes[index]]
    small = []
    problems: list[InputError] = []  # detections from a file can be scored without the images
    for rank, index in enumerate(worst, 1):
        with noting(problems):
            large = with_key(draw_outcomes(evaluation, index, FULL_SIDE))
            small.append(draw_outcomes(evaluation, index, SHEET_SIDE))
            (folder / "worst").mkdir(exist_ok=True)
            large.save(folder / "worst" / f"{rank:02}-{evaluation.data[index].path.stem[:50]}.jpg", quality=90)
    if small:
        with_key(contact_sheet(small, columns=3)).save(folder / "worst.jpg", quality=90)
    if problems:
        say(f"{len(problems)} of the {len(worst)} worst images could not be drawn: {problems[0]}")
    if not worst:
        say("no image has a miss or a false alarm, so there are no worst images to draw")


def draw_evaluated(evaluation: Evaluation, count: int = 8, side: int = 400) -> Image.Image:
    """Returns a sheet of the data set's first images, with their ground truth and detections."""
    indices = range(min(count, len(evaluation.data)))
    return with_key(contact_sheet([draw_outcomes(evaluation, index, side) for index in indices]))


def draw_outcomes(evaluation: Evaluation, index: int, side: int) -> Image.Image:
    """Returns one of the data set's images with its ground truth and detections, under its file name and counts."""
    path = evaluation.data[index].path
    image, scale = read_to_draw_on(path, side)
    text_size = min(font_size(image), CAPTION_SIZE)  # so that a larger image has less of it hidden
    draw_marks(image, outcome_marks(evaluation, index, scale), text_size)
    counts = evaluation.image_counts().at(index)
    summary = f"hits {counts.hits}, misses {counts.misses}, false alarms {counts.false_alarms}"
    return with_caption(image, [file_caption(path), summary], side)


def outcome_marks(evaluation: Evaluation, index: int, scale: float) -> list[Mark]:
    """Returns the marks of one image, mistakes first: detections are solid, and ground truth is dashed."""
    found = evaluation.found
    ground_truth = evaluation.ground_truth
    outcomes = evaluation.outcomes
    names = evaluation.data.names

    def detections(chosen: np.ndarray, colour: Colour) -> list[Mark]:
        own = found.rows(chosen & (found.images == index))
        boxes = np.sort(own.boxes.reshape(-1, 2, 2), 1).reshape(-1, 4) * scale  # a file's may have negative sides
        return [
            Mark(box, colour, f"{drawn_name(names[label], label)} {score:.2f}")
            for box, label, score in zip(boxes.tolist(), own.labels.tolist(), own.scores, strict=True)
        ]

    def labelled(chosen: np.ndarray, colour: Colour, prefix: str | None = None) -> list[Mark]:
        own = ground_truth.rows(chosen & (ground_truth.images == index))
        return [
            Mark(box, colour, f"{prefix} {drawn_name(names[label], label)}" if prefix else "", dashed=True)
            for box, label in zip((own.boxes * scale).tolist(), own.labels.tolist(), strict=True)
        ]

    return [
        *labelled(outcomes.missed, MISS_COLOUR, "missed"),
        *detections(outcomes.false_alarm, FALSE_ALARM_COLOUR),
        *detections(outcomes.hit, HIT_COLOUR),
        *labelled(~outcomes.missed & ~ground_truth.ignored, WHITE),
        *labelled(ground_truth.ignored, IGNORED_COLOUR),
    ]


def with_key(image: Image.Image) -> Image.Image:
    """Returns the image under a key to the kinds of box."""
    key = Image.new("RGB", KEY_SIZE, KEY_BACKGROUND)
    x = 10
    for text, colour, dashed in KEY:
        outline(key, Mark((x, 7, x + 36, 29), colour, dashed=dashed))
        words = text_mask(text, CAPTION_SIZE)
        key.paste(WHITE, (x + 44, 9), words)
        x += words.width + 68
    result = Image.new("RGB", (max(image.width, key.width), key.height + image.height), WHITE)
    result.paste(KEY_BACKGROUND, (0, 0, result.width, key.height))
    result.paste(key, (0, 0))
    result.paste(image, (0, key.height))
    return result
