"""On a CPU, turns a loop over a batch, as `vmap` makes it, into one loop for each piece of it.

Threads then share the pieces, and meet once, not after every kernel. A product may round in
another way for fewer rows, so the pieces do not depend on the number of threads.
"""

import math
from collections.abc import Iterator, Sequence

from jax_kiln.codegen.analysis.batch_dimensions import Batch, batches_of
from jax_kiln.codegen.analysis.loop_state import invariant_numbers, trips_of
from jax_kiln.codegen.analysis.splats import splat_source, splat_value
from jax_kiln.codegen.cost.model import compute_seconds, memory_seconds
from jax_kiln.codegen.families.shared.recurrence.schedule import MOST_STEP_WORK
from jax_kiln.codegen.passes.parallel.share_loops import ASSUMED_TRIPS, MOST_PRIVATE_BYTES
from jax_kiln.codegen.schedule.tasks import MOST_TASKS, SECONDS_PER_TASK
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.builder import Builder, copy_of, remove_dead_code, rewrite
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.contraction import Contraction
from jax_kiln.hlo.ops.movement import Range
from jax_kiln.hlo.shape import Shape, with_size
from jax_kiln.support.integers import ceil_div, round_up

_ENOUGH_PIECES, _FEW_PIECES = 64, 16
_MOST_WASTE, _MOST_WASTE_FOR_FEW = 1.1, 1.35  # Times the work of the whole loop.
_FEWEST_TRIPS, _SMALLEST_BATCH = 4, 3
_SHORTEST_SECONDS = 1e-4
_FEWEST_ROWS = 8  # Of a product. With fewer, its multiply-adds wait for one another.
_ROWS_FOR_A_FACTOR = 1.5  # Fetching a matrix takes as long as multiplying so many rows by it.


def _steps(x: Instruction, runs: int = 1) -> Iterator[tuple[Instruction, int]]:
    """All that control flow runs, and how often."""
    if x.opcode in ("while", "conditional"):
        runs *= (trips_of(x) or ASSUMED_TRIPS) if x.opcode == "while" else 1
        for each in (each for callee in x.called for each in callee.instructions):
            yield each, runs
            yield from _steps(each, runs)


def _is_product(x: Instruction) -> bool:
    return isinstance(OPS[x.opcode], Contraction)


def _is_large_product(x: Instruction, lanes: int, target: VectorTarget) -> bool:
    """Whether the `recurrence` family would refuse it. That does better with small steps."""
    return _is_product(x) and (
        target.is_tiled(x) or OPS[x.opcode].flops(x) > 2 * MOST_STEP_WORK * lanes
    )


class _Costs:
    """Of a loop on one thread, for a piece of its batch. Measured tables have no say in them."""

    def __init__(self, loop: Instruction, batch: Batch, size: int, target: VectorTarget) -> None:
        self.batch, self.size, self.target = batch, size, target
        self.steps = [x for x in _steps(loop) if OPS[x[0].opcode].category is not Category.HOST]
        self.folds = [x for x in self.steps if OPS[x[0].opcode].category is Category.REDUCTION]
        states = [
            (x, *each)
            for x, _ in ((loop, 1), *_steps(loop))
            for each in enumerate(x.shape.leaves())
            if x.opcode == "while"
        ]
        self.own_bytes = sum(shape.nbytes for x, n, shape in states if (x, n) in batch)
        self.shared_bytes = sum(y.nbytes for x, n, y in states if x is loop and (x, n) not in batch)

    def _step_seconds(self, x: Instruction, piece: int) -> float:
        op, size, target = OPS[x.opcode], x.shape.leaves()[0].size, self.target
        fills_vectors = size >= self.size * target.lanes or target.is_tiled(x)
        lanes = piece if fills_vectors else round_up(piece, target.lanes)
        share = lanes / self.size if (x, 0) in self.batch else 1
        if not target.is_tiled(x):
            return share * compute_seconds(target, max(op.work(x) * size, op.flops(x)))
        common = sum(y.shape.size for y in x.operands if (y, 0) not in self.batch)
        if share < 1 and op.flops(x) * piece < 2 * _FEWEST_ROWS * common * self.size:
            return math.inf
        flops = share * op.flops(x) + 2 * _ROWS_FOR_A_FACTOR * common
        return flops / target.matrix_flops_per_second

    def seconds(self, piece: int) -> float:
        work = sum(runs * self._step_seconds(x, piece) for x, runs in self.steps)
        copied = self.own_bytes * piece / self.size if piece < self.size else 0
        copying = memory_seconds(self.target, copied, self.target.cached_bytes)
        return work + copying + 2 * self.target.launch_seconds * self.kernels

    @property
    def kernels(self) -> int:
        return sum(runs for _, runs in self.folds)

    def private_bytes(self, piece: int) -> float:
        """About the most that a task could need to store."""
        arrays = {y for x, _ in self.folds for y in (x, *x.operands) if (y, 0) in self.batch}
        computed = (y.shape.nbytes for y in arrays if y.opcode != "get-tuple-element")
        return (2 * self.own_bytes + sum(computed)) * piece / self.size

    def is_large_for_a_lane(self) -> bool:
        batched = (x for x, _ in self.folds if (x, 0) in self.batch)
        return any(_is_large_product(x, self.size, self.target) for x in batched)


