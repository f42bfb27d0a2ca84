import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.gpu.target import gpu_target
from jax_kiln.runtime.loading import direct
from jax_kiln.support.options import Options
from tests.helpers import ON_GPU, compile_module, module_of, optimized, reference

RNG = np.random.default_rng(0)
W = RNG.integers(0, 9, (64, 64), np.int32)
# Its arithmetic is slow, so that a few trips are worth splitting.
MANY = dataclasses.replace(cpu_target("avx2"), threads=16, matrix_flops_per_second=16e9)


def states(count=64):
    return np.random.default_rng(1).integers(0, 64, (count, 64), np.int32)


def work(h, w):
    return (h @ w >> 3) % 64


def repeated(step):
    return lambda h, w: lax.fori_loop(0, 6, lambda _, h: step(h, w), h)


def batched(chain):
    return jax.vmap(chain, (0, None))


def with_history(h, w):
    return lax.scan(lambda h, x: (work(h, w) + x, h[::2]), h, h[:6])


def with_common_state(h, w):
    return lax.fori_loop(0, 6, lambda n, s: (work(s[0] + s[1], w), s[1][::-1] + n), (h, w[0]))


def settling(h, w):
    def step(state):
        return work(state[0], w), state[1] - 1

    return lax.while_loop(lambda state: state[1] > 0, step, (h, h[0] % 7))


def indexing(h, w):
    h = work(h, w)
    return h.at[h[:3]].add(w[0, h[3:6]] + h[h[6:9]]) % 64


def along_rows(h, w):
    return jnp.roll(jnp.sort(work(h, w)), 3) + jnp.cumsum(h) % 2 + lax.top_k(h, 2)[0][1]


def in_a_branch(h, w):
    return lax.fori_loop(0, 6, lambda n, h: lax.cond(n % 3 > 0, work, lambda h, _: h // 2, h, w), h)


SPLIT = {
    "a recurrence": batched(repeated(work)),
    "inputs and outputs of each step": batched(with_history),
    "state that all have in common": batched(with_common_state),
    "each runs until it is done": batched(settling),
    "a loop in a loop": batched(repeated(lambda h, w: work(settling(h, w)[0], w))),
    "gathers and scatters": batched(repeated(indexing)),
    "sorts and scans": batched(repeated(along_rows)),
    "a branch that all take": batched(in_a_branch),
    "along columns": repeated(lambda h, w: (w @ h >> 3) % 64),
}


def shared_loops(module):
    return [x["trips"] for x in module.host_instructions() if "tasks" in x.attrs]


@pytest.mark.skipif(ON_GPU, reason="a GPU has no pool")
@pytest.mark.parametrize(
    "case, count", [*((case, 64) for case in SPLIT), ("inputs and outputs of each step", 61)]
)
def test_threads_share_the_pieces_of_a_batch(case, count):
    args = [states(count), W]
    want = reference(module_of(SPLIT[case], *args), args)
    binary = compile_module(module := module_of(SPLIT[case], *args), MANY, Options(verify=True))
    assert shared_loops(module) in ([4], [8])
    for got, expected in zip(direct.run(binary, args), want, strict=True):
        np.testing.assert_array_equal(got, expected)


def until_all_are_done(h, w):
    """Unlike with `vmap`, the rows that are done go on changing."""
    return lax.while_loop(lambda h: (h[:, 0] > 60).any(), functools.partial(work, w=w), h)


def masked_by_another_test(h, w):
    return lax.while_loop(
        lambda h: (h[:, 0] > 60).any(),
        lambda h: lax.select(lax.broadcast_in_dim(h[:, 0] > 9, h.shape, [0]), work(h, w), h),
        h,
    )


KEPT = {
    "a sum over the batch": repeated(lambda h, w: work(h, w) + h.sum(0)),
    "neighbours": repeated(lambda h, w: work(jnp.roll(h, 1, 0), w)),
    "reversed": repeated(lambda h, w: work(h, w)[::-1]),
    "its own number": repeated(lambda h, w: work(h, w) + lax.broadcasted_iota("i4", h.shape, 0)),
    "transposed": repeated(lambda h, w: work(h, w).T),
    "times itself": repeated(lambda h, w: work(h, h)),
    "all pairs": repeated(lambda h, w: work(h, h.T)),
    "another's row": repeated(lambda h, w: work(h[h[:, 0]], w)),
    "one row is set": repeated(lambda h, w: work(h, w).at[h[0, 0]].set(1)),
    "it ends for all at once": until_all_are_done,
    "its mask is not its test": masked_by_another_test,
    "a side effect": batched(repeated(lambda h, w: jax.debug.print("step") or work(h, w))),
    "much in common": batched(repeated(lambda h, w: work(h, w) + w[0, 0])),
}


@pytest.mark.parametrize("case", KEPT)
def test_other_loops_stay_whole(case):
    target = dataclasses.replace(MANY, cached_bytes=9999) if case == "much in common" else MANY
    optimized(module := module_of(KEPT[case], states(), W), target)
    assert sum(x.opcode == "while" for x in module.instructions()) == 1


@pytest.mark.parametrize(
    "target, loops", [(dataclasses.replace(MANY, threads=1), 2), (gpu_target("sm_90"), 1)]
)
def test_any_cpu_splits_alike_and_no_gpu_does(target, loops):
    optimized(module := module_of(SPLIT["a recurrence"], states(), W), target)
    assert sum(x.opcode == "while" for x in module.instructions()) == loops
