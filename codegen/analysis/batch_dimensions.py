"""Finds the dimensions along which a loop is many independent loops, as `vmap` makes it."""

import collections
import math
from collections.abc import Hashable, Iterable, Iterator

from jax_kiln.codegen.analysis.loop_state import invariant_numbers, state_number
from jax_kiln.codegen.analysis.splats import splat_value
from jax_kiln.hlo.ir import Instruction, post_order
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.indexing import GatherNumbers, scatter_operands
from jax_kiln.hlo.ops.movement import Padding, Range
from jax_kiln.hlo.ops.reduction import monoid
from jax_kiln.hlo.ops.window import Window

Dimension = tuple[Instruction, int, int]
"""An instruction, one of its results, and a dimension of that."""
Batch = dict[tuple[Instruction, int], int]
"""The dimension that it is in each result that has it."""
_Factor = list[Dimension]
"""Dimensions of an op's operands and results in which it keeps each position to itself."""


def _along(x: Instruction, dims: Iterable[int]) -> Iterator[_Factor]:
    """Each of `dims`, in all its results and the operands that are not scalars."""
    arrays = [(x, n) for n in range(len(x.shape.leaves()))] + [(y, 0) for y in x.operands if y.dims]
    return ([(y, leaf, dim) for y, leaf in arrays] for dim in dims)


def _whole_dims(x: Instruction) -> list[int] | None:
    """For an op whose results have its operands' rank, the dimensions that it leaves alone."""
    dims = x.shape.leaves()[0].dims
    every, given = range(len(dims)), x.operands[0].dims if x.operands else dims
    match x.opcode:
        case "iota" | "concatenate" | "sort":
            return [d for d in every if d != x["dimension"]]
        case "reverse":
            return [d for d in every if d not in x["dimensions"]]
        case "slice":
            return [d for d in every if x["ranges"][d] == Range(0, given[d])]
        case "pad":
            return [d for d in every if x["padding"][d] == Padding()]
        case "reduce-window":
            return [d for d in every if x["window"][d] == Window()]
        case "dynamic-slice":
            return [d for d in every if dims[d] == given[d]]
        case "dynamic-update-slice":
            return [d for d in every if dims[d] == x.operands[1].dims[d]]
        case "bitcast-convert":
            return list(range(min(len(dims), len(given))))
        case "topk":
            return list(every[:-1])
        case "fft":
            return list(every[: -len(x["lengths"])])
        case "constant":
            return []
    return list(every) if OPS[x.opcode].category is Category.ELEMENTWISE else None


def _indexed(
    numbers: GatherNumbers, whole: Instruction, indices: Instruction, parts: Instruction
) -> Iterator[tuple[_Factor, int | None]]:
    """A gather's or scatter's factors, each with its dimension of the array that is indexed."""
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for n, dim in enumerate(numbers.batch_part(range(parts.shape.rank))):
        at = n + (n >= numbers.index_vector_dim)
        yield [(indices, 0, at), (parts, 0, dim)], paired.get(at)
    for dim, at in zip(numbers.window_dims(whole.shape.rank), numbers.offset_dims, strict=True):
        if whole.dims[dim] == parts.dims[at] and dim not in numbers.start_index_map:
            yield [(parts, 0, at)], dim


def _factors(x: Instruction) -> Iterable[_Factor] | None:
    """None for an op that is not known here."""
    if (dims := _whole_dims(x)) is not None:
        return _along(x, dims)
    first, results = x.operands[0] if x.operands else x, range(len(x.shape.leaves()))
    match x.opcode:
        case "broadcast":
            sources = {d: n for n, d in enumerate(x["dimensions"]) if first.dims[n] == x.dims[d]}
            return (
                [(x, 0, d), *([(first, 0, sources[d])] if d in sources else [])]
                for d in range(x.shape.rank)
            )
        case "transpose":
            return ([(x, 0, d), (first, 0, at)] for d, at in enumerate(x["dimensions"]))
        case "reshape":
            old = {(math.prod(first.dims[:d]), n): d for d, n in enumerate(first.dims)}
            new = (((math.prod(x.dims[:d]), n), d) for d, n in enumerate(x.dims))
            return ([(x, 0, d), (first, 0, old[key])] for key, d in new if key in old)
        case "reduce":
            kept = (d for d in range(first.shape.rank) if d not in x["dimensions"])
            return (
                [*((x, n, d) for n in results), *((x.operands[n], 0, at) for n in results)]
                for d, at in enumerate(kept)
            )
        case "dot":
            roles = [x["numbers"].roles(n, y.shape.rank) for n, y in enumerate(x.operands)]
            both = zip(roles[0][0], roles[1][0], strict=True)
            given = [[(first, 0, left), (x.operands[1], 0, right)] for left, right in both]
            given += [
                [(y, 0, at)] for y, role in zip(x.operands, roles, strict=True) for at in role[1]
            ]
            return ([(x, 0, d), *each] for d, each in enumerate(given))
        case "convolution":
            (at, *_), _, (dim, *_) = x["numbers"].orders()
            return [[(x, 0, dim), (first, 0, at)]] if x["batch_groups"] == 1 else []
        case "gather":
            factors = _indexed(x["numbers"], first, x.operands[1], x)
            return (each if d is None else [*each, (first, 0, d)] for each, d in factors)
        case "scatter" if not x.shape.is_tuple:
            _, indices, (updates,) = scatter_operands(x)
            factors = _indexed(x["numbers"], first, indices, updates)
            return ([*each, (first, 0, d), (x, 0, d)] for each, d in factors if d is not None)
    return None