def _piece_size(costs: _Costs) -> int | None:
    """The smallest that wastes little. None if threads had better share each kernel."""
    size, whole = costs.size, costs.seconds(costs.size)
    # Every core reads all that the pieces have in common, in every trip.
    is_cached = costs.shared_bytes <= costs.target.cached_bytes // 2
    if whole < _SHORTEST_SECONDS or not is_cached or not costs.is_large_for_a_lane():
        return None
    # However many threads share a kernel, it takes a task's time, and as long again to fork.
    fewest = min(max(whole / costs.kernels / (2 * SECONDS_PER_TASK), 2), _ENOUGH_PIECES)
    best = None
    for wanted in (2 << n for n in range(MOST_TASKS.bit_length() - 1)):
        piece = round_up(ceil_div(size, wanted), 4 if size > 4 * wanted else 2)
        count = ceil_div(size, piece)
        waste = round_up(count, 2) * costs.seconds(piece) / whole
        is_cheap = waste <= (_MOST_WASTE_FOR_FEW if count <= _FEW_PIECES else _MOST_WASTE)
        if is_cheap and count >= fewest and costs.private_bytes(piece) <= MOST_PRIVATE_BYTES / 2:
            best = piece
            if count >= _ENOUGH_PIECES:
                break
    return best


def _separate_splats(computation: Computation) -> None:
    """Gives each use its own, or one splat would tie together all dimensions of equal size."""
    b = Builder()
    for x in computation.instructions:
        is_splat = [y.opcode == "broadcast" and bool(splat_source(y)) for y in x.operands]
        pairs = zip(x.operands, is_splat, strict=True)
        x.operands = [b.append(y.clone(y.operands)) if copied else y for y, copied in pairs]
        b.append(x)
        for callee in x.called if x.opcode in ("while", "conditional") else ():
            _separate_splats(callee)
    computation.instructions = b.instructions
    remove_dead_code(computation)


def _shrink(batch: Batch, piece: int) -> None:
    for (x, leaf), dim in batch.items():
        leaves = x.shape.leaves()
        leaves[leaf] = leaves[leaf]._replace(dims=with_size(leaves[leaf].dims, dim, piece))
        x.shape = x.shape.with_leaves(leaves)
        if x.opcode == "slice":
            x.attrs["ranges"] = (*x["ranges"][:dim], Range(0, piece), *x["ranges"][dim + 1 :])
        elif x.opcode == "dynamic-slice" or (
            x.opcode == "gather" and dim in x["numbers"].offset_dims
        ):
            x.attrs["sizes"] = with_size(x["sizes"], batch[x.operands[0], 0], piece)


