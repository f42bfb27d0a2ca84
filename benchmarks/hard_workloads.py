"""Programs of the kinds that JAX's users report as slow, or where libraries spend their time.

They have the form of `workloads.py`. A rejection sampler's draws can flip on one rounding, so those
return means.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import sparse
from jax.scipy import signal, special
from numpy.random import RandomState

from benchmarks.inputs import ints, normal, uniform
from benchmarks.workloads import Program, Tree, Workload


def _complex(rng: RandomState, *shape: int) -> np.ndarray:
    return np.asarray(normal(rng, *shape) + 1j * normal(rng, *shape), np.complex64)


def _positive_definite(rng: RandomState, batch: int, n: int) -> np.ndarray:
    a = normal(rng, batch, n, n)
    return np.asarray(a @ a.transpose(0, 2, 1) / n + np.eye(n), np.float32)


def cable_simulator() -> Program:
    """Gated channels on a few compartments, with an implicit step along the cable."""
    rng, n = RandomState(1), 16

    def fn(gain: Array, drive: Array) -> Tree:
        def step(state: Tree, current: Array) -> Tree:
            v, gate = state
            gate += 0.05 * (jax.nn.sigmoid(4 * v) - gate)
            rhs = v + 0.05 * (gain * gate**3 * (1 - v) - v).at[0].add(current)

            def down(i: Array, pair: Tree) -> Tree:
                d, r = pair
                w = -0.2 / d[i - 1]
                return d.at[i].add(0.2 * w), r.at[i].add(-w * r[i - 1])

            d, r = lax.fori_loop(1, n, down, (jnp.full(n, 1.4), rhs))

            def up(k: Array, x: Array) -> Tree:
                return x.at[n - 2 - k].add(0.2 * x[n - 1 - k] / d[n - 2 - k])

            v = lax.fori_loop(0, n - 1, up, r / d)
            return (v, gate), v[-1]

        return lax.scan(step, (jnp.zeros(n), jnp.zeros(n)), drive)[1]

    return fn, (uniform(rng, 0.5, 1.5, n), uniform(rng, 0, 2, 8000))


def small_matrix_scan() -> Program:
    """A Riccati recursion on a 3 x 3 state."""
    rng = RandomState(4)

    def fn(moves: Array, probes: Array) -> Tree:
        def step(p: Tree, xs: Tree) -> Tree:
            a, h = xs
            p = a @ p @ a.T + jnp.eye(3)
            k = p @ h
            s = 1 + h @ k
            return p - jnp.outer(k, k) / s, s

        return lax.scan(step, jnp.eye(3), (moves, probes))

    return fn, (normal(rng, 20_000, 3, 3, std=0.3), normal(rng, 20_000, 3))


def scalar_while_loop() -> Program:
    """A running maximum that stops at the largest element."""
    values = np.sort(ints(RandomState(5), 1 << 30, 1 << 21))

    def fn(values: Array) -> Tree:
        def step(s: Array) -> Tree:
            return (jnp.maximum(s[0], values[s[1]]), s[1] + 1)

        return lax.while_loop(lambda s: s[0] < values[-1], step, (0, 0))

    return fn, (values,)


def replay_buffer_cond() -> Program:
    """A large ring buffer that is written under a condition and sampled at every step."""
    rng = RandomState(6)

    def fn(buffer: Array, rows: Array, picks: Array) -> Tree:
        def step(state: Tree, xs: Tree) -> Tree:
            (buffer, at), (row, pick) = state, xs

            def store() -> Tree:
                return (buffer.at[at].set(row), (at + 1) % len(buffer))

            buffer, at = lax.cond(row[0] > 0, store, lambda: (buffer, at))
            return (buffer, at), buffer[pick].sum()

        return lax.scan(step, (buffer, 0), (rows, picks))

    return fn, (normal(rng, 4096, 16), normal(rng, 30_000, 16), ints(rng, 4096, 30_000, 8))


def replay_buffer_where() -> Program:
    """The same condition, written as a choice between the new buffer and the old one."""
    rng = RandomState(54)

    def fn(buffer: Array, rows: Array) -> Tree:
        def step(i: Array, buffer: Array) -> Tree:
            return jnp.where(rows[i, 0] > 0, buffer.at[i % 1024].set(rows[i]), buffer)

        return lax.fori_loop(0, len(rows), step, buffer)

    return fn, (normal(rng, 1024, 16), normal(rng, 150_000, 16))


def delay_line() -> Program:
    """Each step writes one row of a ring buffer, and returns a row from before the write."""
    rng = RandomState(55)

    def fn(ring: Array, rows: Array) -> Tree:
        def step(ring: Array, xs: Tree) -> Tree:
            i, row = xs
            return ring.at[i % 1024].set(row), ring[(i + 1) % 1024].sum()

        return lax.scan(step, ring, (jnp.arange(len(rows)), rows))

    return fn, (normal(rng, 1024, 16), normal(rng, 150_000, 16))


def batched_solve_3x3() -> Program:
    rng = RandomState(10)
    return jnp.linalg.solve, (_positive_definite(rng, 20_000, 3), normal(rng, 20_000, 3, 1))


def batched_cholesky_solve() -> Program:
    rng = RandomState(12)

    def fn(a: Array, b: Array) -> Tree:
        return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(a), True), b)

    return jax.vmap(fn), (_positive_definite(rng, 5000, 6), normal(rng, 5000, 6))


def large_solve() -> Program:
    rng = RandomState(13)
    return jnp.linalg.solve, (_positive_definite(rng, 1, 768)[0], normal(rng, 768, 10))


def thomas_unrolled() -> Program:
    """A tridiagonal solve as two scans, unrolled 32 times."""
    rng, n = RandomState(14), 100_000

    def fn(lower: Array, diagonal: Array, upper: Array, rhs: Array) -> Tree:
        def down(previous: Tree, row: Tree) -> Tree:
            (c, d), (below, m, u, r) = previous, row
            new = u / (m - below * c), (r - below * d) / (m - below * c)
            return new, new

        rows = lax.scan(down, (0.0, 0.0), (lower, diagonal, upper, rhs), unroll=32)[1]

        def up(x: Array, row: Tree) -> Tree:
            return (row[1] - row[0] * x,) * 2

        return lax.scan(up, 0.0, rows, reverse=True, unroll=32)[1]

    def side() -> Tree:
        return uniform(rng, -1, 1, n)

    return fn, (side(), uniform(rng, 3, 4, n), side(), side())


def matmul_int8() -> Program:
    rng = RandomState(15)
    a, b = (rng.randint(-128, 128, (768, 768)).astype(np.int8) for _ in range(2))
    return lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.int32), (a, b)


def matmul_int32() -> Program:
    rng = RandomState(16)
    return jnp.matmul, (ints(rng, 100, 512, 512), ints(rng, 100, 512, 512))


def matmul_bfloat16() -> Program:
    rng = RandomState(18)
    return jnp.matmul, tuple(normal(rng, 768, 768).astype(jnp.bfloat16) for _ in range(2))


def matmul_complex() -> Program:
    rng = RandomState(19)
    return jnp.matmul, (_complex(rng, 384, 384), _complex(rng, 384, 384))


def qubit_gates() -> Program:
    """Two-qubit gates on a state with 16 axes of length 2."""
    rng, n = RandomState(20), 16

    def fn(state: Tree, gates: Array) -> Tree:
        for k, gate in enumerate(gates):
            pair = (k % n, (5 * k + 3) % n)
            state = jnp.moveaxis(jnp.tensordot(gate, state, ((2, 3), pair)), (0, 1), pair)
        return state

    return fn, (_complex(rng, *[2] * n), _complex(rng, 16, 2, 2, 2, 2) / 3)


def sparse_matvec_loop() -> Program:
    """Power iteration with a BCOO matrix."""
    rng, n, stored = RandomState(21), 20_000, 200_000
    where = np.stack([np.sort(ints(rng, n, stored)), ints(rng, n, stored)], 1)

    def fn(data: Tree, where: Array, x: Array) -> Tree:
        a = sparse.BCOO((data, where), shape=(n, n))
        return lax.fori_loop(0, 10, lambda _, x: a @ x / 5, x)

    return fn, (uniform(rng, 0, 1, stored), where, normal(rng, n))


def token_times_transposed_weights() -> Program:
    rng = RandomState(60)
    x, w = (normal(rng, *shape).astype(jnp.bfloat16) for shape in ((576,), (32_768, 576)))
    return lambda x, w: x @ w.T, (x, w)


def token_times_weights() -> Program:
    rng = RandomState(61)
    return jnp.matmul, (normal(rng, 1, 576), normal(rng, 576, 32_768))


def sparse_times_dense() -> Program:
    rng, n, per_row = RandomState(62), 30_000, 6
    columns, starts = ints(rng, n, n * per_row), np.arange(n + 1, dtype=np.int32) * per_row

    def fn(data: Tree, columns: Array, starts: Array, x: Array) -> Tree:
        return sparse.BCSR((data, columns, starts), shape=(n, n)) @ x

    return fn, (normal(rng, n * per_row), columns, starts, normal(rng, n, 32))


def fft_long() -> Program:
    return jnp.fft.fft, (_complex(RandomState(22), 1 << 20),)


def fft_rows() -> Program:
    return jnp.fft.fft, (_complex(RandomState(57), 1024, 1024),)


def fft_awkward_length() -> Program:
    """The length is 4 * 17 * 19."""
    return jnp.fft.fft, (_complex(RandomState(24), 512, 1292),)


def convolve_image() -> Program:
    rng = RandomState(25)

    def fn(x: Array, k: Array) -> Tree:
        return signal.convolve(x, k, mode="same", method="direct")

    return fn, (normal(rng, 256, 256), normal(rng, 15, 15))


def conv_in_loop() -> Program:
    rng = RandomState(26)

    def fn(x: Array, w: Array) -> Tree:
        return lax.fori_loop(0, 3, lambda _, x: lax.conv(x, w, (1,), "VALID"), x)

    return fn, (normal(rng, 1, 96, 256), normal(rng, 96, 96, 1, std=0.1))


def depthwise_conv_grad() -> Program:
    """Channels first, one dimension, a dilated kernel."""
    rng = RandomState(27)

    def loss(x: Array, w: Array) -> Tree:
        y = lax.conv_general_dilated(x, w, (1,), "SAME", None, (4,), feature_group_count=64)
        return jnp.sum(y * y)

    return jax.grad(loss, (0, 1)), (normal(rng, 4, 64, 512), normal(rng, 64, 1, 5))


def conv_transpose_upsample() -> Program:
    """A vocoder's upsampling layer: stride 8, with many channels."""
    rng = RandomState(56)

    def fn(x: Array, w: Array) -> Tree:
        return lax.conv_transpose(x, w, (8,), "SAME")

    return fn, (normal(rng, 4, 256, 128), normal(rng, 16, 128, 64))


