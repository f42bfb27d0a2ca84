"""A kernel that a user wrote, for any back end.

Programs that touch different elements become tasks, and the others take turns in the grid's order.
Each of a program's nests goes to the family that it would have had alone.
"""

from jax_kiln.codegen.families.shared.grid.loops import build
from jax_kiln.codegen.families.shared.grid.schedule import match, schedules, workspaces

__all__ = ["build", "match", "schedules", "workspaces"]