def _numbered(x: Instruction, numbers: dict[Hashable, int]) -> int:
    """Equal for the same function of a loop's state, in its condition and in its body."""
    known: dict[Instruction, int] = {}
    for y in post_order([x], lambda each: each.operands):
        callees = tuple(callee.structure() for callee in y.called)
        key = y.opcode, y.shape, callees, *y.attrs.items(), *(known[z] for z in y.operands)
        known[y] = numbers.setdefault(key, len(numbers))
    return known[x]


def _waits_for_all(loop: Instruction) -> bool:
    """Whether it runs while any lane's test holds, and changes only the lanes where it does."""
    condition, body = loop.called
    test, numbers = condition.root, dict[Hashable, int]()
    if test.opcode != "reduce" or monoid(test.called[0]) != "or":
        return False
    if test.operands[0].shape.rank != 1 or splat_value(test.operands[1]) is not False:
        return False
    masks = set()
    for n in set(range(len(body.results))) - invariant_numbers(loop):
        x = body.results[n]
        if x.opcode != "select" or state_number(body, x.operands[2]) != n:
            return False
        mask = x.operands[0]
        masks.add(mask.operands[0] if mask.opcode == "broadcast" else mask)
    wanted = _numbered(test.operands[0], numbers)
    return all(_numbered(mask, numbers) == wanted for mask in masks)


class _Classes:
    """Dimensions that must be cut together. Those joined with None cannot be cut."""

    def __init__(self) -> None:
        self.parents: dict[Dimension | None, Dimension | None] = {}

    def find(self, dimension: Dimension | None) -> Dimension | None:
        while (parent := self.parents.setdefault(dimension, dimension)) != dimension:
            self.parents[dimension] = self.parents[parent]
            dimension = parent
        return dimension

    def join(self, first: Dimension | None, *others: Dimension | None) -> None:
        for each in (first, *others):
            self.parents[self.find(each)] = self.find(first)

    def _same(self, x: Instruction, y: Instruction, first_leaf: int = 0) -> None:
        """`x` is the results of `y` from `first_leaf` on."""
        for leaf, shape in enumerate(x.shape.leaves()):
            for dim in range(shape.rank):
                self.join((x, leaf, dim), (y, first_leaf + leaf, dim))

    def add_loop(self, loop: Instruction) -> bool:
        """Returns whether all its ops are known."""
        condition, body = loop.called
        for state in (condition.parameters[0], body.parameters[0], body.root):
            self._same(state, loop)
        exempt = condition.root if _waits_for_all(loop) else None
        steps = (x for callee in loop.called for x in callee.instructions if x is not exempt)
        return all(map(self._add, steps))

    def _add(self, x: Instruction) -> bool:
        if x.has_side_effect or x.after or any(each.is_tuple for each in x.shape.elements or ()):
            return False
        if x.opcode == "tuple":
            for leaf, operand in enumerate(x.operands):
                self._same(operand, x, leaf)
        elif x.opcode == "get-tuple-element":
            self._same(x, x.operands[0], x["index"])
        elif x.opcode == "while":
            self._same(x.operands[0], x)
            return self.add_loop(x)
        elif x.opcode == "conditional":
            for branch, argument in zip(x.called, x.operands[1:], strict=True):
                self._same(branch.parameters[0], argument)
                self._same(branch.root, x)
            return all(self._add(y) for branch in x.called for y in branch.instructions)
        elif x.opcode != "parameter":
            if (factors := _factors(x)) is None:
                return False
            self._add_factors(x, factors)
        return True

    def _add_factors(self, x: Instruction, factors: Iterable[_Factor]) -> None:
        uses = collections.Counter(x.operands)  # An array that is both operands has two roles.
        uses[x] = 1
        kept = collections.Counter[Dimension]()
        for factor in factors:
            self.join(*factor)
            kept.update(factor)
        for y, count in uses.items():
            for leaf, shape in enumerate(y.shape.leaves()):
                lost = ((y, leaf, d) for d in range(shape.rank) if kept[y, leaf, d] < count)
                self.join(None, *lost)


def batches_of(loop: Instruction) -> list[Batch]:
    """Each could be cut into pieces that need nothing of each other, in all trips together."""
    classes, members = _Classes(), collections.defaultdict[Dimension | None, list[Dimension]](list)
    if not classes.add_loop(loop):
        return []
    for dimension in filter(None, list(classes.parents)):
        members[classes.find(dimension)].append(dimension)
    members.pop(classes.find(None), None)
    batches = (({(x, leaf): d for x, leaf, d in each}, len(each)) for each in members.values())
    return [batch for batch, count in batches if len(batch) == count]
