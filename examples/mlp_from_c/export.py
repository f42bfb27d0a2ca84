"""Trains a small network to tell points inside a circle from those outside, and prints it.

python export.py > mlp.mlir
kiln compile mlp.mlir --emit shared -o libmlp.so
cc main.c -I. ./libmlp.so -o classify && ./classify
"""

import jax
import jax.numpy as jnp
from jax import Array

Layers = list[tuple[Array, Array]]


def logits(layers: Layers, points: Array) -> Array:
    for weights, bias in layers[:-1]:
        points = jnp.tanh(points @ weights + bias)
    weights, bias = layers[-1]
    return (points @ weights + bias)[:, 0]


def loss(layers: Layers, points: Array) -> Array:
    side = jnp.where((points**2).sum(1) < 1, 1, -1)
    return jax.nn.softplus(-side * logits(layers, points)).mean()


def train() -> Layers:
    def step(n: Array, layers: Layers) -> Layers:
        points = jax.random.uniform(jax.random.key(n), (256, 2), minval=-1.5, maxval=1.5)
        slopes = jax.grad(loss)(layers, points)
        return list(jax.tree.map(lambda x, slope: x - 0.5 * slope, layers, slopes))

    layers = [
        (jax.random.normal(jax.random.key(n), shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for n, shape in enumerate([(2, 32), (32, 32), (32, 1)])
    ]
    return list(jax.lax.fori_loop(0, 2000, step, layers))


if __name__ == "__main__":
    trained = jax.jit(train)()
    mlp = jax.jit(lambda points: jax.nn.sigmoid(logits(trained, points)))
    # Exporting keeps the weights as constants. Newer JAX's `lower` would make them arguments.
    print(jax.export.export(mlp)(jnp.zeros((4, 2))).mlir_module())
