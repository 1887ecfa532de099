"""minidl predict"""

from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from pathlib import Path

from detection.cli.shared import FLAGS, WEIGHTS, add_flags, load_detector, show
from detection.console import say
from detection.data.names import listed
from detection.data.splits import read_splits
from detection.errors import InputError
from detection.files import new_folder
from detection.inference.detector import IOU, SCORE, Detector, check_thresholds
from detection.inference.prediction import KINDS, Prediction, Request
from detection.inference.result_files import Json
from detection.inference.sources import find_sources

EXAMPLE = "--weights runs/train dog.jpg holiday/ --out found/"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="an image, a video, or a folder of them")
    add("--weights", required=True, help=WEIGHTS)
    add("--score", type=float, default=SCORE, help=f"keep detections that score above this ({SCORE})")
    add("--iou", type=float, default=IOU, help=f"NMS drops a box that overlaps a better one by more ({IOU})")
    add("--classes", metavar="NAMES", help="keep only these classes, by name or number, as in dog,cat")
    add("--out", metavar="DIR", help="where to write (runs/predict, ...); with --json alone, nothing is written")
    add("--save", metavar="KINDS", help=f"what to write, with commas, of {', '.join(KINDS)} (images,json)")
    add("--ids", metavar="DATA", help="give COCO results the image and category ids of this data set")
    add_flags(parser, *FLAGS)


def run(args: Namespace) -> None:
    check_thresholds(args.score, args.iou)
    save = kinds_to_save(args)
    problems: list[InputError] = []
    sources = find_sources(args.sources, problems)
    if not sources:
        raise summary_of(problems)
    detector = load_detector(args)
    labels = None if args.classes is None else wanted_labels(args.classes, detector)
    ids = read_splits(args.ids, images=False) if args.ids and "coco" in save else None
    out = new_folder(args.out, "predict", avoiding=()) if save else Path()

    prediction = Prediction(detector, sources, Request(args.score, args.iou, labels, save, out, ids))
    prediction.run()
    if prediction.results:
        show(args, prediction.results, *describe(prediction.results))
        if save:
            say(f"results are in {out}")
    problems += prediction.problems
    if problems:
        raise summary_of(problems)


def kinds_to_save(args: Namespace) -> list[str]:
    """Returns the kinds of output that the flags ask for."""
    if args.save:
        kinds = [kind.strip() for kind in args.save.split(",")]
    elif args.json and not args.out:
        kinds = []
    else:
        kinds = ["images", "json"]
    unknown = [kind for kind in kinds if kind not in KINDS]
    if unknown:
        raise InputError(f"--save takes {', '.join(KINDS)}, not {', '.join(map(repr, unknown))}")
    if args.ids and "coco" not in kinds:
        say("--ids has no effect without --save coco")
    return kinds


def wanted_labels(text: str, detector: Detector) -> list[int]:
    """Returns the labels of the classes that --classes lists. A name may have commas of its own."""
    parts = text.split(",")
    names = []
    while parts:
        lengths = [length for length in range(1, len(parts) + 1) if ",".join(parts[:length]).strip() in detector.names]
        length = max(lengths, default=1)
        names.append(",".join(parts[:length]).strip())
        parts = parts[length:]
    return detector.labels_of([name for name in names if name] or [text])


def describe(results: list[Json]) -> list[str]:
    """Returns a line for each file: what is in an image, or in how many of a video's frames each class is."""
    by_file = defaultdict(list)
    for result in results:
        by_file[result["image"]].append(result)
    lines = []
    for file, entries in by_file.items():
        names = [[detection["name"] for detection in entry["detections"]] for entry in entries]
        if "frame" in entries[0]:
            counts = Counter(name for in_frame in names for name in dict.fromkeys(in_frame))
            found = [f"{name} in {count} of {len(entries)} frames" for name, count in counts.items()]
        else:
            found = [f"{count} {name}" for name, count in Counter(names[0]).items()]
        lines.append(f"{file}: {', '.join(found) or 'nothing'}")
    return lines


def summary_of(problems: list[InputError]) -> InputError:
    """Returns one error for all the problems, with a line for each cause that names all its files."""
    if len(problems) == 1:
        return problems[0]
    by_cause = defaultdict(list)
    for problem in problems:
        by_cause[problem.message].append(str(problem.file))
    lines = [f"\n  {listed(sorted(files), len(files))}: {cause}" for cause, files in by_cause.items()]
    return InputError(f"{len(problems)} files had problems:{''.join(lines)}")
