"""A stand-in for CuPy and the driver, so that the GPU's own code runs without one: launcher, kernels and replay.

It shows that they compute the right values. It says nothing of speed, of races between blocks, or of CuPy itself.
"""

import contextlib
import ctypes
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np

from minidl import gpu
from minidl.cuda import compiler, function, launcher, side_stream, tensor_cores

from simulator import arrays

HERE = Path(__file__).parent
BUILD = Path(tempfile.gettempdir()) / "minidl-simulator"
ONE_AT_A_TIME = threading.Lock()  # the shim keeps its state in statics
FLAGS = """
-std=c++17 -O1 -shared -fPIC -w -Wno-psabi -fno-strict-aliasing -ffp-contract=off -fvisibility=hidden
-fsanitize=alignment -fsanitize-undefined-trap-on-error
"""
ENTRY = """
extern "C" __attribute__((visibility("default")))
int launch_{name}(Dim* sides, void** args, int* sizes, char* shared, int bytes) {{
    if (!sizes_match({name}, sizes)) return 2;
    return run_grid([](void** args) {{ call({name}, args); }}, sides[0], sides[1], args, shared, bytes, {cooperative});
}}"""


def host_source(source, capability):
    """The C++ for a kernel file: the shim, the file with stand-ins for its PTX, and an entry point for each kernel."""
    source = source.replace(compiler.read_source(compiler.SOURCES / "ptx.cuh"), "")
    source = source.replace(compiler.read_source(compiler.SOURCES / "hopper.cuh"), (HERE / "hopper_shim.h").read_text())
    source = source.replace("extern __shared__ __align__(1024) char shared[]", "char* shared = dynamic_shared")
    names = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", source)
    entries = [ENTRY.format(name=name, cooperative=int("sync" in source)) for name in names]
    return "\n".join([f"#define __CUDA_ARCH__ {capability}0", (HERE / "shim.h").read_text(), source, *entries])


def build(source, capability):
    """The kernel file as a library for the host, which is kept between runs."""
    text = host_source(source, capability)
    library = BUILD / f"{hashlib.sha256(text.encode()).hexdigest()}.so"
    if not library.exists():
        BUILD.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *FLAGS.split(), "-x", "c++", "-", "-o", partial], input=text, text=True, check=True)
        partial.replace(library)
    return ctypes.CDLL(library)


class Function:
    """A kernel, with CuPy's way of calling one."""

    max_dynamic_shared_size_bytes = 48 * 1024

    def __init__(self, entry):
        self.entry = entry
        self.ptr = self

    def __call__(self, grid, block, args, shared_mem):
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= 227 * 1024
        assert np.prod(block) <= 1024 and max(grid[1:], default=1) < 65536
        dimensions = np.array([(*sides, 1, 1)[:3] for sides in (grid, block)], np.int32)

        def launch():
            values = [np.array(arg.data.ptr if isinstance(arg, arrays.ndarray) else arg) for arg in args]
            pointers = np.array([value.ctypes.data for value in values])
            sizes = np.array([value.nbytes for value in values], np.int32)
            shared = np.zeros(shared_mem + 64, np.uint8)
            with ONE_AT_A_TIME:
                status = self.entry(dimensions.ctypes, pointers.ctypes, sizes.ctypes, shared.ctypes, shared_mem)
            assert status == 0, {1: "deadlock", 2: "an argument has the wrong size"}[status]
            assert not shared[shared_mem:].any(), "a write past the end of shared memory"

        arrays.call(launch)


class Event:
    """Work is done at once here, so there is nothing to wait for."""

    def __init__(self, block=False, disable_timing=False):
        pass

    def record(self, stream=None):
        pass

    def synchronize(self):
        pass


class Stream:
    """A capture here also runs its calls, so the graph's first launch has nothing left to do."""

    ptr = 0

    def __init__(self, non_blocking=False):
        pass

    def record(self, event=None):
        return Event()

    def wait_event(self, event):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def is_capturing(self):
        return arrays.capture.tape is not None

    def begin_capture(self):
        arrays.capture.tape = []

    def end_capture(self):
        calls = arrays.capture.tape
        arrays.capture.tape = None
        launches = []

        def launch(stream=None):
            for repeat in calls if launches else []:
                repeat()
            launches.append(None)

        return SimpleNamespace(launch=launch)


