import dataclasses

import numpy as np
import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import compile_and_run, module_of, optimized, reference

CASES = {
    "add": lambda table, rows, updates: table.at[rows].add(updates),
    "the last one wins": lambda table, rows, updates: table.at[rows].set(updates),
    "part of each row": lambda table, rows, updates: table.at[rows, 8:].max(updates[:, 8:] * 2),
}


def arguments():
    rng = np.random.default_rng(0)
    table, updates = (rng.normal(size=(n, 300)).astype(np.float32) for n in (37, 500))
    return [table, rng.integers(-45, 45, 500, np.int32), updates]


@pytest.mark.parametrize("run", [compile_and_run, run_interpreted])
@pytest.mark.parametrize("case", CASES)
def test_rows_get_their_updates_in_order(case, run):
    args = arguments()
    got, want = (each(module_of(CASES[case], *args), args) for each in (run, reference))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    "width, threads, is_shared", [(300, 4, True), (300, 1, False), (8, 4, False)]
)
def test_only_long_rows_are_shared_among_threads(width, threads, is_shared):
    table, updates = (np.zeros((n, width), np.float32) for n in (37, 150_000 // width))
    module = module_of(CASES["add"], table, np.zeros(len(updates), np.int32), updates)
    kernels = optimized(module, dataclasses.replace(cpu_target("avx2"), threads=threads))
    fusions = [x for x in module.entry.instructions if x.opcode == "fusion"]
    assert any("OwnerSchedule" in kernels.text(kernels.number(x)) for x in fusions) == is_shared
