"""Whether two runs of a program agree, when they may have summed in different orders."""

from collections.abc import Sequence

import numpy as np

from jax_kiln.hlo import dtypes
from jax_kiln.hlo.literal import Array


def default_tolerance(array: Array) -> float:
    """Half of a float's digits. Other types must be equal."""
    dtype = dtypes.BY_NUMPY[array.dtype].part
    return float(dtype.finfo.eps) ** 0.5 if dtype.is_float else 0.0


def difference(
    actual: Sequence[Array], expected: Sequence[Array], tolerance: float | None = None
) -> str:
    """Says where they first differ, if they do.

    The tolerance is relative to the largest element.
    """
    if len(actual) != len(expected):
        return f"there are {len(actual)} results, not {len(expected)}"
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            this, that = (f"{x.dtype}{list(x.shape)}" for x in (got, wanted))
            return f"result {number} is {this}, not {that}"
        is_close = got == wanted
        if default_tolerance(wanted):
            x, y = got.astype(np.complex128), wanted.astype(np.complex128)
            share = default_tolerance(wanted) if tolerance is None else tolerance
            slack = share * np.abs(y[np.isfinite(y)]).max(initial=0)
            is_close = np.isclose(x, y, rtol=0, atol=slack, equal_nan=True)
        if not np.all(is_close):
            at = tuple(np.argwhere(~np.asarray(is_close))[0].tolist())
            wrong = f"{np.count_nonzero(~np.asarray(is_close))} of {got.size} elements differ"
            return f"result {number} has {got[at]} at {list(at)}, not {wanted[at]} ({wrong})"
    return ""
