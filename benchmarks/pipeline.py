"""Does training from JPEG files keep up with the bare step? Prints images per second, as a Markdown table.

    python benchmarks/pipeline.py --device cuda [--model yolov3-tiny] [--batch 64] [--images 6400]

It times the trainer's own epochs, with mosaic on and at one size, beside its step on a batch that is already there.
The images are drawn shapes, as 640x640 JPEGs.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import detection
import minidl
from detection.training.recipe import Options
from detection.training.trainer import begin


def rate(action, images):
    started = time.perf_counter()
    action()
    return images / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", default="yolov3-tiny")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--images", type=int, default=6400)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = detection.draw_shapes(Path(folder, "shapes"), train=64, val=8, side=640)
        options = Options(data=data, model=args.model, batch=args.batch, multi_scale=False)
        trainer = begin(options, lambda: detection.Run(Path(folder)), args.device, minidl.distributed.World())
        drawn = trainer.loader.data
        many = replace(drawn, samples=(drawn.samples * args.images)[: args.images])
        trainer.data = trainer.data._replace(train=many)
        trainer.loader = loader = detection.Loader(many, trainer.network, args.batch)
        trainer.set_augmentation(0)
        batch = next(loader.epoch(0))

        def bare(steps):
            float([trainer.step(batch.images, batch.targets) for _ in range(steps)][-1])

        bare(3)
        rates = {"First epoch": rate(lambda: trainer.train_epoch(0), len(many))}
        rates["From the cache"] = rate(lambda: trainer.train_epoch(1), len(many))
        step = rate(lambda: bare(len(loader)), len(loader) * len(batch.images))
        loader.cache.clear()
        loader.cache_bytes_left = 0
        rates["With no room to keep any"] = rate(lambda: trainer.train_epoch(2), len(many))
    print("| Images come | Each second | Of the bare step's |\n" + "| --- " * 3 + "|")
    for name, value in (rates | {"The bare step": step}).items():
        print(f"| {name} | {value:,.1f} | {value / step:.2f} |")


if __name__ == "__main__":
    main()
