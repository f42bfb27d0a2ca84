"""Statements for a GPU's family that lays out a block's work itself, around shared memory."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_kiln.codegen.kernel.blocks import flat_index
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import Load, varying, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Barrier, Block
from jax_kiln.codegen.schedule.recipes import in_one_tile
from jax_kiln.hlo.dtypes import PRED
from jax_kiln.hlo.ops.movement import unflatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import power_of_two_above


class Side(NamedTuple):
    """Some axes as one, cut into blocks. The last block may hang over the end."""

    within: Value
    positions: dict[Value, Value]
    is_inside: Value

    @staticmethod
    def of(axes: Index, block: Value, size: int) -> "Side":
        b = builder_of(block)
        within = b.new_axis(size)
        flat = block * size + within
        index = unflatten_index(flat, [axis.extent for axis in axes]) if axes else ()
        return Side(within, dict(zip(axes, index, strict=True)), b.within(flat, volume(axes)))


def _guarded(value: Value, sides: Sequence[Side]) -> Value:
    if not isinstance(value, Load) or value.buffer < 0:
        return value
    b = builder_of(value)
    mask = value.mask or b.constant(True, PRED)
    for side in sides:
        if value.free & side.within.free:
            mask &= side.is_inside
    return b.load(value.buffer, value.dtype, value.offset, mask, value.pinned)


def in_block(values: Sequence[Value], *sides: Side) -> list[Value]:
    """A load reads nothing where the block hangs over."""
    positions = {axis: at for side in sides for axis, at in side.positions.items()}
    return substitute(values, positions, rule=lambda x: _guarded(x, sides))


def stores_in_block(
    nest: Nest, known: dict[Value, Value], *sides: Side, pinned: Index = ()
) -> list[Store]:
    """With `known` values replaced, and nothing read or written where the block hangs over.

    Loads that were pinned to the nest's grid get the axes of `pinned`.
    """
    positions = {axis: at for side in sides for axis, at in side.positions.items()}
    guarded = functools.partial(_guarded, sides=sides)
    moved = substitute_nest(
        nest, positions | known, lambda axes: (axes and pinned) or axes, guarded
    )
    stores = []
    for store in moved.stores:
        mask = store.mask or builder_of(store.offset).constant(True, PRED)
        for side in sides:
            mask &= side.is_inside
        stores += store._replace(mask=mask).unless_known()
    return stores


def spread(index: Value, period: int) -> Value:
    """With a gap after each `period`, so that threads a power of two apart meet different banks."""
    return index + index // period


class BlockWriter:
    """Each of its nests is one tile, whose dimensions are in the order of its axes."""

    def __init__(self, p: ProgramBuilder) -> None:
        self.p = p

    def store(self, stores: Iterable[Store], *axes: Value, serial: Index = ()) -> None:
        grid = varying(axes)
        blocks = {x: Block(x, power_of_two_above(x.extent), n) for n, x in enumerate(grid)}
        self.p.add(in_one_tile(Nest(grid, list(stores), serial), blocks))

    def keep(self, values: Sequence[Value], *axes: Value) -> list[Value]:
        """Registers that hold `values` as they are now."""
        b = builder_of(axes[0])
        offset = flat_index(varying(axes), b)
        stores = [Store(self.p.local(x.dtype, volume(axes)), offset, (x,)) for x in values]
        self.store(stores, *axes)
        return [b.load(x.buffer, x.values[0].dtype, offset) for x in stores]

    def wait(self) -> None:
        self.p.add(Barrier())
