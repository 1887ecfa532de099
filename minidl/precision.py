"""Mixed precision. Ops keep the dtype of their input, so the dtype of the images decides that of every activation."""

import numpy as np

from minidl.devices import Array
from minidl.dispatch import replaceable


@replaceable
def scale_pixels(pixels: Array) -> Array:
    """Floats from 0 to 1 for uint8 pixels: bfloat16 on a GPU whose tensor cores we use, and float32 anywhere else."""
    return pixels * np.float32(1 / 255)


@replaceable
def autocast_weight(x: Array, weight: Array) -> Array:
    """The weights as a convolution of `x` reads them. A GPU rounds them to bfloat16 here, once for all three passes."""
    return weight
