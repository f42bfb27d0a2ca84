"""Programs as JAX's CPU users write them, from many fields, in 32-bit types.

They have the form of `workloads.py`. The cost model's figures were not fitted to them.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import sparse
from jax.flatten_util import ravel_pytree
from jax.scipy import ndimage, signal, stats
from numpy.random import RandomState

from benchmarks.inputs import ints, normal, uniform
from benchmarks.workloads import Program, Tree, Workload


def _weights(rng: RandomState, *shape: int) -> np.ndarray:
    return normal(rng, *shape, std=float(np.prod(shape[:-1])) ** -0.5)


def _layers(rng: RandomState, *widths: int) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(_weights(rng, m, n), normal(rng, n, std=0.1)) for m, n in itertools.pairwise(widths)]


def _mlp(layers: list[Tree], x: Array, activation: Callable[[Array], Array] = jnp.tanh) -> Array:
    for w, b in layers[:-1]:
        x = activation(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def _conv(x: Array, kernel: Array, stride: int = 1, groups: int = 1) -> Array:
    names = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, names, groups)


def _model_tree(
    rng: RandomState, depth: int, width: int, std: float = 1.0
) -> list[dict[str, Tree]]:
    shapes = {
        "q": (width, width),
        "k": (width, width),
        "v": (width, width),
        "o": (width, width),
        "up": (width, 4 * width),
        "down": (4 * width, width),
        "up_bias": (4 * width,),
        "down_bias": (width,),
        "scale": (width,),
        "shift": (width,),
    }
    return [
        {name: normal(rng, *shape, std=std) for name, shape in shapes.items()} for _ in range(depth)
    ]


def burgers_pinn_grad() -> Program:
    """The gradient of a physics-informed loss that holds a network's second derivative."""
    rng = RandomState(67)

    def loss(layers: Tree, ts: Array, xs: Array) -> Array:
        def u(t: Array, x: Array) -> Array:
            return _mlp(layers, jnp.array([t, x]))[0]

        def residual(t: Array, x: Array) -> Array:
            u_x = jax.grad(u, 1)
            return jax.grad(u)(t, x) + u(t, x) * u_x(t, x) - 0.01 * jax.grad(u_x, 1)(t, x)

        return (jax.vmap(residual)(ts, xs) ** 2).mean()

    return jax.grad(loss), (
        _layers(rng, 2, 20, 20, 20, 20, 1),
        uniform(rng, 0, 1, 4000),
        uniform(rng, -1, 1, 4000),
    )


def viterbi_decode() -> Program:
    """The likeliest path of a hidden Markov model, with back pointers and a trace back."""
    rng = RandomState(27)

    def fn(transition: Array, emission: Array, symbols: Array) -> Array:
        def forward(best: Array, symbol: Array) -> Tree:
            scores = best[:, None] + transition
            return scores.max(0) + emission[:, symbol], scores.argmax(0)

        best, pointers = lax.scan(forward, jnp.zeros(45), symbols)
        return lax.scan(
            lambda state, row: (row[state], state), best.argmax(), pointers, reverse=True
        )[1]

    return fn, (normal(rng, 45, 45), normal(rng, 45, 500), ints(rng, 500, 2000))


def floyd_warshall() -> Program:
    """All shortest paths of a dense graph of 300 nodes."""

    def fn(lengths: Array) -> Array:
        return lax.fori_loop(0, 300, lambda k, d: jnp.minimum(d, d[:, k, None] + d[k]), lengths)

    return fn, (uniform(RandomState(29), 1, 100, 300, 300),)


def ctc_loss_grad() -> Program:
    """The gradient of the connectionist temporal classification loss."""
    rng = RandomState(31)

    def loss(logits: Array, labels: Array) -> Array:
        path = jnp.zeros(61, int).at[1::2].set(labels)
        may_skip = path != jnp.roll(path, 2)

        def step(alpha: Array, logs: Array) -> Tree:
            one, two = (jnp.pad(alpha[:-k], (k, 0), constant_values=-1e5) for k in (1, 2))
            return jnp.logaddexp(jnp.logaddexp(alpha, one), jnp.where(may_skip, two, -1e5)) + logs[
                path
            ], None

        alpha = lax.scan(step, jnp.full(61, -1e5).at[0].set(0), jax.nn.log_softmax(logits))[0]
        return -jnp.logaddexp(alpha[-1], alpha[-2])

    return jax.vmap(jax.grad(loss)), (normal(rng, 16, 200, 32), 1 + ints(rng, 31, 16, 30))


