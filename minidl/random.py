"""The generator behind initial weights and dropout."""

import numpy as np

_generator = np.random.default_rng()


def manual_seed(seed: int) -> None:
    """Makes the weights and dropout masks of everything that is built from now on repeatable."""
    _generator.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def uniform(shape: tuple[int, ...], bound: float) -> np.ndarray:
    """float32 values between -bound and bound."""
    values = _generator.random(shape, np.float32)
    values -= 0.5
    values *= 2 * bound
    return values


def new_counter() -> np.ndarray:
    """A random starting state (1,) of uint64 for dropout's generator."""
    return _generator.integers(2**63, size=1, dtype=np.uint64)
