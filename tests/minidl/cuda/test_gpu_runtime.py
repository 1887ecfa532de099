"""GPU start-up, threads, the kernel launcher and the cubin cache.

GPU code runs in a subprocess, because a failed launch or capture can invalidate the CUDA context.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import detection
import minidl
from minidl.cuda import compiler, tensor_cores

from helpers import lively, run_python

KERNEL_SOURCE = """
extern "C" __global__ void write_one(float* out) {
    extern __shared__ float buffer[];
    buffer[0] = 1;
    out[0] = buffer[0];
}
"""
# Launches write_one.cu once for each argument, which is the size of the dynamic shared memory in bytes.
LAUNCH_SCRIPT = """
    import pathlib, sys
    import minidl, numpy as np
    minidl.select_device("cuda")
    kernel = minidl.cuda.Kernel(pathlib.Path("write_one.cu").absolute(), "write_one")
    for shared_bytes in map(int, sys.argv[1:]):
        output = minidl.to_device(np.zeros(1, np.float32), "cuda")
        kernel.launch(1, 1, output, shared=shared_bytes)
        assert output.get().tolist() == [1]
"""


@pytest.fixture
def compute_capability(real_gpu):
    return minidl.gpu.capability()


def assert_success(result):
    assert result.returncode == 0, result.stderr[-1500:]


# Start-up


def test_gpu_start_up_compiles_no_cpu_kernels(real_gpu, tmp_path):
    """With an empty kernel cache, an op on a GPU array does not start the compilation of the CPU kernels."""
    pytest.importorskip("numba")
    script = """
        import os, sys
        import minidl, numpy as np

        def exit_on_compiler_process(event, arguments):
            if event == "subprocess.Popen" and arguments[0] == sys.executable:
                os.write(2, f"a Python subprocess was started: {arguments[1]}".encode())
                os._exit(1)

        sys.addaudithook(exit_on_compiler_process)
        minidl.scale_pixels(minidl.to_device(np.zeros(8, np.uint8), "cuda"))
        assert "numba" not in sys.modules, "numba was imported"
    """
    assert_success(run_python(script, cwd=tmp_path, XDG_CACHE_HOME=tmp_path))


def test_save_from_gpu_compiles_no_cub_kernels(real_gpu, tmp_path):
    """The NaN check in `Network.save` does not compile a CUB reduction, which takes seconds for each array shape."""
    script = """
        import os
        import cupy, detection

        create_program = cupy.cuda.nvrtc.createProgram

        def exit_on_cub_source(source, *arguments):
            if "cupy_cub_" in source:
                os.write(2, b"NVRTC received the source of a CUB reduction")
                os._exit(1)
            return create_program(source, *arguments)

        cupy.cuda.nvrtc.createProgram = exit_on_cub_source
        network = detection.Network(detection.built_in("yolov1-small", ["a"], (32, 32), width=0.25)).to("cuda")
        network.save("model.safetensors")
    """
    assert_success(run_python(script, cwd=tmp_path, CUPY_CACHE_DIR=tmp_path / "kernels"))


def test_driver_error_in_start_up_check_selects_next_kernel(monkeypatch):
    """A rejected module load or launch raises CUDADriverError, which is a RuntimeError but not a DeviceError."""

    def raise_driver_error(kernel):
        raise RuntimeError("CUDA_ERROR_INVALID_VALUE: invalid argument")

    monkeypatch.setattr(tensor_cores, "worst_error", raise_driver_error)
    with pytest.warns(UserWarning, match="CUDA_ERROR_INVALID_VALUE"):
        assert not tensor_cores.passes_check("hopper")


# Threads


def test_threads_sharing_a_replay_receive_their_own_results(tmp_path, compute_capability):
    """4 threads call one Replay, as they do when they share one Detector. Each result matches the caller's input."""
    if compute_capability < 80:
        pytest.skip("Replay captures a CUDA graph only with compute capability 8.0 or higher")
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import minidl, numpy as np

        minidl.select_device("cuda")
        replay = minidl.Replay(lambda values: values + 1, "cuda", to_host=True)
        for _ in range(3):  # eager call, capture, first replay
            replay(values=np.zeros(1024, np.float32))

        def count_mismatches(thread_index):
            values = np.full(1024, thread_index, np.float32)
            return sum(not np.array_equal(replay(values=values), values + 1) for _ in range(300))

        with ThreadPoolExecutor(4) as executor:
            mismatch_count = sum(executor.map(count_mismatches, range(4)))
        assert mismatch_count == 0, f"{mismatch_count} of 1200 calls returned the result for another input"
    """
    assert_success(run_python(script, cwd=tmp_path))


@pytest.mark.parametrize("to_host", [False, True])
def test_threads_with_their_own_streams_share_a_replay(gpu_with_graphs, to_host):
    cupy = minidl.require_gpu()
    replay = minidl.Replay(lambda values: values + 1, gpu_with_graphs, to_host=to_host)

    def collect_results(thread_index):
        with cupy.cuda.Stream(non_blocking=True):
            results = [replay(values=np.full(64, 100 * thread_index + call, np.float32)) for call in range(20)]
            return [int(minidl.to_device(result, "cpu")[-1]) for result in results]

    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(collect_results, range(4)))
    assert actual == [[100 * thread_index + call + 1 for call in range(20)] for thread_index in range(4)]


def test_threads_sharing_a_detector_receive_their_own_detections(gpu_with_graphs):
    network = lively(detection.built_in("yolov1-small", ["a", "b"], (32, 32), width=0.25)).to(gpu_with_graphs)
    images = list(np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8))
    expected = [detection.Detector(network)(image, score=0).scores.tolist() for image in images]
    assert len(set(map(tuple, expected))) == 4
    shared_detector = detection.Detector(network)
    with ThreadPoolExecutor(4) as executor:
        actual = executor.map(lambda image: shared_detector(image, score=0).scores.tolist(), images * 5)
        assert list(actual) == expected * 5


def test_two_threads_capture_separate_replays_concurrently(tmp_path, compute_capability):
    """The device synchronization before one Replay's capture does not invalidate a capture on another thread."""
    if compute_capability < 80:
        pytest.skip("Replay captures a CUDA graph only with compute capability 8.0 or higher")
    script = """
        import threading, warnings
        from concurrent.futures import ThreadPoolExecutor
        import cupy, minidl, numpy as np

        TIMEOUT_SECONDS = 2
        capture_started, second_call_finished = threading.Event(), threading.Event()

        def add_one_with_delay(values):
            if cupy.cuda.get_current_stream().is_capturing():
                capture_started.set()
                second_call_finished.wait(TIMEOUT_SECONDS)  # simulates the host time of a forward pass
            return values + 1

        def call_second_replay():
            capture_started.wait(TIMEOUT_SECONDS)
            try:
                return second_replay(values=values)
            finally:
                second_call_finished.set()

        minidl.select_device("cuda")
        values = np.zeros(1024, np.float32)
        first_replay = minidl.Replay(add_one_with_delay, "cuda", to_host=True)
        second_replay = minidl.Replay(lambda values: values + 1, "cuda", to_host=True)
        first_replay(values=values)  # the first call of a Replay is eager, and the second is captured
        second_replay(values=values)
        with warnings.catch_warnings(record=True) as recorded_warnings, ThreadPoolExecutor(2) as executor:
            warnings.simplefilter("always")
            futures = [executor.submit(first_replay, values=values), executor.submit(call_second_replay)]
            errors = [repr(future.exception()) for future in futures if future.exception()]
        errors += [str(warning.message) for warning in recorded_warnings if "CUDA graph" in str(warning.message)]
        assert not errors, errors
        assert all(np.array_equal(future.result(), values + 1) for future in futures)
    """
    assert_success(run_python(script, cwd=tmp_path))


