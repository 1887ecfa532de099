"""CUDA C to a loaded module, through NVRTC and a cache on disk.

CuPy's own compile step won't do: it can't reach the sm_90a target, and its cache does not see changes to headers.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import re
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from minidl import gpu

SOURCES = Path(__file__).with_name("kernels")
CHECKSUM_BYTES = 32  # a SHA-256 digest opens each file of the cache


@functools.cache
def read_source(path: Path) -> str:
    """The file with our headers pasted in, so that one string holds all that the result depends on."""
    text = path.read_text("utf-8")
    return re.sub(r'^#include "(.+)"$', lambda include: read_source(SOURCES / include[1]), text, flags=re.MULTILINE)


def compile_cubin(source: str, capability: int) -> bytes:
    """The machine code for GPUs of this compute capability. It needs no GPU."""
    nvrtc = importlib.import_module("cupy").cuda.nvrtc
    architecture = "sm_90a" if capability == 90 else f"sm_{capability}"  # the "a" adds Hopper's own instructions
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}", "-std=c++17"])
        return bytes(nvrtc.getCUBIN(program) + b"\0")  # CuPy strips the last byte
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise gpu.DeviceError(f"a kernel did not compile for {architecture}:\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)


def get_cache_directory() -> Path:
    """CuPy's own directory for compiled kernels."""
    return Path(os.environ.get("CUPY_CACHE_DIR", Path.home() / ".cupy" / "kernel_cache"))


def read_cache_entry(key: str) -> bytes | None:
    """The content that is stored for `key`, or None if there is none or it fails its checksum."""
    try:
        stored = get_cache_path(key).read_bytes()
    except OSError:
        return None
    checksum = stored[:CHECKSUM_BYTES]
    content = stored[CHECKSUM_BYTES:]
    return content if checksum == hashlib.sha256(content).digest() else None


def write_cache_entry(key: str, content: bytes) -> None:
    """Stores `content` atomically, since processes share the cache. A full or read-only cache costs only time."""
    path = get_cache_path(key)
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def get_cache_path(key: str) -> Path:
    return get_cache_directory() / f"minidl-{hashlib.sha256(key.encode()).hexdigest()}.bin"


@functools.cache
def get_cubin(source: str, capability: int) -> bytes:
    """The machine code, from the cache if it is there."""
    key = f"cubin {gpu.require_gpu().cuda.nvrtc.getVersion()} {capability} {source}"
    cubin = read_cache_entry(key)
    if cubin is None:
        cubin = compile_cubin(source, capability)
        write_cache_entry(key, cubin)
    return cubin


def compile_ahead(sources: Iterable[str]) -> None:
    """Fills the cache on all cores."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(functools.partial(get_cubin, capability=gpu.capability()), sources))


@functools.cache
def load_module(source: str) -> Any:
    """The CuPy module with this source's kernels."""
    module = gpu.require_gpu().cuda.Module()
    module.load(get_cubin(source, gpu.capability()))
    return module
