"""The op definitions. Importing this package fills the table."""

from jax_kiln.hlo.op import OPS, Category
from jax_kiln.hlo.ops import (  # noqa: F401
    annotations,
    arithmetic,
    bits,
    collectives,
    comparisons,
    contraction,
    control,
    conversion,
    fourier,
    grids,
    indexing,
    linear_algebra,
    merging,
    movement,
    owners,
    random,
    reduction,
    sizes,
    sorting,
    window,
)

__all__ = ["ELEMENTWISE", "OPS"]

ELEMENTWISE = tuple(opcode for opcode, op in OPS.items() if op.category is Category.ELEMENTWISE)
