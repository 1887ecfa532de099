"""Plots of an Evaluation. Importing matplotlib is slow, so import this only to draw."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from detection.inference.fonts import default_font, drawn_name, text_runs
from detection.metrics.analysis import Evaluation

MAX_CLASSES = 20  # in one plot; the commonest are shown
MAX_NAME_LENGTH = 30


@contextlib.contextmanager
def plain_text(names: Iterable[str]) -> Iterator[None]:
    """Makes the figures inside draw these names as they are: dollar signs too, and with fonts that have them."""
    files = dict.fromkeys([default_font(), *(run.font for name in names for run in text_runs(name))])
    known = {entry.fname for entry in font_manager.fontManager.ttflist}
    for file in files.keys() - known:  # installed since matplotlib made its list
        font_manager.fontManager.addfont(file)
    families = [font_manager.get_font(file).family_name for file in files]
    settings: Any = {"text.parse_math": False, "text.usetex": False, "font.family": families}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Matplotlib currently does not support")  # the joining of some scripts
        yield


def shown_classes(evaluation: Evaluation, present: np.ndarray) -> dict[int, str]:
    """Returns the names to draw, by label, of the commonest classes in the (classes,) mask `present`."""
    commonest_first = np.argsort(-evaluation.data.class_counts(), kind="stable")
    labels = sorted(commonest_first[present[commonest_first]][:MAX_CLASSES].tolist())
    names = {label: drawn_name(evaluation.data.names[label], label) for label in labels}
    return {k: name if len(name) <= MAX_NAME_LENGTH else f"{name[:14]}…{name[-14:]}" for k, name in names.items()}


def classes_with_curves(evaluation: Evaluation) -> dict[int, str]:
    return shown_classes(evaluation, np.isin(np.arange(evaluation.classes), list(evaluation.curves)))


def subset_note(shown: int, total: int) -> str:
    return f"\nthe {shown} commonest of {total} classes" if shown < total else ""


def line_style(number: int) -> dict[str, Any]:
    """Returns the look of the nth class's line. There are ten colours."""
    return {"color": f"C{number % 10}", "linestyle": "-" if number < 10 else "--", "linewidth": 1.2}


def save_precision_recall(evaluation: Evaluation, path: Path) -> None:
    """Saves each class's precision against its recall. The area under a curve is its mAP50."""
    names = classes_with_curves(evaluation)
    with plain_text(names.values()):
        figure = Figure((8, 5), layout="constrained")
        axes = figure.subplots()
        lines = []
        texts = []
        for number, (label, name) in enumerate(names.items()):
            curve = evaluation.curves[label]
            recalls = np.arange(len(curve.precisions) + 1) / curve.truth_count
            lines += axes.step(recalls, [*curve.precisions, 0], where="post", **line_style(number))
            texts.append(f"{curve.voc12:.3f}  {name}")
        axes.set_title(f"Precision and recall at IoU 0.5{subset_note(len(names), len(evaluation.curves))}")
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
        figure.legend(lines, texts, loc="outside right upper", title="mAP50", fontsize="small")
        figure.savefig(path)


def save_score_curves(evaluation: Evaluation, path: Path) -> None:
    """Saves precision, recall and F1 against the score threshold, for each class and for all together."""
    names = classes_with_curves(evaluation)
    threshold = evaluation.threshold
    scores = evaluation.found.scores
    thresholds = np.linspace(float(scores.min(initial=0)), float(scores.max(initial=1)), 501)
    thresholds = np.union1d(thresholds, [threshold])
    styles = [line_style(number) | {"alpha": 0.6} for number in range(len(names))]
    styles.append({"color": "black", "linewidth": 2.5})
    counts = [evaluation.counts_above(thresholds, label) for label in [*names, None]]
    with plain_text(names.values()):
        figure = Figure((14, 5), layout="constrained")
        panels = dict(zip(["precision", "recall", "F1"], figure.subplots(1, 3), strict=True))
        for own, style in zip(counts, styles, strict=True):
            has_detections = own.hits + own.false_alarms > 0
            panels["precision"].plot(thresholds[has_detections], own.precision[has_detections], **style)
            panels["recall"].plot(thresholds, own.recall, **style)
            panels["F1"].plot(thresholds, own.f1, **style)
        lines = list(panels["F1"].lines)
        for title, axes in panels.items():
            axes.axvline(threshold, color="black", linestyle=":")
            axes.set(title=title, xlabel="score threshold", xlim=(thresholds[0], thresholds[-1]), ylim=(0, 1.02))
            axes.grid(alpha=0.3)
        best_f1 = evaluation.class_counts().total().f1
        note = subset_note(len(names), len(evaluation.curves))
        figure.suptitle(f"The best F1, {best_f1:.3f}, is at score threshold {threshold} (dotted){note}")
        figure.legend(lines, [*names.values(), "all classes"], loc="outside right center", fontsize="small")
        figure.savefig(path)


def save_confusion(evaluation: Evaluation, path: Path) -> None:
    """Saves the confusion matrix at the threshold. A cell's colour is its fraction of its row."""
    matrix = evaluation.confusion()
    present = (matrix.sum(0) + matrix.sum(1) > 0)[:-1]
    names = shown_classes(evaluation, present)
    shown = np.ix_([*names, -1], [*names, -1])
    counts = matrix[shown]
    fractions = (matrix / np.maximum(matrix.sum(1, keepdims=True), 1))[shown]
    cell = max(0.35, 0.09 * len(str(counts.max())))  # in inches
    with plain_text(names.values()):
        figure = Figure((5 + cell * len(counts), 3.5 + cell * len(counts)), layout="compressed")
        axes = figure.subplots()
        colours = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        figure.colorbar(colours, label="fraction of the row", format=PercentFormatter(1))
        for row, column in np.argwhere(counts).tolist():
            ink = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=ink)
        axes.set_xticks(range(len(counts)), [*names.values(), "(missed)"], rotation=45, ha="right")
        axes.set_yticks(range(len(counts)), [*names.values(), "(background)"])
        note = subset_note(len(names), int(present.sum()))
        axes.set_title(f"Confusion at score threshold {evaluation.threshold}, IoU 0.5{note}")
        axes.set(xlabel="detected", ylabel="ground truth")
        figure.savefig(path)
