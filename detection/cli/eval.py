"""minidl eval"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from detection.cli.shared import FLAGS, WEIGHTS, add_flags, load_detector, show, table
from detection.data.dataset import join_datasets
from detection.data.fingerprint import SplitRecord, recorded_split
from detection.data.readers import EXPECTED
from detection.data.splits import other_samples, read_for_scoring, require_comparable_classes
from detection.errors import InputError
from detection.formats.weights import is_safetensors, weights_file
from detection.metrics.analysis import Evaluation
from detection.metrics.evaluation import evaluation_of
from detection.metrics.report import report_folder, save_report
from detection.metrics.results import read_results

EXAMPLE = "--data photos/ --split test --weights runs/train --out mistakes/"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--data", required=True, nargs="+", help=f"{EXPECTED}; several are joined by class name")
    parser.add_argument("--split", help="train, val or test (val, test, what the run held out, or else all)")
    scored = parser.add_mutually_exclusive_group(required=True)
    scored.add_argument("--weights", help=WEIGHTS)
    scored.add_argument("--detections", metavar="FILE", help="COCO results to score; the images are then not needed")
    parser.add_argument("--out", metavar="DIR", help="save plots, the worst images and a row for each image here")
    add_flags(parser, *FLAGS)


def run(args: Namespace) -> None:
    has_weights = args.weights is not None
    record = split_record(args.weights) if has_weights else None
    if len(args.data) > 1 and not has_weights:
        raise InputError("the ids in --detections are those of one data set: give one with --data")
    parts = [read_for_scoring(path, args.split, images=has_weights, record=record) for path in args.data]
    require_comparable_classes(parts, args.data)
    data = join_datasets(parts)
    if not data.class_counts().any():
        raise InputError("it has no boxes to evaluate on", args.data[0])
    folder = None if args.out is None else report_folder(args.out)
    if has_weights:
        evaluation = evaluation_of(load_detector(args), data)
    else:
        found = read_results(Path(args.detections), data, lambda: other_samples(args.data[0], data))
        evaluation = Evaluation(found, data)
    figures = evaluation.figures()
    show(args, figures, *class_table(figures), *describe(evaluation))
    if folder is not None:
        save_report(evaluation, folder)


def split_record(weights: str) -> SplitRecord | None:
    """Returns the record of the images that a checkpoint was trained and validated on, if it has one."""
    if not Path(weights).exists():  # a name, such as "coco"
        return None
    file = weights_file(weights)
    return recorded_split(file) if is_safetensors(file) else None


def class_table(figures: dict[str, Any]) -> list[str]:
    """Returns the lines of a table with a row for each class, and one for all."""
    columns = {
        "truths": "ground truth",
        "precision": "precision",
        "recall": "recall",
        "f1": "F1",
        "voc12": "mAP50",
        "voc07": "mAP50 (VOC07)",
        "coco": "mAP50-95",
    }
    classes = figures["classes"]
    overall = figures | {"truths": sum(row["truths"] for row in classes.values()), "coco": figures["coco"][0]}
    rows = [*classes.items(), (f"all, in {figures['images']} images", overall)]
    return table([["class", *columns.values()], *([name, *(row[key] for key in columns)] for name, row in rows)])


def describe(evaluation: Evaluation) -> list[str]:
    """Returns the lines below the table: COCO's figures, the threshold, and the mistakes there."""
    coco = [f"{name} {value:.3f}" if value >= 0 else f"{name} -" for name, value in evaluation.coco.figures.items()]
    lines = [f"COCO: {', '.join(coco[:6])}", f"      {', '.join(coco[6:])}"]

    counts = evaluation.class_counts()
    total = counts.total()
    reason = "which gives the best F1" if total.hits else "since no threshold gives a hit"
    lines.append(f"Precision, recall and F1 are at score threshold {evaluation.threshold}, {reason}.")
    lines.append(f"There: {total.hits} hit(s), {total.misses} miss(es) and {total.false_alarms} false alarm(s).")
    unlisted = total.false_alarms - counts.false_alarms[list(evaluation.curves)].sum()
    if unlisted:
        lines.append(f"{unlisted} of the false alarms are of classes that have no ground truth, and so no row.")
    suspects = len(evaluation.label_errors())
    if suspects:
        lines.append(f"{suspects} confident detection(s) have no label: possible label errors, which --out lists.")
    return lines
