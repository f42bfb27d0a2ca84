"""Random kernels, compared with JAX's interpreter.

`python -m tests.pallas.random_kernels FIRST COUNT` tries more of them than the tests do.
"""

import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from tests.pallas.calls import check, whole_numbers

_SIDES = (1, 3, 8, 16, 20, 32, 64)


def _small(x):
    """Whole numbers that every sum and product keeps exact."""
    return jnp.clip(x, -8, 8) - (x > 40) * 5 + (x < -25) * 3


class _Kernel:
    """Draws its choices from a seed, so that each trace of it is the same."""

    def __init__(self, seed, refs):
        self.rng, self.refs = random.Random(seed), refs
        self.integers = [pl.program_id(0), pl.program_id(1), refs[0][0, 0].astype(np.int32) + 8]

    def _window(self, ref, shape):
        starts = []
        for size, whole in zip(shape, ref.shape, strict=True):
            is_fixed = self.rng.random() < 0.5
            start = self.rng.randrange(64) if is_fixed else self.rng.choice(self.integers) * 3
            starts.append(pl.ds(start % (whole - size + 1), size))
        return tuple(starts)

    def _load(self, shape):
        ref = self.rng.choice(self.refs)
        if all(x <= y for x, y in zip(shape, ref.shape, strict=True)):
            return ref[self._window(ref, shape)]
        return jnp.resize(ref[...], shape)

    def value(self, shape, depth=3):
        rng, (m, n) = self.rng, shape

        def other(*dims):
            return self.value(dims or shape, depth - 1)

        def looped():
            stop = rng.choice([3, rng.choice(self.integers) % 4])
            return lax.fori_loop(0, stop, self._counting(lambda x: _small(x - other())), other())

        k = rng.choice([m, n, *_SIDES])
        ways = [
            lambda: self._load(shape),
            lambda: other() + other(),
            lambda: (x := other()) - x.max(1, keepdims=True) + x.sum(0),
            lambda: other(m, k).sum(1)[:, None] + other(),
            lambda: other(k, n).min(0) * other(),
            lambda: other() + other(k, n).max(),
            lambda: jnp.dot(other(m, k), other(k, n), precision="highest"),
            lambda: other(n, m).T,
            lambda: jnp.cumsum(other(), rng.randrange(2)),
            lambda: jnp.where(jnp.tri(m, n, dtype=bool), other(), rng.choice(self.integers)),
            lambda: lax.cond(self._condition(), other, other),
            looped,
        ]
        return _small(rng.choice(ways)()) if depth else self._load(shape)

    def _condition(self):
        return self.rng.choice(self.integers) % 3 == self.rng.randrange(2)

    def _counting(self, step):
        seed = self.rng.random()  # JAX may trace a loop's body twice.

        def body(counter, state):
            self.rng.seed(seed)
            self.integers.append(counter)
            state = step(state)
            self.integers.pop()
            return state

        return body

    def statement(self, depth=2):
        rng, ref = self.rng, self.rng.choice(self.refs[2:])
        part = tuple(rng.choice([n, n, rng.randint(1, n)]) for n in ref.shape)
        match rng.randrange(5 if depth else 3):
            case 0:
                ref[...] = self.value(ref.shape)
            case 1 | 2:
                at = self._window(ref, part)
                ref[at] = _small(ref[at] + self.value(part, 2))
            case 3:
                pl.when(self._condition())(lambda: self.statement(depth - 1))
            case _:
                stop = rng.choice([2, rng.choice(self.integers) % 3])
                lax.fori_loop(0, stop, self._counting(lambda _: self.statement(depth - 1)), None)


def check_seed(seed):
    rng = random.Random(seed)
    m, n = rng.choice(_SIDES), rng.choice(_SIDES)
    revisits, carries = rng.random() < 0.4, rng.random() < 0.4

    def kernel(x, y, out, scratch):
        k = _Kernel(seed, [x, y, out, scratch])
        for ref, is_kept in ((out, revisits), (scratch, carries)):
            pl.when((pl.program_id(1) == 0) | (not is_kept))(
                lambda r=ref: jax.ref.set(r, ..., x[...])
            )
        for _ in range(3):
            k.statement()
        out[...] = _small(out[...] + scratch[...])

    x, y = whole_numbers(2 * m, 3 * n, seed=seed), whole_numbers(64, 64, seed=seed + 1)
    options = {
        "out_shape": x[:, :n] if revisits else x,
        "grid": (2, 3),
        "in_specs": [pl.BlockSpec((m, n), lambda i, j: (i, j)), pl.BlockSpec()],
        "out_specs": pl.BlockSpec((m, n), lambda i, j: (i, 0 if revisits else j)),
        "scratch_shapes": [pl.ANY((m, n), np.float32)],
    }
    check(*(pl.pallas_call(kernel, interpret=each, **options)(x, y) for each in (False, True)))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        try:
            check_seed(seed)
        except Exception as error:
            print(seed, type(error).__name__, str(error)[-900:], flush=True)
