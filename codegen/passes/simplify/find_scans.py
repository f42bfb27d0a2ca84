"""Turns the tree that `lax.associative_scan` unrolls back into a scan, for a GPU.

The tree passes through memory at each of its levels. Its first level suggests the arrays and the
function. The whole tree is then built again from those, and must turn out to be the program's own
instructions. Only the order within the scan changes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.analysis.splats import splat_source
from jax_kiln.codegen.expansions.scans import chunk_of, scan
from jax_kiln.codegen.fusion.score_kernels import predecessors
from jax_kiln.codegen.passes.simplify.simplify import Simplifier
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.builder import Builder, rewrite
from jax_kiln.hlo.dtypes import PRED
from jax_kiln.hlo.ir import Computation, Instruction, Module, post_order
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.movement import Padding, Range
from jax_kiln.hlo.shape import Shape

_SHORTEST = 16  # A shorter tree fuses into a kernel or two as it is.

Arrays = Sequence[Instruction]


class _Half(NamedTuple):
    """The first or second of each pair of neighbours."""

    source: Instruction
    dim: int
    side: int


class _Scan(NamedTuple):
    inputs: Arrays
    dim: int
    function: Computation


def _half(x: Instruction) -> _Half | None:
    if x.opcode != "slice":
        return None
    (source,), ranges = x.operands, x["ranges"]
    cut = [dim for dim, size in enumerate(source.dims) if ranges[dim] != Range(0, size)]
    if len(cut) != 1 or (size := source.dims[cut[0]]) < _SHORTEST // 2:
        return None
    sides = Range(0, size - 1, 2), Range(1, size, 2)
    return _Half(source, cut[0], sides.index(ranges[cut[0]])) if ranges[cut[0]] in sides else None


def _steps(results: Arrays) -> list[Instruction]:
    return post_order(results, lambda x: x.operands if _is_elementwise(x) else ())


def _is_elementwise(x: Instruction) -> bool:
    return OPS[x.opcode].category is Category.ELEMENTWISE


def _constant_of(x: Instruction) -> Instruction | None:
    scalar = splat_source(x)
    return scalar if scalar and scalar.opcode == "constant" and not scalar.dims else None


def _function(inputs: Arrays, results: Arrays, halves: dict[Instruction, _Half]) -> Computation:
    b, scalars = Builder(results[0].source), dict[Instruction, Instruction]()
    parameters = [{x: b.parameter(Shape(x.dtype)) for x in inputs} for _ in "lr"]
    for x in _steps(results):
        if x in halves:
            scalars[x] = parameters[halves[x].side][halves[x].source]
        elif constant := _constant_of(x):
            scalars[x] = b.append(constant.clone([]))
        else:
            operands = [scalars[each] for each in x.operands]
            scalars[x] = b.make(x.opcode, operands, Shape(x.dtype), **x.attrs)
    return b.finish("combine", b.tuple([scalars[x] for x in results]))


def _candidates(computation: Computation) -> Iterator[_Scan]:
    """Arrays whose halves make as many others, which are halved in their turn."""
    halves = {x: half for x in computation.instructions if (half := _half(x))}
    halved = {(half.source, half.dim): None for half in halves.values()}
    levels: list[tuple[int, set[Instruction], set[Instruction]]] = []
    for result, dim in halved:
        leaves = [x for x in _steps([result]) if not _is_elementwise(x) and not _constant_of(x)]
        if leaves and all(x in halves and halves[x].dim == dim for x in leaves):
            inputs, results = {halves[x].source for x in leaves}, {result}
            for other in [each for each in levels if each[0] == dim and each[1] & inputs]:
                levels.remove(other)
                inputs, results = inputs | other[1], results | other[2]
            levels.append((dim, inputs, results))
    for dim, inputs, results in levels:
        old, new = ([x for x, at in halved if at == dim and x in y] for y in (inputs, results))
        is_alike = [x.dtype for x in old] == [x.dtype for x in new]
        if is_alike and len({x.dims for x in old}) == 1 and old[0].dims[dim] >= _SHORTEST:
            yield _Scan(old, dim, _function(old, new, halves))


def _tree(b: Builder, inputs: Arrays, dim: int, function: Computation) -> Arrays:
    """As JAX writes it."""
    if (size := inputs[0].dims[dim]) < 2:
        return inputs

    def sliced(arrays: Arrays, start: int, limit: int, stride: int = 1) -> list[Instruction]:
        return [b.slice(x, dim, start, limit, stride) for x in arrays]

    def spaced(x: Instruction, low: int) -> Instruction:
        padding = [Padding()] * x.shape.rank
        padding[dim] = Padding(low, size - low - (2 * x.dims[dim] - 1), 1)
        return b.make("pad", [x, b.full(0, x.dtype)], padding=tuple(padding))

    pairs = b.map(function, sliced(inputs, 0, size - 1, 2) + sliced(inputs, 1, size, 2))
    odd, even = _tree(b, pairs, dim, function), sliced(inputs, 0, 1)
    if size > 2:
        later = b.map(function, sliced(odd, 0, (size - 1) // 2) + sliced(inputs, 2, size, 2))
        even = [b.concatenate(each, dim) for each in zip(even, later, strict=True)]
    return [
        b.apply("or" if x.dtype is PRED else "add", spaced(x, 0), spaced(y, 1))
        for x, y in zip(even, odd, strict=True)
    ]


def _plus_zero(b: Builder, x: Instruction) -> Instruction:
    """The tree interleaves by adding zeros, so it never gives -0.0."""
    return b.apply("add", x, 0) if x.dtype.part.is_float else x


def _with_identity(b: Builder, function: Computation) -> Computation:
    """Each side starts with a flag. One whose flag is false stands for no elements at all."""
    count = len(function.results)

    def step(b: Builder, *args: Instruction) -> Instruction:
        (has_left, *left), (has_right, *right) = args[: count + 1], args[count + 1 :]
        choices = zip(b.map(function, left + right), left, right, strict=True)
        totals = [b.select(has_left, b.select(has_right, z, x), y) for z, x, y in choices]
        return b.tuple([b.apply("or", has_left, has_right), *(_plus_zero(b, x) for x in totals)])

    return b.function("combine", [Shape(PRED), *function.root.shape.leaves()] * 2, step)


def _totals(b: Builder, found: _Scan, wanted: list[int], target: Target) -> Arrays:
    dims, dim, step = found.inputs[0].dims, found.dim, _with_identity(b, found.function)
    inputs = [b.full(True, PRED, dims), *(_plus_zero(b, x) for x in found.inputs)]
    inits, kept = [b.full(0, x.dtype) for x in inputs], tuple(n + 1 for n in wanted)
    if chunk_of(target, dims, dim) >= dims[dim]:
        return b.unpack(
            b.make("cumulative", inputs + inits, called=[step], dimension=dim, kept=kept)
        )
    return [x for n, x in enumerate(scan(b, target, step, inputs, inits, dim)) if n in kept]


def _replace(
    computation: Computation, found: _Scan, results: dict[Instruction, int], target: Target
) -> bool:
    totals: dict[Instruction, Instruction] = {}

    def replace(b: Builder, x: Instruction) -> Instruction | None:
        if x in results and not totals:
            made = _totals(b, found, list(results.values()), target)
            totals.update(zip(results, made, strict=True))
        return totals.get(x)

    # A result that needs only some of the inputs could be listed before the others.
    inputs_first = [*found.inputs, *computation.instructions]
    before = predecessors(computation)
    computation.instructions = post_order(inputs_first, lambda x: (*x.operands, *before[x]))
    return rewrite(computation, replace)


def _replace_first(computation: Computation, target: Target) -> bool:
    for found in _candidates(computation):
        b = Simplifier()
        own = {x for x in computation.instructions if b.append(x) is x}
        results = {x: n for n, x in enumerate(_tree(b, *found)) if x in own}
        if results and results.keys().isdisjoint(post_order(found.inputs, lambda x: x.operands)):
            return _replace(computation, found, results, target)
    return False


def find_scans(module: Module, target: Target) -> bool:
    is_changed = False
    for computation in module.host_computations() if isinstance(target, TileTarget) else ():
        while _replace_first(computation, target):
            is_changed = True
    return is_changed
