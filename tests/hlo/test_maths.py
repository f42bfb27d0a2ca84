import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.special
from jax import lax

from jax_kiln.hlo import dtypes
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Module
from jax_kiln.hlo.shape import Shape
from tests.helpers import ON_GPU, compile_and_run, module_of, parse, reference
from tests.oracle import assert_same
from tools.measure_ulp import FUNCTIONS, worst_error

# The bounds that docs/numerics.md promises.
BOUNDS = dict.fromkeys(FUNCTIONS, 2) | {"sqrt": 0.5, "tanh": 3, "logistic": 3, "tan": 4}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 3.0, -3.0, np.inf, -np.inf, np.nan, 1e30, -1e30]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_within_its_bound(name, dtype):
    bound = 4 if ON_GPU else BOUNDS[name]  # CUDA's functions promise less.
    assert worst_error(name, dtype, samples=600) <= bound


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "ours, numpys",
    [
        (lax.exp, np.exp), (lax.expm1, np.expm1), (lax.log, np.log), (lax.log1p, np.log1p),
        (lax.tanh, np.tanh), (lax.sin, np.sin), (lax.cos, np.cos), (lax.tan, np.tan),
        (lax.cbrt, np.cbrt), (lax.sqrt, np.sqrt), (lax.pow, np.power), (lax.atan2, np.arctan2),
        (lax.rem, np.fmod), (lax.neg, np.negative),
    ],
)  # fmt: skip
def test_special_values_follow_ieee(ours, numpys, dtype):
    args = [x.ravel() for x in np.meshgrid(*[np.array(SPECIAL, dtype)] * numpys.nin)]
    with jax.enable_x64(True), np.errstate(all="ignore"):
        got, want = np.asarray(jax.jit(ours)(*args)), numpys(*args)
    np.testing.assert_allclose(got, want, rtol=4 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


GAMMA_FUNCTIONS = {"lgamma": scipy.special.gammaln, "digamma": scipy.special.digamma}


def applied(opcode, x):
    b = Builder()
    result = b.apply(opcode, b.parameter(Shape(dtypes.BY_NUMPY[x.dtype], x.shape)))
    return Module(opcode, b.finish("main", result))


@pytest.mark.parametrize("name", GAMMA_FUNCTIONS)
def test_the_gamma_functions_are_within_an_ulp_even_beside_their_roots(name):
    rng, roots = np.random.default_rng(0), np.float32([1, 2, 1.4616321, -2.4570247, -0.504083])
    beside = (roots.view(np.int32)[:, None] + np.arange(-40, 41, 2, np.int32) + 1).view(np.float32)
    spread = [rng.uniform(-12, 12, 400), 2 ** rng.uniform(-100, 100, 200), beside.ravel()]
    x = np.concatenate(spread, dtype=np.float32)
    (got,), want = compile_and_run(applied(name, x), [x]), GAMMA_FUNCTIONS[name](np.float64(x))
    assert (np.abs(got - want) <= np.spacing(np.abs(np.float32(want)))).all()


def test_lgamma_of_doubles_is_within_an_ulp_even_beside_its_roots():
    rng = np.random.default_rng(0)
    beside = np.add.outer([1, 2], rng.normal(size=50) * 1e-9).ravel()
    x = np.concatenate([rng.uniform(-2, 12, 600), 2 ** rng.uniform(-1000, 1000, 200), beside])
    (got,) = compile_and_run(applied("lgamma", x), [x])
    with mpmath.workprec(200):
        errors = [float(abs(mpmath.loggamma(a).real - b)) for a, b in zip(x, got, strict=True)]
    assert (errors <= (4 if ON_GPU else 1) * np.spacing(np.abs(got))).all()
    x = np.array([0, -3, np.inf, np.nan, 1, 2, 1e308, -2.4570247, *rng.uniform(-12, -2, 200)])
    with mpmath.workprec(200):
        want = [np.inf, np.inf, np.inf, np.nan, 0, 0, np.inf]
        want += [float(mpmath.loggamma(each).real) for each in x[len(want) :]]
    np.testing.assert_allclose(compile_and_run(applied("lgamma", x), [x])[0], want, rtol=1e-14)


@pytest.mark.parametrize("count", [3, 600])
def test_a_power_of_doubles_is_right_where_exp_magnifies_most(count):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.7, 1.42, count)
    y = rng.uniform(-700, 700, count) / np.log(x)
    with jax.enable_x64(True):
        got = np.asarray(lax.pow(x, y))
        exact = lax.pow(10.0, np.arange(23.0)).tolist()
    assert ON_GPU or exact == [10**n for n in range(23)]
    with mpmath.workprec(200):
        errors = [float(abs(mpmath.power(a, b) / c - 1)) for a, b, c in zip(x, y, got, strict=True)]
    assert (errors <= (4 if ON_GPU else 0.53) * (np.spacing(got) / got)).all()


