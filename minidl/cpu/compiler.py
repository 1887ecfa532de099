"""Gets a module of kernels as machine code: from the cache on disk, or else from Numba.

Numba runs in a process of its own. So the same source can be compiled with other constants, and a program that finds
its kernels in the cache does not pay Numba's start-up time or memory.
"""

import base64
import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from minidl.cpu.targets import LLVM_LOCK, OPTIONS_VARIABLE, Options, options_for, target

HERE = Path(__file__).parent
# All that a kernel's code depends on, besides its options. The last two define records that kernels take.
SOURCES = ["kernels/*.py", "records.py", "build.py", "../ops/window.py", "../optim/sgd.py"]

# A cold start builds each of these sets at once: a process for the wide modules, beside one for the narrow ones.
BUILT_TOGETHER = [
    {"wide": ["pack", "direct", "winograd"], "narrow": ["team", "pack", "direct", "elementwise", "pool"]},
    {"wide": ["direct_grad", "winograd_grad"], "narrow": ["optim", "direct_grad", "winograd"]},
]


class CompileError(RuntimeError):
    """Numba could not build a module of kernels."""


class Variant(NamedTuple):
    """A module of kernels, with the constants to compile it for."""

    module: str
    options: Options


_built: dict[Variant, bytes] = {}


class Compiled(NamedTuple):
    address: int
    parameters: list[Any]  # as build.describe gives them


def is_installed() -> bool:
    """Whether Numba is there. It does not import it."""
    return importlib.util.find_spec("numba") is not None


@functools.cache
def available() -> bool:
    """Whether there are kernels. A Numba that is too old, or does not suit this NumPy, costs only the speed."""
    if not is_installed() or getattr(sys, "frozen", False):  # there, sys.executable is not a Python to compile with
        return False
    try:
        load("team", None, "piecewise")
    except CompileError as error:
        warnings.warn(f"minidl runs on NumPy alone, which is several times slower: {error}", stacklevel=2)
        return False
    return True


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "minidl")


@functools.cache
def source_digest() -> str:
    with LLVM_LOCK:
        import llvmlite.binding

        triple = llvmlite.binding.get_process_triple()  # systems differ in how they call a function
    digest = hashlib.sha256(f"{llvmlite.__version__} {triple}".encode())
    for pattern in SOURCES:
        for file in sorted(HERE.glob(pattern)):
            digest.update(file.read_bytes())
    return digest.hexdigest()


@functools.cache
def announce() -> None:
    print(
        f"compiling the CPU's kernels, which takes some seconds once; they are kept in {cache_folder()}",
        file=sys.stderr,
    )


def variant_of(module: str, lanes: int, activation: str = "piecewise") -> Variant:
    """A module's name with no dot in it is one of minidl.cpu.kernels."""
    return Variant(module if "." in module else f"minidl.cpu.kernels.{module}", options_for(lanes, activation))


def cache_file(variant: Variant) -> Path:
    spec = importlib.util.find_spec(variant.module)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"there is no module of kernels {variant.module}")
    key = hashlib.sha256(f"{source_digest()} {variant}".encode() + Path(spec.origin).read_bytes())
    return cache_folder() / f"{variant.module}-{key.hexdigest()[:24]}"


def checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def find_built(variant: Variant) -> bytes | None:
    """What build.py gave, if it has. A file starts with a checksum, because damaged code would crash, or worse."""
    if variant not in _built:
        with contextlib.suppress(OSError):
            stated, _, content = cache_file(variant).read_bytes().partition(b"\n")
            if stated == checksum(content):
                _built[variant] = content
    return _built.get(variant)


def start_compiler(variants: list[Variant]) -> "subprocess.Popen[bytes]":
    """A process that is building them. They must have the same options."""
    modules = [variant.module for variant in variants]
    environment = os.environ | {
        OPTIONS_VARIABLE: json.dumps(variants[0].options),
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "NUMBA_OPT": "0",  # Numba would optimize each inlined function again in every caller. build.py does it once
        "NUMBA_DISABLE_JIT": "0",
    }
    command = [sys.executable, "-Pm", "minidl.cpu.build", *modules]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)


def collect(compiler: "subprocess.Popen[bytes]", variants: list[Variant]) -> None:
    """Waits for what it builds, and keeps that."""
    output, errors = compiler.communicate()
    if compiler.returncode:
        cause = errors.decode(errors="replace").strip().rpartition("Traceback")[2][-500:]
        raise CompileError(f"the CPU's kernels did not compile. Try `pip install --upgrade numba`.\n{cause}")
    for variant, content in zip(variants, output.splitlines()[-len(variants) :], strict=True):
        _built[variant] = content
        with contextlib.suppress(OSError):  # with no folder to write to, each program compiles for itself
            cache_folder().mkdir(parents=True, exist_ok=True)
            cache_file(variant).write_bytes(checksum(content) + b"\n" + content)


def build(wanted: Variant) -> bytes:
    """Builds it, with the others that a program is likely to want next."""
    announce()
    batches = [[wanted]]
    for modules in BUILT_TOGETHER:
        wide = [variant_of(module, target().wide) for module in modules["wide"]]
        narrow = [variant_of(module, target().narrow) for module in modules["narrow"]]
        if wanted in wide + narrow:
            batches = [[variant for variant in batch if not find_built(variant)] for batch in (wide, narrow)]
    with contextlib.ExitStack() as stack:
        running = [(stack.enter_context(start_compiler(batch)), batch) for batch in batches if batch]
        for compiler, batch in running:
            collect(compiler, batch)
    return _built[wanted]


@functools.cache
def load(module: str, lanes: int | None, activation: str) -> dict[str, Compiled]:
    """The kernels of a module, by name. With no `lanes`, their vectors are the target's narrow ones."""
    with LLVM_LOCK:
        from llvmlite import binding

        variant = variant_of(module, lanes or target().narrow, activation)
        built = json.loads(find_built(variant) or build(variant))
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(base64.b64decode(built["code"])))
        engine.finalize_object()
        kernels = {
            name: Compiled(engine.get_function_address(name), parameters)
            for name, parameters in built["parameters"].items()
        }
        engine.detach()  # never freed, since a worker may be inside its code until the process ends
    return kernels
