"""Loop distribution: moves a scan's thin products out of it, where those of all steps become one.

A product of each step's input with a weight goes before the loop. A sum over the steps of products,
which is a weight's gradient, goes after it, and the loop only stacks the factors. Either way the
matrix passes through the cache once, and not once for each step.
"""

import functools
import math
from typing import NamedTuple

from jax_kiln.codegen.analysis.loop_state import (
    counting_step,
    invariant_numbers,
    readers_of,
    state_number,
    trips_of,
)
from jax_kiln.codegen.passes.simplify.simplify import simplify
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.builder import Builder, rewrite, rewrite_all
from jax_kiln.hlo.dtypes import F32, F64, S32
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.contraction import Dot, DotNumbers, MatrixSizes
from jax_kiln.hlo.shape import tuple_shape

_FEWEST_TRIPS = 8
_MOST_EXTRA_BYTES = 64 << 20  # For each loop.
_FEWEST_ELEMENTS = 1024
_MOST_INPUT_ROWS, _MOST_SUMMED_ROWS = 8, 32  # With more, a step's own product is as efficient.

_Users = dict[Instruction, list[Instruction]]


class _Input(NamedTuple):
    """What each step takes the next slice of."""

    stack: Instruction
    place: Instruction
    is_backwards: bool


def _sizes(x: Instruction) -> MatrixSizes | None:
    """Of a product with no batch, whose regrouping changes only the rounding."""
    op, types = OPS[x.opcode], {each.dtype for each in (x, *x.operands)}
    is_plain = isinstance(op, Dot) and types in ({F32}, {F64}) and not x["numbers"][2]
    return op.sizes(x) if isinstance(op, Dot) and is_plain else None


def _is_thin(rows: int, *sides: int) -> bool:
    """Whether a matrix with such `sides` is large beside the `rows` that meet it in one step."""
    return rows <= _MOST_SUMMED_ROWS and math.prod(sides) >= max(
        _FEWEST_ELEMENTS, 2 * rows * sum(sides)
    )


def _product(b: Builder, like: Instruction, *sides: tuple[Instruction, list[int]]) -> Instruction:
    """Each side is a factor and its contracted dimensions."""
    factors, contracted = zip(*sides, strict=True)
    numbers = DotNumbers(*map(tuple, contracted))
    return b.make("dot", factors, like.shape, numbers=numbers, precision=like["precision"])


def _sum(b: Builder, terms: list[Instruction]) -> Instruction:
    return functools.reduce(functools.partial(b.apply, "add"), terms)


class _Scan:
    """A counted loop that is being given more state. `b` is for what goes before or after it."""

    def __init__(self, b: Builder, loop: Instruction, trips: int) -> None:
        self.b, self.loop, self.trips, self.room = b, loop, trips, _MOST_EXTRA_BYTES
        self.body, self.state = loop.called[1], list(loop.operands[0].operands)
        self.invariant = invariant_numbers(loop)

    def outside(self, x: Instruction) -> Instruction | None:
        number = state_number(self.body, x)
        return self.state[number] if number in self.invariant else None

    def input_of(self, x: Instruction) -> _Input | None:
        part = x.operands[0] if x.opcode == "reshape" else x
        if part.opcode != "dynamic-slice" or not (stack := self.outside(part.operands[0])):
            return None
        if stack.dims != (self.trips, *x.dims) or part.dims != (1, *x.dims):
            return None
        step = counting_step(self.loop, index := part.operands[1], self.trips)
        return _Input(stack, index, step < 0) if step else None

    def has_room_for(self, nbytes: int) -> bool:
        fits = self.trips * nbytes <= self.room
        self.room -= fits * self.trips * nbytes
        return fits

    def add_state(self, inner: Builder, start: Instruction) -> Instruction:
        """Its value in the body, which hands it on unchanged."""
        self.state.append(start)
        shape = tuple_shape(x.shape for x in self.state)
        for each in (self.body.root, *(callee.parameters[0] for callee in self.loop.called)):
            each.shape = shape
        value = inner.element(self.body.parameters[0], len(self.state) - 1)
        self.body.root.operands.append(value)
        return value

    def results(self) -> list[Instruction]:
        loop = self.loop.clone([self.b.tuple(self.state)])
        loop.shape = self.body.root.shape
        return self.b.unpack(self.b.append(loop))


def _input_product(scan: _Scan, inner: Builder, x: Instruction) -> Instruction | None:
    """For a weight times the step's input, or times a concatenation that has the input in it."""
    if not (sizes := _sizes(x)) or len(x["numbers"][0]) != 1:
        return None
    side = int(bool(scan.outside(x.operands[0])))
    factor, weight, b = x.operands[side], scan.outside(x.operands[1 - side]), scan.b
    (along,), (down,) = x["numbers"][side], x["numbers"][1 - side]
    rows, columns = (sizes.n, sizes.m) if side else (sizes.m, sizes.n)
    is_joined = factor.opcode == "concatenate" and factor["dimension"] == along
    pieces = factor.operands if is_joined else [factor]
    depth = sum(each.dims[along] for each in pieces if scan.input_of(each))
    is_worth_it = rows <= _MOST_INPUT_ROWS and _is_thin(rows, depth, columns)
    if not weight or not is_worth_it or not scan.has_room_for(x.shape.nbytes):
        return None
    terms, start, b.source = [], 0, x.source
    for piece in pieces:
        part = b.slice(weight, down, start, start := start + piece.dims[along])
        if given := scan.input_of(piece):
            whole = _product(b, x, (given.stack, [along + 1]), (part, [down]))
            own = inner.dynamic_slice(scan.add_state(inner, whole), 0, given.place, 1)
            terms.append(inner.reshape(own, whole.dims[1:]))
        else:
            part = scan.add_state(inner, part)
            terms.append(_product(inner, x, (piece, [along]), (part, [down])))
    total, free = _sum(inner, terms), factor.shape.rank - 1
    return inner.transpose(total, [*range(free, x.shape.rank), *range(free)]) if side else total


