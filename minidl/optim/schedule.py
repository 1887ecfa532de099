"""Learning-rate schedules, as multipliers of the base rate. They depend on the step alone, so they have no state."""

import math


def warmup(step: int, steps: int) -> float:
    """A multiplier that rises in a line, and is 1 from step `steps - 1` on."""
    return min(1.0, (step + 1) / max(steps, 1))


def cosine(step: int, steps: int, final: float = 0.0) -> float:
    """A multiplier that falls along half a cosine, from 1 at step 0 to `final` at step `steps`."""
    progress = min(step / max(steps, 1), 1)
    return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2
