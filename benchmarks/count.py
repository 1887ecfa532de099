"""What one training step or one prediction asks of a GPU. These are counts, never times.

    SOFTGPU/run python benchmarks/count.py yolov3-tiny train [--kernels]

train    a step as the example takes it: forward, the loss, backward, clipping and AdamW
trainer  a replayed step of `minidl train`, which also copies its inputs in, and averages the weights
infer    a replayed prediction, from a 640x480 array to its boxes

It needs the softgpu emulator, which notes each launch with the bytes that its threads read and write. A cache would
serve some of those bytes. A step is counted at batch 1 and 2, so the difference is what each further image costs.
It does not note memsets, or copies that need no kernel.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

import detection
import minidl
from detection.training.step import Step, parameter_groups
from minidl import optim


class Counts(NamedTuple):
    launches: Counter  # by kernel
    other_bytes: Counter  # by kernel, of those that do no tensor-core work
    flops: int  # on the tensor cores, padding included


def counts_of(action, folder):
    """The Counts of one call of `action`."""
    gpu = minidl.require_gpu().cuda.Device()
    trace = folder / "trace"
    trace.write_text("")
    gpu.synchronize()
    os.environ["SOFTGPU_TRACE"] = str(trace)
    action()
    gpu.synchronize()
    del os.environ["SOFTGPU_TRACE"]

    launches = Counter()
    other_bytes = Counter()
    total_flops = 0
    for line in trace.read_text().splitlines():
        name, _grid, _block, read, written, flops, _instructions = line.split("\t")
        launches[name] += 1
        total_flops += int(flops)
        if int(flops) == 0:
            other_bytes[name] += int(read) + int(written)
    return Counts(launches, other_bytes, total_flops)


def count_prediction(network, folder):
    """The Counts of a replayed prediction, from a 640x480 array to its boxes."""
    detector = detection.Detector(network)
    image = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
    detector(image)
    detector(image)
    return counts_of(lambda: detector(image), folder)


def example_steps(network):
    """A function that takes a batch, and gives the step on it that is to be counted."""
    optimizer = optim.AdamW(network.parameters(), max_grad_norm=10)
    minidl.scale_pixels(minidl.to_device(np.zeros(8, np.uint8), "cuda"))  # the start-up check is not part of a step

    def learn(images, **targets):
        loss = network.head.loss(network(images), targets)
        loss.backward()
        optimizer.step(zero_grad=True)
        return loss.data

    return lambda batch: lambda: minidl.Replay(learn, "cuda")(images=batch.images, **batch.targets)


def trainer_steps(network):
    """The same, for the trainer's step."""
    step = Step(network, parameter_groups(network))

    def replayed(batch):
        for _ in ("eager", "captured"):
            step.take(batch.images, batch.targets)
        return lambda: step.take(batch.images, batch.targets)

    return replayed


def count_step(network, folder, step_on):
    """The launches of a step, and the bytes and FLOPs for each image in it."""
    data = detection.read_dataset(detection.draw_shapes(folder / "shapes", train=2, val=1, side=160))

    def counts_at(batch_size):
        batch, *_ = detection.Loader(data, network, batch_size).epochs(1)
        return counts_of(step_on(batch), folder)

    one = counts_at(1)
    two = counts_at(2)
    return Counts(one.launches, two.other_bytes - one.other_bytes, two.flops - one.flops)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("job", choices=["train", "trainer", "infer"])
    parser.add_argument("--size", type=int, help="by default the model's own")
    parser.add_argument("--kernels", action="store_true", help="also a row for each kernel")
    args = parser.parse_args()
    if "SOFTGPU_CARD" not in os.environ:
        sys.exit("this counts what the softgpu emulator notes, so run it under that")

    os.environ["MINIDL_AUTOTUNE"] = "0"  # an emulator's times mean nothing, and timing would add launches
    size = args.size and (args.size, args.size)
    network = detection.Network(detection.built_in(args.model, [str(label) for label in range(20)], size)).to("cuda")
    with tempfile.TemporaryDirectory() as folder:
        if args.job == "infer":
            launches, other_bytes, flops = count_prediction(network, Path(folder))
        else:
            steps = example_steps if args.job == "train" else trainer_steps
            launches, other_bytes, flops = count_step(network, Path(folder), steps(network))

    print("| Kernel | Launches | MB an image outside the GEMMs |\n| --- | --- | --- |")
    if args.kernels:
        for name, number in launches.most_common():
            print(f"| {name} | {number} | {other_bytes[name] / 1e6:.1f} |")
    print(f"| All | {launches.total()} | {other_bytes.total() / 1e6:.1f} |")
    print(f"\nThe tensor cores are issued {flops / 1e9:.1f} GFLOP an image.")


if __name__ == "__main__":
    main()