def bellman_ford() -> Program:
    """Shortest paths from one node of a sparse graph, relaxed with `segment_min` until settled."""
    rng = RandomState(32)

    def fn(senders: Array, receivers: Array, lengths: Array) -> Array:
        def relax(state: Tree) -> Tree:
            known, _ = state
            new = jnp.minimum(
                known, jax.ops.segment_min(known[senders] + lengths, receivers, 20_000)
            )
            return new, (new < known).any()

        return lax.while_loop(
            lambda s: s[1], relax, (jnp.full(20_000, jnp.inf).at[0].set(0), True)
        )[0]

    return fn, (
        ints(rng, 20_000, 160_000),
        ints(rng, 20_000, 160_000),
        uniform(rng, 1, 9, 160_000),
    )


def schnet_forces() -> Program:
    """Forces on atoms from two continuous-filter message-passing layers."""
    rng = RandomState(34)

    def energy(
        positions: Array,
        species: Array,
        senders: Array,
        receivers: Array,
        table: Array,
        blocks: Tree,
    ) -> Array:
        r = jnp.linalg.norm(positions[senders] - positions[receivers], axis=-1)
        basis = jnp.exp(-4 * (r[:, None] - jnp.linspace(0, 5, 20)) ** 2)
        h = table[species]
        for filters, update in blocks:
            messages = (
                h[senders] * _mlp(filters, basis, jax.nn.silu) * (1 + jnp.cos(r / 2))[:, None]
            )
            h = h + _mlp(update, jnp.zeros_like(h).at[receivers].add(messages) / 10, jax.nn.silu)
        return h.sum()

    senders = np.repeat(np.arange(192, dtype=np.int32), 24)
    receivers = (senders + 1 + ints(rng, 190, senders.size)) % 192
    blocks = [(_layers(rng, 20, 64, 64), _layers(rng, 64, 64, 64)) for _ in range(2)]
    return jax.grad(energy), (
        normal(rng, 192, 3),
        ints(rng, 5, 192),
        senders,
        receivers,
        normal(rng, 5, 64),
        blocks,
    )


def sparse_pagerank() -> Program:
    """Twenty power iterations with a `BCOO` matrix."""
    rng = RandomState(35)

    def fn(edges: Array) -> Array:
        degree = jnp.bincount(edges[:, 1], length=30_000)
        links = sparse.BCOO((1 / degree[edges[:, 1]], edges), shape=(30_000, 30_000))
        return lax.fori_loop(0, 20, lambda _, rank: 0.15 + 0.85 * (links @ rank), jnp.ones(30_000))

    return fn, (ints(rng, 30_000, 200_000, 2),)


def rotate_image() -> Program:
    """A colour image is rotated with bilinear `map_coordinates`, a channel at a time."""

    def fn(image: Array, angle: Array) -> Array:
        y, x = jnp.mgrid[:512, :512] - 255.5
        c, s = jnp.cos(angle), jnp.sin(angle)
        at = [c * y - s * x + 255.5, s * y + c * x + 255.5]
        return jax.vmap(lambda plane: ndimage.map_coordinates(plane, at, 1), 2, 2)(image)

    return fn, (uniform(RandomState(1), 0, 1, 512, 512, 3), np.float32(0.3))


def median_filter() -> Program:
    """A 5 x 5 median filter, as the median of shifted copies."""

    def fn(image: Array) -> Array:
        padded = jnp.pad(image, 2, mode="reflect")
        shifted = [padded[i : i + 160, j : j + 160] for i in range(5) for j in range(5)]
        return jnp.median(jnp.stack(shifted), axis=0)

    return fn, (normal(RandomState(3), 160, 160),)


def richardson_lucy() -> Program:
    """Five rounds of Richardson-Lucy deconvolution with `fftconvolve`."""
    rng = RandomState(6)

    def fn(image: Array, psf: Array) -> Array:
        psf = psf / psf.sum()

        def step(_: Array, estimate: Array) -> Array:
            ratio = image / signal.fftconvolve(estimate, psf, mode="same")
            return estimate * signal.fftconvolve(ratio, psf[::-1, ::-1], mode="same")

        return lax.fori_loop(0, 5, step, jnp.full_like(image, 0.5))

    return fn, (uniform(rng, 0.1, 1, 256, 256), uniform(rng, 0, 1, 15, 15))


def harris_corners() -> Program:
    """Harris's corner response, from Sobel filters and a Gaussian window by `convolve2d`."""

    def fn(image: Array) -> Array:
        sobel = jnp.outer(jnp.array([1.0, 2, 1]), jnp.array([1.0, 0, -1]))
        bell = stats.norm.pdf(jnp.arange(-3.0, 4), scale=1.5)
        dx, dy = (signal.convolve2d(image, k, mode="same") for k in (sobel, sobel.T))
        xx, yy, xy = (
            signal.convolve2d(p, jnp.outer(bell, bell), mode="same")
            for p in (dx * dx, dy * dy, dx * dy)
        )
        return xx * yy - xy**2 - 0.04 * (xx + yy) ** 2

    return fn, (uniform(RandomState(7), 0, 1, 240, 320),)


