"""The analysis is held against a search through every pair of iterations."""

import collections
import itertools
import random

from jax_kiln.codegen.kernel.builder import ValueBuilder
from jax_kiln.codegen.kernel.substitution import substitute
from jax_kiln.codegen.schedule.dependences import Access, separating_axes, separating_axes_of_block


def truly_separating(blocks, axes, inner):
    """Each block has an access for each dimension, and may also move with the `inner` axis."""
    touching, b = collections.defaultdict(set), inner.builder
    for *point, step in itertools.product(*(range(x.extent) for x in (*axes, inner))):
        at = dict(zip((*axes, inner), map(b.index, (*point, step)), strict=True))
        for block in blocks:
            starts = substitute([each.start for each in block], at)
            spans = (range(x.low, x.low + y.length) for x, y in zip(starts, block, strict=True))
            for element in itertools.product(*spans):
                touching[element].add(tuple(point))
    return {
        axis
        for n, axis in enumerate(axes)
        if all(len({point[n] for point in points}) == 1 for points in touching.values())
    }


def random_index(rng, axes):
    index = sum(axis * rng.choice([0, 1, 1, 2, 3, 4, 8, 12, 16, 48, -1, -4]) for axis in axes)
    index = index - min(index.low, 0) + rng.randrange(3)
    return rng.choice([index, index, index, index // 2, index % 5, index.builder.cap(index, 9)])


def random_loops(rng):
    b = ValueBuilder()
    return tuple(b.new_axis(rng.randint(2, 4)) for _ in range(2)), b.new_axis(rng.randint(2, 3))


def test_what_it_proves_is_true():
    proved = 0
    for rng in map(random.Random, range(1500)):
        axes, inner = random_loops(rng)
        first = random_index(rng, (*axes, inner))
        starts = [first, rng.choice([first, first + 1, first + inner, random_index(rng, axes)])]
        accesses = [Access(start, rng.choice([1, 1, 1, 2])) for start in starts]
        found = separating_axes(accesses, axes)
        assert found <= truly_separating([[each] for each in accesses], axes, inner), accesses
        proved += len(found)
    assert proved > 100


def test_what_it_finds_by_trying_is_true():
    proved = 0
    for rng in map(random.Random, range(300)):
        axes, inner = random_loops(rng)
        block = [
            Access(random_index(rng, axes) * rng.choice([1, 2]), rng.randint(1, 2)) for _ in "ij"
        ]
        found = separating_axes_of_block(block, axes)
        assert found <= truly_separating([block], axes, inner), block
        proved += len(found)
    assert proved > 100


def test_rows_and_columns_are_each_their_own():
    b = ValueBuilder()
    row, column = b.new_axis(5), b.new_axis(7)
    for axis in (row, column):
        assert separating_axes([Access(row * 7 + column)], (axis,)) == {axis}
    assert not separating_axes([Access(row * 7 + column), Access(row * 7 + column + 7)], (row,))
