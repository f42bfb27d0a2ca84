"""Each expansion means what the op means, on a CPU and on a GPU, and compiles to the same."""

import functools

import numpy as np
import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.gpu.target import gpu_target
from jax_kiln.codegen.passes.expand.expand_ops import expand_ops
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from tests.helpers import (
    ADD,
    apply_pass,
    check_against_reference,
    compile_and_run,
    opcodes,
    parse,
)
from tests.oracle import assert_same

OTHERS = f"""{ADD}
greater {{
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = pred[] compare(a, b), direction=GE
}}
by_key {{
  a = s32[] parameter(0)
  b = s32[] parameter(1)
  c = f32[] parameter(2)
  d = f32[] parameter(3)
  ROOT less = pred[] compare(a, b), direction=LT
}}"""
CASES = {
    "sort": """k = s32[2,150] parameter(0)
      v = f32[2,150] parameter(1)
      ROOT r = (s32[2,150], f32[2,150]) sort(k, v), dimensions={1}, to_apply=by_key""",
    "small top-k": (
        "x = s32[3,40] parameter(0)\n ROOT r = (s32[3,3], s32[3,3]) topk(x), k=3, largest=true"
    ),
    "large top-k": (
        "x = s32[3,40] parameter(0)\n ROOT r = (s32[3,9], s32[3,9]) topk(x), k=9, largest=false"
    ),
    "chunked top-k": "x = s32[2,203] parameter(0)\n ROOT r = (s32[2,9], s32[2,9]) topk(x), k=9",
    "strided convolution's gradient": """x = f32[2,9,6,7] parameter(0)
      w = f32[10,9,3,3] parameter(1)
      ROOT r = f32[2,10,12,13] convolution(x, w), dim_labels=bf01_oi01->bf01,
        window={size=3x3 pad=2_1x1_1 lhs_dilate=2x2}""",
    "reversed cumulative sum": """x = f32[700,3] parameter(0)
      z = f32[] constant(0)
      ROOT r = f32[700,3] reduce-window(x, z), window={size=700x1 pad=0_699x0_0}, to_apply=add""",
    "colliding scatter": """x = f32[4,3] parameter(0)
      i = s32[600] parameter(1)
      u = f32[600,3] parameter(2)
      ROOT r = f32[4,3] scatter(x, i, u), update_window_dims={1}, inserted_window_dims={0},
        scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add""",
    "select and scatter": """x = f32[9,8] parameter(0)
      s = f32[5,4] parameter(1)
      z = f32[] constant(0)
      ROOT r = f32[9,8] select-and-scatter(x, s, z), window={size=3x3 stride=2x2 pad=1_1x1_0},
        select=greater, scatter=add""",
    "complex product": """x = c64[16,16] parameter(0)
      ROOT r = c64[16,16] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
    "fft": (
        "x = c64[3,6,16] parameter(0)\n ROOT r = c64[3,6,16] fft(x), fft_type=FFT, "
        "fft_length={6,16}"
    ),
    "prime ifft": (
        "x = c128[2,37] parameter(0)\n ROOT r = c128[2,37] fft(x), fft_type=IFFT, fft_length={37}"
    ),
    "rfft": (
        "x = f32[9,35] parameter(0)\n ROOT r = c64[9,18] fft(x), fft_type=RFFT, fft_length={35}"
    ),
    "irfft": (
        "x = c64[4,7] parameter(0)\n ROOT r = f32[4,12] fft(x), fft_type=IRFFT, fft_length={4,12}"
    ),
}


@pytest.mark.parametrize("target", [cpu_target("avx2"), gpu_target("sm_90")], ids=["cpu", "gpu"])
@pytest.mark.parametrize("case", CASES)
def test_expansion_keeps_the_meaning(case, target):
    module = parse(CASES[case], OTHERS)
    expand = functools.partial(expand_ops, target=target)
    changed = apply_pass(expand, module, reorders_sums=True, rtol=1e-6 * ("fft" in case))
    is_only_for_other = "colliding scatter" if target.packs_factors else "convolution"
    assert changed != (is_only_for_other in case)
    assert not any(OPS[opcode].category is Category.EXPANDED for opcode in opcodes(module.entry))


@pytest.mark.parametrize("case", CASES)
def test_expansion_compiles(case):
    check_against_reference(parse(CASES[case], OTHERS), rtol=1e-6 if "fft" in case else 0)


@pytest.mark.parametrize("length", [17, 34, 37, 101])
def test_an_fft_of_awkward_length_compiles_as_well_for_tiny_and_huge_rows(length):
    entry = f"""x = c64[3,{length}] parameter(0)
      ROOT r = c64[3,{length}] fft(x), fft_type=FFT, fft_length={{{length}}}"""
    scales = np.array([[1e-36], [1], [1e36]])
    x = np.random.default_rng(0).uniform(1, 2, (3, 2 * length)).view(complex)
    (result,) = compile_and_run(parse(entry), [np.complex64(x * scales)])
    np.testing.assert_allclose(result / scales, np.fft.fft(x), atol=1e-6 * length)


def well_conditioned(dtype):
    rng = np.random.default_rng(0)
    root = rng.normal(size=(2, 5, 5)) + 1j * rng.normal(size=(2, 5, 5))
    return (root @ root.conj().mT + 9 * np.eye(5)).astype(dtype)


@pytest.mark.parametrize("transpose", ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"])
@pytest.mark.parametrize(
    "flags", ["left_side=true, lower=true", "left_side=true", "lower=true", "unit_diagonal=true"]
)
def test_triangular_solve(flags, transpose):
    module = parse(
        f"""a = c128[2,5,5] parameter(0)
        b = c128[2,5,5] parameter(1)
        ROOT r = c128[2,5,5] triangular-solve(a, b), {flags}, transpose_a={transpose}"""
    )
    a = well_conditioned(np.complex128)
    check_against_reference(module, [a, a[::-1] + 1], rtol=1e-12)


@pytest.mark.parametrize("lower", ["true", "false"])
def test_cholesky(lower):
    module = parse(f"a = c64[2,5,5] parameter(0)\n ROOT r = c64[2,5,5] cholesky(a), lower={lower}")
    check_against_reference(module, [well_conditioned(np.complex64)], rtol=1e-6)


@pytest.mark.parametrize(
    "algorithm, words",
    [  # The known answers of Random123 for a key and counter of zero.
        ("rng_philox", [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ("rng_three_fry", [0x6B200159, 0x99BA4EFE]),
    ],
)
def test_random_bits(algorithm, words):
    module = parse(
        "s = u64[2] parameter(0)\n ROOT r = (u64[2], "
        f"u32[{len(words)}]) rng-bit-generator(s), algorithm={algorithm}"
    )
    assert_same(
        compile_and_run(module, [np.zeros(2, np.uint64)]), [np.uint64([0, 1]), np.uint32(words)]
    )
