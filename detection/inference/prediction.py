"""Runs a detector over images and videos, and writes what it finds. It never replaces a file."""

import contextlib
import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from detection.boxes import Detections
from detection.console import progress, say
from detection.data.dataset import Dataset
from detection.data.images import ImageLike, image_size, read_image
from detection.data.names import listed
from detection.errors import InputError
from detection.files import write_names
from detection.inference.detector import BATCH_SIZE, Detector
from detection.inference.drawing import detection_marks, draw_detections, draw_marks
from detection.inference.result_files import CocoResults, Json, OutputNames, as_json, as_yolo_labels
from detection.inference.selection import describe_cap
from detection.inference.sources import Source, open_video
from detection.inference.views import draw_candidates, draw_cells

KINDS = ("images", "json", "coco", "yolo", "cells", "candidates")  # of output
# The kinds that have a file for each source, with {} for its stem.
IMAGE_FILES = {"images": "{}.jpg", "yolo": "labels/{}.txt", "cells": "{}.cells.jpg", "candidates": "{}.candidates.jpg"}
VIDEO_FILES = {"images": "{}.mp4"}
JPEG_QUALITY = 90


@dataclass(frozen=True)
class Request:
    """What to look for, and what to write."""

    score: float
    iou: float
    labels: list[int] | None  # the classes to keep; None for all
    save: Sequence[str]  # some of KINDS
    out: Path
    ids: dict[str, Dataset] | None  # the splits whose ids COCO results get


class Prediction:
    """One run over some sources. A bad file costs only its own result, and is noted in `problems`."""

    def __init__(self, detector: Detector, sources: list[Source], request: Request) -> None:
        self.detector = detector
        self.request = request
        self.images = [source for source in sources if not source.is_video]
        self.videos = [source for source in sources if source.is_video]
        self.results: list[Json] = []  # the value of predictions.json
        self.problems: list[InputError] = []
        self.cutoffs: dict[str, float] = {}  # of the files on which the cap on candidates bit
        self.coco = None
        if "coco" in request.save:
            self.coco = CocoResults([source.path for source in self.images], detector.names, request.ids)
        self.output_names = OutputNames(request.out)
        if "yolo" in request.save:  # first, so that an image called "classes" can't take the name
            write_names(self.output_names.new_file("labels/classes.txt"), detector.names)
        self.stems = self.choose_stems(sources)

    def choose_stems(self, sources: list[Source]) -> dict[Source, str]:
        """Returns the stem of each source's files, and says which are not the source's own."""
        wanted = []
        for source in sources:
            patterns = VIDEO_FILES if source.is_video else IMAGE_FILES
            saved = [pattern for kind, pattern in patterns.items() if kind in self.request.save]
            wanted.append((source.name.with_suffix("").as_posix(), saved))
        stems = self.output_names.claim_all(wanted)
        renamed = [
            f"{source.path} as {stem}"
            for source, (own_stem, _), stem in zip(sources, wanted, stems, strict=True)
            if stem != own_stem
        ]
        if renamed:
            say(f"{len(renamed)} name(s) were taken, so their results are saved with a number: {listed(renamed, 5)}")
        return dict(zip(sources, stems, strict=True))

    def run(self) -> None:
        """Predicts on all the sources. What was found is written after Ctrl-C too."""
        only_for_images = [kind for kind in self.request.save if kind != "json" and kind not in VIDEO_FILES]
        if self.videos and only_for_images:
            say(f"{len(self.videos)} video(s) get no {' or '.join(only_for_images)} output, which only images have")
        try:
            self.predict_images()
            for source in self.videos:
                with self.noting_problems(source):
                    self.predict_video(source)
        finally:
            self.write_lists()
        if self.cutoffs:
            say(describe_cap(listed(list(self.cutoffs), 3), max(self.cutoffs.values())))

    @contextlib.contextmanager
    def noting_problems(self, source: Source) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.problems.append(error if error.file else InputError(error.message, source.path))
        except OSError as error:
            self.problems.append(InputError(f"its results could not be written ({error})", source.path))

    def stream(self, images: Iterable[ImageLike]) -> Iterator[Any]:
        """Yields each image's detections, or None. `run` warns of the cap itself, to name the files."""
        request = self.request
        options: dict[str, Any] = {"classes": request.labels, "problems": self.problems, "warn_of_cap": False}
        return self.detector.stream(images, request.score, request.iou, batch=BATCH_SIZE, **options)

    def predict_images(self) -> None:
        paths = [source.path for source in self.images]
        stream = self.stream(paths)
        for source, found in zip(self.images, progress(stream, "predicting", len(paths), delay=1), strict=True):
            if found is not None:
                detections = self.record(source, found)
                if self.coco:
                    self.coco.add(source.path, detections)
                with self.noting_problems(source):
                    self.write_image_files(source, found)

    def predict_video(self, source: Source) -> None:
        video = open_video(source.path)

        waiting: deque[tuple[Image.Image, float]] = deque()  # for their results; itertools.tee would hold dozens more

        def frames() -> Iterator[Image.Image]:
            with self.noting_problems(source):  # here, so that the frames before the damage keep their results
                for frame in video.frames():
                    image = Image.fromarray(frame.pixels)
                    waiting.append((image, frame.seconds))
                    yield image

        results = progress(self.stream(frames()), source.path.name, video.length, unit="frame")
        with contextlib.ExitStack() as stack:
            writer = None
            if "images" in self.request.save:
                from detection.inference.video import VideoWriter

                file = self.output_names.file(self.stems[source], VIDEO_FILES["images"])
                writer = stack.enter_context(contextlib.closing(VideoWriter(file, video.rate)))
            for number, found in enumerate(results):
                image, seconds = waiting.popleft()
                self.record(source, found, frame=number, seconds=round(seconds, 3))
                if writer:
                    draw_marks(image, detection_marks(found, found.names))
                    writer.write(image, seconds)

    def record(self, source: Source, found: Detections, **position: float) -> list[Json]:
        """Adds the entry of an image, or of a frame at `position`, to the results, and returns its detections."""
        detections = as_json(found)
        self.results.append({"image": str(source.path), **position, "detections": detections})
        if found.cutoff is not None:
            self.cutoffs[str(source.path)] = max(found.cutoff, self.cutoffs.get(str(source.path), 0))
        return detections

    def write_image_files(self, source: Source, found: Detections) -> None:
        save = self.request.save

        def file(kind: str) -> Path:
            return self.output_names.file(self.stems[source], IMAGE_FILES[kind])

        if "yolo" in save:
            file("yolo").write_text(as_yolo_labels(found, image_size(source.path)))
        if "images" in save:
            draw_detections(source.path, found).save(file("images"), quality=JPEG_QUALITY)
        if "cells" in save or "candidates" in save:
            image, _ = read_image(source.path)
            raw = self.detector.before_nms(source.path)
            if "candidates" in save:
                min_scores = self.detector.min_scores(self.request.score, self.request.labels)
                draw_candidates(image, raw, min_scores).save(file("candidates"), quality=JPEG_QUALITY)
            if "cells" in save:
                draw_cells(image, raw, self.detector).save(file("cells"), quality=JPEG_QUALITY)

    def write_lists(self) -> None:
        """Writes the files that hold the results of all the sources."""
        contents = self.coco.files() if self.coco else {}
        if "json" in self.request.save:
            contents["predictions.json"] = self.results
        for name, content in contents.items():
            self.output_names.new_file(name).write_text(json.dumps(content) + "\n")
