"""Attention and its gradient, for any back end: sums over scores that are never stored.

A task has a block of rows, and goes through the positions a block at a time. For the result and the
queries' gradient, rows are queries and positions are keys. For the other gradients they swap.
"""

from jax_kiln.codegen.families.shared.attention.loops import build
from jax_kiln.codegen.families.shared.attention.pattern import match
from jax_kiln.codegen.families.shared.attention.schedule import schedules

__all__ = ["build", "match", "schedules"]
