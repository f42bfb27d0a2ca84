"""Writes attention's loop program, and skips the blocks that the mask hides."""

import contextlib

from jax_kiln.codegen.families.shared.attention.masks import Mask, find_mask
from jax_kiln.codegen.families.shared.attention.pattern import Attention, down_to_results
from jax_kiln.codegen.families.shared.attention.running import sum_in_one_pass
from jax_kiln.codegen.families.shared.attention.schedule import AttentionSchedule
from jax_kiln.codegen.families.shared.attention.softmax import find_softmax
from jax_kiln.codegen.families.shared.attention.spans import find_spans
from jax_kiln.codegen.families.shared.attention.stages import sum_in_stages
from jax_kiln.codegen.families.shared.attention.task import Task
from jax_kiln.codegen.kernel.blocks import flattened
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.substitution import substitute_nest
from jax_kiln.codegen.kernel.values import Result, mask_of, only
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import While
from jax_kiln.hlo.dtypes import PRED
from jax_kiln.hlo.scalar import Value


def _sum_up(t: Task, schedule: AttentionSchedule) -> None:
    if schedule.passes == "one" and (softmax := find_softmax(t.attention)):
        sum_in_one_pass(t, softmax)
    else:
        sum_in_stages(t, keeps_scores=schedule.passes == "keeping")


def _is_harmed(t: Task, mask: Mask) -> Value:
    """Whether some hidden position would have changed a total of the task's."""
    b, positions, is_harmful = t.builder, t.attention.positions, ~mask.is_harmless
    if is_harmful.free & mask_of(positions) and not is_harmful.free & t.attention.row.free:
        flat, parts = flattened(positions)
        return b.total("or", t.placed(is_harmful, parts), False, (flat,))
    is_harmed = t.tile(PRED, t.row)
    t.assign([(is_harmed, is_harmed.like(False))])
    with t.steps() if is_harmful.free & mask_of(positions) else contextlib.nullcontext():
        t.assign([(is_harmed, is_harmed | t.anywhere_in_block(is_harmful))])
    return b.total("or", is_harmed, False, (t.row,))


def _sum_up_what_is_visible(t: Task, schedule: AttentionSchedule, mask: Mask) -> None:
    """It visits all blocks if the hidden ones matter: in a second attempt, if only sums tell."""
    (first, stop), clear = find_spans(t, mask)
    count, goes_on = t.step.extent, t.tile(PRED)
    t.visited, t.clear = (first, stop), clear or ()
    t.when_clear = {mask.condition: mask.condition.like(mask.when_visible)}

    def widen_if_harmed() -> None:
        t.assign([(goes_on, ((first > 0) | (stop < count)) & _is_harmed(t, mask))])
        t.assign([(first, goes_on.where(0, first)), (stop, goes_on.where(count, stop))])

    if not only(Result, down_to_results([mask.is_harmless])):
        widen_if_harmed()
        _sum_up(t, schedule)
        return
    with t.p.inside([]) as attempt:
        _sum_up(t, schedule)
        widen_if_harmed()
    t.assign([(goes_on, goes_on.like(True))])
    t.p.add(While([], goes_on, attempt))


def build(a: Attention, schedule: AttentionSchedule, p: ProgramBuilder) -> None:
    p.program.warps, p.program.stages = schedule.warps, schedule.stages
    p.program.maps_tensors = schedule.maps_tensors
    t = Task(a, schedule, p)
    with p.parallel(t.axes):
        t.copy_row_factors()
        if t.step.extent > 1 and (mask := find_mask(a)):
            _sum_up_what_is_visible(t, schedule, mask)
        else:
            _sum_up(t, schedule)
        for store in a.nest.stores:
            own = [t.features[x] for x in down_to_results(store.values) if x in t.features]
            feature, parts = own[0] if own else (t.builder.index(0), {})
            t.store(substitute_nest(Nest((), [store]), t.places | parts).stores, feature)
