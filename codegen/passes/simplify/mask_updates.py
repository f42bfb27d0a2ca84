"""Turns a choice between an array and an update of it into an update that may do nothing.

`select(p, update(x), x)` takes time in proportion to the array, and the masked update does not.
"""

from jax_kiln.hlo.builder import Builder, rewrite
from jax_kiln.hlo.dtypes import S32, S64
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.shape import Dims

_UPDATES = ("dynamic-update-slice", "scatter")
_LEAST_SAVING = 4  # Times that the array must be larger than an update.

Users = dict[Instruction, list[Instruction]]


def _batch_places(update: Instruction) -> dict[int, int]:
    """For the dimensions along which a scatter is independent, those of its indices."""
    if update.opcode != "scatter":
        return {}
    numbers = update["numbers"]
    return dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )


def _history(x: Instruction, users: Users, varying: Dims) -> list[Instruction]:
    """`x`, and the arrays that it comes from by updates which nothing else needs."""
    history = [x]
    while x.opcode in _UPDATES and len(users.get(x, ())) == 1:
        written = x.operands[-1 if x.opcode == "scatter" else 1]
        is_small = written.shape.size * _LEAST_SAVING <= x.shape.size
        can_miss = x.opcode != "scatter" or x["numbers"].start_index_map
        if not (is_small and can_miss and set(varying) <= set(_batch_places(x))) or x.after:
            break
        history.append(x := x.operands[0])
    return history


def _masked(
    b: Builder, update: Instruction, array: Instruction, applies: Instruction, varying: Dims
) -> Instruction:
    """`update`, done to `array` where `applies`, which has the array's dimensions `varying`."""
    if update.opcode == "dynamic-update-slice":
        _, new, *starts = update.operands
        old = b.make("dynamic-slice", [array, *starts], sizes=new.dims)
        return b.append(
            update.clone(
                [array, b.apply("select", b.broadcast(applies, new.dims, ()), new, old), *starts]
            )
        )
    _, indices, new = update.operands
    if not indices.dtype.is_signed:  # Any that turns negative was out of range already.
        indices = b.convert(indices, S64 if indices.dtype.bits >= 32 else S32)
    mask = b.broadcast(applies, indices.dims, map(_batch_places(update).__getitem__, varying))
    return b.append(update.clone([array, b.select(mask, indices, -1), new]))


def _mask(computation: Computation) -> bool:
    users = computation.users()

    def mask(b: Builder, x: Instruction) -> Instruction | None:
        if x.opcode != "select" or x.operands[0].opcode != "broadcast":
            return None
        (condition,), dimensions = x.operands[0].operands, x.operands[0]["dimensions"]
        varying = tuple(dim for dim in dimensions if x.dims[dim] > 1)
        sides = [_history(each, users, varying) for each in x.operands[1:]]
        common = set(sides[1])
        array = next((each for each in sides[0] if each in common), None)
        updates = [side[: side.index(array)][::-1] for side in sides if array]
        if array is None:
            return None
        applies = b.reshape(condition, [x.dims[dim] for dim in varying])
        for side, is_chosen in zip(updates, (applies, b.apply("not", applies)), strict=True):
            for update in side:
                array = _masked(b, update, array, is_chosen, varying)
        users.setdefault(array, users[x])
        return array

    return rewrite(computation, mask, ["select"])


def mask_updates(module: Module) -> bool:
    updating = (
        each
        for each in module.host_computations()
        if any(x.opcode in _UPDATES for x in each.instructions)
    )
    return any([_mask(each) for each in updating])
