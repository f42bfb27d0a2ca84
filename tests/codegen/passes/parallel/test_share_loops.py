import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.compiler import build
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.gpu.target import gpu_target
from jax_kiln.runtime.loading import direct
from jax_kiln.support.options import Options
from tests.helpers import ON_GPU, module_of, optimized

X = np.random.default_rng(0).integers(0, 9, (67, 40, 40), np.int32)
MANY = dataclasses.replace(cpu_target(), threads=16)


def work(a):
    return (a @ a & 7) @ a


def mapped(step):
    return lambda x: lax.map(step, x)


def filling(step, start=0):
    """`step(i, x, out)` gives the next `out`."""
    return lambda x: lax.fori_loop(start, len(x), lambda i, out: step(i, x, out), x + 1)


def shared_loops(module):
    return [x["trips"] for x in module.host_instructions() if "tasks" in x.attrs]


def counting(x):
    def step(odd, a):
        return odd + 2, work(a) + odd

    return lax.scan(step, 1, x)


def settling(a):
    return lax.while_loop(lambda a: a.max() > 9, lambda a: a // 2, work(a))


def small_steps(a):
    return lax.fori_loop(0, 700, lambda n, v: v[::-1] * 3 + n, a[0, :3])


def swept(x):
    return lax.fori_loop(0, 3, lambda _, x: lax.map(work, x)[::-1] & 7, x)


SHARED = {
    "a map": mapped(work),
    "backwards": lambda x: lax.scan(lambda _, a: (None, work(a)), None, x, reverse=True)[1],
    "several results": mapped(lambda a: (work(a).sum(), jnp.sort(a[0]), a.T.astype("c8"))),
    "a second counter": counting,
    "an inner loop": mapped(settling),
    "a branch": mapped(lambda a: lax.cond(a[0, 0] > 4, work, jnp.flip, a)),
    "a map in a map": mapped(mapped(lambda row: work(jnp.outer(row, row)).sum())),
    "an inner recurrence": mapped(small_steps),
    "indexed by hand": filling(lambda i, x, out: out.at[i].set(work(x[i - 1])), start=5),
    "inside a loop that is not": swept,
}


@pytest.mark.skipif(ON_GPU, reason="a GPU has no pool")
@pytest.mark.parametrize("case", SHARED)
def test_independent_trips_are_shared_out(case):
    want = jax.tree.leaves(jax.jit(SHARED[case], compiler_options={"kiln_num_threads": 1})(X))
    binary = build(module := module_of(SHARED[case], X), MANY, Options(verify=True)).binary
    assert shared_loops(module) == [62 if case == "indexed by hand" else 67]
    for got, expected in zip(direct.run(binary, [X]), want, strict=True):
        np.testing.assert_array_equal(got, expected)


def logged(a):
    jax.debug.print("{}", a[0, 0])
    return work(a)


def at(index):
    return filling(
        lambda i, x, out: lax.dynamic_update_index_in_dim(out, work(x[i]), index(i, x), 0)
    )


def overlapping(i, x, out):
    return lax.dynamic_update_slice_in_dim(out, jnp.stack([work(x[i]), x[i]]), i, 0)


KEPT = {
    "a carry": lambda x: lax.scan(lambda c, a: (c + a[0, 0], work(a) + c), 0, x),
    "it keeps the last": filling(lambda i, x, out: work(x[i]) + jnp.zeros_like(out)),
    "it reads the one before": filling(lambda i, x, out: out.at[i].set(work(out[i - 1])), start=1),
    "it reads all": filling(lambda i, x, out: out.at[i].set(work(x[i]) + out.max())),
    "two trips have one place": at(lambda i, x: i // 2),
    "a place is clamped": at(lambda i, x: i + 1),
    "places come from data": at(lambda i, x: x[i, 0, 0]),
    "parts overlap": lambda x: lax.fori_loop(0, 66, lambda i, out: overlapping(i, x, out), x + 1),
    "a side effect": mapped(logged),
    "little work": lambda x: lax.map(jnp.flip, x[:9, 0]),
    "two large trips": lambda x: lax.map(work, jnp.tile(x[:2], (1, 9, 9))),
    "much memory": mapped(lambda a: work(jnp.tile(a, (40, 40))).sum()),
}


@pytest.mark.parametrize("case", KEPT)
def test_other_loops_keep_their_order(case):
    optimized(module := module_of(KEPT[case], X), MANY)
    assert any("while" in (x.name or x.opcode) for x in module.host_instructions())
    assert shared_loops(module) == []


@pytest.mark.parametrize("target", [cpu_target(), gpu_target("sm_90")], ids=["one thread", "gpu"])
def test_it_takes_several_threads(target):
    optimized(module := module_of(mapped(work), X), target)
    assert shared_loops(module) == []
