"""A whole loop as one kernel, for any back end.

Small state stays in registers. In a batch of independent recurrences, a task takes a block of lanes
through all the steps.
"""

from jax_kiln.codegen.families.shared.recurrence.loops import build
from jax_kiln.codegen.families.shared.recurrence.schedule import match, schedules

__all__ = ["build", "match", "schedules"]