def histogram_equalise() -> Program:
    """Each of a batch of 8-bit images is equalised through its own look-up table."""

    def equalise(image: Array) -> Array:
        below = jnp.cumsum(jnp.bincount(image.ravel(), length=256))
        return (below * 255 // below[-1]).astype(jnp.uint8)[image]

    return jax.vmap(equalise), (ints(RandomState(8), 200, 16, 224, 224).astype(np.uint8),)


def connected_components() -> Program:
    """Blobs in a mask are labelled by spreading the largest label until nothing changes."""

    def fn(mask: Array) -> Array:
        def spread(state: Tree) -> Tree:
            labels, _ = state
            new = lax.reduce_window(labels, 0, lax.max, (3, 3), (1, 1), "SAME") * mask
            return new, (new != labels).any()

        labels = jnp.arange(1, mask.size + 1).reshape(mask.shape) * mask
        return lax.while_loop(lambda state: state[1], spread, (labels, True))[0]

    return fn, (normal(RandomState(12), 256, 256) > 0.45,)


def non_max_suppression() -> Program:
    """Greedy suppression of overlapping boxes, best score first."""
    rng = RandomState(46)

    def fn(corners: Array, sizes: Array, scores: Array) -> Tree:
        order = jnp.argsort(-scores)
        low, high, area = corners[order], (corners + sizes)[order], sizes[order].prod(1)
        shared = jnp.clip(
            jnp.minimum(high[:, None], high) - jnp.maximum(low[:, None], low), 0
        ).prod(-1)
        overlap = shared / (area[:, None] + area - shared)

        def visit(i: Array, keep: Array) -> Array:
            return keep & ~(keep[i] & (overlap[i] > 0.5) & (jnp.arange(1000) > i))

        return order, lax.fori_loop(0, 1000, visit, jnp.ones(1000, bool))

    return fn, (uniform(rng, 0, 300, 1000, 2), uniform(rng, 30, 90, 1000, 2), normal(rng, 1000))


def vit_block_grad() -> Program:
    """The gradient of a patch embedding, a class token and one ViT-Tiny block."""
    rng = RandomState(62)

    def loss(p: Tree, images: Array) -> Array:
        patches = images.reshape(4, 14, 16, 14, 16, 3).swapaxes(2, 3).reshape(4, 196, 768)
        x = jnp.concatenate([jnp.tile(p["token"], (4, 1, 1)), patches @ p["embed"]], 1) + p["place"]
        q, k, v = jnp.moveaxis((jax.nn.standardize(x) @ p["qkv"]).reshape(4, 197, 3, 3, 64), 2, 0)
        x += jax.nn.dot_product_attention(q, k, v).reshape(4, 197, 192) @ p["out"]
        x += _mlp(p["mlp"], jax.nn.standardize(x), jax.nn.gelu)
        return (x**2).mean()

    shapes = {
        "token": (1, 192),
        "embed": (768, 192),
        "place": (197, 192),
        "qkv": (192, 576),
        "out": (192, 192),
    }
    params = {name: _weights(rng, *shape) for name, shape in shapes.items()}
    return jax.grad(loss), (
        params | {"mlp": _layers(rng, 192, 768, 192)},
        normal(rng, 4, 224, 224, 3),
    )


def sentence_embedding() -> Program:
    """Two MiniLM-sized BERT layers embed padded sentences, with exact GELU and mean pooling."""
    rng = RandomState(64)

    def fn(table: Array, blocks: Tree, tokens: Array) -> Array:
        real = tokens > 400
        x = jax.nn.standardize(table[tokens])
        for projections, (out, bias), mlp in blocks:
            q, k, v = (
                (x @ w + b).reshape(8, 32, 12, 32).transpose(0, 2, 1, 3) for w, b in projections
            )
            scores = q @ k.swapaxes(2, 3) / 32**0.5 + jnp.where(real, 0, -1e9)[:, None, None]
            mixed = (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape)
            x = jax.nn.standardize(x + mixed @ out + bias)
            x = jax.nn.standardize(x + _mlp(mlp, x, lambda h: jax.nn.gelu(h, approximate=False)))
        return x.mean(1, where=real[..., None])

    blocks = [
        (_layers(rng, 384, 384, 384, 384), _layers(rng, 384, 384)[0], _layers(rng, 384, 1536, 384))
        for _ in range(2)
    ]
    return fn, (normal(rng, 2000, 384), blocks, ints(rng, 2000, 8, 32))


def shifted_window_attention() -> Program:
    """Swin's attention inside shifted 7 x 7 windows, with a table of relative position biases."""
    rng = RandomState(65)
    cells = np.indices((7, 7)).reshape(2, -1)
    offsets = cells[:, :, None] - cells[:, None] + 6

    def fn(qkv: Array, out: Array, biases: Array, image: Array) -> Array:
        x = jnp.roll(jax.nn.standardize(image), (-3, -3), (0, 1))
        x = x.reshape(8, 7, 8, 7, 96).swapaxes(1, 2).reshape(64, 49, 96)
        q, k, v = (x @ qkv).reshape(64, 49, 3, 3, 32).transpose(2, 0, 3, 1, 4)
        scores = q @ k.mT * 32**-0.5 + biases[13 * offsets[0] + offsets[1]].transpose(2, 0, 1)
        x = (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(64, 49, 96) @ out
        return image + jnp.roll(
            x.reshape(8, 8, 7, 7, 96).swapaxes(1, 2).reshape(image.shape), (3, 3), (0, 1)
        )

    return fn, (
        _weights(rng, 96, 288),
        _weights(rng, 96, 96),
        normal(rng, 169, 3),
        normal(rng, 56, 56, 96),
    )


def fourier_operator_grad() -> Program:
    """The gradient of a Fourier neural operator's layer, which mixes the lowest modes."""
    rng = RandomState(66)

    def loss(params: Tree, x: Array) -> Array:
        modes, bypass = params
        spectrum = jnp.fft.rfft2(x, axes=(1, 2))
        low = jnp.einsum("bxyi,xyio->bxyo", spectrum[:, :12, :12], modes[0] + 1j * modes[1])
        smooth = jnp.fft.irfft2(jnp.zeros_like(spectrum).at[:, :12, :12].set(low), axes=(1, 2))
        return (jax.nn.gelu(smooth + x @ bypass) ** 2).mean()

    return jax.grad(loss, (0, 1)), (
        (normal(rng, 2, 12, 12, 24, 24, std=0.2), _weights(rng, 24, 24)),
        normal(rng, 8, 64, 64, 24),
    )


def vae_step() -> Program:
    """One SGD step of a variational autoencoder of binary digits."""
    rng = RandomState(68)

    def loss(nets: Tree, pixels: Array, key: Array) -> Array:
        mean, log_var = jnp.split(_mlp(nets[0], pixels, jax.nn.softplus), 2, -1)
        z = mean + jnp.exp(log_var / 2) * jax.random.normal(key, mean.shape)
        logits = _mlp(nets[1], z, jax.nn.softplus)
        misfit = jnp.logaddexp(0, jnp.where(pixels, -logits, logits)).sum()
        return (misfit + 0.5 * (jnp.exp(log_var) + mean**2 - 1 - log_var).sum()) / 128

    def fn(nets: Tree, pixels: Array, seed: Array) -> Tree:
        return jax.tree.map(
            lambda p, g: p - 0.01 * g, nets, jax.grad(loss)(nets, pixels, jax.random.key(seed))
        )

    return fn, (
        (_layers(rng, 784, 400, 40), _layers(rng, 20, 400, 784)),
        normal(rng, 128, 784) > 1,
        np.int32(6),
    )


def spline_flow_density() -> Program:
    """The log density of a flow of three rational-quadratic spline couplings."""
    rng = RandomState(69)

    def spline(x: Array, raw: Array) -> Tree:
        xs, ys = (
            jnp.pad(jnp.cumsum(jax.nn.softmax(part)), (1, 0)) for part in (raw[:8], raw[8:16])
        )
        slopes = jax.nn.softplus(raw[16:])
        i = jnp.clip(jnp.searchsorted(xs, x) - 1, 0, 7)
        width, height = xs[i + 1] - xs[i], ys[i + 1] - ys[i]
        t, s = (x - xs[i]) / width, height / width
        below = s + (slopes[i] + slopes[i + 1] - 2 * s) * t * (1 - t)
        slope = (
            s**2
            * (slopes[i + 1] * t**2 + 2 * s * t * (1 - t) + slopes[i] * (1 - t) ** 2)
            / below**2
        )
        return ys[i] + height * (s * t**2 + slopes[i] * t * (1 - t)) / below, jnp.log(slope)

    def density(nets: Tree, x: Array) -> Array:
        total = 0.0
        for net in nets:
            moved, logs = jax.vmap(spline)(x[3:], _mlp(net, x[:3]).reshape(3, 25))
            x, total = jnp.concatenate([moved, x[:3]]), total + logs.sum()
        return total

    return jax.vmap(density, (None, 0)), (
        [_layers(rng, 3, 32, 75) for _ in range(3)],
        uniform(rng, 0, 1, 2048, 6),
    )


def convnext_block_grad() -> Program:
    """The gradient of a ConvNeXt block, with its 7 x 7 depthwise convolution."""
    rng = RandomState(71)

    def loss(params: Tree, x: Array) -> Array:
        taps, mlp = params
        return (
            (x + _mlp(mlp, jax.nn.standardize(_conv(x, taps, groups=96)), jax.nn.gelu)) ** 2
        ).mean()

    return jax.grad(loss, (0, 1)), (
        (_weights(rng, 7, 7, 1, 96), _layers(rng, 96, 384, 96)),
        normal(rng, 2, 28, 28, 96),
    )


def clipped_adamw() -> Program:
    """AdamW with a clipped global norm and a cosine schedule, over 120 arrays."""
    rng = RandomState(48)

    def fn(params: Tree, grads: Tree, first: Tree, second: Tree, count: Array) -> Tree:
        norm = jnp.sqrt(sum(jnp.vdot(g, g) for g in jax.tree.leaves(grads)))
        grads = jax.tree.map(lambda g: g * jnp.minimum(1, 1 / norm), grads)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, grads)
        rate = 5e-4 * (1 + jnp.cos(jnp.pi * count / 1000))

        def update(p: Array, m: Array, v: Array) -> Array:
            return p - rate * (
                m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8) + 0.01 * p
            )

        return jax.tree.map(update, params, first, second), first, second

    params, grads, first, second = (_model_tree(rng, 12, 128) for _ in range(4))
    return fn, (params, grads, first, jax.tree.map(np.square, second), np.int32(10))


