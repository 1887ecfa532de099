"""minidl beside its peers, each in a process of its own, as a Markdown table. Above 1, we are faster.

    python benchmarks/compare.py --device cpu [--untuned]
    python benchmarks/compare.py --device cuda [--untuned] [--compile]

We take turns with one peer at a time, and a ratio is the median over those pairs of turns. On a CPU, PyTorch gets the
better of its two layouts, and inference is also compared with OpenCV, onnxruntime and OpenVINO on our ONNX export.
Yolo-Fastest needs its cfg, under MINIDL_DATA. With MINIDL_CONV=mma, a Hopper GPU runs the kernel of other cards.
"""

import argparse
import importlib.util
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
JOBS = {
    "cuda": [
        *["yolov1 train 64", "yolov3 train 32", "yolov3-tiny train 64"],
        *["yolov3 infer 1", "yolov3-tiny infer 1", "yolov3 infer 32"],
    ],
    "cpu": [
        *["yolov3-tiny infer 1", "yolov3 infer 1", "yolov1 infer 1", "yolov1-mobilenet infer 1"],
        *(["yolo-fastest infer 1"] if "MINIDL_DATA" in os.environ else []),
        *["yolov3-tiny train 8", "yolov3 train 8", "yolov1 train 8"],
    ],
}
UNTUNED = [
    "yolov3-tiny infer 5 --size 640x352 --classes 1",
    "yolov3 infer 1 --size 608 --classes 80",
    "yolov3-tiny train 5 --size 640x352 --classes 80",
    "yolov3-tiny train 16 --size 160 --classes 1",
    "yolov1-mobilenet train 5",
    "plain train 16",
]
RUNTIMES = {"OpenCV": "cv2", "onnxruntime": "onnxruntime", "OpenVINO": "openvino"}  # and the module of each

# The OpenBLAS settings, where a system has them, halve NumPy's rate.
OURS = {name: value for name, value in os.environ.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
OURS["PYTHONPATH"] = os.pathsep.join([str(HERE.parent), os.environ.get("PYTHONPATH", "")])
# The peers at their best: glibc keeps the memory that they free, as our pool keeps ours.
PEERS = OURS | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


class Side:
    """A benchmark's process, which has warmed up and waits for its turns."""

    def __init__(self, words, device, environment):
        script, *arguments = words
        command = [sys.executable, HERE / script, *arguments, "--device", device, "--paced"]
        self.process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def answer(self):
        return self.process.stdout.readline() or sys.exit(f"failed: {self.process.args}")

    def turn(self):
        time.sleep(0.05)  # until the other side's idle threads have stopped spinning
        os.write(self.process.stdin.fileno(), b"\n")
        return json.loads(self.answer())

    def report(self):
        """On a CPU, the peak is the process's resident memory."""
        self.process.stdin.close()
        report = json.loads(self.answer())
        return {"peak_gb": os.wait4(self.process.pid, 0)[2].ru_maxrss * 1024 / 1e9} | report


class Result(NamedTuple):
    """Of one peer."""

    ms: float
    ratios: list[float]
    report: dict

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    @property
    def ratio_with_range(self):
        return f"{self.ratio:.2f} ({min(self.ratios):.2f} to {max(self.ratios):.2f})"


def torch_words(job, mode):
    model, kind, *rest = job.split()
    return ["torch_peer.py", model, kind, mode, *rest]


def take_turns(ours, words, args):
    peer = Side(words, args.device, PEERS)
    peer.answer()
    pairs = [(ours.turn(), peer.turn()) for _ in range(args.turns)]
    report = peer.report()
    return Result(report["ms"], [theirs / own for own, theirs in pairs], report)


def runtime_cells(ours, job, args):
    """The time of each runtime that is installed, then the ratio to the best of them."""
    _, kind, batch, *_ = job.split()
    results = {}
    if kind == "infer":
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.onnx")
            subprocess.run([sys.executable, HERE / "ours.py", *job.split(), "--export", file], env=OURS, check=True)
            for name in (name for name, module in RUNTIMES.items() if importlib.util.find_spec(module)):
                results[name] = take_turns(ours, ["runtime_peer.py", name, file, batch], args)
    best = min(results.values(), key=lambda result: result.ratio, default=None)
    return [f"{results[name].ms:.1f}" if name in results else "" for name in RUNTIMES] + [
        best.ratio_with_range if best else ""
    ]


def compare(job, modes, args):
    """Prints the job's row, and returns the name of the GPU, if one was used."""
    ours = Side(["ours.py", *job.split()], args.device, OURS)
    ours.answer()
    results = [take_turns(ours, torch_words(job, mode), args) for mode in modes]
    if args.device == "cpu":
        results = [min(results, key=lambda result: result.ratio)]
    cells = [cell for result in results for cell in (f"{result.ms:.2f}", result.ratio_with_range)]
    if args.device == "cpu":
        cells += runtime_cells(ours, job, args)
    own = ours.report()
    peaks = [f"{own['peak_gb']:.2f}", f"{results[0].report['peak_gb']:.2f}"]
    row = [job, f"{own['ms']:.2f}", *cells, *peaks, str(own["first_step_s"])]
    print(f"| {' | '.join(row)} |", flush=True)
    return results[0].report.get("gpu")


def fill_compile_cache(jobs, device):
    """Side by side, before anything is timed."""
    for side in [Side(torch_words(job, "compile"), device, PEERS) for job in jobs]:
        side.answer()
        side.turn()
        side.report()


def cpu_name():
    info = Path("/proc/cpuinfo")
    fields = re.findall(r"^(?:model name|cpu family)\s*: (.*)", info.read_text() if info.exists() else "", re.M)
    name = f"{fields[1]} (family {fields[0]})" if len(fields) > 1 else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {name}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=JOBS, required=True)
    parser.add_argument("--compile", action="store_true", help="on a GPU, also against torch.compile")
    parser.add_argument("--untuned", action="store_true", help="other models, sizes and batches")
    parser.add_argument("--only", default="", help="the jobs whose names have this in them, such as 'yolov1 train'")
    parser.add_argument("--turns", type=int, default=9)
    args = parser.parse_args()
    jobs = [job for job in (UNTUNED if args.untuned else JOBS[args.device]) if args.only in job]

    if args.device == "cpu":
        modes = ["amp", "default"]  # channels-last and channels-first, both in float32
        peers = ["PyTorch, ms", "Ratio", *(f"{name}, ms" for name in RUNTIMES), "Ratio to the best"]
    else:
        modes = ["amp", "compile"] if args.compile else ["amp"]
        peers = [column for mode in modes for column in (f"{mode}, ms", "Ratio")]
        if args.compile:
            fill_compile_cache(jobs, args.device)
    columns = ["Job, batch", "Ours, ms", *peers, "Peak GB", "PyTorch's", "First step, s"]
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    print(*{compare(job, modes, args) or cpu_name() for job in jobs})


if __name__ == "__main__":
    main()
