"""Shardings as XLA's OpSharding, which is how JAX hears of them."""

import math

import numpy as np

from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.sharding import WHOLE, Sharding, Split, check_device_count, joined
from jax_kiln.protos import Message
from jax_kiln.support.errors import Unimplemented

REPLICATED, MAXIMAL, TUPLE, TILED, UNREDUCED = 0, 1, 2, 3, 6


def write_sharding(sharding: Sharding, proto: Message) -> None:
    proto.SetInParent()
    together = joined(sharding.splits)
    if together == WHOLE:
        return
    device_count = len(together.parts)
    if sharding.unreduced.ways == device_count:
        proto.type = UNREDUCED
        return
    last = {UNREDUCED: sharding.unreduced.ways, REPLICATED: device_count // together.ways}
    last = {kind: ways for kind, ways in last.items() if ways > 1}
    proto.type = TILED
    proto.tile_assignment_dimensions[:] = [*(split.ways for split in sharding.dims), *last.values()]
    proto.tile_assignment_devices[:] = sorted(range(device_count), key=together.part)
    if UNREDUCED in last:
        proto.last_tile_dims[:] = last
    else:
        proto.replicate_on_last_tile_dim = bool(last)


def iota_devices(proto: Message) -> Array:
    """XLA's short form for a list of devices: count up, reshape, transpose and flatten."""
    count = math.prod(proto.iota_reshape_dims)
    check_device_count(count)
    devices = np.arange(count).reshape(proto.iota_reshape_dims)
    return devices.transpose(proto.iota_transpose_perm).reshape(-1)


def read_sharding(proto: Message, rank: int, device_count: int) -> Sharding:
    replicated = Sharding.replicated(rank)
    if proto.type in (REPLICATED, MAXIMAL):
        return replicated
    if proto.type == UNREDUCED:
        return replicated.with_terms(Split.of(device_count, range(device_count)))
    if proto.type != TILED or set(proto.last_tile_dims) - {REPLICATED, UNREDUCED}:
        raise Unimplemented("kiln reads only tiled, replicated and unreduced XLA shardings.")
    ways = tuple(proto.tile_assignment_dimensions)
    devices = iota_devices(proto) if proto.iota_reshape_dims else proto.tile_assignment_devices
    parts = np.unravel_index(np.argsort(devices), ways)
    splits = [Split.of(n, each.tolist()) for n, each in zip(ways, parts, strict=True)]
    terms = (splits[rank + n] for n, kind in enumerate(proto.last_tile_dims) if kind == UNREDUCED)
    return Sharding(tuple(splits[:rank])).with_terms(joined(terms))
