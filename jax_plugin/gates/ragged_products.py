"""Ragged products in which each row meets only its own group's matrix.

JAX's general rule multiplies every row by every group's matrix, under a mask. Here each group's
rows are cut into tiles. However they are dealt out, there is at most one partly filled tile for
each group, so the tiles make a batched product of a fixed shape.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir
from jax._src.lax.lax import ragged_dot_general_p

from jax_kiln.support.integers import power_of_two_below, round_up
from jax_kiln.traced_rules import traced_rule

_SHORTEST_TILE, _TALLEST_TILE = 16, 128


class _Tiles(NamedTuple):
    groups: Any
    """Of each tile."""
    rows: Any
    is_used: Any
    """For each place in each tile: its row, and whether that is in the tile's group."""
    ends: Any
    shifts: Any
    """For each group: the row after its last, and how far on its rows are among all places."""


def _tile_count(length: int, groups: int, height: int) -> int:
    return min(length, length // height + groups)


def _take(x: Any, places: Any, axis: int = 0) -> Any:
    return jnp.take(x, places, axis, mode="clip")


def _count_up_to(limits: Any, length: int) -> Any:
    """For each number below `length`, how many of `limits` are at most that."""
    return (limits <= lax.iota(jnp.int32, length)[:, None]).sum(1, jnp.int32)


def _tiles(sizes: Any, length: int, height: int) -> _Tiles:
    ends = jnp.minimum(jnp.cumsum(sizes.astype(jnp.int32)), length)
    starts = jnp.pad(ends[:-1], (1, 0))
    counts = lax.div(ends - starts + height - 1, jnp.int32(height))
    tile_ends, count = jnp.cumsum(counts), _tile_count(length, len(sizes), height)
    shifts = (tile_ends - counts) * height - starts
    groups = jnp.minimum(_count_up_to(tile_ends, count), len(sizes) - 1)
    places = lax.iota(jnp.int32, count * height).reshape(count, height)
    rows = places - _take(shifts, groups)[:, None]
    return _Tiles(groups, rows, rows < _take(ends, groups)[:, None], ends, shifts)


def _by_rows(lhs: Any, rhs: Any, sizes: Any, numbers: Any, height: int, **options: Any) -> Any:
    ((_, (depth,)), _), (group,) = numbers.dot_dimension_numbers, numbers.rhs_group_dimensions
    lhs = jnp.moveaxis(lhs, numbers.lhs_ragged_dimensions[0], 0)
    t, dimensions = _tiles(sizes, len(lhs), height), (((2,), (depth,)), ((0,), (group,)))
    tiles = lax.dot_general(_take(lhs, t.rows), _take(rhs, t.groups, group), dimensions, **options)
    groups = _count_up_to(t.ends, len(lhs))
    places = lax.iota(jnp.int32, len(lhs)) + _take(t.shifts, groups)
    rows = _take(tiles.reshape(-1, tiles.shape[2]), places)
    return jnp.where((groups < len(sizes))[:, None], rows, jnp.zeros_like(rows))


def _by_depth(lhs: Any, rhs: Any, sizes: Any, numbers: Any, height: int, **options: Any) -> Any:
    """The gradient of the groups' matrices. Each group's tiles are summed in their order."""
    ((left,), (right,)), _ = numbers.dot_dimension_numbers
    t, dtype = _tiles(sizes, lhs.shape[left], height), options.pop("preferred_element_type")
    taken = _take(jnp.moveaxis(lhs, left, 0), t.rows), _take(jnp.moveaxis(rhs, right, 0), t.rows)
    x, y = (jnp.where(t.is_used[..., None], each, jnp.zeros_like(each)) for each in taken)
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    wide, dimensions = jnp.float32 if is_narrow else dtype, (((1,), (1,)), ((0,), (0,)))
    tiles = lax.dot_general(x, y, dimensions, preferred_element_type=wide, **options)
    return jax.ops.segment_sum(tiles, t.groups, len(sizes)).astype(dtype)


def _in_tiles(ctx: Any, numbers: Any) -> Any:
    """None for what is batched or explicitly sharded, or too small to gain."""
    (lhs, rhs, sizes), ((depths, _), (batch, _)) = ctx.avals_in, numbers.dot_dimension_numbers
    is_by_depth = numbers.lhs_ragged_dimensions[0] in depths
    ranks = lhs.ndim, rhs.ndim + is_by_depth, sizes.ndim, len(depths), len(batch)
    is_fixed = all(isinstance(n, int) and n for x in ctx.avals_in for n in x.shape)
    if ranks != (2, 3, 1, 1, 0) or not is_fixed or any(any(x.sharding.spec) for x in ctx.avals_in):
        return None
    length, (groups,) = lhs.shape[numbers.lhs_ragged_dimensions[0]], sizes.shape
    height = max(length // groups // 2, _SHORTEST_TILE)
    height = round_up(height, 64) if is_by_depth else min(power_of_two_below(height), _TALLEST_TILE)
    if 3 * height * _tile_count(length, groups, height) > 2 * groups * length:
        return None
    return functools.partial(_by_depth if is_by_depth else _by_rows, numbers=numbers, height=height)


def _lower(ctx: Any, *args: Any, **params: Any) -> Any:
    tiled = _in_tiles(ctx, params["ragged_dot_dimension_numbers"])
    if tiled is None or params.get("group_offset") is not None or params.get("out_sharding"):
        return mlir._lowerings[ragged_dot_general_p].rule(ctx, *args, **params)
    options = {"precision": params["precision"], "preferred_element_type": ctx.avals_out[0].dtype}
    return traced_rule(tiled)(ctx, *args, **options)


def open_gate(platforms: Sequence[str]) -> None:
    for platform in platforms:
        mlir.register_lowering(ragged_dot_general_p, _lower, platform=platform)
