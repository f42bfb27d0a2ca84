"""Seeded arrays. NumPy keeps `RandomState`'s streams frozen."""

import numpy as np
from numpy.random import RandomState


def normal(rng: RandomState, *shape: int, std: float = 1.0, mean: float = 0.0) -> np.ndarray:
    return rng.normal(mean, std, shape).astype(np.float32)


def uniform(rng: RandomState, low: float, high: float, *shape: int) -> np.ndarray:
    return rng.uniform(low, high, shape).astype(np.float32)


def ints(rng: RandomState, high: int, *shape: int) -> np.ndarray:
    return rng.randint(0, high, shape, dtype=np.int32)
