"""Does training in bfloat16 follow training in float32? Needs a GPU with tensor cores.

    python benchmarks/precision.py                 # YOLOv1's loss; fails if the means over any 25 steps are 15% apart
    python benchmarks/precision.py --data BCCD     # yolov3-tiny's test mAP50, for three seeds of each

Both sides have the same first weights, images and dropout.
"""

import argparse
import itertools
import os
import tempfile

import numpy as np

import detection
import minidl
from detection.training.step import Step, parameter_groups
from minidl.cuda import tensor_cores


def losses(data, bfloat16, steps=150, **options):
    minidl.manual_seed(0)
    network = detection.Network(detection.built_in("yolov1", data.names, **options)).to("cuda")
    step = Step(network, parameter_groups(network))
    curve = []
    if not bfloat16:  # cuBLAS can't be captured
        step.replay.graph_cache = None
    for number, batch in enumerate(itertools.islice(detection.Loader(data, network, 16).epochs(steps), steps)):
        step.optimizer.lr = 1e-4 * minidl.optim.warmup(number, 20)
        curve.append(float(step(batch.images if bfloat16 else batch.images / np.float32(255), batch.targets)))
    return np.array(curve)


def trained_map(data, seed, bfloat16):
    os.environ["MINIDL_CONV"] = "" if bfloat16 else "float32"
    tensor_cores.chosen.cache_clear()
    with tempfile.TemporaryDirectory() as out:
        options = {"size": 320, "epochs": 40, "validate_every": 40, "seed": seed, "device": "cuda"}
        run = detection.train(model="yolov3-tiny", data=data, out=out, **options)
        return detection.evaluate(detection.load(run.last), detection.read_dataset(data, "test"))["voc12"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data")
    if path := parser.parse_args().data:
        narrow, wide = (
            np.array([trained_map(path, seed, bfloat16) for seed in range(3)]) for bfloat16 in (True, False)
        )
        follows = abs(narrow.mean() - wide.mean()) <= np.ptp(wide)
    else:
        with tempfile.TemporaryDirectory() as folder:
            data = detection.read_dataset(detection.draw_shapes(folder, train=320, val=1, side=224))
            narrow, wide = (losses(data, bfloat16).reshape(-1, 25).mean(1) for bfloat16 in (True, False))
        follows = np.allclose(narrow, wide, rtol=0.15)
    print("bfloat16", narrow.round(3), "\nfloat32 ", wide.round(3))
    raise SystemExit(not follows)


if __name__ == "__main__":
    main()