@pytest.mark.parametrize(
    "name, want",
    [
        ("lgamma", [np.inf, np.inf, np.inf, np.inf, np.inf, np.nan, 0, 0]),
        ("digamma", [-np.inf, np.inf, np.nan, np.inf, np.nan, np.nan, -0.5772157, 0.42278433]),
    ],
)
def test_the_gamma_functions_at_their_poles(name, want):
    x = np.float32([0, -0.0, -3, np.inf, -np.inf, np.nan, 1, 2])
    for run in (compile_and_run, reference):
        assert_same(run(applied(name, x), [x]), [np.float32(want)])


NARROW = [dtype for dtype in dtypes.BY_NUMPY.values() if dtype.is_float and dtype.bits < 32]


def converted(x, dtype):
    """Without JAX, whose older releases cannot pass every type."""
    source, size = dtypes.BY_NUMPY[x.dtype], len(x)
    b = Builder()
    module = Module(
        "convert", b.finish("main", b.convert(b.parameter(Shape(source, (size,))), dtype))
    )
    return compile_and_run(module, [x])[0]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_narrow_float_converts_exactly_and_midpoints_round_to_even(dtype):
    every = np.arange(1 << dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(converted(every, dtypes.F32), wide)
        ordered = np.sort(wide[np.isfinite(wide) & (np.abs(wide) > 1e-37)])
        middles = ordered[:-1] / 2 + ordered[1:] / 2
        probes = np.concatenate(
            [ordered, middles, np.nextafter(middles, 0), [ordered[-1] * 1.5, np.inf, -1]],
            dtype=np.float32,
        )
        probes = probes[np.abs(probes) > 1e-37]
        got = converted(probes, dtype)
        np.testing.assert_array_equal(
            got.astype(np.float32), probes.astype(dtype.numpy).astype(np.float32)
        )


def test_integer_corners_are_defined():
    low, x = np.iinfo(np.int32).min, np.float32([np.nan, 3e9, -3e9, -1.9])
    assert jax.jit(lambda v: v.astype(jnp.int32))(x).tolist() == [0, 2**31 - 1, low, -1]
    a, b = np.int32([7, low, -7] * 4), np.int32([0, -1, 2] * 4)
    assert jax.jit(lax.div)(a, b).tolist() == [-1, low, -3] * 4
    assert jax.jit(lax.rem)(a, b).tolist() == [7, 0, -1] * 4
    assert jax.jit(lax.shift_left)(a, np.int32([32, -1, 1] * 4)).tolist() == [0, 0, -14] * 4
    assert jax.jit(lax.shift_right_arithmetic)(a, np.int32([40] * 12)).tolist() == [0, -1, -1] * 4


def test_complex_sqrt_takes_its_side_of_the_cut_from_the_sign_of_zero():
    z = np.complex64([complex(-4, 0.0), complex(-4, -0.0)])
    np.testing.assert_allclose(jax.jit(jnp.sqrt)(z), [2j, -2j], atol=1e-6)


def test_folding_a_sign_change_keeps_subnormals_as_compiled_code_does():
    tiny = np.finfo(np.float32).smallest_subnormal
    assert np.asarray(jax.jit(lambda: -jnp.abs(tiny))()).view(np.uint32) == 0x8000_0001


@pytest.mark.parametrize(
    "dtype, a, b, c, expected",
    [
        (dtypes.F16, 96, 64.0625, -(2.0**-24), 6148),
        (dtypes.F16, 96, 64.1875, 2.0**-24, 6164),
        (dtypes.BF16, 3, 1 + 2.0**-7, -(2.0**-40), 3.015625),
        (dtypes.BF16, 3, 1 + 3 * 2.0**-7, 2.0**-100, 3.078125),
        (dtypes.BY_NAME["f8e5m2"], 1.5, 1.5 * 2**12, 2.0**-16, 2.5 * 2**12),
    ],
)
def test_fma_rounds_once_when_its_product_is_a_tie(dtype, a, b, c, expected):
    builder = Builder()
    operands = [builder.parameter(Shape(dtype, (19,))) for _ in range(3)]
    module = Module("fma", builder.finish("main", builder.apply("fma", *operands)))
    args = [np.full(19, x, dtype.numpy) for x in (a, b, c)]
    for (result,) in (reference(module, args), compile_and_run(module, args)):
        assert (result.astype(float) == expected).all()


@pytest.mark.parametrize("source", [np.int32, np.int64, np.uint64])
def test_an_integer_just_past_a_tie_rounds_away_from_it(source):
    top = 2 ** (8 * source().itemsize - 2)
    x = np.array([top + top // 256 + n for n in (-1, 0, 1)], source)
    assert converted(x, dtypes.BF16).astype(float).tolist() == [top, top, top + top // 128]


@pytest.mark.parametrize("dtype, edge", [(np.complex64, 89.2), (np.complex128, 710.3)])
@pytest.mark.parametrize("name", ["sin", "cos", "sinh", "cosh"])
def test_complex_functions_overflow_only_where_their_values_do(name, dtype, edge):
    z = np.array([0.8 + edge * 1j, -2.3 - edge * 1j, 0.5 + 2j], dtype) * (1j if "h" in name else 1)
    expected = np.array([complex(getattr(mpmath, name)(complex(each))) for each in z], dtype)
    with jax.enable_x64(True):
        got = np.asarray(jax.jit(getattr(jnp, name))(z))
    parts = z.real.dtype
    # CHLO defines the hyperbolic ones by exp(x + log(0.5)), and so rounds their argument.
    ulps = edge if "h" in name else 16
    np.testing.assert_allclose(got.view(parts), expected.view(parts), ulps * np.finfo(parts).eps)


def test_a_complex_sine_keeps_the_smallest_real_part():
    tiny = np.finfo(np.float32).tiny
    got = np.asarray(jax.jit(jnp.sin)(np.complex64([tiny + 30j, tiny + 1e10j])))
    np.testing.assert_allclose(got.real, [tiny * np.cosh(30), np.inf], 1e-6)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_real_powers_of_a_complex_infinity(dtype):
    exponents = np.array([-2.5, -1, -np.inf, 0, 0.5, 3], dtype)
    with jax.enable_x64(True):
        got = lax.pow(np.full_like(exponents, np.inf), exponents)
    np.testing.assert_array_equal(got, [0, 0, 0, 1, np.inf, np.inf])


@pytest.mark.parametrize("ours, numpys", [(lax.rsqrt, lambda z: z**-0.5), (lax.sign, np.sign)])
def test_a_complex_number_whose_modulus_overflows(ours, numpys):
    z = np.complex64([3e38 + 3e38j, -3e38 + 2e38j, 1e-30 - 1e-30j])
    np.testing.assert_allclose(ours(z), numpys(z.astype(complex)), 1e-6)


def test_a_power_of_a_half_is_not_a_square_root():
    module = parse("""x = f32[2] parameter(0)
      half = f32[] constant(0.5)
      halves = f32[2] broadcast(half), dimensions={}
      ROOT r = f32[2] power(x, halves)""")
    args = [np.float32([-np.inf, -0.0])]
    for results in (reference(module, args), compile_and_run(module, args)):
        assert_same(results, [np.float32([np.inf, 0])])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_remainder_is_exact_next_to_every_multiple(dtype):
    rng = np.random.default_rng(0)
    y = (rng.normal(size=30_000) * 2.0 ** rng.integers(-40, 40, 30_000)).astype(dtype)
    multiples = (y * np.round(2 ** rng.uniform(0, 60, y.size))).astype(dtype)
    x = np.nextafter(multiples, multiples * rng.integers(0, 3, y.size).astype(dtype))
    order = np.argsort(np.abs(x / y))  # So that whole vectors have small quotients.
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jax.lax.rem(x[order], y[order]), np.fmod(x, y)[order])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_subnormal_remainder_is_exact_in_the_reference_too(dtype):
    tiny = np.finfo(dtype).tiny
    args = [np.array([3, 2.5 * tiny], dtype), np.array([1.1 * tiny, 2 * tiny], dtype)]
    with jax.enable_x64(True):
        module = module_of(jax.lax.rem, *args)
    for (result,) in (reference(module, args), compile_and_run(module, args)):
        np.testing.assert_array_equal(result, np.fmod(*args))


@pytest.mark.parametrize("name, bound", [("sin", 2), ("cos", 2), ("tan", 4)])
def test_large_angles_keep_the_bound(name, bound):
    x = np.exp2(np.random.default_rng(0).uniform(15, 34, 200_000)).astype(np.float32)
    want = getattr(np, name)(x.astype(np.float64))
    error = abs(np.asarray(jax.jit(getattr(lax, name))(x)) - want)
    assert (error / np.spacing(abs(want).astype(np.float32))).max() <= bound


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_division_of_long_integers_by_constants_is_exact(dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    divisors = [3, 7, 10, 641, 10**9 + 7, 2**32 + 1, 2**62 - 1, info.max // 2 + 2, info.max]
    divisors += [-3, -(10**12), info.min + 1, info.min] if info.min else []
    x = rng.integers(info.min, info.max, 200, dtype) >> rng.integers(0, 64, 200).astype(dtype)
    beside = (n * d + k for d in divisors for n in (0, 1, -1, info.max // d) for k in (-1, 0, 1))
    edges = [info.min, info.max, *(each for each in beside if info.min <= each <= info.max)]
    x = np.concatenate([x, np.array(edges, dtype)])

    def divided(x):
        return [(lax.div(x, dtype(d)), lax.rem(x, dtype(d))) for d in divisors]

    with jax.enable_x64(True):
        results = jax.jit(divided)(x)
    for d, (quotients, remainders) in zip(divisors, results, strict=True):
        want = [abs(n) // abs(d) * (-1 if n * d < 0 else 1) for n in x.tolist()]
        assert quotients.tolist() == want
        assert remainders.tolist() == [n - q * d for n, q in zip(x.tolist(), want, strict=True)]