def _terms_of(total: Instruction, users: _Users) -> list[Instruction]:
    """Of a sum whose partial sums nothing else needs."""
    terms, pending = [], [total]
    while pending:
        x = pending.pop()
        if x.opcode == "add" and len(users[x]) == 1 and x.operands[0] is not x.operands[1]:
            pending += reversed(x.operands)
        else:
            terms.append(x)
    return terms


class _Totals:
    """The sums of products that a loop keeps in its state, and reads for nothing else."""

    def __init__(self, scan: _Scan) -> None:
        self.scan, self.users = scan, scan.body.users()
        self.readers, self.tested = readers_of(scan.body), readers_of(scan.loop.called[0])
        self.numbers = {x: n for n, x in enumerate(scan.body.results)}
        self.moved: list[tuple[int, Instruction, list[Instruction | int]]] = []
        """The total, its term, and each factor's stack or that's place in the state."""
        self._stacks: dict[tuple[Instruction, bool], int] = {}
        self._trip: Instruction | None = None

    def _is_worth_moving(self, term: Instruction) -> bool:
        x = _untransposed(term)
        if not (sizes := _sizes(x)) or len(self.users[x]) > 1 or len(self.users[term]) > 1:
            return False
        stored = sum(each.shape.nbytes for each in x.operands if not self.scan.input_of(each))
        return _is_thin(sizes.k, sizes.m, sizes.n) and self.scan.has_room_for(stored)

    def _stack(self, inner: Builder, x: Instruction, backwards: bool) -> Instruction | int:
        scan, b = self.scan, self.scan.b
        if given := scan.input_of(x):
            return given.stack if given.is_backwards == backwards else b.reverse(given.stack, 0)
        if not self._trip:
            self._trip = scan.add_state(inner, b.full(0, S32))
            scan.body.results[-1] = inner.apply("add", self._trip, 1)
        if (x, backwards) not in self._stacks:
            place = inner.apply("subtract", scan.trips - 1, self._trip) if backwards else self._trip
            old = scan.add_state(inner, b.full(0, x.dtype, (scan.trips, *x.dims)))
            part = inner.reshape(x, (1, *x.dims))
            scan.body.results[-1] = inner.dynamic_update(old, part, 0, place)
            self._stacks[x, backwards] = len(scan.state) - 1
        return self._stacks[x, backwards]

    def without_products(self, inner: Builder, total: Instruction) -> Instruction | None:
        number, body = self.numbers.get(total), self.scan.body
        if total.opcode != "add" or number is None or number in self.tested:
            return None
        terms = _terms_of(total, self.users)
        is_kept = sum(state_number(body, x) == number for x in terms) == 1
        if not is_kept or len(self.readers[number]) > 1 or body.results.count(total) > 1:
            return None
        if not (products := list(filter(self._is_worth_moving, terms))):
            return None
        for term in products:
            factors = _untransposed(term).operands
            backwards = any(x and x.is_backwards for x in map(self.scan.input_of, factors))
            self.moved.append((number, term, [self._stack(inner, x, backwards) for x in factors]))
        return _sum(inner, [x for x in terms if x not in products])

    def add_to(self, results: list[Instruction]) -> None:
        b = self.scan.b
        for number, term, stacks in self.moved:
            x, b.source = _untransposed(term), term.source
            factors = (results[each] if isinstance(each, int) else each for each in stacks)
            dims = ([0, *(dim + 1 for dim in x["numbers"][side])] for side in (0, 1))
            whole = _product(b, x, *zip(factors, dims, strict=True))
            whole = whole if term is x else b.transpose(whole, term["dimensions"])
            results[number] = b.apply("add", results[number], whole)


def _untransposed(x: Instruction) -> Instruction:
    return x.operands[0] if x.opcode == "transpose" else x


def _distribute(b: Builder, loop: Instruction) -> Instruction | None:
    if loop.opcode != "while" or not _FEWEST_TRIPS <= (trips := trips_of(loop) or 0) < S32.highest:
        return None
    scan, count = _Scan(b, loop, trips), len(loop.shape.elements)
    is_hoisted = rewrite(scan.body, functools.partial(_input_product, scan), ["dot"])
    totals = _Totals(scan)
    if not rewrite(scan.body, totals.without_products, ["dot"]) and not is_hoisted:
        return None
    totals.add_to(results := scan.results())
    return b.tuple(results[:count])


def distribute_products(module: Module, target: Target) -> bool:
    is_changed = isinstance(target, VectorTarget) and rewrite_all(module, _distribute, ["while"])
    if is_changed:
        simplify(module)
    return is_changed