def encode_tensor_map(to, dtype, rank, base, sides, strides, *box):
    """Fills in the TensorMap of hopper_shim.h, within the limits that the driver's manual states."""
    if rank == 4:  # im2col
        low, high, _, rows, steps, *_ = box
    else:
        (_, rows, _), steps, *_ = box
        low = high = [0, 0]
    stride = steps[1:3]
    if to.value % 64 or any(step % 16 for step in strides) or max(stride) > 8 or max(map(abs, [*low, *high])) > 127:
        return 1
    fields = np.array([strides[0] // 2, 0, *[*sides, 1][:4], rows, *low, *high, *stride], np.int32)
    content = np.uint64(base.value).tobytes() + fields.tobytes()
    ctypes.memmove(to, content, len(content))
    return 0


class CurrentDevice(threading.local):
    id = 0


def fake_cupy(capability, gpus=1):
    """A module in CuPy's place. Its `contexts` are the GPUs that have been made current, or have run something."""
    cupy = ModuleType("cupy")
    cupy.contexts = set()
    current = CurrentDevice()
    pool = SimpleNamespace(malloc=None, free_all_blocks=lambda: None)

    class Device:
        mem_info = (1 << 30, 1 << 30)
        compute_capability = str(capability)
        attributes = MappingProxyType({"MultiProcessorCount": 2})

        def __init__(self, number=None):
            self.id = current.id if number is None else number

        def synchronize(self):
            pass

        def use(self):
            current.id = self.id
            cupy.contexts.add(self.id)

    def function_named(name):
        function = arrays.function_named(name)
        cupy.contexts.add(current.id)
        return function

    class Module:
        def load(self, cubin):
            with ONE_AT_A_TIME:
                self.library = build(cubin.decode().rstrip("\0"), capability)

        def get_function(self, name):
            return Function(getattr(self.library, f"launch_{name}"))

    # Its "cubin" is the source itself, which Module builds for the host.
    nvrtc = SimpleNamespace(
        NVRTCError=RuntimeError,
        getVersion=lambda: (13, 0),
        createProgram=lambda source, *_: source,
        compileProgram=lambda *_: None,
        getCUBIN=str.encode,
        destroyProgram=lambda _: None,
    )
    runtime = SimpleNamespace(
        getDeviceCount=lambda: gpus,
        getDeviceProperties=lambda number: {"name": b"simulated", "pciBusID": number, "uuid": b""},
    )
    cupy.cuda = SimpleNamespace(
        nvrtc=nvrtc,
        runtime=runtime,
        Device=Device,
        driver=SimpleNamespace(
            funcSetAttribute=setattr, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES="max_dynamic_shared_size_bytes"
        ),
        Module=Module,
        Event=Event,
        get_current_stream=Stream,
        Stream=Stream,
        MemoryPool=lambda allocator: pool,
        using_allocator=lambda allocator: contextlib.nullcontext(),
    )
    cupy.ndarray = arrays.ndarray
    cupy.asarray = arrays.asarray
    cupy.get_default_memory_pool = lambda: pool
    cupy.__getattr__ = function_named
    return cupy


def report_driver_version(version):
    version.contents.value = 13000


FAKE_DRIVER = SimpleNamespace(
    cuDriverGetVersion=report_driver_version,
    cuTensorMapEncodeTiled=encode_tensor_map,
    cuTensorMapEncodeIm2col=encode_tensor_map,
)
# All that the package remembers of a GPU.
CACHED = [
    gpu.driver,
    gpu.import_cupy,
    gpu.require_gpu,
    gpu.capability,
    gpu.multiprocessors,
    tensor_cores.chosen,
    tensor_cores.get_autotuner,
    compiler.get_cubin,
    compiler.load_module,
    function.load_function,
    launcher.get_function,
]


def forget_the_device():
    for cached_function in CACHED:
        cached_function.cache_clear()


@contextlib.contextmanager
def simulated_gpu(monkeypatch, capability, gpus=1):
    """Puts the stand-ins in place. The tensor-core kernel is trusted at once, which saves seconds in each test."""
    cupy = fake_cupy(capability, gpus)
    with monkeypatch.context() as patch, tempfile.TemporaryDirectory() as cache:
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setenv("CUPY_CACHE_DIR", cache)
        patch.setattr(gpu, "driver", lambda: FAKE_DRIVER)
        patch.setattr(side_stream, "_idle_streams", {})
        patch.setattr(tensor_cores, "worst_error", lambda _: 0.0)
        forget_the_device()
        try:
            yield cupy
        finally:
            forget_the_device()
