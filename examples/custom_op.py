"""Adds an op to minidl, with its own CUDA kernel, and checks its gradient.

The op is squareplus, a smooth ReLU: (x + sqrt(x^2 + 4)) / 2. Like every op here, it is first written on plain arrays,
which is all that a CPU needs. Then the kernels in custom_op.cu take over for arrays on a GPU.
"""

import argparse
from pathlib import Path

import numpy as np

import minidl
from minidl import Array, Tensor


@minidl.replaceable
def value(x: Array) -> Array:
    """Squareplus of each element."""
    return (x + (x * x + 4) ** 0.5) / 2


@minidl.replaceable
def gradient(x: Array, grad: Array) -> Array:
    """The gradient of x, for the gradient of the result."""
    return grad * (1 + x / (x * x + 4) ** 0.5) / 2


class Squareplus(minidl.Function):
    def forward(self, x: Array) -> Array:
        self.x = x
        return value(x)

    def backward(self, grad: Array) -> Array:
        return gradient(self.x, grad)


def has_kernel(x: Array, *_: Array) -> bool:
    """Whether the kernels can serve a call. They take float64 too, so that gradcheck, which uses it, checks them."""
    return minidl.on_gpu(x) and x.dtype in (np.float32, np.float64)


def launch(name: str, *arrays: Array) -> Array:
    """The output of the kernel of that name, in the shape of its inputs."""
    xp = minidl.array_module(arrays[0])
    out = xp.empty(arrays[0].shape, arrays[0].dtype)
    # A Kernel is a CuPy RawKernel that checks each argument against the C signature before it launches.
    kernel = minidl.cuda.Kernel(Path(__file__).with_suffix(".cu"), name).of(T=out.dtype)
    kernel.launch_over(out.size, *map(xp.ascontiguousarray, arrays), out, out.size)
    return out


@value.replace_when(has_kernel)
def value_on_gpu(x: Array) -> Array:
    return launch("squareplus", x)


@gradient.replace_when(has_kernel)
def gradient_on_gpu(x: Array, grad: Array) -> Array:
    return launch("squareplus_grad", x, grad)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default the GPU, if one works")
    device = minidl.select_device(parser.parse_args().device)

    numbers = np.random.default_rng(0).normal(0, 3, (5, 7))
    x = Tensor(numbers, requires_grad=True).to(device)
    np.testing.assert_allclose(Squareplus.apply(x).numpy(), value.reference(numbers))
    minidl.gradcheck(Squareplus.apply, x)
    print(f"The gradient of the {'kernel' if device == 'cuda' else 'array code'} agrees with finite differences")


if __name__ == "__main__":
    try:
        main()
    except minidl.DeviceError as error:
        raise SystemExit(f"error: {error}") from error
