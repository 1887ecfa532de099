"""The CPU's kernels, in the part of Python that Numba compiles. Only the compiler's process imports them.

A kernel is `def name(task, scratch, ...)`. The threads call it once for each task number, each with scratch memory of
its own. Tasks write to different places, so the result does not depend on which thread takes which.
"""
