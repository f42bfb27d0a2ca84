import jax
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse

from jax_kiln.codegen.cpu.target import cpu_target
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import compile_and_run, module_of, optimized

ROWS, COLUMNS = 23, 17


def product(values, columns, starts, dense):
    return sparse.BCSR((values, columns, starts), shape=(ROWS, COLUMNS)) @ dense


def operands(width, dtype, index_type="i4"):
    """Some rows are empty, and the entries end in padding."""
    rng = np.random.default_rng(0)
    matrix = rng.integers(-9, 9, (ROWS, COLUMNS)) * (rng.random((ROWS, COLUMNS)) < 0.15)
    csr, dense = scipy.sparse.csr_array(matrix), rng.integers(-9, 9, (COLUMNS, *width))
    values, columns = np.append(csr.data, [5, 5]), np.append(csr.indices, [COLUMNS] * 2)
    indices = [each.astype(index_type) for each in (columns, csr.indptr)]
    return [values.astype(dtype), *indices, dense.astype(dtype)], matrix @ dense


@pytest.mark.parametrize("run", [compile_and_run, run_interpreted])
@pytest.mark.parametrize(
    "width, dtype, index_type",
    [((), "f4", "i4"), ((5,), "i4", "i4"), ((301,), "f4", "i4"), ((3,), "c16", "i8")],
)
def test_rows_times_a_dense_matrix(width, dtype, index_type, run):
    args, want = operands(width, dtype, index_type)
    with jax.enable_x64(True):
        (got,) = run(module_of(product, *args), args)
    np.testing.assert_array_equal(got, want)


def test_indices_that_are_out_of_range_read_nothing():
    (values, columns, starts, dense), _ = operands((4,), "f4")
    columns[:] = np.resize([-1, COLUMNS, 1 << 30], len(columns))
    starts[0], starts[-1] = -(1 << 31), (1 << 31) - 1
    args = [values, columns, starts, dense]
    assert not compile_and_run(module_of(product, *args), args)[0].any()


def test_it_is_a_kernel_and_no_call():
    optimized(module := module_of(product, *operands((), "f4")[0]), cpu_target("avx2"))
    assert not any(x.opcode == "custom-call" for x in module.instructions())