def muon_update() -> Program:
    """Muon: each gradient matrix is orthogonalised by five Newton-Schulz steps."""
    rng = RandomState(50)

    def orthogonalise(g: Array) -> Array:
        x = g.T if g.shape[0] > g.shape[1] else g
        x /= jnp.linalg.norm(x)
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        return x.T if g.shape[0] > g.shape[1] else x

    grads = [normal(rng, *shape) for shape in [(192, 576), (192, 192), (192, 768), (768, 192)]]
    return (lambda grads: [orthogonalise(g) for g in grads]), (grads,)


def flat_momentum_step() -> Program:
    """A tree of 160 small arrays is flattened, stepped if its gradient is finite, and rebuilt."""
    rng = RandomState(51)

    def fn(params: Tree, grads: Tree, velocity: Array) -> Tree:
        flat, unravel = ravel_pytree(params)
        grad = ravel_pytree(grads)[0]
        velocity = jnp.where(jnp.isfinite(grad).all(), 0.9 * velocity + grad, velocity)
        return unravel(flat - 0.01 * velocity), velocity

    params = _model_tree(rng, 16, 32)
    return fn, (
        params,
        _model_tree(rng, 16, 32),
        normal(rng, sum(x.size for x in jax.tree.leaves(params))),
    )


def lattice_boltzmann() -> Program:
    """Twenty D2Q9 steps of flow around a cylinder, with the nine directions innermost."""
    moves = np.array([[0, 1, 0, -1, 0, 1, -1, -1, 1], [0, 0, 1, 0, -1, 1, 1, -1, -1]])
    shares = np.array([16, 4, 4, 4, 4, 1, 1, 1, 1], np.float32) / 36

    def fn(f: Array, solid: Array) -> Array:
        def step(_: Array, f: Array) -> Array:
            density = f.sum(-1, keepdims=True)
            u = jnp.einsum("xyq,dq->xyd", f, moves) / density
            along = jnp.einsum("xyd,dq->xyq", u, moves)
            settled = (
                density
                * shares
                * (1 + 3 * along + 4.5 * along**2 - 1.5 * (u**2).sum(-1, keepdims=True))
            )
            f = jnp.where(
                solid[..., None],
                f[..., np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])],
                f - 1.2 * (f - settled),
            )
            for q in range(9):
                f = f.at[..., q].set(jnp.roll(f[..., q], tuple(moves[:, q]), (0, 1)))
            return f

        return lax.fori_loop(0, 20, step, f)

    x, y = np.ogrid[:300, :50]
    return fn, (
        shares * uniform(RandomState(77), 0.95, 1.05, 300, 50, 9),
        np.hypot(x - 60, y - 25) < 6,
    )


