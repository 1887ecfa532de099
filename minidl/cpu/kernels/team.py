"""How threads take a kernel's tasks, in compiled code: waking a thread through Python takes longer than a small layer.

They meet on a board of 64-bit words. Each thread has a queue of tasks there, and helps the others when it is empty.
So the caller never waits for a thread that is asleep or has no core: it does that thread's tasks itself.
"""

from typing import Any

from llvmlite import ir
from numba import types

from minidl.cpu.kernels.common import part_of
from minidl.cpu.kernels.simd import Pointer, inline, intrinsic, kernel
from minidl.cpu.records import (
    ARGUMENTS,
    FAILED,
    KERNEL,
    PAUSE,
    QUEUE_STEP,
    QUEUES,
    SCRATCH,
    SCRATCH_STEP,
    TASKS,
    THREADS,
    UNFINISHED,
    Words,
)

WORD = ir.IntType(64)


@intrinsic
def atomic_load(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(*arguments, "seq_cst", 8)

    return types.int64(word), emit


@intrinsic
def atomic_add(typing: Any, word: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.atomic_rmw("add", *arguments, "seq_cst")

    return types.void(word, types.int64), emit


@intrinsic
def compare_and_swap(typing: Any, word: Any, expected: Any, new: Any) -> Any:
    """Whether the word was as expected, and so was replaced."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*arguments, "seq_cst"), 1)

    return types.boolean(word, types.int64, types.int64), emit


@intrinsic
def call(typing: Any, address: Any, first: Any, second: Any, third: Any) -> Any:
    """What the C function at that address returns for three words."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, *words = arguments
        function = builder.inttoptr(address, ir.FunctionType(ir.IntType(32), [WORD] * 3).as_pointer())
        return builder.call(function, words)

    return types.int32(types.int64, types.int64, types.int64, types.int64), emit


@inline
def claim(queue: Pointer) -> int:
    """Takes a task off a queue. Returns how many were waiting with it, or 0 if there was none."""
    while True:
        waiting = atomic_load(queue)
        if waiting == 0 or compare_and_swap(queue, waiting, waiting - 1):
            return waiting


@inline
def take_tasks(board: Pointer, thread: int) -> bool:
    """Whether there were any. A task is claimed before the job is read, so the job can't change meanwhile."""
    done = 0
    threads = board[THREADS]
    for distance in range(threads):
        owner = (thread + distance) % threads
        while True:
            waiting = claim(board + QUEUES + owner * QUEUE_STEP)
            if waiting == 0:
                break
            _, stop = part_of(board[TASKS], owner, threads, 1)
            scratch = board[SCRATCH] + thread * board[SCRATCH_STEP]
            if call(board[KERNEL], stop - waiting, scratch, board[ARGUMENTS]):
                board[FAILED] = 1
            done += 1
    if done:  # once, because a word that several cores write to is slow
        atomic_add(board + UNFINISHED, -done)
    return done > 0


@kernel
def lead(task: int, board: Words, kernel: int, tasks: int, arguments: int, scratch: int, scratch_step: int) -> None:
    """Posts a job, works on it, and returns when all its tasks are done."""
    board[KERNEL] = kernel
    board[TASKS] = tasks
    board[ARGUMENTS] = arguments
    board[SCRATCH] = scratch
    board[SCRATCH_STEP] = scratch_step
    board[UNFINISHED] = tasks
    for owner in range(board[THREADS]):
        start, stop = part_of(tasks, owner, board[THREADS], 1)
        atomic_add(board + QUEUES + owner * QUEUE_STEP, stop - start)
    take_tasks(board, 0)
    while atomic_load(board + UNFINISHED) > 0:
        call(board[PAUSE], 0, 0, 0)


@kernel
def help_out(thread: int, board: Words, patience: int) -> None:
    """Takes tasks as they come, and returns when it has looked `patience` times in a row and found none."""
    idle = 0
    while idle < patience:
        if take_tasks(board, thread):
            idle = 0
        else:
            idle += 1
            call(board[PAUSE], 0, 0, 0)
