"""A run's folder: its options, checkpoints, metrics and plots.

Files are replaced atomically, one process at a time owns the folder, and no run is ever started over another.
"""

import csv
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from PIL import Image

import minidl
from detection.batches.loader import Loader
from detection.data.fingerprint import SplitRecord, recorded_split
from detection.errors import InputError
from detection.files import read_json
from detection.inference.drawing import contact_sheet, draw_boxes
from detection.metrics.analysis import Evaluation
from detection.metrics.report import draw_evaluated
from detection.models.network import Network
from detection.training.recipe import Options
from detection.training.starting import LayerPlan
from minidl import Array, to_device
from minidl.checkpoint import atomic_path

RUN_FILES = (
    "options.json",
    "metrics.csv",
    "last.safetensors",
    "best.safetensors",
    "curves.png",
    "precision_recall.png",
    "score_curves.png",
    "confusion.png",
    "train_batch.jpg",
    "val_detections.jpg",
)
COLUMNS = ("epoch", "loss", "lr", "voc07", "voc12", "coco")  # and then one for each part of the loss
LOSS_PREFIX = "loss_"
STATE_PREFIX = "training."
SHEET_IMAGES = 8
SHEET_SIDE = 400

Row = dict[str, Any]  # of metrics.csv, by column


def is_validated(row: Row) -> bool:
    return "voc12" in row


def fitness(row: Row) -> float:
    """What decides between epochs: mAP50 plus mAP50-95."""
    return float(row["voc12"] + row["coco"])


class SavedRun(NamedTuple):
    """What `last.safetensors` holds for resuming, besides the history."""

    network: Network  # with the averaged weights
    state: Mapping[str, Array]  # of a Step
    plan: LayerPlan
    split: SplitRecord | None


