"""Each collective, and sharded training steps, on 4 devices beside XLA:CPU's 4."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.compare import agree, best_of_rounds
from examples import train_fsdp

DEVICES = 4
COLLECTIVES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "all-reduce": lambda x: lax.psum(x, "i"),
    "all-gather": lambda x: lax.all_gather(x, "i", tiled=True),
    "reduce-scatter": lambda x: lax.psum_scatter(x, "i", tiled=True),
    "all-to-all": lambda x: lax.all_to_all(x, "i", 0, 0, tiled=True),
    "permute": lambda x: lax.ppermute(x, "i", [(n, (n + 1) % DEVICES) for n in range(DEVICES)]),
}
SHARD_BYTES = {"4 KiB": 4 << 10, "256 KiB": 256 << 10, "8 MiB": 8 << 20}


def _collective(
    body: Callable[[jax.Array], jax.Array], nbytes: int, mesh: Mesh
) -> Callable[[], Any]:
    array = np.arange(DEVICES * nbytes // 4, dtype=np.float32) % 100
    function = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i")))
    return functools.partial(function, jax.device_put(array, NamedSharding(mesh, P("i"))))


def training_step(
    batch: P, up: P, down: P, mesh: Mesh, options: Any = None, rows: int = 512, width: int = 256
) -> Callable[[], Any]:
    rng = np.random.default_rng(0)

    def normal(spec: P, *shape: int) -> Any:
        array = rng.normal(0, 0.02, shape).astype(np.float32)
        return jax.make_array_from_callback(shape, NamedSharding(mesh, spec), array.__getitem__)

    weights = [[normal(up, width, 4 * width), normal(down, 4 * width, width)] for _ in range(4)]
    state, data = (weights, weights), [normal(batch, rows, width) for _ in "xy"]
    shardings = jax.tree.map(lambda x: x.sharding, state), None
    step = jax.jit(train_fsdp.train_step, out_shardings=shardings, compiler_options=options)
    return functools.partial(step, state, *data)


def _cases() -> Iterator[tuple[str, Callable[[Mesh], Callable[[], Any]]]]:
    for name, body in COLLECTIVES.items():
        for size, nbytes in SHARD_BYTES.items():
            yield f"{name}, {size}", functools.partial(_collective, body, nbytes)
    yield "data-parallel step", functools.partial(training_step, P("i"), P(), P())
    yield "FSDP step", functools.partial(training_step, P("i"), P("i"), P("i"))
    yield "tensor-parallel step", functools.partial(training_step, P(), P(None, "i"), P("i"))


def main() -> None:
    jax.config.update("jax_platforms", "kiln,cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    meshes = [Mesh(np.array(jax.devices(platform)), "i") for platform in ("kiln", "cpu")]
    print("| Program | kiln (ms) | XLA:CPU (ms) | Speed-up |\n| --- | ---: | ---: | ---: |")
    for name, build in _cases():
        calls = [build(mesh) for mesh in meshes]
        ours, theirs = (map(np.asarray, jax.tree.leaves(call())) for call in calls)
        if not all(agree(*pair, rtol=1e-4) for pair in zip(ours, theirs, strict=True)):
            raise SystemExit(f"{name}: kiln and XLA disagree.")
        best = best_of_rounds(calls)
        print(
            f"| {name} | {best[0] * 1e3:.3f} | {best[1] * 1e3:.3f} | {best[1] / best[0]:.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