def _in_pieces(
    b: Builder, loop: Instruction, batch: Batch, size: int, piece: int, used: Sequence[int]
) -> Instruction:
    """The last piece steps back to overlap the one before, but has its own place for results."""
    given, count = loop.operands[0].operands, ceil_div(size, piece)
    dims = [batch.get((loop, n)) for n in range(len(given))]
    _shrink(batch, piece)

    def blank(shape: Shape, dim: int | None) -> Instruction:
        all_dims = (
            (count, *shape.dims) if dim is None else with_size(shape.dims, dim, count * piece)
        )
        return b.zeros(Shape(shape.dtype, all_dims))

    def step(b: Builder, number: Instruction, *state: Instruction) -> list[Instruction]:
        first, start = b.apply("multiply", number, piece), []
        for old, x, dim, shape in zip(given, state, dims, loop.shape.elements, strict=False):
            if (source := splat_source(old)) and splat_value(old) is not None:
                start.append(b.broadcast(b.append(source.clone([])), shape.dims, ()))
            else:
                start.append(x if dim is None else b.dynamic_slice(x, dim, first, piece))
        ends, results = b.unpack(b.append(loop.clone([b.tuple(start)]))), []
        for n, whole in zip(used, state[len(given) :], strict=True):
            if (dim := dims[n]) is None:
                part = b.reshape(ends[n], (1, *ends[n].dims))
                results.append(b.dynamic_update(whole, part, 0, number))
            else:
                results.append(b.dynamic_update(whole, ends[n], dim, first))
        return [*state[: len(given)], *results]

    def joined(x: Instruction, dim: int | None) -> Instruction:
        if dim is None:
            return b.reshape(b.slice(x, 0, 0, 1), x.dims[1:])
        last, overlap = (count - 1) * piece, count * piece - size
        parts = [b.slice(x, dim, 0, last), b.slice(x, dim, last + overlap, count * piece)]
        return b.concatenate(parts, dim) if overlap else x

    blanks = [blank(loop.shape.elements[n], dims[n]) for n in used]
    results = dict(zip(used, b.repeat(count, [*given, *blanks], step)[len(given) :], strict=True))
    return b.tuple(
        [joined(results[n], dims[n]) if n in results else x for n, x in enumerate(given)]
    )


def _split_loop(
    b: Builder, x: Instruction, users: Sequence[Instruction], target: VectorTarget
) -> Instruction | None:
    if trips_of(x) in range(_FEWEST_TRIPS):
        return None
    if not any(_is_large_product(y, _SMALLEST_BATCH, target) for y, _ in _steps(x)):
        return None
    if any(y.opcode != "get-tuple-element" for y in users) or not users:
        return None
    loop = x.clone(x.operands)
    loop.called = tuple(map(copy_of, x.called))
    for callee in loop.called:
        _separate_splats(callee)
    changing = set(range(len(x.shape.elements))) - invariant_numbers(x)
    # A loop that only fills arrays has its trips shared as it is.
    carried = [n for n in changing if x.called[1].results[n].opcode != "dynamic-update-slice"]
    sized = []
    for batch in batches_of(loop):
        sizes = [x.shape.elements[n].dims[batch[loop, n]] for n in carried if (loop, n) in batch]
        sized += [(sizes[0], batch)] if sizes and sizes[0] >= _SMALLEST_BATCH else []
    for size, batch in sorted(sized, key=lambda each: -each[0]):
        if piece := _piece_size(_Costs(loop, batch, size, target)):
            used = sorted(changing & {y["index"] for y in users})
            return _in_pieces(b, loop, batch, size, piece, used)
    return None


def _split(computation: Computation, target: VectorTarget) -> bool:
    """Only the outermost loop that can be is split."""
    kept = [x for x in computation.instructions if x.opcode in ("while", "conditional")]
    users = computation.users() if kept else {}

    def split(b: Builder, x: Instruction) -> Instruction | None:
        if x.opcode == "get-tuple-element" and x.operands[0].opcode == "tuple":
            return b.element(x.operands[0], x["index"])
        if x.opcode == "while" and (result := _split_loop(b, x, users[x], target)):
            kept.remove(x)
            return result
        return None

    is_changed = rewrite(computation, split, ["while"])
    return any([is_changed, *(_split(callee, target) for x in kept for callee in x.called)])


def split_batched_loops(module: Module, target: Target) -> bool:
    return isinstance(target, VectorTarget) and _split(module.entry, target)
