"""A sort of one row for each block of a GPU: radix sort in shared memory, by digits of four bits.

A thread has eight neighbouring keys, and counts their digits in the 16 nibbles of one integer. A
scan over all threads' counts then gives each key its place. Counts go two to a word.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import Argsort, Load, Scan, ToIndex, only, reachable, stride
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.schedule.thread_blocks import BlockWriter, spread
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.dtypes import S32, U32, U64
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import power_of_two_above
from jax_kiln.support.records import record

_KEYS = 8  # For each thread. It is also how many words its 16 counts take.
_BANKS = 32
_SHORTEST = 32 * _KEYS


class BlockSort(NamedTuple):
    nest: Nest
    fold: Argsort


@record
class CountingSchedule:
    threads: int


def match(nest: Nest, target: Target) -> BlockSort | None:
    folds = only(Argsort, nest.values) if isinstance(target, TileTarget) else []
    is_long = len(folds) == 1 and power_of_two_above(folds[0].axes[0].extent) >= _SHORTEST
    return BlockSort(nest, folds[0]) if is_long else None


def schedules(sort: BlockSort) -> Iterator[CountingSchedule]:
    yield CountingSchedule(power_of_two_above(sort.fold.axes[0].extent) // _KEYS)


class _Task(BlockWriter):
    def __init__(self, position: Value, threads: int, p: ProgramBuilder) -> None:
        super().__init__(p)
        self.b, self.position, self.size = builder_of(position), position, threads * _KEYS
        self.thread, padded = self.b.new_axis(threads), self.size + self.size // _BANKS
        self.words, self.counts = p.shared(U32, padded), p.shared(U32, padded)
        self.own = [self.thread * _KEYS + n for n in range(_KEYS)]

    def get(self, buffer: int, index: Value) -> Value:
        return self.b.load(buffer, U32, spread(index, _BANKS))

    def put(
        self, buffer: int, places: Sequence[Value], words: Sequence[Value], axis: Value
    ) -> None:
        """It waits until all threads have."""
        pairs = zip(places, words, strict=True)
        self.store((Store(buffer, spread(at, _BANKS), (x,)) for at, x in pairs), axis)
        self.wait()

    def _add_up(self, nibbles: Value) -> None:
        """Leaves, for each thread and digit, how many keys go before that thread's with it.

        The upper halves, which are for the digits from 8 on, lack the count of all lower digits.
        """
        t, threads = self.thread, self.thread.extent
        low, high = nibbles.to(U32), (nibbles >> 32).to(U32)
        words = [(low >> 4 * n & 15) | (high >> 4 * n & 15) << 16 for n in range(_KEYS)]
        self.put(self.counts, [t + n * threads for n in range(_KEYS)], words, t)
        running = self.keep([*itertools.accumulate(self.get(self.counts, n) for n in self.own)], t)
        scan = self.b.fold(Scan, (running[-1], low.like(0)), (t,), self.b.binary("add", U32))
        (before,) = self.keep([self.b.result(scan, 0, U32) - running[-1]], t)
        self.wait()
        self.put(self.counts, self.own, [before + x for x in running], t)

    def places(self, digits: Sequence[Value]) -> list[Value]:
        """Where a stable sort by these digits puts each of a thread's keys."""
        b, t, nibbles, later = self.b, self.thread, self.b.constant(0, U64), []
        for digit in reversed(digits):
            shift = (digit * 4).to(U64)
            nibbles += nibbles.like(1) << shift
            later.append((nibbles >> shift).to(U32) & 15)
        *later, nibbles = self.keep([*reversed(later), nibbles], t)
        self._add_up(nibbles)
        lower, places = self.get(self.counts, b.index(self.size - 1)) << 16, []
        for digit, count in zip(digits, later, strict=True):
            word = self.get(self.counts, b.to_index(digit & 7, 0, 7) * t.extent + t) + lower
            places.append((word >> (digit & 8) * 2 & 0xFFFF) - count)
        return [b.to_index(x, 0, self.size - 1) for x in self.keep(places, t)]

    def move(self, words: Sequence[Value], places: Sequence[Value]) -> None:
        """Sends each of these registers to its place, and fills them with the thread's new ones."""
        self.put(self.words, places, words, self.thread)
        new = zip(only(Load, words), self.own, strict=True)
        self.store(
            (Store(x.buffer, x.offset, (self.get(self.words, n),)) for x, n in new), self.thread
        )
        self.wait()

    def order(self, key: Value) -> Value:
        """For each position, the one that its element comes from."""
        b, t, bits = self.b, self.thread, (self.size - 1).bit_length()
        self.put(self.words, [self.position], [key.to(U32)], self.position)
        last = b.constant(key.dtype.highest, U32)
        keys = [
            b.within(n, self.position.extent).where(self.get(self.words, n), last) for n in self.own
        ]
        sources = [n.to(U32) for n in self.own]
        if key.dtype.bits + bits <= 32:  # One word has room for both.
            lists, skipped = [[x << bits | n for x, n in zip(keys, sources, strict=True)]], bits
        else:
            lists, skipped = [keys, sources], 0
        lists, turn = [self.keep(each, t) for each in lists], b.new_axis(key.dtype.bits // 4)
        with self.p.loops((turn,)):
            places = self.places([x >> (turn * 4 + skipped).to(U32) & 15 for x in lists[0]])
            for each in lists:
                self.move(each, places)
        source = self.get(self.words, self.position) & self.size - 1
        return self.keep([source.to(S32)], self.position)[0]

    def gather(self, load: Load, source: Value, result: Value) -> Value:
        """A load from the row in sorted order, by way of one in the row's own order."""
        (in_order,) = substitute([load], {source: self.position})
        self.wait()
        self.put(self.words, [self.position], [in_order.view(U32)], self.position)
        at = self.b.to_index(result, 0, self.position.high)
        return self.keep([self.get(self.words, at).view(load.dtype)], self.position)[0]


def _gathers(sort: BlockSort) -> Iterator[tuple[Load, Value]]:
    """Loads of words that depend on the position only through its source, each with that index."""
    (position,), b = sort.fold.axes, builder_of(sort.fold)
    source = b.clamped_index(b.result(sort.fold, 0, S32), 0, position.high)
    for x in only(Load, sort.nest.values):
        if x.dtype.bits == 32 and isinstance(source, ToIndex) and source in reachable([x.offset]):
            (moved,) = substitute([x], {source: b.index(0)})
            (direct,) = substitute([x.offset], {source: position})
            if not moved.free & position.free and stride(direct, position) == 1:
                yield x, source


def build(sort: BlockSort, schedule: CountingSchedule, p: ProgramBuilder) -> None:
    (nest, fold), (position,) = sort, sort.fold.axes
    t, p.program.warps = _Task(position, schedule.threads, p), schedule.threads // 32
    with p.parallel(tuple(axis for axis in nest.grid if axis is not position)):
        order = t.order(fold.args[0])
        known = {t.b.result(fold, 0, S32): order}
        known |= {x: t.gather(x, source, order) for x, source in _gathers(sort)}
        t.store(substitute_nest(nest, known).stores, position)
