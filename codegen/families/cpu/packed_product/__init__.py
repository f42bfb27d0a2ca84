"""Matrix products and convolutions on a CPU: blocks for the caches, and tiles for the registers."""

from jax_kiln.codegen.families.cpu.packed_product.loops import build
from jax_kiln.codegen.families.cpu.packed_product.schedule import match, schedules

__all__ = ["build", "match", "schedules"]
