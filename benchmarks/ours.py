"""Times one job of ours, the way torch_peer.py times PyTorch's. Prints one JSON line.

    python benchmarks/ours.py MODEL JOB BATCH [--device cpu] [--size 640x352] [--classes 20]

train  the trainer's step on resident uint8 images: forward, the real loss, backward, clipping, AdamW, averaging
infer  from uint8 images to boxes on the host: the folded network, decoding and NMS
"""

import argparse
import functools
import gc
import json

import numpy as np

import detection
import minidl
from detection.batches.placement import fit
from detection.boxes import parse_size
from detection.heads import GroundTruth
from detection.training.step import Step, parameter_groups
from minidl import nn, optim
from minidl.cpu import memory

import turns

OBJECTS = 8  # in each image


def build_network(args):
    """With random weights, except for Yolo-Fastest, which is not built in."""
    if args.model == "yolo-fastest":
        cfg = turns.yolo_fastest_cfg()
        return detection.load_network(cfg.with_suffix(".weights"), cfg, size=args.size)
    names = [f"class {number}" for number in range(args.classes)]
    return detection.Network(detection.built_in(args.model, names, args.size and parse_size(args.size)))


def build_job(args):
    network = build_network(args).to(args.device)
    width, height = size = network.architecture.size
    rng = np.random.default_rng(0)
    images = minidl.to_device(rng.integers(256, size=(args.batch, height, width, 3), dtype=np.uint8), args.device)
    if args.job == "infer":
        detector = detection.Detector(network)
        placements = fit(np.array([size] * args.batch), size, "stretch")
        scores = minidl.to_device(detector.predict(images=images)[1][0], "cpu")
        threshold = float(np.sort(scores, axis=None)[-50:][0])  # about as many candidates as a trained model gives
        return lambda: detector.detect(images, placements, threshold, 0.45)

    ground_truth = []
    for _ in range(args.batch):
        centres = np.hstack([rng.uniform(0.2, 0.8, (OBJECTS, 2)), rng.uniform(0.05, 0.4, (OBJECTS, 2))])
        boxes = detection.to_corners(centres) * [width, height, width, height]
        ground_truth.append(GroundTruth(boxes, rng.integers(args.classes, size=OBJECTS)))
    targets = network.head.targets(ground_truth, size)
    targets = {name: minidl.to_device(array, args.device) for name, array in targets.items()}
    step = Step(network, parameter_groups(network))
    step.optimizer.lr = 2e-5
    return lambda: step(images, targets)


def plain_step(args):
    """A user's own model, from the separate layers."""

    def block(channels, filters):
        return nn.Conv2d(channels, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters), nn.LeakyReLU(0.1)

    widths = [(3, 24), (24, 48), (48, 96), (96, 192)]
    (width, height) = parse_size(args.size or 128)
    layers = [layer for pair in widths for layer in (*block(*pair), nn.MaxPool2d(2))]
    model = nn.Sequential(*layers, *block(192, 192), nn.Conv2d(192, args.classes, 1)).to(args.device)
    optimizer = optim.Adam(model.parameters(), 2e-5)

    def step(pixels):
        loss = (model(minidl.Tensor(minidl.scale_pixels(pixels))).astype(np.float32) ** 2).mean()
        loss.backward()
        optimizer.step(zero_grad=True)
        return loss.data

    pixels = np.random.default_rng(0).integers(256, size=(args.batch, height, width, 3), dtype=np.uint8)
    return functools.partial(minidl.Replay(step, args.device), pixels=minidl.to_device(pixels, args.device))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("job", choices=["train", "infer"])
    turns.add_arguments(parser)
    parser.add_argument("--export", metavar="FILE", help="only write the model as ONNX, for runtime_peer.py")
    args = parser.parse_args()
    if args.export:
        detection.export(build_network(args), args.export, "onnx")
        return
    memory.IDLE_SECONDS = 3600  # or the pool would give its memory back during a peer's turn, which the peers don't
    cupy = minidl.require_gpu() if args.device == "cuda" else None
    sync = cupy.cuda.Device().synchronize if cupy else lambda: None
    _job, result = turns.measure(lambda: (plain_step if args.model == "plain" else build_job)(args), sync, args.paced)
    if cupy:  # all that the pools hold, used or not, so it is no less than the peak that the peer reports
        caches = [r.graph_cache for r in gc.get_objects() if isinstance(r, minidl.Replay) and r.graph_cache]
        held = cupy.get_default_memory_pool().total_bytes() + sum(cache.memory.nbytes for cache in caches)
        result["peak_gb"] = round(held / 1e9, 2)
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