def game_2048_move() -> Program:
    """One move on each of many 2048 boards: turn, slide, merge and turn back."""
    rng = RandomState(16)

    def slide(row: Array) -> Array:
        row = row[jnp.argsort(row == 0, stable=True)]
        for i in range(3):
            same = (row[i] == row[i + 1]) & (row[i] > 0)
            row = jnp.where(same, row.at[i].add(1).at[i + 1].set(0), row)
        return row[jnp.argsort(row == 0, stable=True)]

    def move(board: Array, action: Array) -> Array:
        turns = [lambda b, k=k: jnp.rot90(b, k) for k in range(4)]
        moved = jax.vmap(slide)(lax.switch(action, turns, board))
        return lax.switch(-action % 4, turns, moved)

    return jax.vmap(move), (ints(rng, 4, 4096, 4, 4), ints(rng, 4, 4096))


def connect_four_playouts() -> Program:
    """Games of Connect Four are played from lists of moves, with a win test after each."""

    def has_won(mine: Array) -> Array:
        across = mine[:, :-3] & mine[:, 1:-2] & mine[:, 2:-1] & mine[:, 3:]
        down = mine[:-3] & mine[1:-2] & mine[2:-1] & mine[3:]
        slants = [
            m[:-3, :-3] & m[1:-2, 1:-2] & m[2:-1, 2:-1] & m[3:, 3:] for m in (mine, mine[::-1])
        ]
        return across.any() | down.any() | slants[0].any() | slants[1].any()

    def play(columns: Array) -> Tree:
        def step(state: Tree, column: Array) -> Tree:
            board, player, winner = state
            row = (board[:, column] != 0).sum()
            board = lax.cond(winner == 0, lambda: board.at[row, column].set(player), lambda: board)
            winner = jnp.where((winner == 0) & has_won(board == player), player, winner)
            return (board, -player, winner), None

        return lax.scan(step, (jnp.zeros((6, 7), int), 1, 0), columns)[0]

    return jax.vmap(play), (ints(RandomState(18), 7, 512, 42),)


