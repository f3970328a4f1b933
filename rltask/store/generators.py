"""The one kind of random generator that draws and plays, and whose state a save keeps."""

from typing import Any

import numpy as np


def seeded(seed: int | np.random.SeedSequence) -> np.random.Generator:
    """Names PCG64, since `default_rng` may change its choice and a saved state would not fit."""
    return np.random.Generator(np.random.PCG64(seed))


def for_playing(seed: int) -> list[np.random.Generator]:
    """Returns one to collect with and one to evaluate with, so that neither disturbs the other."""
    return [seeded(child) for child in np.random.SeedSequence(seed).spawn(2)]


def restored(state: Any) -> np.random.Generator:
    """Returns a generator that goes on from another's `bit_generator.state`."""
    generator = seeded(0)
    generator.bit_generator.state = state
    return generator