def conv_transpose_3d_grad() -> Program:
    rng = RandomState(29)
    numbers = ("NCDHW", "OIDHW", "NCDHW")

    def loss(w: Array, x: Array) -> Tree:
        return jnp.sum(lax.conv_transpose(x, w, (2, 2, 2), "SAME", dimension_numbers=numbers) ** 2)

    return jax.grad(loss), (normal(rng, 1, 16, 3, 3, 3), normal(rng, 1, 16, 8, 8, 4))


def per_example_conv_grads() -> Program:
    rng = RandomState(30)

    def loss(weights: Tree, x: Array) -> Tree:
        for w in weights:
            x = jnp.tanh(lax.conv(x, w, (1, 1), "SAME"))
        return x.sum()

    weights = [normal(rng, 8, 1, 3, 3, std=0.3), normal(rng, 8, 8, 3, 3, std=0.1)]
    return jax.vmap(jax.grad(loss), (None, 0)), (weights, normal(rng, 64, 1, 1, 16, 16))


def argsort_columns() -> Program:
    return lambda x: jnp.argsort(x, axis=0), (normal(RandomState(31), 100, 2000),)


def median_of_short_rows() -> Program:
    return lambda x: jnp.median(x, axis=-1), (normal(RandomState(33), 12_000, 31),)


