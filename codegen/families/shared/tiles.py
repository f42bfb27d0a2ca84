"""Statements on local tiles, for a family that serves every back end.

A tile has the rows of its task, and at most one more axis. Each statement is handed to the family
that the target has for plain nests or for products.
"""

import dataclasses
from collections.abc import Iterable

from jax_kiln.codegen.families.cpu import packed_product, vector_loops
from jax_kiln.codegen.families.cpu.packed_product.schedule import Packed
from jax_kiln.codegen.families.gpu import tensor_product, thread_tiles
from jax_kiln.codegen.kernel.blocks import flat_index
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of
from jax_kiln.codegen.kernel.values import Load, mask_of, varying, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Block, Matmul, tensor_size
from jax_kiln.codegen.schedule.products import Product
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.dtypes import PRED, DType
from jax_kiln.hlo.scalar import Index, Value

_FEWEST_SUMS = 16  # Vectors in a microkernel's registers, for it to keep the processor busy.


class TileWriter:
    def __init__(self, p: ProgramBuilder, target: Target, row: Value) -> None:
        self.p, self.target, self.row, self.builder = p, target, row, builder_of(row)

    def tile(self, dtype: DType, *axes: Value) -> Load:
        """The element of a new local buffer over `axes`. With the row last, rows are the lanes."""
        offset = flat_index(axes, self.builder)
        return self.builder.node(Load, dtype, (offset,), self.p.local(dtype, volume(axes)), ())

    def store(self, stores: list[Store], *columns: Value) -> None:
        axes = varying((self.row, *columns))
        nest = Nest(tuple(x for x in axes if x.free & mask_of(y.offset for y in stores)), stores)
        if isinstance(self.target, VectorTarget):
            vector_loops.add_nest(self.p, nest, self.target)
        else:
            thread_tiles.add_nest(self.p, nest, Block(self.row, tensor_size(self.row.extent)))

    def assign(self, pairs: Iterable[tuple[Load, Value]], *columns: Value) -> None:
        """All the values are computed before any tile changes."""
        if stores := [Store(tile.buffer, tile.offset, (value,)) for tile, value in pairs]:
            self.store(stores, *columns)

    def as_factors(self, a: Value, b: Value) -> tuple[Value, Value]:
        """In the type in which the target multiplies them."""
        return (a, b) if self.target.packs_factors else tensor_product.as_stored(a, b)

    def multiply(
        self, result: Load, a: Value, b: Value, axes: Index, precision: str, adds: bool = False
    ) -> None:
        """`axes` are the result's column, and the depth. `a` is the factor that has the rows."""
        (column, depth), builder = axes, self.builder
        if isinstance(self.target, VectorTarget):
            total = builder.sum_of_products(a, b, (depth,), precision)
            store = Store(result.buffer, result.offset, (result + total if adds else total,))
            nest = Nest((column, self.row), [store])
            product = Product(nest, total, b, a, (), (column,), (self.row,), (depth,), precision)
            packed = Packed(product, self.target, may_divide=False)
            # In one block of the depth, a score has the same bits whichever factor has the rows.
            schedule = self.p.choices.take(packed_product.schedules(packed))
            schedule = dataclasses.replace(schedule, block_depth=depth.extent)
            # A tile that divides the height needs no second microkernel for the rest.
            heights = range(schedule.rows, _FEWEST_SUMS // schedule.vectors - 1, -1) if adds else ()
            rows = next((n for n in heights if column.extent % n == 0), schedule.rows)
            schedule = dataclasses.replace(schedule, rows=rows)
            packed_product.build(packed, schedule, self.p)
        else:
            precision = tensor_product.precision_for(precision, a.dtype, depth.extent)
            is_added, zero = builder.constant(adds, PRED), builder.index(0)
            self.p.add(
                Matmul(result, a, b, (self.row,), column, (depth,), is_added, zero, precision)
            )