def ppo_update() -> Program:
    """Generalised advantages by a reversed scan, then the gradient of PPO's clipped loss."""
    rng = RandomState(19)

    def loss(
        nets: Tree, seen: Array, actions: Array, old: Array, rewards: Array, done: Array
    ) -> Array:
        values = _mlp(nets[1], seen)[..., 0]
        frozen = lax.stop_gradient(values)
        deltas = rewards[:-1] + 0.99 * frozen[1:] * ~done[:-1] - frozen[:-1]

        def back(later: Array, step: Tree) -> Tree:
            return (step[0] + 0.94 * later * ~step[1],) * 2

        gains = lax.scan(back, jnp.zeros(8), (deltas, done[:-1]), reverse=True)[1]
        logs = jax.nn.log_softmax(_mlp(nets[0], seen[:-1]))
        ratio = jnp.exp(jnp.take_along_axis(logs, actions[..., None], -1)[..., 0] - old)
        scaled = (gains - gains.mean()) / (gains.std() + 1e-8)
        policy = -jnp.minimum(ratio * scaled, jnp.clip(ratio, 0.8, 1.2) * scaled).mean()
        critic = ((values[:-1] - gains - frozen[:-1]) ** 2).mean()
        return policy + 0.5 * critic + 0.01 * (jnp.exp(logs) * logs).sum(-1).mean()

    nets = _layers(rng, 8, 64, 64, 4), _layers(rng, 8, 64, 64, 1)
    return jax.grad(loss), (
        nets,
        normal(rng, 129, 8, 8),
        ints(rng, 4, 128, 8),
        uniform(rng, -2, -1, 128, 8),
        normal(rng, 129, 8),
        normal(rng, 129, 8) > 2,
    )


def prioritised_replay() -> Program:
    """A batch is drawn from a replay buffer by integer priorities, which are then updated."""
    rng = RandomState(20)

    def fn(buffer: Tree, priorities: Array, seed: Array) -> Tree:
        total = jnp.cumsum(priorities)
        picks = jnp.searchsorted(
            total, jax.random.randint(jax.random.key(seed), (256,), 0, total[-1])
        )
        weights = (priorities[picks] / total[-1] * priorities.size) ** -0.4
        batch = jax.tree.map(lambda column: column[picks], buffer)
        return batch, weights / weights.max(), priorities.at[picks].set(1)

    buffer = {
        "seen": normal(rng, 100_000, 17),
        "action": normal(rng, 100_000, 6),
        "reward": normal(rng, 100_000),
    }
    return fn, (buffer, 1 + ints(rng, 100, 100_000), np.int32(1))


def mamba_block() -> Program:
    """A selective state-space block: a causal depthwise filter, a gated scan and projections."""
    rng = RandomState(56)

    def fn(
        into: Array,
        taps: Array,
        select: Array,
        widen: Array,
        log_a: Array,
        out: Array,
        tokens: Array,
    ) -> Array:
        x, gate = jnp.split(tokens @ into, 2, -1)
        padded = jnp.pad(x, ((0, 0), (3, 0), (0, 0)))
        x = jax.nn.silu(sum(padded[:, i : i + 256] * taps[i] for i in range(4)))
        rank, b, c = jnp.split(x @ select, [8, 24], -1)
        dt = jax.nn.softplus(rank @ widen)
        decay = jnp.exp(jnp.einsum("bld,dn->lbdn", dt, -jnp.exp(log_a)))
        drive = jnp.einsum("bld,bln,bld->lbdn", dt, b, x)

        def step(h: Array, now: Tree) -> Tree:
            h = now[0] * h + now[1]
            return h, jnp.einsum("bdn,bn->bd", h, now[2])

        y = lax.scan(step, jnp.zeros((2, 256, 16)), (decay, drive, c.swapaxes(0, 1)))[1]
        return ((y.swapaxes(0, 1) + x) * jax.nn.silu(gate)) @ out

    shapes = (128, 512), (4, 256), (256, 40), (8, 256), (256, 16), (256, 128)
    return fn, (*(_weights(rng, *shape) for shape in shapes), normal(rng, 2, 256, 128))


