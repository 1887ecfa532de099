"""What stands round the CPU's kernels: the launcher, threads, memory, graphs, the cache, and life without Numba."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import Tensor, fused
from minidl.cpu import Graph, Kernel, compiler, memory, threads
from minidl.cpu.launcher import Blank
from minidl.cpu.records import Curve

from helpers import assert_close

ROOT = Path(__file__).parents[3]
needs_numba = pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="the kernels need Numba")
TRAIN_A_LITTLE = """
import numpy as np, minidl
from minidl import nn, optim
minidl.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3))
optimizer = optim.Adam(model.parameters())
x = minidl.Tensor(np.random.default_rng(0).random((4, 50, 50, 3), np.float32))
def step():
    loss = (model(x) ** 2).mean()
    loss.backward()
    optimizer.step(zero_grad=True)
    return loss.item()
"""


def python(*scripts, **environment):
    source = "\n".join(map(textwrap.dedent, scripts))
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    done = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def images(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@needs_numba
@pytest.mark.parametrize(
    ("position", "wrong"),
    [(0, np.zeros(8)), (0, np.zeros(16, np.float32)[::2]), (0, [0.0] * 8), (1, (1.0, 2.0)), (3, 8.0), (4, None)],
    ids=["dtype", "strides", "list", "record", "float for int", "missing"],
)
def test_the_launcher_refuses_a_wrong_argument(position, wrong):
    out = np.zeros(8, np.float32)
    arguments = [np.full(8, -2, np.float32), Curve(slope=0.5), out, 8, 1]
    kernel = Kernel("elementwise", "activation")
    kernel.launch(1, 0, *arguments)
    assert (out == -1).all()
    arguments[position : position + 1] = [] if wrong is None else [wrong]
    with pytest.raises(TypeError):
        kernel.launch(1, 0, *arguments)


@needs_numba
def test_the_launcher_refuses_images_whose_channels_are_apart_and_a_blank_of_another_shape():
    x = images(1, 2, 2, 8)
    with pytest.raises(TypeError, match="side by side"):
        Kernel("pool", "repeat").launch(1, 0, x[..., ::2], 1, 1, images(1, 2, 2, 4), 1)
    launch = Kernel("pool", "repeat").prepare(1, 0, x, 1, 1, Blank(x.shape), 1)
    with pytest.raises(TypeError, match="prepared for shape"):
        launch.run(images(1, 2, 2, 4))


def test_the_pool_never_hands_out_memory_that_a_view_still_uses():
    rng = np.random.default_rng(0)
    alive = []
    for number in range(2000):
        array = memory.empty(int(rng.integers(1, 5000)))
        assert array.ctypes.data % 64 == 0
        assert all(memory.address_of(view) == view.ctypes.data for view in (array, array[-1:], array[::-1]))
        array.fill(number)
        alive.append((number, array[::2].reshape(-1, 1)))
        if len(alive) > 30:
            value, view = alive.pop(rng.integers(len(alive)))
            assert (view == value).all()


def test_the_pool_uses_memory_again_and_lets_go_of_it_when_idle():
    pool = memory.Pool()
    first = pool.allocate((1000,)).address
    kept = np.asarray(pool.allocate((500,)))
    assert kept.ctypes.data == first
    for _ in range(2):
        pool.release_idle_chunks()
    assert len(pool.chunks) == 1
    del kept
    pool.release_idle_chunks()
    assert not pool.chunks


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or os.cpu_count() < 2, reason="needs two cores")
def test_the_thread_count_follows_the_environment_and_affinity():
    ask = "import minidl; print(minidl.get_num_threads())"
    assert python(ask, OMP_NUM_THREADS="1").stdout == "1\n"
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert python(pin, ask, OMP_NUM_THREADS="").stdout == "1\n"
    assert python("import minidl; minidl.set_num_threads(3)", ask, OMP_NUM_THREADS="1").stdout == "3\n"
    with pytest.raises(ValueError, match="at least 1"):
        minidl.set_num_threads(0)


@needs_numba
def test_the_host_process_keeps_its_blas_threads_and_its_cores_and_does_not_import_numba():
    check = """
        import os, sys, threading, threadpoolctl
        before = threadpoolctl.threadpool_info(), os.sched_getaffinity(0)
        minidl.set_num_threads(3)
        step()
        workers = [thread for thread in threading.enumerate() if thread.name.startswith("minidl")]
        assert len(workers) == 2
        assert all(os.sched_getaffinity(thread.native_id) == before[1] for thread in workers)
        assert (threadpoolctl.threadpool_info(), os.sched_getaffinity(0)) == before
        assert "numba" not in sys.modules
    """
    python(TRAIN_A_LITTLE, check)


@needs_numba
def test_several_threads_at_once_get_the_same_bits_as_one(monkeypatch):
    monkeypatch.setattr(threads, "_chosen_count", 3)
    block = fused.ConvBlock(32, 48, 3).fold()
    inputs = [Tensor(images(2, 20 + 4 * (seed % 3), 24, 32, seed=seed)) for seed in range(60)]
    wanted = [block(x).data.copy() for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: block(x).data, inputs))
    assert all(np.array_equal(*pair) for pair in zip(found, wanted, strict=True))


@needs_numba
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_computes():
    forks = """
        import os, signal, threading, time
        minidl.set_num_threads(2)
        with minidl.reference():
            wanted = model.eval()(x).data
        def loop():  # its first call loads the kernels, so the forks meet that too
            while True:
                model(x)
        threading.Thread(target=loop, daemon=True).start()
        for _ in range(20):
            time.sleep(0.003)
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(int(not np.allclose(model(x).data, wanted, atol=1e-4)))
            assert os.waitpid(child, 0)[1] == 0
    """
    python(TRAIN_A_LITTLE, forks)


@needs_numba
@pytest.mark.slow
def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path):
    script = """
        import numpy as np, minidl
        from minidl.cpu import Kernel, compiler, records
        compiler.BUILT_TOGETHER.clear()
        out = np.zeros(3, np.float32)
        Kernel("elementwise", "activation").launch_over(3, np.full(3, -2, np.float32), records.Curve(0.5), out)
        assert (out == -1).all()
    """
    assert python(script, XDG_CACHE_HOME=str(tmp_path)).stderr.count("compiling the CPU's kernels") == 1
    assert python(script, XDG_CACHE_HOME=str(tmp_path)).stderr == ""
    (file,) = tmp_path.glob("minidl/*elementwise*")
    file.write_bytes(file.read_bytes().replace(b"AAAA", b"AAAB"))
    assert "compiling" in python(script, XDG_CACHE_HOME=str(tmp_path)).stderr
    assert "compiling" in python(script, XDG_CACHE_HOME=str(file)).stderr  # no folder can be made in a file


@needs_numba
def test_a_change_to_any_source_of_the_kernels_is_noticed(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "minidl", tmp_path / "minidl")
    monkeypatch.setattr(compiler, "HERE", tmp_path / "minidl/cpu")
    digests = {compiler.source_digest.__wrapped__()}
    for name in ("cpu/kernels/simd.py", "cpu/records.py", "cpu/build.py", "ops/window.py"):
        with (tmp_path / "minidl" / name).open("a") as file:
            file.write("\n")
        digests.add(compiler.source_digest.__wrapped__())
    assert len(digests) == 5


def test_without_numba_the_definitions_give_the_same_losses_and_the_device_line_says_how_to_get_the_speed():
    hide = "import sys; sys.modules['numba'] = sys.modules['llvmlite'] = None"
    report = "minidl.select_device('cpu'); print(len(minidl.cpu.KERNELS), *(step() for _ in range(3)))"
    plain = python(hide, TRAIN_A_LITTLE, report)
    kernels, *losses = map(float, plain.stdout.split())
    assert kernels == 0 and plain.stderr.count("numba") == 1
    _, *wanted = map(float, python(TRAIN_A_LITTLE, report).stdout.split())
    assert losses == pytest.approx(wanted, rel=1e-4) and losses[2] < losses[0]


@needs_numba
def test_a_numba_that_does_not_work_costs_only_the_speed(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs NumPy 1.0 or less')")
    environment = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)]), "XDG_CACHE_HOME": str(tmp_path)}
    done = python(TRAIN_A_LITTLE, "assert step() > step()", **environment)
    assert done.stderr.count("NumPy alone") == 1 and "NumPy 1.0 or less" in done.stderr


class Residual:
    """Three folded blocks, which count how often Python runs them."""

    def __init__(self, groups=1):
        self.blocks = [fused.ConvBlock(16, 16, size, groups=groups).fold() for size in (3, 1, 3)]
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        first, second, third = self.blocks
        skip = first(Tensor(x), pool=True)
        return [third(second(skip), skip).data, skip.data]


@needs_numba
def test_a_graph_replays_to_the_same_bits_with_no_python_and_follows_new_weights():
    function = Residual()
    graph = Graph(function)
    inputs = [images(2, side, 12, 16, seed=seed) for seed, side in enumerate([8, 8, 20, 8, 20])]
    found = [graph(x) for x in inputs]
    assert function.calls == 2
    for x, outputs in zip(inputs, found, strict=True):
        assert all(np.array_equal(*pair) for pair in zip(outputs, function(x), strict=True))

    function.blocks[1].load_state_dict(fused.ConvBlock(16, 16, 1).fold().state_dict())
    assert np.array_equal(graph(inputs[0])[0], function(inputs[0])[0])
    with minidl.reference():
        calls = function.calls
        assert_close(graph(inputs[0])[1], found[0][1], 1e-5)
        assert function.calls == calls + 1


@needs_numba
@pytest.mark.parametrize(("size", "stride", "width"), [(3, 1, 61), (3, 2, 64), (5, 2, 45)])
def test_an_expansion_runs_inside_its_depthwise_block_to_the_same_bits(size, stride, width):
    expand = fused.ConvBlock(12, 75, 1, activation="relu6").fold()
    expand.bias += images(75)  # so that padding before the expansion would show
    depthwise = fused.ConvBlock(75, 75, size, stride, groups=75).fold()

    def chain(x, keep=False):
        wide = expand(Tensor(x))
        return [depthwise(wide).data, wide.data] if keep else [depthwise(wide).data]

    for keep, launches in [(False, 1), (True, 2)]:
        graph = Graph(functools.partial(chain, keep=keep))
        for seed in range(2):
            x = images(2, 70, width, 12, seed=seed)
            assert np.array_equal(graph(x)[0], chain(x)[0])
        assert [len(recording.jobs) for recording in graph.recordings.values()] == [launches]


@needs_numba
def test_a_graph_with_a_block_that_has_no_kernel_runs_as_it_is():
    function = Residual(groups=2)
    graph = Graph(function)
    for seed in range(3):
        x = images(1, 8, 8, 16, seed=seed)
        assert np.array_equal(graph(x)[0], function(x)[0])
    assert function.calls == 6
