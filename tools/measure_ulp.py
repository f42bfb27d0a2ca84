"""Prints the table in docs/numerics.md: each function's worst error against mpmath."""

import math
from collections.abc import Callable
from typing import Any

import jax
import mpmath
import numpy as np
from jax import lax

Interval = tuple[float, float]
ANY, POSITIVE = (-math.inf, math.inf), (0.0, math.inf)

# name: (the exact function, an interval for each argument)
FUNCTIONS: dict[str, tuple[Callable[..., Any], list[Interval]]] = {
    "exp": (mpmath.exp, [(-700, 700)]),
    "expm1": (mpmath.expm1, [(-50, 700)]),
    "log": (mpmath.log, [POSITIVE]),
    "log1p": (mpmath.log1p, [(-1, math.inf)]),
    "tanh": (mpmath.tanh, [(-30, 30)]),
    "logistic": (lambda x: 1 / (1 + mpmath.exp(-x)), [(-80, 80)]),
    "erf": (mpmath.erf, [(-7, 7)]),
    "sin": (mpmath.sin, [ANY]),
    "cos": (mpmath.cos, [ANY]),
    "tan": (mpmath.tan, [ANY]),
    "atan2": (mpmath.atan2, [ANY, ANY]),
    "pow": (mpmath.power, [(0, 100), (-30, 30)]),
    "sqrt": (mpmath.sqrt, [POSITIVE]),
    "rsqrt": (lambda x: 1 / mpmath.sqrt(x), [POSITIVE]),
    "cbrt": (mpmath.cbrt, [POSITIVE]),
}


def _samples(rng: np.random.Generator, interval: Interval, dtype: Any, count: int) -> Any:
    """A third each: near zero, across the interval, and across all exponents."""
    (low, high), exponents = interval, np.finfo(dtype).maxexp - 4
    sizes = rng.choice([-1, 1], count) * 2 ** rng.uniform(-exponents, exponents, count)
    spread = rng.uniform(max(low, -1e5), min(high, 1e5), count)
    x = np.choose(np.arange(count) % 3, [rng.uniform(-4, 4, count), spread, sizes]).astype(dtype)
    return np.where((x > low) & (x < high), x, spread.astype(dtype))


def worst_error(name: str, dtype: Any, samples: int) -> float:
    """In units in the last place, over arguments whose result is a normal number."""
    (exact, intervals), rng, info = FUNCTIONS[name], np.random.default_rng(0), np.finfo(dtype)
    args = [_samples(rng, interval, dtype, samples) for interval in intervals]
    with jax.enable_x64(True):
        results = np.asarray(jax.jit(getattr(lax, name))(*args)).tolist()
    errors = []
    with mpmath.workprec(200):
        for got, *point in zip(results, *(x.tolist() for x in args), strict=True):
            want = exact(*map(mpmath.mpf, point))
            if float(info.tiny) <= abs(want) <= float(info.max):
                place = mpmath.ldexp(1, mpmath.frexp(want)[1] - 1 - info.nmant)
                errors.append(math.inf if math.isnan(got) else float(abs(got - want) / place))
    return max(errors)


if __name__ == "__main__":
    print("| Function | f32 | f64 |\n| --- | ---: | ---: |")
    for function in FUNCTIONS:
        single, double = (
            worst_error(function, dtype, 30_000) for dtype in (np.float32, np.float64)
        )
        print(f"| `{function}` | {single:.2f} | {double:.2f} |", flush=True)
