"""The launcher's checks, and that every kernel compiles for the cards that it serves."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import detection
import minidl
from detection.batches.painters import PAINT
from detection.inference import nms_cuda
from minidl.cuda import Kernel, bulk, compiler, hopper, im2col, mma, norm, packs
from minidl.cuda.gemm import Gemm, Norm, Pass, Pool
from minidl.cuda.launcher import kernel
from minidl.fused.epilogue import Epilogue
from minidl.ops.activation import FORMULAS, Activation

import simulator
from helpers import host

ROOT = Path(__file__).parents[3]
LEAKY = Activation("leaky")


def gemm_variants(capability):
    def gemm(kind, dtype="bfloat16", **more):
        return Gemm(kind, None, None, None, SimpleNamespace(dtype=np.dtype(dtype)), **more)

    leaky = Norm(LEAKY, None, None)
    passes = [gemm(Pass.FORWARD), gemm(Pass.INPUT_GRAD), gemm(Pass.WEIGHT_GRAD, "float32")]
    epilogues = [gemm(kind, norm=leaky, addend=True) for kind in (Pass.FORWARD, Pass.INPUT_GRAD)]
    epilogues += [gemm(Pass.FORWARD, norm=leaky, pool=Pool.VECTORS)]
    for gemm_kernel in [mma] * (capability >= 80) + [hopper] * (capability == 90):
        for one in passes:
            yield from (gemm_kernel.variant(one, tile) for tile in gemm_kernel.TILES)
        yield from (gemm_kernel.variant(one, gemm_kernel.RULE_TILES[128]) for one in epilogues)


def variants(capability):
    """A sample of each file's variants. The name of a kernel makes no difference to its source."""
    yield from gemm_variants(capability)
    for c_type in ("Bf16x8", "bf16", "float"):
        yield packs.variant(kernel("pool", ""), c_type)
        yield packs.variant(kernel("depthwise", ""), c_type)
        yield packs.variant(norm.variant("", Epilogue(LEAKY)), c_type)
        yield packs.variant(norm.variant("", Epilogue(LEAKY, pool=True)), c_type)
    if capability == 90:
        yield from (packs.variant(norm.variant("", Epilogue(Activation(name))), "Bf16x8") for name in FORMULAS)
    yield from (im2col.variant("", c_type, channels=3, kernel_w=7) for c_type in ("bf16", "float", "double"))
    yield from (kernel("cast", "", T=c_type) for c_type in ("u8", "float"))
    yield from (kernel(file, "") for file in ("norm_stats", "optim", "widen"))
    yield bulk.COPY
    yield PAINT
    yield from nms_cuda.variants()
    yield from (Kernel(ROOT / "examples/custom_op.cu", "").of(T=c_type) for c_type in ("float", "double"))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 86, 90, 120])
def test_every_kernel_compiles(capability):
    pytest.importorskip("ml_dtypes")
    try:
        pytest.importorskip("cupy").cuda.nvrtc.getVersion()
    except RuntimeError:
        pytest.skip("NVRTC is not installed")
    for variant in variants(capability):
        assert compiler.compile_cubin(variant.source, capability).startswith(b"\x7fELF")


def test_that_list_has_every_file():
    pytest.importorskip("ml_dtypes")
    shipped = {path for folder in ("minidl", "detection", "examples") for path in (ROOT / folder).rglob("*.cu")}
    assert {variant.path for variant in variants(90)} == shipped


def test_the_simulator_offers_nothing_that_cupy_lacks():
    cupy = pytest.importorskip("cupy")
    fake = simulator.fake_cupy(90)
    assert set(vars(fake.cuda)) <= set(dir(cupy.cuda))
    assert set(vars(fake.cuda.nvrtc)) <= set(dir(cupy.cuda.nvrtc))
    assert set(vars(fake.cuda.runtime)) <= set(dir(cupy.cuda.runtime))
    # The simulator has all of NumPy's functions.
    files = [path for package in (minidl, detection) for path in Path(package.__file__).parent.rglob("*.py")]
    used = re.findall(r"(?:\bxp|array_module\([\w.]+\))\.(\w+)", "".join(path.read_text("utf-8") for path in files))
    assert set(used) <= set(dir(cupy))


def test_the_launcher_checks_its_arguments(gpu):
    xp = minidl.require_gpu()
    move_toward = kernel("optim", "move_toward")
    good = xp.ones(8, np.float32)
    rate = xp.ones(1, np.float32)
    for arguments, message in [
        ((good, xp.ones(8), rate, 2), "value must be float32, not float64"),
        ((good, xp.ones(16, np.float32)[::2], rate, 2), "contiguous"),
        ((good, xp.ones(9, np.float32)[1:], rate, 2), "16 bytes"),
        ((good, np.ones(8, np.float32), rate, 2), "on the GPU"),
        ((good, good, rate, 2.0), "count must be int"),
        ((good, good, rate, 2**40), "int32"),
        ((good, good, rate), "takes 4 arguments"),
    ]:
        with pytest.raises((TypeError, ValueError, OverflowError), match=message):
            move_toward.launch(1, 32, *arguments)
    with pytest.raises(TypeError, match=r"has \['count', 'rate'\] left to be named"):
        move_toward.launch(1, 32, good, good, rate=rate, length=2)
    move_toward.launch(1, 32, good, count=2, rate=rate, value=3 * good)
    assert host(good).tolist() == [3] * 8


def test_a_struct_must_have_the_same_fields_in_the_same_order(gpu, tmp_path):
    (tmp_path / "area.cu").write_text("""
struct Sides {
    int width, height;  // in pixels; int count;
    int depth;
    __device__ int code() const { return 100 * width + 10 * height + depth; }
};
extern "C" __global__ void code(const Sides sides, int* out) { *out = sides.code(); }
""")
    code = Kernel(tmp_path / "area.cu", "code")
    out = minidl.require_gpu().zeros(1, np.int32)
    code.launch(1, 1, NamedTuple("Sides", [("width", int), ("height", int), ("depth", int)])(1, 2, 3), out)
    assert host(out).tolist() == [123]
    with pytest.raises(TypeError, match=r"has the fields \('width', 'height', 'depth'\) in C"):
        code.launch(1, 1, NamedTuple("Sides", [("height", int), ("width", int), ("depth", int)])(1, 2, 3), out)
