"""Trains a small transformer to reverse sequences, on kiln, and times the same step on XLA:CPU.

It is ordinary JAX: only the first line of `main` has anything to do with kiln.
"""

import argparse
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Tree = Any

BATCH, LENGTH, WIDTH, HEADS, LAYERS, SYMBOLS = 32, 16, 64, 4, 2, 32


def initial_parameters(rng: np.random.Generator) -> Tree:
    def matrix(rows: int, columns: int) -> Any:
        return rng.normal(0, rows**-0.5, (rows, columns)).astype(np.float32)

    def layer() -> Tree:
        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        return {
            name: matrix(rows * WIDTH, columns * WIDTH) for name, (rows, columns) in sizes.items()
        }

    return {
        "symbols": matrix(SYMBOLS, WIDTH),
        "positions": matrix(LENGTH, WIDTH),
        "layers": [layer() for _ in range(LAYERS)],
        "head": matrix(WIDTH, SYMBOLS),
    }


def loss_and_accuracy(parameters: Tree, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = parameters["symbols"][tokens] + parameters["positions"]
    for layer in parameters["layers"]:
        qkv = jnp.split(jax.nn.standardize(x) @ layer["qkv"], 3, -1)
        heads = (part.reshape(BATCH, LENGTH, HEADS, -1) for part in qkv)
        attended = jax.nn.dot_product_attention(*heads)
        x += attended.reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    scores, wanted = jax.nn.log_softmax(jax.nn.standardize(x) @ parameters["head"]), tokens[:, ::-1]
    accuracy = (scores.argmax(-1) == wanted).mean()
    return -jnp.take_along_axis(scores, wanted[..., None], -1).mean(), accuracy


def train_step(state: Tree, tokens: jax.Array) -> tuple[Tree, Tree]:
    """One step of Adam."""
    parameters, mean, square, count = state
    figures, gradients = jax.value_and_grad(loss_and_accuracy, has_aux=True)(parameters, tokens)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
    square = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, square, gradients)
    rate = 3e-3 * jnp.sqrt(1 - 0.99 ** (count + 1)) / (1 - 0.9 ** (count + 1))
    steps = jax.tree.map(lambda m, v: rate * m / (jnp.sqrt(v) + 1e-8), mean, square)
    parameters = jax.tree.map(jnp.subtract, parameters, steps)
    return (parameters, mean, square, count + 1), figures


def train(platform: str, steps: int) -> tuple[float, float, float]:
    """Returns the seconds to compile, the seconds for a step, and the last loss."""
    rng, device = np.random.default_rng(0), jax.devices(platform)[0]
    parameters = initial_parameters(rng)
    moments = (jax.tree.map(np.zeros_like, parameters) for _ in range(2))
    state = jax.device_put((parameters, *moments, np.float32(0)), device)
    batches = rng.integers(0, SYMBOLS, (steps, BATCH, LENGTH), np.int32)

    jax.jit(jnp.negative)(state[-1])  # Loads the compiler, which is not what is being timed.
    lowered = jax.jit(train_step, donate_argnums=0).lower(state, batches[0])
    start = time.perf_counter()
    step = lowered.compile()
    compile_seconds, step_seconds = time.perf_counter() - start, []
    for number, tokens in enumerate(batches, start=1):
        start = time.perf_counter()
        state, (loss, accuracy) = jax.block_until_ready(step(state, tokens))
        step_seconds.append(time.perf_counter() - start)
        if number % 10 == 0 or number == steps:
            print(
                f"\r{platform:>4}: step {number}/{steps}, loss {loss:.3f}, "
                f"accuracy {accuracy:4.0%}",
                end="",
                flush=True,
            )
    print()
    return compile_seconds, statistics.median(step_seconds), float(loss)


def main() -> None:
    jax.config.update("jax_platforms", "kiln,cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = max(parser.parse_args().steps, 1)
    own, rival = train("kiln", steps), train("cpu", steps)
    print(f"\n{'':8}{'kiln':>10}{'XLA:CPU':>11}")
    for name, mine, theirs in zip(("compile", "step"), own, rival, strict=False):
        print(f"{name:8}{mine * 1e3:7.1f} ms{theirs * 1e3:8.1f} ms{theirs / mine:6.1f}x")


if __name__ == "__main__":
    main()
