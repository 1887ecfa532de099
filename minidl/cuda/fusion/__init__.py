"""Kernel fusion: array code is written once, and a GPU runs all of it in a few generated kernels.

CuPy launches a kernel for each operator, and a loss with its gradient has hundreds. So the function is called with
Symbols in place of its arrays, and what it does to them is noted and turned into C.

    symbols.py      stand-ins for arrays, with NumPy's interface
    expressions.py  what they note: for any index of an array, how to compute that element
    selection.py    what x[key] means, in terms of indices
    stored.py       the arrays that a kernel must store: results, long sums and np.add.at
    stages.py       which kernel stores each of those
    writer.py       the text of one kernel, and its arguments
    trace.py        one traced call, forward and backward
    guards.py       the Python state that a trace depends on
    decorator.py    `fuse`, which reuses traces and joins them to the autograd graph
"""

from minidl.cuda.fusion.decorator import fast_path, fuse

__all__ = ["fast_path", "fuse"]
