"""Computes a stencil's new array whole, where the program sets only its interior.

`u.at[1:-1].set(f(u[:-2], u[2:]))` cannot run in place, so it would store `f` and then copy that
back. One kernel that writes the interior and the edges into another buffer moves half as much.
"""

from jax_kiln.codegen.analysis.splats import splat_value
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.builder import Builder, rewrite_all
from jax_kiln.hlo.ir import Instruction, Module, post_order
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.movement import Range
from jax_kiln.hlo.ops.reduction import is_elementwise

_UPDATES = ("dynamic-update-slice", "scatter")
_LEAST_SHARE = 0.6  # Of the array. The rest has to be copied.
_FEWEST_ELEMENTS = 1 << 16  # A smaller kernel is not cut at its seams, and would mask every load.


def _numbers(x: Instruction) -> list[int] | None:
    """The elements of a short vector, if they are known."""
    if x.opcode == "constant":
        return list(x["literal"].array.reshape(-1).tolist())
    if (number := splat_value(x)) is not None:
        return [number] * x.shape.size
    if x.opcode != "concatenate" or x.shape.rank != 1:
        return None
    parts = list(map(_numbers, x.operands))
    return None if None in parts else [number for part in parts for number in part or ()]


def _window(x: Instruction) -> tuple[Range, ...] | None:
    """What an update replaces, if that is one known box inside its array."""
    rank = x.shape.rank
    if x.opcode == "scatter":
        (_, indices, update), numbers = x.operands, x["numbers"]
        is_one_box = numbers.offset_dims == tuple(range(rank)) and update.shape.rank == rank
        known = _numbers(indices) if is_one_box and is_elementwise(x.called[0]) else None
        given = None if known is None else dict(zip(numbers.start_index_map, known, strict=True))
    else:
        _, update, *starts = x.operands
        given = dict(enumerate(map(splat_value, starts)))
    if given is None or None in given.values():
        return None
    box = tuple(
        Range(given.get(dim, 0), given.get(dim, 0) + size) for dim, size in enumerate(update.dims)
    )
    is_inside = all(
        each.start >= 0 and each.limit <= size for each, size in zip(box, x.dims, strict=True)
    )
    return box if is_inside else None


def _reads_neighbours(update: Instruction, array: Instruction, box: tuple[Range, ...]) -> bool:
    """Whether `update` is made, element by element, from another part of `array` than `box`."""

    def inputs(x: Instruction) -> list[Instruction]:
        is_fusable = OPS[x.opcode].category is Category.ELEMENTWISE or x.opcode in (
            "slice",
            "reshape",
        )
        return x.operands if is_fusable and x is not array else []

    slices = (x for x in post_order([update], inputs) if x.opcode == "slice")
    return any(x["ranges"] != box and array in post_order([x], inputs) for x in slices)


def _rewrite(b: Builder, x: Instruction) -> Instruction | None:
    if x.opcode not in _UPDATES or x.shape.is_tuple or x.shape.size < _FEWEST_ELEMENTS:
        return None
    array, new = x.operands[0], x.operands[2 if x.opcode == "scatter" else 1]
    if new.shape.size < _LEAST_SHARE * x.shape.size or not (box := _window(x)):
        return None
    if not _reads_neighbours(new, array, box):
        return None
    if x.opcode == "scatter":
        (new,) = b.map(x.called[0], [b.make("slice", [array], ranges=box), new])
    for dim in reversed(range(x.shape.rank)):
        edges = Range(0, box[dim].start), Range(box[dim].limit, x.dims[dim])
        rest = [Range(0, size) for size in x.dims[dim + 1 :]]
        before, after = (
            b.make("slice", [array], ranges=(*box[:dim], each, *rest)) for each in edges
        )
        new = b.concatenate([each for each in (before, new, after) if each.shape.size], dim)
    return new


def rewrite_stencils(module: Module, target: Target) -> bool:
    return isinstance(target, VectorTarget) and rewrite_all(module, _rewrite, _UPDATES)
