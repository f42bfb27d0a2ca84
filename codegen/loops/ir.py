"""Loop programs: statements that say in which order, and in which pieces, a kernel does its work.

The values in a statement are those of the kernel graph. They are computed afresh each time that the
statement runs, so a load sees what earlier statements have stored. State that a loop carries lives
in local buffers, which a back end keeps in registers where it can.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from jax_kiln.codegen.kernel.ir import Buffer, Nest
from jax_kiln.codegen.kernel.values import Combiner, Load, Reduce, reachable
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import power_of_two_above
from jax_kiln.support.records import record

SMALLEST_TENSOR = 16  # Tensor cores take no smaller tile.
MOST_SHARED_BYTES = 48 << 10  # Of one program's locals. It is the limit of a static declaration.
PAIRS, QUADS, SIGNED_QUADS, BF16_PAIRS = "pairs", "quads", "signed_quads", "bf16_pairs"
STEPS_IN_A_LANE = {QUADS: 4, SIGNED_QUADS: 4, PAIRS: 2, BF16_PAIRS: 2}
BIAS = 0x80808080 - (1 << 32)  # 128 in each byte of an s32.


def tensor_size(extent: int) -> int:
    """The size of the block in which a GPU holds the whole of a `Matmul`'s axis."""
    return max(power_of_two_above(extent), SMALLEST_TENSOR)


class Block(NamedTuple):
    """`size` steps of an axis done at once: a vector's lanes, or a `dimension` of a GPU's tile."""

    axis: Value
    size: int
    dimension: int = 0


class ParallelSplit(NamedTuple):
    """An axis split across tasks, in `parts` of `span` steps. The last has all that is left."""

    axis: Value
    parts: int
    span: int


@record
class Tiling:
    """How a nest's points are grouped. It changes nothing but the order within a reduction."""

    order: Index = ()
    """The grid's loops, outermost first."""
    blocks: tuple[Block, ...] = ()
    shares: tuple[ParallelSplit, ...] = ()
    """Each combination of their parts is a task. Tasks may run at the same time."""
    fold_blocks: tuple[tuple[Reduce, Block], ...] = ()
    """For a reduction, a block of one of its own axes."""
    staged: tuple[tuple[Value, Value], ...] = ()
    """A value that the first pass over a row keeps for later passes, and that row's axis."""
    transposed: tuple[tuple[Value, Value], ...] = ()
    """A load that passes through a transposed square, and the axis that picks the square's row."""
    by_lane: tuple[Value, ...] = ()
    """Reductions that take the block's rows in turn, each with the reduction's own block."""
    fissions: tuple[tuple[Value, ...], ...] = ()
    """For each loop that runs over a strip of the last axis before the stores do: what it keeps."""


@record
class Compute:
    """Does a nest's stores."""

    nest: Nest
    tiling: Tiling = Tiling()


@record
class Matmul:
    """Stores the sum over `k` of `a * b` at `result`'s place, or `adds` it to what is there."""

    result: Load
    a: Value
    b: Value
    m: Index
    n: Value
    k: Index
    adds: Value
    skipped: Value
    """How many of the first steps of `k` are left out."""
    precision: str
    """With `PAIRS`, each s32 factor holds two s16, and the products of both halves are added.
    With `BF16_PAIRS` the halves are bf16, and the result is f32.
    With `SIGNED_QUADS` each holds four s8. With `QUADS`, those in `a` have had 128 added to make
    them unsigned."""
    rows: int = 0
    vectors: int = 0
    """For a CPU, the size of the tile that it holds in registers."""
    ahead: Value | None = None
    """A load of the matrix that `b` was copied from, whose next columns are worth prefetching."""


@record
class Sort:
    """Fills the local buffer `order` with the stable argsort of the local buffers `keys`.

    If it is the one key itself, that is sorted in place.
    """

    order: int
    keys: tuple[int, ...]
    less: Combiner | None


