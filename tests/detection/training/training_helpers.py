"""What the tests of training share: small runs, and the command in a process of its own."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[3]
# With dropout, so that every kind of random state is in play.
SMALL = {"model": "yolov1", "width": 0.02, "size": 64, "grid": 2, "dropout": 0.5, "batch": 5, "device": "cpu"}
TINY = {"model": "yolov1-small", "width": 0.1, "size": 32, "device": "cpu"}


def cfg(classes=5, anchors="18,18", net="", norm=0):
    """The text of a cfg with four strided convolutions and one [yolo] layer."""
    count = len(anchors.split(",")) // 2
    block = f"[convolutional]\nbatch_normalize={norm}\nfilters=8\nsize=3\nstride=2\npad=1\nactivation=leaky\n"
    last = f"[convolutional]\nfilters={count * (5 + classes)}\nactivation=linear\n"
    output = f"[yolo]\nanchors={anchors}\nnum={count}\nclasses={classes}\n"
    return f"[net]\nwidth=64\nheight=64\n{net}\n{block * 4}{last}{output}"


def flags(**options):
    return [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]


def command(*arguments, processes=None):
    launcher = []
    if processes:
        launcher = [shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec", "-n", str(processes)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    # A test run in the background ignores SIGINT, and its children would too.
    return subprocess.Popen(
        [*launcher, sys.executable, *map(str, arguments)],
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def assert_same_run(one, other):
    for name in ("last.safetensors", "best.safetensors", "metrics.csv"):
        assert (one / name).read_bytes() == (other / name).read_bytes()
