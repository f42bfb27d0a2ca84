import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import compile_and_run, module_of, optimized, reference


def in_a_loop(x):
    return lax.fori_loop(0, 3, lambda _, x: jnp.fft.fft(x) / 4, x)


CASES = {
    "an even count of stages": (jnp.fft.fft, (32, 64), "c8"),
    "an odd count, and blocks that overlap": (jnp.fft.ifft, (37, 120), "c8"),
    "large primes": (jnp.fft.fft, (16, 17 * 31), "c8"),
    "large primes in doubles": (jnp.fft.fft, (16, 11 * 23), "c16"),
    "inside Bluestein's method": (jnp.fft.fft, (20, 37), "c8"),
    "columns": (jnp.fft.fft2, (3, 24, 50), "c8"),
    "doubles": (jnp.fft.fft2, (19, 36), "c16"),
    "real rows, padded": (lambda x: jnp.fft.rfft(x * x, 96), (40, 70), "f4"),
    "back to real rows": (jnp.fft.irfft, (33, 25), "c8"),
    "no long axis of rows": (lambda x: jnp.fft.fft(x.transpose(2, 0, 1)), (5, 48, 7), "c8"),
    "few rows, each as a matrix": (jnp.fft.ifft, (2, 18 * 40), "c8"),
    "long rows, each in four steps": (jnp.fft.ifft, (17, 768), "c8"),
    "the same in doubles, on two axes of rows": (jnp.fft.fft, (3, 7, 320), "c16"),
    "the same for real rows": (lambda x: jnp.fft.rfft(x + 1), (16, 1024), "f4"),
    "in a loop": (in_a_loop, (17, 16), "c8"),
}


@pytest.mark.parametrize("run", [compile_and_run, run_interpreted])
@pytest.mark.parametrize("case", CASES)
def test_rows_are_transformed(case, run):
    function, shape, dtype = CASES[case]
    real, imag = np.random.default_rng(0).normal(size=(2, *shape))
    x = (real if dtype == "f4" else real + 1j * imag).astype(dtype)
    with jax.enable_x64(dtype == "c16"):
        (got,), (want,) = (each(module_of(function, x), [x]) for each in (run, reference))
    np.testing.assert_allclose(got, want, 0, 10 * np.finfo(dtype).eps * abs(want).max())


@pytest.mark.parametrize("rows, kernels", [(100, 1), (4, 3)])
def test_enough_rows_take_one_kernel(rows, kernels):
    module = module_of(jnp.fft.fft, np.zeros((rows, 512), "c8"))
    optimized(module, cpu_target("avx2"))
    assert sum(x.opcode == "fusion" for x in module.entry.instructions) == kernels
