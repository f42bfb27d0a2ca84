"""What the tests of Pallas kernels share."""

import jax
import numpy as np
from jax.experimental import pallas as pl


def like(x):
    return jax.ShapeDtypeStruct(np.shape(x), x.dtype)


def whole_numbers(*shape, dtype=np.float32, seed=0):
    """Small ones, so that sums of their products are exact in any order."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)


def check(got, wanted, tolerance=0.0):
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    wide = np.complex128 if got.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(got.astype(wide), wanted.astype(wide), tolerance, tolerance)


def check_kernel(kernel, args, wanted, tolerance=0.0, **options):
    check(jax.jit(pl.pallas_call(kernel, like(wanted), **options))(*args), wanted, tolerance)


def rows(*block):
    """Blocks one below the other."""
    return pl.BlockSpec(block, lambda i: (i,) + (0,) * (len(block) - 1))
