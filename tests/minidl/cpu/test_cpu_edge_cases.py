"""The CPU's kernels, allocator and compiler on unusual strides, values and hosts."""

import sys

import numpy as np
import pytest

import minidl
from minidl import Tensor, cpu, fused, nn, ops
from minidl.cpu.memory import Gaps

from helpers import run_python

RELU_SCRIPT = """
import minidl, numpy as np
print(int(minidl.ops.relu(minidl.Tensor(np.ones(5000, np.float32))).numpy().sum()))
"""

requires_kernels = pytest.mark.skipif(not cpu.is_installed(), reason="requires Numba")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="requires /proc and resource limits")


def make_tensor(values, requires_grad=False):
    return Tensor(np.array(values, np.float32), requires_grad)


def sample_normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def compute_output_and_gradient(function, array):
    inputs = Tensor(array, requires_grad=True)
    output = function(inputs)
    (output * output).sum().backward()
    return output.numpy(), inputs.grad


def test_channel_mean_is_accurate_for_a_large_batch():
    """The mean over axes (0, 1, 2) of shape (100, 224, 224, 3) has a relative error below 1e-4."""
    images = Tensor(np.full((100, 224, 224, 3), 0.485, np.float32))
    np.testing.assert_allclose(images.mean((0, 1, 2)).numpy(), 0.485, rtol=1e-4)


def test_bias_gradient_is_accurate_for_a_large_batch():
    bias = make_tensor(np.zeros(3), requires_grad=True)
    (make_tensor(np.zeros((2_000_000, 3))) + bias).backward(np.full((2_000_000, 3), 0.485, np.float32))
    np.testing.assert_allclose(bias.grad, 0.485 * 2_000_000, rtol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_allocator_always_takes_the_first_gap_that_fits(seed):
    generator = np.random.default_rng(seed)
    gaps = Gaps(0, 1 << 20)
    live = [(gaps.take(1), 1) for _ in range(2000)]
    for _ in range(4000):
        if generator.random() < 0.6:
            gaps.give_back(*live.pop(generator.integers(len(live))))
        else:
            size = int(generator.integers(2, 9))
            expected = next(start for start, stop in gaps.gaps if stop - start >= size)
            assert gaps.take(size) == expected
            live.append((expected, size))
    assert gaps.first_fits


# CPU kernels


@requires_kernels
def test_max_pool_gradient_of_newaxis_view_matches_reference():
    """`image[None]` has a batch stride of 0. Its max-pool gradient matches the reference in 3 consecutive calls."""
    images = sample_normal(8, 8, 3)[None]
    with minidl.reference():
        expected_output, expected_gradient = compute_output_and_gradient(ops.max_pool2d, images)
    for _ in range(3):
        output, gradient = compute_output_and_gradient(ops.max_pool2d, images)
        np.testing.assert_allclose(output, expected_output, rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-3, atol=1e-3)


@requires_kernels
def test_max_pool_backward_of_a_slice_writes_within_bounds(tmp_path):
    """The backward pass of `max_pool2d(x[:, :8])` does not overwrite the outputs of earlier ops."""
    script = """
        import numpy as np
        from minidl import Tensor, ops
        outputs = [ops.relu(Tensor(np.ones((1, 16, 16, 8), np.float32))).numpy() for _ in range(6)][1:]
        x = Tensor(np.ones((1, 64, 16, 8), np.float32), requires_grad=True)
        ops.max_pool2d(x[:, :8]).sum().backward()
        overwritten_count = sum(int((array != 1).sum()) for array in outputs)
        assert overwritten_count == 0, f"overwritten_count={overwritten_count}"
    """
    result = run_python(script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-300:]


@requires_kernels
def test_fused_batch_norm_variance_is_accurate_for_nearly_constant_images():
    """With 1 thread and input of shape (16, 416, 416, 3), the batch variance has a relative error below 0.5%."""
    generator = np.random.default_rng(0)
    images = np.full((16, 416, 416, 3), 250 / 255, np.float32)
    for image in images:
        for row, column in generator.integers(0, 396, (28, 2)):
            image[row : row + 3, column : column + 20] = 30 / 255
    minidl.manual_seed(0)
    convolution, batch_norm = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16, momentum=1.0)
    thread_count = minidl.get_num_threads()
    minidl.set_num_threads(1)
    try:
        with minidl.no_grad():
            nn.Sequential(convolution, batch_norm)(Tensor(images))
            channels = convolution(Tensor(images)).numpy().reshape(-1, 16).T
    finally:
        minidl.set_num_threads(thread_count)
    (variance,) = (array for name, array in batch_norm.state_dict().items() if "var" in name)
    np.testing.assert_allclose(variance, [channel.astype(np.float64).var() for channel in channels], rtol=5e-3)


