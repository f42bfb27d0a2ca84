"""Sorts of a few rows, in chunks that are then merged."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jax_kiln.codegen.compiler import build
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.hlo.dtypes import S32
from jax_kiln.runtime.loading import direct
from jax_kiln.support.options import Options
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import ON_GPU, module_of, opcodes, parse, reference

pytestmark = pytest.mark.skipif(ON_GPU, reason="a GPU has sorts of its own")


def on(threads):
    """With forks for free, even short rows are shared out."""
    return dataclasses.replace(cpu_target(), threads=threads, fork_seconds=0)


def kinds_in(module):
    fusions = (x for x in module.host_instructions() if x.opcode == "fusion")
    return {opcode for x in fusions for opcode in opcodes(x.called[0])}


def run_compiled(module, args, target):
    return direct.run(build(module, target, Options(verify=True)).binary, args)


def rows_of(length, dtype):
    """Random, with few values, rising, falling, and all the highest, which padding has too."""
    rng, limits = np.random.default_rng(length), np.iinfo(dtype)
    spread = rng.integers(limits.min, limits.max, length, dtype, endpoint=True)
    ties, rising = rng.choice(np.array([limits.min, 1, limits.max], dtype), length), np.sort(spread)
    return [spread, ties, rising, rising[::-1].copy(), np.full(length, limits.max, dtype)]


@pytest.mark.parametrize("threads", [3, 16, 64])
@pytest.mark.parametrize(
    "length, dtype", [(37, np.int32), (4096, np.uint32), (20_011, np.int32), (9001, np.int64)]
)
def test_one_row_gets_the_stable_order(length, dtype, threads):
    with jax.enable_x64():
        module = module_of(jnp.argsort, np.zeros(length, dtype))
    binary = build(module, on(threads), Options(verify=True)).binary
    assert "merge-pairs" in kinds_in(module)
    for row in rows_of(length, dtype):
        assert_array_equal(direct.run(binary, [row])[0], np.argsort(row, stable=True))


CASES = {
    "floats": (jnp.sort, (301,), np.float32),
    "falling": (lambda x: jnp.argsort(x, descending=True), (2, 130), np.float16),
    "columns": (lambda x: jnp.argsort(x, 1), (2, 99, 3), np.float32),
    "bytes": (jnp.argsort, (500,), np.int8),
    "two keys": (jnp.lexsort, (2, 150), np.float32),
    "complex": (lambda x: jnp.argsort(jax.lax.complex(x[0], x[1])), (2, 2, 64), np.float32),
    "the largest": (lambda x: jax.lax.top_k(x, 40), (200,), np.float32),
}


@pytest.mark.parametrize("run", [run_compiled, run_interpreted])
@pytest.mark.parametrize("case", CASES)
def test_sorts_of_every_kind(case, run):
    function, shape, dtype = CASES[case]
    numbers = [0, 1, -1, 7, 100] + [-0.0, np.nan, -np.inf] * (dtype is not np.int8)
    x = np.random.default_rng(0).choice(np.array(numbers, dtype), shape)
    module, want = module_of(function, x), reference(module_of(function, x), [x])
    for got, expected in zip(run(module, [x], on(32)), want, strict=True):
        assert got.tobytes() == expected.tobytes()
    assert "merge-pairs" in kinds_in(module)


def sort_by(test, length):
    """Its comparator has the keys `a` and `c` on the left, and `b` and `d` on the right."""
    formals = "".join(f"{name} = f32[] parameter({n})\n" for n, name in enumerate("abcd"))
    row = f"f32[{length}]"
    entry = f"""x = {row} parameter(0)
        y = {row} parameter(1)
        ROOT s = ({row}, {row}) sort(x, y), dimensions={{0}}, is_stable=true, to_apply=less"""
    return parse(entry, f"less {{\n{formals}{test}\n}}")


@pytest.mark.parametrize("length", [1024, 2047, 3000])
@pytest.mark.parametrize("direction", ["LT", "GE"])
def test_an_inconsistent_comparator_gives_what_one_thread_does(direction, length):
    x = np.random.default_rng(0).choice(np.float32([np.nan, *range(9)]), length)
    args = [x, np.arange(length, dtype=np.float32)]
    test = f"ROOT r = pred[] compare(a, b), direction={direction}"
    want = run_compiled(sort_by(test, length), args, on(1))
    for threads in (3, 16):
        module = sort_by(test, length)
        assert_array_equal(run_compiled(module, args, on(threads)), want)
        assert "merge-pairs" in kinds_in(module)


@pytest.mark.parametrize(
    "tie, is_by_keys",
    [
        ("compare(a, b), direction=EQ, type=TOTALORDER", True),
        ("compare(a, b), direction=LE, type=TOTALORDER", False),
        ("compare(a, b), direction=EQ", False),
        ("compare(b, b), direction=EQ, type=TOTALORDER", False),
    ],
)
def test_only_a_lexicographic_comparator_becomes_its_keys(tie, is_by_keys):
    test = f"""first = pred[] compare(a, b), direction=LT, type=TOTALORDER
        tie = pred[] {tie}
        second = pred[] compare(c, d), direction=GT, type=TOTALORDER
        later = pred[] and(tie, second)
        ROOT r = pred[] or(first, later)"""
    x, y = np.random.default_rng(0).integers(1, 30, (2, 1500)).astype(np.float32)
    got = run_compiled(module := sort_by(test, len(x)), [x, y], on(1))
    assert is_by_keys != any(z.called for z in module.instructions() if z.opcode == "argsort")
    if "(a, b)" in tie:
        assert_array_equal(got, np.stack([x, y])[:, np.lexsort([-y, x])])


@pytest.mark.parametrize(
    "shape, threads, is_merged",
    [
        ((1 << 20,), 1, False),
        ((1 << 20,), 3, True),
        ((2000,), 16, False),
        ((16, 1 << 16), 16, False),
    ],
)
def test_only_few_long_rows_are_merged(shape, threads, is_merged):
    module = module_of(jnp.sort, jax.ShapeDtypeStruct(shape, np.float32))
    build(module, dataclasses.replace(cpu_target(), threads=threads), Options())
    assert ("merge-pairs" in kinds_in(module)) == is_merged


@pytest.mark.parametrize("shape", [(30_000_000,), (5, 6_000_001)])
def test_scratch_does_not_grow_with_the_threads(shape):
    module = module_of(jnp.sort, x := jax.ShapeDtypeStruct(shape, np.float32))
    target = dataclasses.replace(cpu_target(), threads=64)
    proto = build(module, target, Options()).binary.proto
    # A key takes 20 bytes of a task's scratch, and most threads have a task.
    assert 64 * proto.scratch_bytes_per_thread < 2 * 20 * x.size


@pytest.mark.parametrize("shape, dim", [((20_011,), 0), ((3, 5003), 1), ((4099, 2), 0)])
def test_values_are_sorted_in_vectors_and_then_merged(shape, dim):
    x = np.random.default_rng(0).choice(rows_of(9999, np.int32)[0], shape)
    x.flat[::7] = np.iinfo(np.int32).max
    module = module_of(lambda x: jnp.sort(x, dim), x)
    assert_array_equal(run_compiled(module, [x], target := on(32))[0], np.sort(x, dim))
    first = "sort-keys" if target.sorts_in_vectors(S32) else "sort-rows"
    assert {first, "merge-pairs"} <= kinds_in(module)
