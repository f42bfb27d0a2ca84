import dataclasses

import numpy as np
import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.families.cpu import owned_rows
from jax_kiln.runtime.loading import direct
from jax_kiln.support.options import Options
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import compile_module, module_of, optimized, reference

CASES = {
    "add": lambda table, rows, updates: table.at[rows].add(updates),
    "the last one wins": lambda table, rows, updates: table.at[rows].set(updates),
    "part of each row": lambda table, rows, updates: table.at[rows, 8:].max(updates[:, 8:] * 2),
    "looked up": lambda table, rows, updates: table.at[rows].add(updates[rows[::-1]] * 3),
    "two axes of updates": lambda table, rows, updates: table.at[rows.reshape(-1, 20)].add(
        updates[rows].reshape(-1, 20, 300)
    ),
}


def on(threads):
    return dataclasses.replace(cpu_target("avx2"), threads=threads)


def compiled(module, args):
    target = dataclasses.replace(cpu_target(), threads=3)
    return direct.run(compile_module(module, target, Options(verify=True)), args)


def arguments():
    rng = np.random.default_rng(0)
    table, updates = (rng.normal(size=(n, 300)).astype(np.float32) for n in (37, 500))
    return [table, rng.integers(-45, 45, 500, np.int32), updates]


@pytest.mark.parametrize("run", [compiled, lambda *args: run_interpreted(*args, on(3))])
@pytest.mark.parametrize("case", CASES)
def test_rows_get_their_updates_in_order(case, run, monkeypatch):
    monkeypatch.setattr(owned_rows, "_BLOCK", 192)
    monkeypatch.setattr(owned_rows, "_FEWEST_STRIPES", 3)
    args = arguments()
    got, want = (each(module_of(CASES[case], *args), args) for each in (run, reference))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    "case, width, threads, is_shared",
    [
        ("add", 300, 4, True),
        ("add", 300, 2, False),
        ("looked up", 300, 2, True),
        ("looked up", 300, 1, False),
        ("add", 8, 4, False),
    ],
)
def test_only_long_rows_are_shared_among_threads(case, width, threads, is_shared):
    table, updates = (np.zeros((n, width), np.float32) for n in (37, 150_000 // width))
    module = module_of(CASES[case], table, np.zeros(len(updates), np.int32), updates)
    kernels = optimized(module, on(threads))
    fusions = [x for x in module.entry.instructions if x.opcode == "fusion"]
    assert any("OwnerSchedule" in kernels.text(kernels.number(x)) for x in fusions) == is_shared
