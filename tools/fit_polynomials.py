"""Prints `hlo/maths/coefficients.py`: near-minimax fits, by Chebyshev interpolation in mpmath."""

from collections.abc import Callable
from typing import Any

import mpmath
from mpmath import mp

mp.dps = 80
NEAR_ZERO = mp.mpf("1e-12")  # The quotients below are 0 / 0 at zero itself.
HALF_LOG_2 = 0.3467
QUARTER_PI_SQUARED = 0.63
# For a large f32, the multiple of pi / 2 that is taken off is not quite the nearest.
WIDER = {("SIN", "F32"): 0.92, ("COS", "F32"): 0.92, ("LOG_ERFC", "F64"): 5}


def of_square(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda square: function(mp.sqrt(square))


# name: (what is approximated, the function, the interval, terms for each type)
FITS: dict[str, tuple[str, Callable[[Any], Any], tuple[Any, Any], dict[str, int]]] = {
    "EXP": (
        "(exp(r) - 1 - r) / r**2, in r",
        lambda r: (mp.expm1(r) - r) / r**2,
        (-HALF_LOG_2, HALF_LOG_2 + NEAR_ZERO),
        {"F32": 5, "F64": 11},
    ),
    "LOG": (
        "(2 * atanh(s) - 2 * s) / s**3, in s**2",
        of_square(lambda s: (2 * mp.atanh(s) - 2 * s) / s**3),
        (NEAR_ZERO, 0.02944),
        {"F32": 3, "F64": 7},
    ),
    "LOG_TAIL": (
        "the same series from its term in s**7 on, over s**7",
        of_square(lambda s: (2 * mp.atanh(s) - 2 * (s + s**3 / 3 + s**5 / 5)) / s**7),
        (NEAR_ZERO, 0.02944),
        {"F64": 8},
    ),
    "SIN": (
        "(sin(r) - r) / r**3, in r**2",
        of_square(lambda r: (mp.sin(r) - r) / r**3),
        (NEAR_ZERO, QUARTER_PI_SQUARED),
        {"F32": 4, "F64": 7},
    ),
    "COS": (
        "(cos(r) - 1) / r**2, in r**2",
        of_square(lambda r: (mp.cos(r) - 1) / r**2),
        (NEAR_ZERO, QUARTER_PI_SQUARED),
        {"F32": 5, "F64": 7},
    ),
    "ATAN": (
        "(atan(t) - t) / t**3, in t**2 up to 1",
        of_square(lambda t: (mp.atan(t) - t) / t**3),
        (NEAR_ZERO, 1),
        {"F32": 9, "F64": 21},
    ),
    "ERF": (
        "erf(x) / x - 1, in x**2 up to 1",
        of_square(lambda x: mp.erf(x) / x - 1),
        (NEAR_ZERO, 1),
        {"F32": 7, "F64": 13},
    ),
    "LOG_ERFC": (
        "log(erfc(x)), in x - 1 for x from 1 to 4, or to 6 in f64",
        lambda t: mp.log(mp.erfc(t + 1)),
        (0, 3),
        {"F32": 9, "F64": 26},
    ),
    "LGAMMA": (
        "lgamma(2 + u) less the first two terms of its series, over u**3, in u up to 1/2",
        lambda u: (mp.loggamma(2 + u) - (1 - mp.euler) * u - (mp.zeta(2) - 1) / 2 * u**2) / u**3,
        (-0.5, 0.5 + NEAR_ZERO),
        {"F64": 19},
    ),
}


def main() -> None:
    print('"""Polynomials, highest power first. Written by `tools/fit_polynomials.py`."""\n')
    print("from jax_kiln.hlo.dtypes import F32, F64")
    for name, (meaning, function, (low, high), terms) in FITS.items():
        print(f"\n# {meaning}\n{name} = {{")
        for dtype, count in terms.items():
            fit = mpmath.chebyfit(function, (low, WIDER.get((name, dtype), high)), count)
            digits = 9 if dtype == "F32" else 17
            print(f"    {dtype}: (", *(f"        {float(c):.{digits}g}," for c in fit), sep="\n")
            print("    ),")
        print("}")


if __name__ == "__main__":
    main()
