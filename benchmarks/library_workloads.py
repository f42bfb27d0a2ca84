"""Unchanged programs on widely used libraries, in the form of `workloads.py`.

They need `library-requirements.txt`, and `kiln_as_cpu`: MJX and Brax know no other platform.
"""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.random import RandomState

from benchmarks.inputs import uniform
from benchmarks.workloads import Program, Tree, Workload

os.environ["KERAS_BACKEND"] = "jax"


def _uniform(seed: int, size: float, *shape: int) -> np.ndarray:
    return uniform(RandomState(seed), -size, size, *shape)


def mjx_humanoids() -> Program:
    import mujoco
    from mujoco import mjx

    path = Path(mjx.__file__).parent / "test_data/humanoid/humanoid.xml"
    source = mujoco.MjModel.from_xml_path(str(path))
    model, start = mjx.put_model(source), mjx.make_data(source)

    def rollout(controls: Array) -> Tree:
        def step(data: Tree, control: Array) -> Tree:
            return (mjx.step(model, data.replace(ctrl=control)), None)

        return lax.scan(step, start, controls)[0].qpos

    return jax.vmap(rollout), (_uniform(0, 0.3, 32, 10, source.nu),)


def brax_ants() -> Program:
    from brax import envs

    ant = envs.get_environment("ant", backend="positional")

    def rollout(seed: Array, actions: Array) -> Tree:
        def step(state: Tree, action: Array) -> Tree:
            return (ant.step(state, action), None)

        return lax.scan(step, ant.reset(jax.random.PRNGKey(seed)), actions)[0].obs

    return jax.vmap(rollout), (np.arange(128, dtype=np.int32), _uniform(1, 1, 128, 3, 8))


def jax_md_liquid() -> Program:
    from jax_md import energy, simulate, space

    box = 13.2
    lattice = np.indices((12, 12, 12), np.float32).reshape(3, -1).T
    positions = (lattice + 0.5 + _uniform(2, 0.03, 12**3, 3)) * np.float32(box / 12)
    displace, shift = space.periodic(box)
    lister, potential = energy.lennard_jones_neighbor_list(displace, box, dr_threshold=0.1)
    first_list = lister.allocate(jnp.asarray(positions), extra_capacity=20)
    start, advance = simulate.nve(potential, shift, 5e-3)

    def fn(positions: Array) -> Tree:
        def step(_: Tree, carry: Tree) -> Tree:
            state = advance(carry[0], neighbor=carry[1])
            return state, carry[1].update(state.position)

        state = start(jax.random.PRNGKey(0), positions, kT=1.0, neighbor=first_list)
        return lax.fori_loop(0, 10, step, (state, first_list))[0].momentum

    return fn, (positions,)


def keras_cnn_step() -> Program:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((32, 32, 3)),
            layers.Conv2D(32, 3, padding="same", use_bias=False),
            layers.BatchNormalization(),
            layers.Activation("gelu"),
            layers.AveragePooling2D(2),
            layers.Conv2DTranspose(32, 4, strides=2, padding="same", activation="gelu"),
            layers.SeparableConv2D(64, 3, strides=2, padding="same", activation="gelu"),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(10),
        ]
    )
    others = [variable.value for variable in model.non_trainable_variables]

    def loss(weights: Tree, images: Array) -> Tree:
        return jnp.mean(model.stateless_call(weights, others, images, training=True)[0] ** 2)

    weights = [np.array(variable.value) for variable in model.trainable_variables]
    return jax.value_and_grad(loss), (weights, _uniform(3, 2, 32, 32, 32, 3))


def ott_sinkhorn_grad() -> Program:
    from ott.geometry import pointcloud
    from ott.solvers import linear

    def cost(x: Array, y: Array) -> Tree:
        clouds = pointcloud.PointCloud(x, y, epsilon=0.3)
        return linear.solve(clouds, min_iterations=50, max_iterations=50).reg_ot_cost

    return jax.value_and_grad(cost), (_uniform(4, 2, 1000, 5), _uniform(5, 2, 1000, 5))


