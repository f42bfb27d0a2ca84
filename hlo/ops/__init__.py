"""The op definitions. Importing this package fills the table."""

from jax_kiln.hlo.op import OPS
from jax_kiln.hlo.ops import (  # noqa: F401
    annotations,
    collectives,
    contraction,
    control,
    conversion,
    elementwise,
    fourier,
    indexing,
    linear_algebra,
    movement,
    random,
    reduction,
    sorting,
    window,
)

__all__ = ["OPS"]