def partition_smallest() -> Program:
    x = RandomState(35).permutation(400_000).astype(np.float32)
    return lambda x: jnp.partition(x, 1000)[1000], (x,)


def cumsum_leading_axis() -> Program:
    return lambda x: jnp.cumsum(x, 0), (normal(RandomState(36), 360, 40, 60, 3),)


def matrix_associative_scan() -> Program:
    rng = RandomState(38)
    turns = np.linalg.qr(rng.normal(size=(65_536, 4, 4)))[0].astype(np.float32)
    return lambda x: lax.associative_scan(jnp.matmul, x), (turns,)


def batched_window_update() -> Program:
    rng = RandomState(40)
    fn = jax.vmap(lambda x, new, at: lax.dynamic_update_slice(x, new, (at,)))
    return fn, (normal(rng, 150_000, 32), normal(rng, 150_000, 4), ints(rng, 28, 150_000))


def chained_lookups() -> Program:
    rng = RandomState(41)

    def fn(table: Array, rows: Array, columns: Array) -> Tree:
        for _ in range(9):
            columns = table[rows, columns]
        return columns

    return fn, (ints(rng, 300, 300, 300), ints(rng, 300, 200_000), ints(rng, 300, 200_000))


def roughness_grad() -> Program:
    def loss(x: Array) -> Tree:
        return sum(jnp.sum(jnp.diff(x, axis=axis) ** 2) for axis in range(3))

    return jax.value_and_grad(loss), (normal(RandomState(42), 128, 128, 128),)


