"""Times a job in turns. Two processes that take turns meet the same machine, however its speed drifts."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

TURN = 0.3  # seconds, or one call if that takes longer


def add_arguments(parser):
    parser.add_argument("batch", type=int)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", help="such as 640x352; by default the model's own")
    parser.add_argument("--classes", type=int, default=20)
    parser.add_argument("--paced", action="store_true", help="take a turn for each line of standard input")


def yolo_fastest_cfg():
    return Path(os.environ["MINIDL_DATA"], "yolo_fastest/yolo-fastest-1.1_coco/yolo-fastest-1.1.cfg")


def timed(job, sync, calls):
    started = time.perf_counter()
    for _ in range(calls):
        job()
    sync()
    return (time.perf_counter() - started) / calls


def measure(build, sync, paced):
    """`build` gives the job. Paced, it prints a line when it is ready, and then each turn's milliseconds."""
    started = time.perf_counter()
    job = build()
    timed(job, sync, 1)
    first = time.perf_counter() - started
    timed(job, sync, 1)  # the second call may capture a graph
    calls = max(round(TURN / timed(job, sync, 1)), 1)
    times = []
    if paced:
        print("ready", flush=True)
    for _ in sys.stdin if paced else range(5):
        times.append(1e3 * timed(job, sync, calls))
        if paced:
            print(json.dumps(times[-1]), flush=True)
    return job, {"ms": round(statistics.median(times), 3), "first_step_s": round(first, 1)}
