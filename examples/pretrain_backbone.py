"""Trains YOLOv1's first 20 convolutions as a classifier, as the paper does before it trains the detector.

    python examples/pretrain_backbone.py --data FOLDER_OF_CLASS_FOLDERS --out backbone
    minidl train --model yolov1 --weights backbone/best.safetensors --data DATA

With no data it draws single shapes, and on a CPU then trains a backbone of an eighth of the width.
"""

import argparse

import numpy as np
from tqdm import tqdm

import detection
import minidl
from minidl import optim

BATCH = 32
PEAK_LR = 2e-3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a folder with a folder of images for each class")
    parser.add_argument("--epochs", type=detection.positive, default=10, help="passes over the training images (10)")
    parser.add_argument("--size", type=detection.positive, help="the input's side: 224, or 64 on a CPU")
    parser.add_argument(
        "--width", type=float, help="multiplies every layer's filters; the detector then takes the same"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default the GPU, if one works")
    parser.add_argument("--out", help="a new folder for the results")
    return parser.parse_args()


def train(network: detection.Network, data: detection.Dataset, epochs: int) -> None:
    optimizer = optim.AdamW(network.parameters(), weight_decay=0.05)
    loader = detection.Loader(data, network, BATCH, augmentation=detection.Augmentation(mosaic=0, scale=1.25))

    def learn(images: minidl.Array, **targets: minidl.Array) -> minidl.Array:
        loss = network.head.loss(network(images), targets)
        loss.backward()
        optimizer.step(zero_grad=True)
        return loss.data

    step = minidl.Replay(learn, network.device)  # moves the arrays to the device; on a GPU it is one CUDA graph
    total_steps = epochs * len(loader)
    for done, batch in enumerate(tqdm(loader.epochs(epochs), "training", total_steps, unit="step")):
        optimizer.lr = PEAK_LR * optim.warmup(done, total_steps // 10) * optim.cosine(done, total_steps)
        step(images=batch.images, **batch.targets)


def accuracy(network: detection.Network, data: detection.Dataset) -> float:
    """The fraction of the images whose class has the highest logit."""
    correct = 0
    with minidl.no_grad():
        for batch in detection.Loader(data, network, BATCH).epoch(0):
            (logits,) = network(batch.images)  # (images, 1, 1, classes)
            predicted = logits.astype(np.float32).numpy()[:, 0, 0].argmax(axis=1)
            correct += (predicted == batch.targets["labels"]).sum()
    return correct / len(data)


def main() -> None:
    args = parse_arguments()
    device = minidl.select_device(args.device)
    out = detection.new_folder(args.out, "backbone")
    side = args.size or (224 if device == "cuda" else 64)
    width = args.width or (1 if device == "cuda" or args.data else 0.125)
    data = detection.read_class_folders(args.data or detection.draw_single_shapes(out / "shapes", 1500, side))
    seen, unseen = data.hold_out(0.2)

    minidl.manual_seed(0)
    network = detection.Network(detection.yolov1_classifier(data.names, side, width)).to(device)
    train(network, seen, args.epochs)
    network.eval().save(out / "best.safetensors")
    print(f"Continue with: minidl train --model yolov1 --weights {out / 'best.safetensors'} --data DATA")
    print(f"accuracy {accuracy(network, unseen):.3f} on {len(unseen)} unseen images")


if __name__ == "__main__":
    raise SystemExit(detection.exit_status(main))
