"""Trains YOLOv1, and draws what it then finds in images that it has never seen.

With no arguments it draws its own data set of shapes. With --data it starts from an ImageNet backbone, as the paper
does, which it downloads once (14 MB). `minidl train` is this loop with validation, resuming and more options.
"""

import argparse
import time
from typing import Any, NamedTuple

from tqdm import tqdm

import detection
import minidl
from minidl import optim

SMALL_MODEL = "yolov1-small"
IMAGENET_WEIGHTS = "timm/mobilenetv2_100.ra_in1k"
FROZEN_LAYERS = 24  # MobileNetV2 down to stride 16: edges and textures, which suit any class and are slow to train
GOOD_SCORE = 0.5  # mAP50


class Recipe(NamedTuple):
    options: dict[str, Any]  # of `starting_network`
    epochs: int
    peak_lr: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a VOC, YOLO, COCO or CSV data set")
    parser.add_argument("--model", help=f"{SMALL_MODEL} trains from scratch; yolov1 is the paper's; any other works")
    parser.add_argument("--weights", help="trained weights to start from")
    parser.add_argument("--size", help="the input, as 224 or 320x192")
    parser.add_argument("--epochs", type=detection.positive, help="passes over the training images")
    parser.add_argument("--seed", type=int, default=0, help="for the first weights, the order and the augmentation")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default the GPU, if one works")
    parser.add_argument("--out", help="a new folder for the results")
    return parser.parse_args()


def choose_recipe(args: argparse.Namespace) -> Recipe:
    """The defaults that suit --data, --model and --weights."""
    if args.weights or args.model not in (None, SMALL_MODEL):  # a checkpoint says which model it is
        return Recipe({"model": args.model, "weights": args.weights}, epochs=60 if args.data else 5, peak_lr=3e-4)
    if not args.data:
        return Recipe({"model": SMALL_MODEL}, epochs=5, peak_lr=4e-3)
    if args.model == SMALL_MODEL:
        return Recipe({"model": SMALL_MODEL, "size": 256, "resize": "stretch"}, epochs=60, peak_lr=4e-3)
    try:
        weights = detection.weights_file(IMAGENET_WEIGHTS)
    except detection.InputError as error:
        raise detection.InputError(f"{error}. To train from scratch, add --model {SMALL_MODEL}") from error
    options = {
        "model": "yolov1-mobilenet",
        "weights": weights,
        "freeze": FROZEN_LAYERS,
        "size": 320,
        "resize": "stretch",
    }
    return Recipe(options, epochs=20, peak_lr=1e-3)


def fit(network: detection.Network, data: detection.Dataset, epochs: int, peak_lr: float, seed: int = 0) -> None:
    optimizer = optim.AdamW(network.parameters(), max_grad_norm=10)
    augmentation = detection.Augmentation(mosaic=0, scale=1.2)
    batch_size = 32 if len(data) >= 1000 else 8
    loader = detection.Loader(data, network, batch_size, augmentation=augmentation, seed=seed)

    def learn(images: minidl.Array, **targets: minidl.Array) -> minidl.Array:
        loss = network.head.loss(network(images), targets)
        loss.backward()
        optimizer.step(zero_grad=True)
        return loss.data

    step = minidl.Replay(learn, network.device)  # moves the arrays there; on a GPU the step becomes one CUDA graph
    total_steps = epochs * len(loader)
    bar = tqdm(loader.epochs(epochs), "training", total_steps, unit="step")
    for number, batch in enumerate(bar):
        optimizer.lr = peak_lr * optim.warmup(number, total_steps // 20) * optim.cosine(number, total_steps)
        loss = step(images=batch.images, **batch.targets)
        if number % 10 == 0:  # reading the loss makes Python wait for the GPU
            bar.set_postfix(loss=f"{float(loss):.3f}", refresh=False)


def advice(training_score: float, training_images: int) -> str:
    """Why the score on unseen images is low, and what to try."""
    if training_score < GOOD_SCORE:
        return "It has not yet learned its training images. Try more --epochs, or a larger --size for small objects."
    return (
        f"It has learned its {training_images} training images, but little that carries over to others: that is "
        "overfitting. Label more images, or use `minidl train`, whose longer runs have stronger augmentation."
    )


def main() -> None:
    args = parse_arguments()
    device = minidl.select_device(args.device)
    options, default_epochs, peak_lr = choose_recipe(args)
    out = detection.new_folder(args.out, "demo")
    data = args.data or detection.draw_shapes(out / "shapes", train=3000, val=300, side=112)
    train, unseen = detection.read_for_training(data)

    if args.size:
        options["size"] = args.size
    network = detection.starting_network(train, seed=args.seed, **options).to(device)
    width, height = network.architecture.size
    print(f"Training {options['model'] or args.weights} at {width}x{height}")

    epochs = args.epochs or default_epochs
    started = time.perf_counter()
    fit(network, train, epochs, peak_lr, args.seed)
    print(f"Trained on {epochs * len(train):,} images in {time.perf_counter() - started:.0f} s")

    network.save(out / "last.safetensors")
    detector = detection.Detector(network)
    shown = [sample.path for sample in unseen[:8]]
    detection.draw_sheet(detector, shown).save(out / "detections.png")
    print(f"The weights and a sheet of detections are in {out}")
    if not any(len(found.boxes) for found in detector.stream(shown)):
        print("The sheet has no box on it, because no detection scores 0.25 or more")

    seen = train[:300]
    training_score = detection.evaluate(detector, seen)["voc12"]
    unseen_score = detection.evaluate(detector, unseen)["voc12"]
    print(f"It scores {training_score:.3f} on {len(seen)} images that it trained on")
    if unseen_score < GOOD_SCORE:
        print(advice(training_score, len(train)))
    print(f"mAP50 {unseen_score:.3f} on {len(unseen)} unseen images")


if __name__ == "__main__":
    raise SystemExit(detection.exit_status(main))
