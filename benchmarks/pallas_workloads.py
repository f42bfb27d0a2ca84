"""Five Pallas kernels, in the form of `workloads.py`.

XLA:CPU cannot compile Pallas, so there each is the same computation in plain JAX.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from benchmarks.inputs import normal
from benchmarks.workloads import Program, Tree, Workload
from jax_kiln.platforms import is_kiln


def _normal(seed: int, *shape: int) -> Tree:
    return normal(np.random.RandomState(seed), *shape)


def _like(x: Tree) -> Tree:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _choose(with_kernel: Tree, plain: Tree, *arguments: Tree) -> Program:
    return with_kernel if is_kiln(jax.devices()[0].client) else plain, arguments


def matmul_gelu() -> Program:
    def kernel(a: Tree, b: Tree, out: Tree) -> None:
        def step(k: Tree, total: Tree) -> Tree:
            return total + a[:, pl.ds(k * 128, 128)] @ b[pl.ds(k * 128, 128), :]

        out[...] = jax.nn.gelu(lax.fori_loop(0, 8, step, jnp.zeros(out.shape)))

    a, b = _normal(0, 1024, 1024), _normal(1, 1024, 1024) / 32
    specs = [
        pl.BlockSpec((128, 1024), lambda i, j: (i, 0)),
        pl.BlockSpec((1024, 128), lambda i, j: (0, j)),
    ]
    out = pl.BlockSpec((128, 128), lambda i, j: (i, j))
    call = pl.pallas_call(kernel, _like(a), grid=(8, 8), in_specs=specs, out_specs=out)
    return _choose(call, lambda a, b: jax.nn.gelu(a @ b), a, b)


def layer_norm() -> Program:
    def plain(x: Tree, scale: Tree) -> Tree:
        return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale

    def kernel(x: Tree, scale: Tree, out: Tree) -> None:
        out[...] = plain(x[...], scale[...])

    x, rows = _normal(2, 4096, 1024), pl.BlockSpec((4, 1024), lambda i: (i, 0))
    specs = [rows, pl.BlockSpec((1024,), lambda i: (0,))]
    call = pl.pallas_call(kernel, _like(x), grid=(1024,), in_specs=specs, out_specs=rows)
    return _choose(call, plain, x, _normal(3, 1024))


def windowed_attention() -> Program:
    """Each query sees the 256 keys up to its own, so most blocks are never visited."""

    def scores(q: Tree, k: Tree, top: Tree, left: Tree) -> Tree:
        gap = top - left + jnp.arange(len(q))[:, None] - jnp.arange(len(k))
        return jnp.where((gap >= 0) & (gap < 256), q @ k.T / 8, -1e30)

    def kernel(q: Tree, k: Tree, v: Tree, out: Tree) -> None:
        i = pl.program_id(0)

        def step(j: Tree, carry: Tree) -> Tree:
            top, weight, total = carry
            s = scores(q[...], k[pl.ds(j * 64, 64), :], i * 64, j * 64)
            new_top = jnp.maximum(top, s.max(1, keepdims=True))
            p, fade = jnp.exp(s - new_top), jnp.exp(top - new_top)
            total = total * fade + p @ v[pl.ds(j * 64, 64), :]
            return new_top, weight * fade + p.sum(1, keepdims=True), total

        start = jnp.full((64, 1), -1e30), jnp.zeros((64, 1)), jnp.zeros((64, 64))
        _, weight, total = lax.fori_loop(jnp.maximum(i - 4, 0), i + 1, step, start)
        out[...] = total / weight

    q, k, v = (_normal(n, 4, 2048, 64) for n in (4, 5, 6))
    rows, whole = (
        pl.BlockSpec((64, 64), lambda i: (i, 0)),
        pl.BlockSpec((2048, 64), lambda i: (0, 0)),
    )
    call = pl.pallas_call(
        kernel, _like(q[0]), grid=(32,), in_specs=[rows, whole, whole], out_specs=rows
    )
    plain = jax.vmap(lambda q, k, v: jax.nn.softmax(scores(q, k, 0, 0)) @ v)
    return _choose(jax.vmap(call), plain, q, k, v)


def selective_scan() -> Program:
    """A state-space layer: 16 states for each channel, which need never leave the registers."""

    def advance(state: Tree, a: Tree, x: Tree, b: Tree) -> Tree:
        state = jnp.exp(a * jnp.abs(x)) * state + b[:, None] * x
        return state, state.sum(0)

    def kernel(a: Tree, x: Tree, b: Tree, out: Tree) -> None:
        def step(t: Tree, state: Tree) -> Tree:
            state, out[t, :] = advance(state, a[...], x[t, :], b[t, :])
            return state

        lax.fori_loop(0, 2048, step, jnp.zeros(a.shape))

    def plain(a: Tree, x: Tree, b: Tree) -> Tree:
        return lax.scan(lambda state, xb: advance(state, a, *xb), jnp.zeros(a.shape), (x, b))[1]

    a, x, b = -np.abs(_normal(7, 16, 512)), _normal(8, 2048, 512), _normal(9, 2048, 16)
    columns = pl.BlockSpec((2048, 16), lambda i: (0, i))
    specs = [
        pl.BlockSpec((16, 16), lambda i: (0, i)),
        columns,
        pl.BlockSpec(b.shape, lambda i: (0, 0)),
    ]
    call = pl.pallas_call(kernel, _like(x), grid=(32,), in_specs=specs, out_specs=columns)
    return _choose(call, plain, a, x, b)


def escape_times() -> Program:
    """The Mandelbrot set. A tile stops as soon as all its own points have left."""

    def plain(re: Tree, im: Tree) -> Tree:
        def step(state: Tree) -> Tree:
            n, x, y, counts = state
            alive = x * x + y * y < 4
            x, y = jnp.where(alive, x * x - y * y + re, x), jnp.where(alive, 2 * x * y + im, y)
            return n + 1, x, y, counts + alive

        def goes_on(state: Tree) -> Tree:
            return (state[0] < 100) & (state[3].max() == state[0])

        return lax.while_loop(goes_on, step, (0, re, im, jnp.zeros(re.shape, jnp.int32)))[3]

    def kernel(re: Tree, im: Tree, out: Tree) -> None:
        out[...] = plain(re[...], im[...])

    re, im = np.meshgrid(*(np.linspace(x, x + 3, 512, dtype=np.float32) for x in (-2, -1.5)))
    tile, shape = pl.BlockSpec((4, 16), lambda i, j: (i, j)), _like(re.astype(np.int32))
    call = pl.pallas_call(kernel, shape, grid=(128, 32), in_specs=[tile, tile], out_specs=tile)
    # One rounding can change a point on the edge, so the means are compared.
    return _choose(lambda *c: call(*c).mean(), lambda *c: plain(*c).mean(), re, im)


_BUILDS = matmul_gelu, layer_norm, windowed_attention, selective_scan, escape_times
WORKLOADS = [Workload(build, 1e-3) for build in _BUILDS]