def test_tma_descriptor_is_encoded_on_a_new_thread(tmp_path, compute_capability):
    """A new thread has no current CUDA context, and an allocation from the memory pool does not set one.

    Only a driver that requires a current context in cuTensorMapEncodeTiled can make this test fail.
    """
    if compute_capability != 90:
        pytest.skip("requires compute capability 9.0")
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import minidl
        from minidl.cuda import tma

        minidl.select_device("cuda")
        cupy = minidl.require_gpu()
        matrices = cupy.empty((1, 64, 64), "bfloat16")
        tma.matrix_map(matrices, box_rows=64)
        cupy.empty((1, 64, 64), "bfloat16")  # leaves a free block in the memory pool

        def allocate_and_encode():  # the calls of a bfloat16 convolution before its first kernel launch
            cupy.empty((1, 64, 64), "bfloat16")
            tma.matrix_map(matrices, box_rows=64)

        with ThreadPoolExecutor(1) as executor:
            executor.submit(allocate_and_encode).result()
    """
    assert_success(run_python(script, cwd=tmp_path))


# Launcher and cubin cache


def test_launch_accepts_large_shared_memory_after_a_smaller_launch(real_gpu, tmp_path):
    """`Kernel.launch` accepts shared=8192 again after a launch of the same kernel with shared=1024."""
    (tmp_path / "write_one.cu").write_text(KERNEL_SOURCE)
    assert_success(run_python(LAUNCH_SCRIPT, 8192, 1024, 8192, cwd=tmp_path))


def test_truncated_cubin_in_cache_is_recompiled(real_gpu, tmp_path):
    """A zero-length file in CUPY_CACHE_DIR is recompiled instead of being passed to cuModuleLoad."""
    (tmp_path / "write_one.cu").write_text(KERNEL_SOURCE)
    cache_directory = tmp_path / "kernels"
    assert_success(run_python(LAUNCH_SCRIPT, 1024, cwd=tmp_path, CUPY_CACHE_DIR=cache_directory))
    cache_files = [path for path in cache_directory.rglob("*") if path.is_file()]
    assert cache_files
    for path in cache_files:
        path.write_bytes(b"")
    assert_success(run_python(LAUNCH_SCRIPT, 1024, cwd=tmp_path, CUPY_CACHE_DIR=cache_directory))


def test_unwritable_cache_does_not_prevent_a_launch(real_gpu, tmp_path):
    """CUPY_CACHE_DIR is below a file, so that not even root can create it."""
    (tmp_path / "write_one.cu").write_text(KERNEL_SOURCE)
    script = LAUNCH_SCRIPT.replace(
        "    kernel =", "    import os; os.environ['CUPY_CACHE_DIR'] = 'write_one.cu/kernels'\n    kernel ="
    )
    assert_success(run_python(script, 1024, cwd=tmp_path))


@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.5, 0.99])
def test_truncated_cache_entry_reads_as_missing(tmp_path, monkeypatch, kept_fraction):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    content = bytes(range(256)) * 4
    compiler.write_cache_entry("key", content)
    assert compiler.read_cache_entry("key") == content
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[: int(kept_fraction * len(content))])
    assert compiler.read_cache_entry("key") is None
