"""How many tasks a CPU's work is cut into."""

from jax_kiln.codegen.target import Target
from jax_kiln.support.integers import ceil_div, round_up

SECONDS_PER_TASK = 5e-6  # Handing work to a spinning thread takes about a microsecond.
MOST_TASKS = 256


def tasks_for(seconds: float, target: Target) -> int:
    """The number of tasks for work that takes one thread `seconds`.

    It is one, or the same for every thread. From one kernel to the next, each part of an array then
    stays with one core, and fetching it from another costs several times more than a pass.
    """
    if seconds < SECONDS_PER_TASK / 2:
        return 1
    team = target.threads  # A short kernel loses more by a large fork than it gains.
    while team > 2 and seconds / team < target.team_seconds(team) - target.team_seconds(team / 2):
        team = ceil_div(team, 2)
    return round_up(min(max(int(seconds / SECONDS_PER_TASK), 1), MOST_TASKS), team)


def items_per_task(count: int, fewest: int) -> int:
    """How many of `count` independent rows or matrices each task takes, if it needs `fewest`."""
    return min(max(fewest, ceil_div(count, MOST_TASKS)), count)