def bilstm_tagger() -> Program:
    """A bidirectional LSTM tags one sentence of 40 words."""
    rng = RandomState(57)

    def fn(table: Array, cells: Tree, out: Array, words: Array) -> Array:
        def run(w: Array, reverse: bool) -> Array:
            def step(state: Tree, x: Array) -> Tree:
                i, f, g, o = jnp.split(jnp.concatenate([x, state[0]]) @ w, 4)
                c = jax.nn.sigmoid(f + 1) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
                h = jax.nn.sigmoid(o) * jnp.tanh(c)
                return (h, c), h

            return lax.scan(step, (jnp.zeros(200), jnp.zeros(200)), table[words], reverse=reverse)[
                1
            ]

        return jax.nn.log_softmax(jnp.hstack([run(cells[0], False), run(cells[1], True)]) @ out)

    return fn, (
        normal(rng, 5000, 100),
        [_weights(rng, 300, 800) for _ in range(2)],
        _weights(rng, 400, 17),
        ints(rng, 5000, 40),
    )


def echo_state_network() -> Program:
    """A reservoir is driven for 1000 steps, and a ridge regression reads it out."""
    rng = RandomState(58)

    def fn(reservoir: Array, into: Array, series: Array) -> Array:
        def step(h: Array, x: Array) -> Tree:
            return (0.7 * h + 0.3 * jnp.tanh(reservoir @ h + into @ x),) * 2

        states = lax.scan(step, jnp.zeros(300), series[:-1])[1]
        return states @ jnp.linalg.solve(
            states.T @ states + 10 * jnp.eye(300), states.T @ series[1:]
        )

    return fn, (0.9 * _weights(rng, 300, 300), normal(rng, 300, 3), normal(rng, 1001, 3))


def hodgkin_huxley() -> Program:
    """A hundred Hodgkin-Huxley neurons are stepped through 10 ms by exponential Euler."""

    def neuron(current: Array) -> Array:
        def step(state: Tree, _: Tree) -> Tree:
            v, gates = state
            opening = jnp.array(
                [
                    0.1 * (v + 40) / -jnp.expm1(-(v + 40) / 10),
                    0.07 * jnp.exp(-(v + 65) / 20),
                    0.01 * (v + 55) / -jnp.expm1(-(v + 55) / 10),
                ]
            )
            closing = jnp.array(
                [
                    4 * jnp.exp(-(v + 65) / 18),
                    jax.nn.sigmoid((v + 35) / 10),
                    0.125 * jnp.exp(-(v + 65) / 80),
                ]
            )
            rest = opening / (opening + closing)
            m, h, n = gates = rest + (gates - rest) * jnp.exp(-0.01 * (opening + closing))
            v += 0.01 * (
                current - 120 * m**3 * h * (v - 50) - 36 * n**4 * (v + 77) - 0.3 * (v + 54.4)
            )
            return (v, gates), v

        return lax.scan(step, (-65.0, jnp.array([0.05, 0.6, 0.32])), length=1000)[1]

    return jax.vmap(neuron), (uniform(RandomState(59), 6, 20, 100),)


def unique_with_inverse() -> Program:
    """Identifiers are renumbered and counted with `unique` of a fixed size."""

    def fn(ids: Array) -> Tree:
        return jnp.unique(ids, return_inverse=True, return_counts=True, size=20_000, fill_value=-1)

    return fn, (7 * ints(RandomState(38), 20_000, 100_000),)


def sessionise_events() -> Program:
    """Events are ordered by user and time with `lexsort`, and split into sessions at long gaps."""
    rng = RandomState(41)

    def fn(users: Array, times: Array) -> Array:
        order = jnp.lexsort((times, users))
        starts = (jnp.diff(users[order], prepend=-1) != 0) | (
            jnp.diff(times[order], prepend=0) > 1800
        )
        return jnp.zeros_like(users).at[order].set(jnp.cumsum(starts))

    return fn, (ints(rng, 1000, 60_000), ints(rng, 86_400, 60_000))


def unique_voxels() -> Program:
    """A point cloud is thinned to its occupied voxels with `unique` over rows."""

    def fn(points: Array) -> Array:
        return jnp.unique(jnp.floor(points * 4).astype(int), axis=0, size=8192, fill_value=0)

    return fn, (normal(RandomState(43), 20_000, 3),)