@dataclass
class Run:
    """What `train` returns. `history` has a row of metrics.csv for each finished epoch.

    `start` is the validation of the weights that the run began with, as epoch 0, or None if it began from scratch.
    """

    out: Path
    history: list[Row] = field(default_factory=list)
    start: Row | None = None

    @property
    def best(self) -> Path:
        return self.out / "best.safetensors"

    @property
    def last(self) -> Path:
        return self.out / "last.safetensors"

    @property
    def validated_rows(self) -> list[Row]:
        rows = [row for row in self.history if is_validated(row)]
        return rows if self.start is None else [self.start, *rows]

    @property
    def candidates(self) -> list[Row]:
        """The rows that may be the best. Tighter boxes don't make up for a lower mAP50 than at the start."""
        least = 0 if self.start is None else self.start["voc12"]
        return [row for row in self.validated_rows if row["voc12"] >= least]

    @property
    def best_row(self) -> Row:
        """The row whose weights are in `best`: the fittest, and the latest of equals. Empty before any validation."""
        return max(reversed(self.candidates), key=fitness, default={})

    @property
    def epochs_without_gain(self) -> int:
        """The epochs from the last gain in fitness to the last validation."""
        if not self.candidates:
            return 0
        first_of_the_fittest = max(self.candidates, key=fitness)
        return int(self.validated_rows[-1]["epoch"] - first_of_the_fittest["epoch"])

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Keeps other processes out of the folder. The system lets go of the lock if this one is killed."""
        file = self.out / ".lock"
        lock = filelock.FileLock(file, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError("another process is still training this run: wait for it, or stop it", self.out) from error
        try:
            minidl.checkpoint.remove_partial_files(self.out)
            yield
        finally:
            lock.release()
            file.unlink(missing_ok=True)

    def write_options(self, options: Options) -> None:
        with atomic_path(self.out / "options.json") as path:
            path.write_text(json.dumps(options.to_json(), indent=1) + "\n")

    def read_options(self) -> Options:
        file = self.out / "options.json"
        if not file.exists():
            raise InputError("there is no run here to resume: it has no options.json", self.out)
        stored = read_json(file)
        try:
            return Options(**stored)
        except (TypeError, InputError) as error:
            raise InputError(f"these are not a run's options ({error})", file) from error

    def loss_columns(self) -> list[str]:
        """The columns for the parts of the loss, as the latest epoch has them."""
        latest = self.history[-1] if self.history else {}
        return [column for column in latest if column.startswith(LOSS_PREFIX)]

    def write_metrics(self) -> None:
        with atomic_path(self.out / "metrics.csv") as path, path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, [*COLUMNS, *self.loss_columns()], extrasaction="ignore")
            writer.writeheader()
            for row in self.history:
                writer.writerow({column: f"{value:.6g}" for column, value in row.items()})

    def write_best(self, network: Network, plan: LayerPlan, split: SplitRecord) -> None:
        network.save(self.best, epoch=self.best_row["epoch"], split=split, knew_classes=plan.knew_classes)

    def write_last(self, network: Network, state: Mapping[str, Array], plan: LayerPlan, split: SplitRecord) -> None:
        network.save(
            self.last,
            {STATE_PREFIX + name: array for name, array in state.items()},
            history=self.history,
            start=self.start,
            split=split,
            **plan._asdict(),
        )

    def read_last(self, options: Options) -> SavedRun:
        """What the run needs to go on. It also restores `history` and `start`."""
        network = Network.load(self.last)
        state, description = minidl.checkpoint.load(self.last, STATE_PREFIX)
        if "history" not in description:
            raise InputError("it holds weights, but not the state of a run", self.last)
        try:
            if minidl.checkpoint.read_header(self.last).version == 1:
                description = from_format_1(description, network, options)
            plan = LayerPlan(**{name: description[name] for name in LayerPlan._fields})
            self.history = description["history"]
            self.start = description["start"]
        except KeyError as error:
            raise InputError(f"the state of the run is damaged: it lacks {error}", self.last) from error
        return SavedRun(network, state, plan, recorded_split(self.last))

    def has_results(self) -> bool:
        """Whether starting again would write over something that training made."""
        return self.best.exists() or (self.out / "metrics.csv").exists()

    def best_is_behind(self) -> bool:
        """Whether `best` is missing, or older than the history says, as after a kill between the two checkpoints."""
        if not self.best.exists():
            return True
        saved_epoch = minidl.checkpoint.read_header(self.best).description.get("epoch", 0)
        return bool(saved_epoch < self.best_row["epoch"])

    def write_plots(self, evaluation: Evaluation) -> None:
        """Plots the history, and `evaluation`, which is that of the best weights."""
        from detection.metrics import plots  # matplotlib takes a second to import

        with plots.plain_text(self.loss_columns()):
            self.history_figure().savefig(self.out / "curves.png")
        plots.save_precision_recall(evaluation, self.out / "precision_recall.png")
        plots.save_score_curves(evaluation, self.out / "score_curves.png")
        plots.save_confusion(evaluation, self.out / "confusion.png")
        draw_evaluated(evaluation, SHEET_IMAGES).save(self.out / "val_detections.jpg", quality=90)

    def history_figure(self) -> Any:
        """A matplotlib Figure of the loss, its parts and the validation, against the epoch."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        def plot(axes: Any, rows: list[Row], column: str, label: str) -> None:
            rows = [row for row in rows if column in row]
            axes.plot([row["epoch"] for row in rows], [row[column] for row in rows], marker=".", label=label)

        figure = Figure((13, 4), layout="constrained")
        loss, parts, validation = figure.subplots(1, 3)
        plot(loss, self.history, "loss", "loss")
        loss.set(title="Training loss", ylim=(0, None))
        for column in self.loss_columns():
            plot(parts, self.history, column, column.removeprefix(LOSS_PREFIX))
        parts.set(title="Parts of the loss", ylim=(0, None))
        plot(validation, self.validated_rows, "voc12", "mAP50")
        plot(validation, self.validated_rows, "coco", "mAP50-95")
        validation.set(title="Validation", ylim=(0, 1.02))
        for axes in (loss, parts, validation):
            axes.set_xlabel("epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            if len(axes.lines) > 1:
                axes.legend()
        return figure

    def write_batch_sheet(self, loader: Loader) -> None:
        """Draws the first batch as the network sees it, with its ground truth."""
        batch = next(loader.epoch(0))
        images = to_device(batch.images[:SHEET_IMAGES], "cpu")
        drawn = []
        for pixels, truth in zip(images, batch.ground_truth, strict=False):
            height, width, _ = pixels.shape
            scale = SHEET_SIDE / max(width, height)
            image = Image.fromarray(pixels).resize((round(width * scale), round(height * scale)))
            names = [loader.data.names[label] for label in truth.labels]
            drawn.append(draw_boxes(image, truth.boxes * scale, truth.labels, names))
        contact_sheet(drawn).save(self.out / "train_batch.jpg", quality=90)


def from_format_1(description: dict[str, Any], network: Network, options: Options) -> dict[str, Any]:
    """The description of a format-1 `last`, in today's form.

    Format 1 called the learning-rate scales "shares", left what was frozen to the options, and did not validate the
    starting weights. It had no record of its split either, which `recorded_split` makes up for.
    """
    network.freeze(options.freeze)
    plan = LayerPlan.of(network, description["shares"])
    return {"history": description["history"], "start": None, **plan._asdict()}