@record
class Transform:
    """Replaces the local buffer `data`, which is [length, 2 parts, `rows`], by its forward FFT."""

    data: int
    spare: int
    """A local buffer that is at least as large. What it held is lost."""
    roots: int
    """The buffer of complex roots of unity, one for each position."""
    rows: int


@record
class Barrier:
    """All of a task's threads finish their loads and stores before any of them goes on."""


@record
class Parallel:
    """Each point of `axes` is a task. It can only be a program's one outermost statement."""

    axes: Index
    body: "list[Statement]"


@record
class For:
    """Runs `body` for each step of `axis` in turn, or for those from `start` up to `stop`."""

    axis: Value
    body: "list[Statement]"
    start: Value | None = None
    stop: Value | None = None
    polls: bool = False
    """Whether the kernel returns after any step at which its program has been cancelled."""
    is_brief: bool = False
    """Whether its steps are too few to be worth the registers of loading ahead or hoisting."""


@record
class While:
    """Runs `test`, and then `body` if `condition` holds, until it does not."""

    test: "list[Statement]"
    condition: Value
    body: "list[Statement]"
    polls: bool = False


@record
class If:
    condition: Value
    body: "list[Statement]"
    otherwise: "list[Statement]"


Statement: TypeAlias = Compute | Matmul | Sort | Transform | Barrier | Parallel | For | While | If


@dataclasses.dataclass
class LoopProgram:
    buffers: list[Buffer]
    """The kernel's operands and results, numbered from 0."""
    locals: list[Buffer] = dataclasses.field(default_factory=list)
    """Each task has its own. They are numbered down from -1."""
    shared: set[int] = dataclasses.field(default_factory=set)
    """The locals that a GPU keeps in shared memory, where any thread can reach any element. A
    `Barrier` must stand between a store and another thread's access. The rest are in registers."""
    body: list[Statement] = dataclasses.field(default_factory=list)
    warps: int = 0
    stages: int = 0
    """For a GPU: the size of a block of threads, and how many steps of a loop are loaded ahead."""
    maps_tensors: bool = False
    """Whether factors that are windows on a matrix are loaded by the tensor memory accelerator."""
    persistent_blocks: int = 0
    """Unless 0, only so many blocks are launched, and each goes through its share of the tasks."""

    def buffer(self, number: int) -> Buffer:
        return self.buffers[number] if number >= 0 else self.locals[~number]

    @property
    def polls(self) -> bool:
        return any(isinstance(each, (For, While)) and each.polls for each in walk(self.body))

    def values(self) -> list[Value]:
        """All that its statements compute."""
        return reachable(value for each in walk(self.body) for value in values_of(each))


def bodies_of(statement: Statement) -> list[list[Statement]]:
    match statement:
        case Parallel(body=body) | For(body=body):
            return [body]
        case While(test=test, body=body):
            return [test, body]
        case If(body=body, otherwise=otherwise):
            return [body, otherwise]
    return []


def nests_of(body: Iterable[Statement]) -> list[Nest]:
    return [each.nest for each in walk(list(body)) if isinstance(each, Compute)]


def values_of(statement: Statement) -> list[Value]:
    """What it computes itself, and not in a body."""
    match statement:
        case Compute(nest=nest):
            return nest.roots
        case Matmul(result=result, a=a, b=b, adds=adds, skipped=skipped):
            return [result, a, b, adds, skipped]
        case For(start=start, stop=stop):
            return [bound for bound in (start, stop) if bound]
        case While(condition=condition) | If(condition=condition):
            return [condition]
    return []


def with_bodies(statement: Statement, bodies: Sequence[list[Statement]]) -> Statement:
    match statement:
        case Parallel() | For():
            return dataclasses.replace(statement, body=bodies[0])
        case While():
            return dataclasses.replace(statement, test=bodies[0], body=bodies[1])
        case If():
            return dataclasses.replace(statement, body=bodies[0], otherwise=bodies[1])
    return statement


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    """Each statement, and then those inside it."""
    for statement in body:
        yield statement
        for inner in bodies_of(statement):
            yield from walk(inner)