def numpyro_count_model() -> Program:
    """The log density and gradient that NUTS asks for at each step."""
    import numpyro
    from numpyro import distributions
    from numpyro.infer.util import log_density

    rng = RandomState(6)
    x, group = _uniform(6, 1, 20_000, 3), rng.randint(0, 80, 20_000)
    counts = rng.poisson(3, 20_000)

    def model() -> Tree:
        effects = numpyro.sample("effects", distributions.Normal().expand([80, 3]))
        spread = numpyro.sample("spread", distributions.Gamma(2, 0.5))
        mean = jnp.exp((effects[group] * x).sum(-1))
        numpyro.sample("counts", distributions.NegativeBinomial2(mean, spread), obs=counts)

    fn = jax.value_and_grad(lambda point: log_density(model, (), {}, point)[0])
    return fn, ({"effects": _uniform(7, 1, 80, 3), "spread": np.float32(4)},)


def gymnax_rollout() -> Program:
    import gymnax

    game, rules = gymnax.make("Breakout-MinAtar")

    def play(seed: Array) -> Tree:
        def step(state: Tree, key: Array) -> Tree:
            action = jax.random.randint(key, (), 0, 3)
            seen, state, reward, *_ = game.step(key, state, action, rules)
            return state, (seen.sum(), reward)

        key = jax.random.PRNGKey(seed)
        return lax.scan(step, game.reset(key, rules)[1], jax.random.split(key, 200))[1]

    return jax.vmap(play), (np.arange(64, dtype=np.int32),)


def smollm_decode() -> Program:
    """Eight tokens through SmolLM2-135M's real bfloat16 weights, stored as Flax stores them."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    layers = [
        {
            name.split(".")[-2]: np.ascontiguousarray(array.T)
            for name, array in stored.items()
            if name.startswith(f"model.layers.{n}.")
        }
        for n in range(30)
    ]

    def norm(x: Array, scale: Array) -> Tree:
        wide = x.astype(jnp.float32)
        return (wide * lax.rsqrt((wide * wide).mean() + 1e-5)).astype(x.dtype) * scale

    def rotate(x: Array, position: Array) -> Tree:
        angle, (a, b) = position * 1e5 ** (-jnp.arange(32) / 32), jnp.split(x, 2, -1)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def block(x: Array, p: Tree, cache: Tree, position: Array) -> Tree:
        normed = norm(x, p["input_layernorm"])
        q, k, v = ((normed @ p[f"{name}_proj"]).reshape(1, -1, 64) for name in "qkv")
        cache = cache[0].at[position].set(rotate(k, position)[0]), cache[1].at[position].set(v[0])
        mask = (jnp.arange(256) <= position)[None, None]
        seen = jax.nn.dot_product_attention(rotate(q, position), *cache, mask=mask)
        x += seen.reshape(1, -1) @ p["o_proj"]
        normed = norm(x, p["post_attention_layernorm"])
        hidden = jax.nn.silu(normed @ p["gate_proj"]) * (normed @ p["up_proj"])
        return x + hidden @ p["down_proj"], cache

    def fn(embed: Array, scale: Array, layers: Tree, tokens: Array) -> Tree:
        def step(caches: Tree, position: Array) -> Tree:
            x, caches = embed[tokens[position]][None], list(caches)
            for n, p in enumerate(layers):
                x, caches[n] = block(x, p, caches[n], position)
            return caches, (norm(x, scale) @ embed.T).astype(jnp.float32)

        empty = jnp.zeros((256, 3, 64), jnp.bfloat16)
        return lax.scan(step, [(empty, empty)] * 30, jnp.arange(len(tokens)))[1]

    tokens = np.array([504, 3575, 282, 4649, 314, 7042, 30, 378], np.int32)
    return fn, (stored["model.embed_tokens.weight"], stored["model.norm.weight"], layers, tokens)


WORKLOADS = [
    Workload(mjx_humanoids, 5e-3),
    Workload(brax_ants, 2e-2),
    Workload(jax_md_liquid, 1e-3),
    Workload(keras_cnn_step, 1e-3),
    Workload(ott_sinkhorn_grad, 1e-3),
    Workload(numpyro_count_model, 1e-3),
    Workload(gymnax_rollout, 0.0),
    Workload(smollm_decode, 1e-1),
]
