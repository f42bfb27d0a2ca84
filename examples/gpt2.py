"""Continues a text with GPT-2's real weights. The whole decoding loop is one compiled program.

    pip install huggingface_hub safetensors "tokenizers>=1"
    JAX_PLATFORMS=kiln python examples/gpt2.py "The history of the steam engine begins with"

The default model is Hugging Face's distilgpt2 (Apache 2.0), a download of 350 MB.
"""

import argparse
import functools
import json
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Tree = Any


def fetch(model: str, name: str) -> Path:
    if Path(model).is_dir():
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def load(model: str) -> tuple[Tree, dict[str, Any]]:
    """The weights, by their names in the checkpoint, and the configuration."""
    from safetensors.numpy import load_file

    stored = load_file(fetch(model, "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in stored.items()}
    return jax.device_put(weights), json.loads(fetch(model, "config.json").read_text())


def extend(weights: Tree, cache: Tree, tokens: jax.Array, start: Any) -> tuple[Tree, jax.Array]:
    """Adds tokens to the cache of keys and values, and returns the likeliest one to follow."""

    def linear(name: str, x: jax.Array) -> Any:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def layer_norm(name: str, x: jax.Array) -> Any:
        normal = jax.nn.standardize(x, epsilon=1e-5)
        return normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    places = start + jnp.arange(len(tokens))
    x, extended = weights["wte.weight"][tokens] + weights["wpe.weight"][places], []
    for number, stored in enumerate(cache):
        layer, (length, *heads) = f"h.{number}", stored[0].shape
        mixed = linear(f"{layer}.attn.c_attn", layer_norm(f"{layer}.ln_1", x))
        queries, *new = (part.reshape(-1, *heads) for part in jnp.split(mixed, 3, -1))
        keys, values = (
            lax.dynamic_update_slice_in_dim(*pair, start, 0)
            for pair in zip(stored, new, strict=True)
        )
        is_earlier = jnp.arange(length) <= places[:, None]
        attended = jax.nn.dot_product_attention(queries, keys, values, mask=is_earlier[None, None])
        x += linear(f"{layer}.attn.c_proj", attended.reshape(x.shape))
        wide = linear(f"{layer}.mlp.c_fc", layer_norm(f"{layer}.ln_2", x))
        x += linear(f"{layer}.mlp.c_proj", jax.nn.gelu(wide))
        extended.append((keys, values))
    return extended, jnp.argmax(weights["wte.weight"] @ layer_norm("ln_f", x[-1]))


def generate(config: dict[str, Any], count: int, weights: Tree, prompt: jax.Array) -> jax.Array:
    heads = config["n_head"]
    empty = jnp.zeros((len(prompt) + count, heads, config["n_embd"] // heads))

    def step(state: Tree, place: jax.Array) -> Tree:
        cache, token = state
        return extend(weights, cache, token[None], place), token

    state = extend(weights, [(empty, empty)] * config["n_layer"], prompt, 0)
    (_, last), tokens = lax.scan(step, state, len(prompt) + jnp.arange(count - 1))
    return jnp.append(tokens, last)


def main() -> None:
    from tokenizers import Tokenizer

    as_written = argparse.RawTextHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=as_written)
    parser.add_argument("prompt", nargs="?", default="The history of the steam engine begins with")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(fetch(options.model, "tokenizer.json"))).compile()
    (weights, config), prompt = load(options.model), tokenizer.encode(options.prompt).ids
    if not (prompt and 0 < options.tokens <= config["n_positions"] - len(prompt)):
        parser.error(f"it needs a prompt, and at most {config['n_positions']} tokens in all")

    args = weights, jnp.array(prompt)
    compiled = jax.jit(functools.partial(generate, config, options.tokens)).lower(*args).compile()
    start = time.perf_counter()
    tokens = compiled(*args).tolist()
    rate = options.tokens / (time.perf_counter() - start)
    print(options.prompt + tokenizer.decode(tokens))
    print(f"\n{rate:.1f} tokens a second on {jax.default_backend()}")


if __name__ == "__main__":
    main()
