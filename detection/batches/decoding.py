"""Decodes images in other processes. On threads, Pillow can't keep up with a GPU, however many cores there are.

Each decoding thread has a process of its own, so that no one pipe has to carry all the pixels. The processes are
loky's: multiprocessing would run the user's script again in each, or else fork a process that holds CUDA.
"""

import functools
import itertools
import os
import signal
import threading
import warnings
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from detection.boxes import Size
from detection.data.images import ImageLike, read_image
from detection.errors import InputError

WORTH_A_PROCESS = 200  # files; starting one takes as long as decoding about that many
IDLE_SECONDS = 10  # then a process ends, so that none outlives a parent that was killed; the next file restarts it

_files_seen = itertools.count()
_this_thread = threading.local()


def read_pixels(source: ImageLike, side: int, shrink: bool) -> tuple[np.ndarray, Size]:
    """What read_image gives, with the image as a (height, width, 3) uint8 array."""
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] == (3,) and source.size:
        height, width, _ = source.shape
        return np.ascontiguousarray(source), (width, height)
    image, size = read_image(source, side, shrink)
    return np.asarray(image), size


def new_process() -> Executor:
    import loky  # only a long run on a GPU needs it

    return loky.ProcessPoolExecutor(1, timeout=IDLE_SECONDS, initializer=be_quiet, env={"OMP_NUM_THREADS": "1"})


def be_quiet() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C, once
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # read_image has a limit of its own


@functools.cache
def decoding_threads(count: int) -> ThreadPoolExecutor:
    """The threads on which `decode` uses processes."""
    return ThreadPoolExecutor(count, initializer=mark_decoding_thread)


def mark_decoding_thread() -> None:
    _this_thread.process = None


def decode(source: ImageLike, side: int, shrink: bool) -> tuple[np.ndarray, Size]:
    """What read_pixels gives. On a decoding thread, and in a long run of files, that thread's process does the work."""
    on_decoding_thread = hasattr(_this_thread, "process")
    if not on_decoding_thread or not isinstance(source, str | Path) or next(_files_seen) < WORTH_A_PROCESS:
        return read_pixels(source, side, shrink)
    if _this_thread.process is None:
        _this_thread.process = new_process()
    try:
        return _this_thread.process.submit(read_pixels, os.path.abspath(source), side, shrink).result()
    except InputError:
        # Reading it here raises the error with the user's own path, or succeeds by a Pillow plugin that only we have.
        return read_pixels(source, side, shrink)
    except BrokenExecutor as error:
        _this_thread.process = None
        raise InputError("the process that was decoding it crashed, or was killed", source) from error
