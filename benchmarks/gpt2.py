"""Greedy decoding with distilgpt2's real weights, beside XLA:CPU. It downloads 350 MB once."""

import functools

import jax
import numpy as np

from benchmarks.compare import best_of_rounds
from examples import gpt2

TOKENS = 32


def main() -> None:
    jax.config.update("jax_platforms", "kiln,cpu")
    (weights, config), prompt = gpt2.load("distilbert/distilgpt2"), np.arange(300, 308)
    generate = jax.jit(functools.partial(gpt2.generate, config, TOKENS))
    calls = [
        functools.partial(generate, *jax.device_put((weights, prompt), jax.devices(platform)[0]))
        for platform in ("kiln", "cpu")
    ]
    if calls[0]().tolist() != calls[1]().tolist():
        raise SystemExit("kiln and XLA disagree.")
    own, xla = (TOKENS / seconds for seconds in best_of_rounds(calls))
    print(f"distilgpt2 decodes {own:.0f} tokens a second, against {xla:.0f}: {own / xla:.2f}x.")


if __name__ == "__main__":
    main()