def test_frozen_batch_norm_input_gradient_is_independent_of_input(device):
    """With training=False the input gradient is grad * weight / std, even if one input element is inf."""
    values = np.ones((2, 32, 32, 16), np.float32)
    values[0, 0, 0, 0] = np.inf
    x = Tensor(values, requires_grad=True).to(device)
    mean, variance = (make_tensor(np.full(16, value)).to(device) for value in (0, 4))
    with np.errstate(all="ignore"):
        ops.batch_norm(x, mean, variance, training=False, eps=0).backward(np.ones_like(values))
    np.testing.assert_allclose(minidl.to_device(x.grad, "cpu"), 0.5, rtol=1e-6)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("stride", [0, 4096])
def test_stride_of_an_axis_of_length_one_is_ignored(axis, stride):
    """NumPy calls such an array contiguous, whatever that stride is."""
    shape = [2, 6, 6, 8]
    shape[axis] = 1
    values = sample_normal(*shape)
    strides = list(values.strides)
    strides[axis] = stride
    view = np.lib.stride_tricks.as_strided(values, strides=strides)
    convolution = nn.Conv2d(shape[3], 8, 3, padding=1)
    for function in (nn.MaxPool2d(3, 1, 1), nn.BatchNorm2d(shape[3]), nn.Upsample(2), convolution):
        expected = compute_output_and_gradient(function, values)
        for actual_array, expected_array in zip(compute_output_and_gradient(function, view), expected, strict=True):
            np.testing.assert_allclose(actual_array, expected_array, rtol=1e-4, atol=1e-4)


@requires_kernels
def test_graph_uses_weights_modified_in_place():
    """After `weight *= 2` on a folded ConvBlock, `cpu.Graph` returns the same output as the eager call."""

    class GraphModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = fused.ConvBlock(8, 8, 3).eval().fold()
            self.graph = cpu.Graph(self.compute_features)

        def compute_features(self, images):
            return [self.block(Tensor(images)).data]

    model, images = GraphModel(), sample_normal(1, 8, 8, 8)
    model.graph(images)
    (weight,) = (parameter for parameter in model.parameters() if parameter.ndim == 4)
    with minidl.no_grad():
        weight *= 2
    np.testing.assert_allclose(model.graph(images)[0], model.compute_features(images)[0], atol=1e-5)


@requires_kernels
@requires_linux
def test_allocation_within_address_space_limit_succeeds(tmp_path):
    """With 800 MiB available under RLIMIT_AS, `upsample` can allocate an output of 244 MiB."""
    script = """
        import resource
        import numpy as np
        from minidl import Tensor, ops
        x = Tensor(np.ones((1, 1000, 1000, 16), np.float32))
        ops.upsample(x[:, :64, :64], 2)
        used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (800 << 20),) * 2)
        ops.upsample(x, 2)
    """
    result = run_python(script, cwd=tmp_path, OMP_NUM_THREADS=1)
    assert result.returncode == 0, result.stderr[-300:]


# CPU kernel compiler


@pytest.mark.slow
@requires_kernels
def test_compiler_accepts_path_object_in_sys_path(tmp_path):
    """With an empty kernel cache, an op succeeds although `sys.path` contains a pathlib.Path."""
    script = "import pathlib, sys\nsys.path.append(pathlib.Path('lib'))" + RELU_SCRIPT
    result = run_python(script, cwd=tmp_path, XDG_CACHE_HOME=tmp_path / "cache")
    assert result.stdout.strip() == "5000", result.stderr[-300:]


@requires_kernels
@requires_linux
def test_compiler_does_not_run_frozen_executable(tmp_path):
    """With sys.frozen=True, `sys.executable` is the application, so it is not run as a Python interpreter."""
    executable = tmp_path / "application"
    executable.write_text("#!/bin/sh\necho started >> invocations.txt\nexit 1\n")
    executable.chmod(0o755)
    script = "import os, sys\nsys.frozen = True\nsys.executable = os.path.abspath('application')" + RELU_SCRIPT
    result = run_python(script, cwd=tmp_path, XDG_CACHE_HOME=tmp_path / "cache")
    assert not (tmp_path / "invocations.txt").exists(), "sys.executable was run as a subprocess"
    assert result.stdout.strip() == "5000", result.stderr[-300:]


@requires_kernels
def test_kernel_cache_key_includes_target_triple(tmp_path):
    """Object files for Linux and Windows have different calling conventions, so they need different cache paths."""
    script = """
        import sys
        from llvmlite import binding
        binding.get_process_triple = lambda: sys.argv[1]
        from minidl.cpu import compiler
        print(compiler.cache_file(compiler.variant_of("team", 8)))
    """
    cache_paths = set()
    for triple in ("x86_64-unknown-linux-gnu", "x86_64-pc-windows-msvc"):
        result = run_python(script, triple, cwd=tmp_path)
        assert result.returncode == 0, result.stderr[-300:]
        cache_paths.add(result.stdout)
    assert len(cache_paths) == 2