def log_mel_spectrogram() -> Program:
    """Speech features: an STFT with 400-sample windows, a filter bank and a logarithm."""
    rng = RandomState(4)

    def fn(audio: Array, bank: Array) -> Array:
        _, _, spectrum = signal.stft(audio, nperseg=400, noverlap=240)
        return jnp.log10(jnp.maximum(bank @ jnp.abs(spectrum) ** 2, 1e-10))

    return fn, (normal(rng, 4, 80_000), uniform(rng, 0, 1, 80, 201))


def biquad_cascade() -> Program:
    """Four second-order IIR sections filter a second of stereo sound, sample by sample."""

    def fn(sections: Array, audio: Array) -> Array:
        def step(state: Array, x: Array) -> Tree:
            new = []
            for (b0, b1, b2, a1, a2), (z1, z2) in zip(sections, state, strict=True):
                y = b0 * x + z1
                new.append(jnp.stack([b1 * x - a1 * y + z2, b2 * x - a2 * y]))
                x = y
            return jnp.stack(new), x

        return lax.scan(step, jnp.zeros((4, 2, 2)), audio)[1]

    sections = np.tile(np.array([0.2, 0.4, 0.2, -0.4, 0.2], np.float32), (4, 1))
    return fn, (sections, normal(RandomState(5), 44_100, 2))


def fm_demodulate() -> Program:
    """A radio signal is mixed down, filtered with `convolve`, decimated and demodulated."""
    rng = RandomState(13)

    def fn(samples: Array, taps: Array) -> Array:
        mixed = samples * jnp.exp(-2j * jnp.pi * (jnp.arange(samples.size) % 8) / 8)
        narrow = jnp.convolve(mixed, taps, mode="valid")[::5]
        return jnp.angle(narrow[1:] * narrow[:-1].conj())

    carrier = np.exp(
        2j * np.pi * np.arange(50_000) / 8 + 1j * np.cumsum(rng.normal(0, 0.05, 50_000))
    )
    return fn, (carrier.astype(np.complex64), np.hamming(63).astype(np.float32))


def forest_predict() -> Program:
    """A hundred decision trees of depth 8, stored as arrays, score a batch of rows."""
    rng = RandomState(80)

    def tree(features: Array, thresholds: Array, leaves: Array, row: Array) -> Array:
        def descend(_: Array, node: Array) -> Array:
            return 2 * node + 1 + (row[features[node]] > thresholds[node])

        return leaves[lax.fori_loop(0, 8, descend, 0) - 255]

    def fn(features: Array, thresholds: Array, leaves: Array, rows: Array) -> Array:
        return jax.vmap(
            lambda row: jax.vmap(tree, (0, 0, 0, None))(features, thresholds, leaves, row).mean()
        )(rows)

    return fn, (
        ints(rng, 30, 100, 255),
        normal(rng, 100, 255),
        normal(rng, 100, 256),
        normal(rng, 2000, 30),
    )


WORKLOADS = [
    Workload(burgers_pinn_grad, 0.0002),
    Workload(viterbi_decode, 0.0),
    Workload(floyd_warshall, 1e-06),
    Workload(ctc_loss_grad, 0.001),
    Workload(bellman_ford, 1e-06),
    Workload(schnet_forces, 0.0002),
    Workload(sparse_pagerank, 2e-05),
    Workload(rotate_image, 0.0001),
    Workload(median_filter, 0.0),
    Workload(richardson_lucy, 0.0002),
    Workload(harris_corners, 0.0001),
    Workload(histogram_equalise, 0.0),
    Workload(connected_components, 0.0),
    Workload(non_max_suppression, 0.0),
    Workload(vit_block_grad, 0.0005),
    Workload(sentence_embedding, 0.0001),
    Workload(shifted_window_attention, 0.0001),
    Workload(fourier_operator_grad, 0.0002),
    Workload(vae_step, 0.0001),
    Workload(spline_flow_density, 0.0005),
    Workload(convnext_block_grad, 0.0002),
    Workload(clipped_adamw, 1e-05),
    Workload(muon_update, 0.001),
    Workload(flat_momentum_step, 1e-05),
    Workload(lattice_boltzmann, 0.0001),
    Workload(game_2048_move, 0.0),
    Workload(connect_four_playouts, 0.0),
    Workload(ppo_update, 0.0002),
    Workload(prioritised_replay, 1e-05),
    Workload(mamba_block, 0.0001),
    Workload(bilstm_tagger, 0.0001),
    Workload(echo_state_network, 0.005),
    Workload(hodgkin_huxley, 0.002),
    Workload(unique_with_inverse, 0.0),
    Workload(sessionise_events, 0.0),
    Workload(unique_voxels, 0.0),
    Workload(log_mel_spectrogram, 0.0001),
    Workload(biquad_cascade, 0.0001),
    Workload(fm_demodulate, 0.0001),
    Workload(forest_predict, 0.0001),
]
