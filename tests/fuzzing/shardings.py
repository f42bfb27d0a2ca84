"""Spreads a program over a random mesh, with shardings that need not agree with each other."""

import math
import random

from jax_kiln.hlo.builder import rewrite
from jax_kiln.hlo.formats.shardy import mesh_axes
from jax_kiln.hlo.sharding import WHOLE, Sharding

MESHES = [(2,), (3,), (4,), (2, 2), (2, 2), (2, 2), (2, 3), (2, 2, 2), (4, 2)]


def random_sharding(rng, mesh, shape, is_even=False):
    order = list(range(math.prod(mesh)))
    if rng.random() < 0.05:
        rng.shuffle(order)
    axes = list(mesh_axes({str(n): size for n, size in enumerate(mesh)}, order).values())
    dims, terms = [WHOLE] * shape.rank, WHOLE
    for axis in rng.sample(axes, len(axes)):
        if shape.dtype.is_integer and not is_even and rng.random() < 0.1:
            terms = terms.then(axis)
        elif dims and rng.random() < 0.75:
            dim = rng.randrange(shape.rank)
            if not is_even or shape.dims[dim] % dims[dim].then(axis).ways == 0:
                dims[dim] = dims[dim].then(axis)
    return Sharding(tuple(dims)).with_terms(terms)


def shard_randomly(module, seed, meshes=MESHES):
    rng = random.Random(seed)
    mesh, share = rng.choice(meshes), rng.choice([0.2, 0.6, 1])

    def annotate(b, x):
        if x.shape.is_array and x.opcode != "parameter" and rng.random() < share:
            sharding = random_sharding(rng, mesh, x.shape)
            return b.make("sharding", [b.append(x.clone(x.operands))], sharding=sharding)
        return None

    for computation in module.host_computations():
        rewrite(computation, annotate)
    module.partitions = math.prod(mesh)
    for shardings, shapes in (
        (module.parameter_shardings, [x.shape for x in module.entry.parameters]),
        (module.result_shardings, module.entry.root.shape.leaves()),
    ):
        shardings.update(enumerate(random_sharding(rng, mesh, x, is_even=True) for x in shapes))
    return module