def wide_pairwise_distances() -> Program:
    rng = RandomState(44)

    def fn(a: Array, b: Array) -> Tree:
        return jnp.sum((a[:, None] - b) ** 2, -1)

    return fn, (normal(rng, 384, 384), normal(rng, 384, 384))


def random_gamma() -> Program:
    def fn(seed: Array, a: Array) -> Tree:
        return jax.random.gamma(jax.random.key(seed), a).mean()

    return fn, (np.int32(45), np.exp(normal(RandomState(45), 30_000)))


def random_poisson() -> Program:
    def fn(seed: Array, rate: Array) -> Tree:
        return jax.random.poisson(jax.random.key(seed), rate).mean()

    return fn, (np.int32(47), uniform(RandomState(47), 0.5, 40, 50_000))


def incomplete_beta() -> Program:
    return lambda x: special.betainc(4.5, 0.5, x), (uniform(RandomState(49), 0, 1, 100_000),)


def exponential_integral() -> Program:
    return special.expi, (-uniform(RandomState(50), 0.5, 5, 8000),)


def fold_large_constant() -> Program:
    """Work on a large array that does not depend on the argument."""

    def fn(x: Array) -> Tree:
        grid = jnp.sin(jnp.arange(x.size, dtype=jnp.float32).reshape(x.shape) / 4096)
        return x * jnp.cumsum(grid, 1).max(0)

    return fn, (normal(RandomState(51), 1024, 1024),)


def repeated_shuffles() -> Program:
    """Reshapes and transposes whose factors do not line up. Compile time is the point."""

    def fn(x: Array) -> Tree:
        for _ in range(9):
            x = jnp.tanh(x.reshape(-1, 3, 80).transpose(0, 2, 1).reshape(-1, 240))
        return x

    return fn, (normal(RandomState(58), 1024, 240),)


def many_small_graphs() -> Program:
    """A Python list of graphs of different sizes."""
    rng = RandomState(52)
    sizes = rng.randint(20, 90, 100)
    graphs = [(normal(rng, n, n, std=0.1), normal(rng, n, 32)) for n in sizes]

    def fn(w: Array, graphs: Tree) -> Tree:
        return jnp.stack([jnp.tanh(a @ f @ w).sum(0) for a, f in graphs])

    return fn, (normal(rng, 32, 32, std=0.2), graphs)


def unrolled_element_updates() -> Program:
    """A reaction network written out as one indexed update for each term."""
    rng, species = RandomState(53), 40
    reactions = rng.randint(0, species, (80, 3)).tolist()

    def fn(y: Array, rates: Array) -> Tree:
        def step(_: Tree, y: Array) -> Tree:
            change = jnp.zeros(species)
            for k, (a, b, c) in enumerate(reactions):
                flow = rates[k] * y[a] * y[b]
                change = change.at[a].add(-flow).at[b].add(-flow).at[c].add(flow)
            return y + 1e-3 * change

        return lax.fori_loop(0, 2000, step, y)

    return fn, (uniform(rng, 0.5, 1, species), uniform(rng, 0, 1, 80))


def plain_attention() -> Program:
    return jax.nn.dot_product_attention, tuple(normal(RandomState(63), 3, 1, 1024, 4, 64))


def causal_attention_grad() -> Program:
    def loss(*qkv: Tree) -> Tree:
        return jnp.sum(jax.nn.dot_product_attention(*qkv, is_causal=True) ** 2)

    return jax.grad(loss, (0, 1, 2)), tuple(normal(RandomState(64), 3, 1, 1024, 4, 64))


def ragged_product() -> Program:
    rng = RandomState(65)
    sizes = np.bincount(ints(rng, 16, 1024), minlength=16).astype(np.int32)
    return lax.ragged_dot, (normal(rng, 1024, 256), normal(rng, 16, 256, 256), sizes)


def periodic_distances() -> Program:
    rng = RandomState(66)

    def fn(r: Array, near: Array) -> Tree:
        return jnp.sum((jnp.mod(r[:, None] - r[near] + 6.5, 13.0) - 6.5) ** 2, -1)

    return fn, (uniform(rng, 0, 13, 1728, 3), ints(rng, 1728, 1728, 200))


def log_gamma_and_its_grad() -> Program:
    return jax.vmap(jax.value_and_grad(special.gammaln)), (
        uniform(RandomState(67), 0.1, 40, 500_000),
    )


def sine_of_large_phases() -> Program:
    return jnp.sin, (uniform(RandomState(68), 0, 2e6, 1 << 20),)


WORKLOADS = [
    Workload(cable_simulator, 1e-5),
    Workload(small_matrix_scan, 1e-5),
    Workload(scalar_while_loop, 0.0),
    Workload(replay_buffer_cond, 1e-5),
    Workload(replay_buffer_where, 0.0),
    Workload(delay_line, 1e-5),
    Workload(batched_solve_3x3, 1e-5),
    Workload(batched_cholesky_solve, 1e-5),
    Workload(large_solve, 2e-5),
    Workload(thomas_unrolled, 1e-5),
    Workload(matmul_int8, 0.0),
    Workload(matmul_int32, 0.0),
    Workload(matmul_bfloat16, 0.01),
    Workload(matmul_complex, 1e-5),
    Workload(qubit_gates, 1e-5),
    Workload(sparse_matvec_loop, 1e-5),
    Workload(token_times_transposed_weights, 0.01),
    Workload(token_times_weights, 1e-5),
    Workload(sparse_times_dense, 1e-5),
    Workload(fft_long, 1e-5),
    Workload(fft_rows, 1e-5),
    Workload(fft_awkward_length, 1e-5),
    Workload(convolve_image, 1e-5),
    Workload(conv_in_loop, 1e-5),
    Workload(depthwise_conv_grad, 2e-5),
    Workload(conv_transpose_upsample, 1e-5),
    Workload(conv_transpose_3d_grad, 5e-5),
    Workload(per_example_conv_grads, 2e-5),
    Workload(argsort_columns, 0.0),
    Workload(median_of_short_rows, 1e-6),
    Workload(partition_smallest, 0.0),
    Workload(cumsum_leading_axis, 1e-5),
    Workload(matrix_associative_scan, 0.001),
    Workload(batched_window_update, 0.0),
    Workload(chained_lookups, 0.0),
    Workload(roughness_grad, 2e-5),
    Workload(wide_pairwise_distances, 1e-5),
    Workload(random_gamma, 0.001),
    Workload(random_poisson, 0.001),
    Workload(incomplete_beta, 2e-5),
    Workload(exponential_integral, 2e-5),
    Workload(fold_large_constant, 2e-5),
    Workload(repeated_shuffles, 1e-5),
    Workload(many_small_graphs, 1e-5),
    Workload(unrolled_element_updates, 2e-5),
    Workload(plain_attention, 2e-5),
    Workload(causal_attention_grad, 5e-5),
    Workload(ragged_product, 1e-5),
    Workload(periodic_distances, 1e-5),
    Workload(log_gamma_and_its_grad, 2e-5),
    Workload(sine_of_large_phases, 1e-5),
]
