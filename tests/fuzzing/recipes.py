"""Schedules a CPU's nests with random steps. Whatever a step accepts must keep the meaning."""

import collections
import contextlib
import random
from unittest import mock

from jax_kiln.codegen.compiler import build
from jax_kiln.codegen.cost.vectors import tile_side
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.families.cpu import vector_loops
from jax_kiln.codegen.kernel.fission import stages_of
from jax_kiln.codegen.kernel.regions import is_arithmetic
from jax_kiln.codegen.kernel.unrolling import unrolled_size
from jax_kiln.codegen.schedule.recipes import IllegalStep
from jax_kiln.runtime.loading import direct
from jax_kiln.support.options import Options

WIDTHS = 2, 3, 4, 8, 16, 32
taken = collections.Counter()


class RandomSteps:
    """It proposes steps with no regard for whether they are legal."""

    def __init__(self, recipe, rng):
        self.recipe, self.rng = recipe, rng

    def maybe(self, chance, step, *args):
        if self.rng.random() < chance:
            with contextlib.suppress(IllegalStep):
                self.recipe = getattr(self.recipe, step)(*args)
                taken[step] += 1

    def some(self, items):
        return [each for each in items if self.rng.random() < 0.5]

    def shuffled(self, items):
        return tuple(self.rng.sample(items, len(items)))

    def width(self, axis):
        return self.rng.choice([x for x in (*WIDTHS, axis.extent) if x <= min(axis.extent, 32)])

    def rewrite(self):
        nest = self.recipe.nest
        if unrolled_size(nest, kept := self.some(nest.regions.axes)) <= 300:
            self.maybe(0.3, "unroll", kept)
        self.maybe(0.5, "join_stores")
        if sums := self.some(self.recipe.nest.regions.of_fold):
            self.maybe(0.5, "split_sums", sums, self.rng.choice([2, 3, 4]))
        for axis in self.recipe.nest.grid:
            self.maybe(0.2, "split", axis, self.width(axis))

    def in_squares(self):
        across, axis = self.shuffled(grid := self.recipe.nest.grid)[:2]
        side = tile_side(self.recipe.nest.stores[0].values[0].dtype)
        self.maybe(1, "split", across, side)
        for row in [x for x in self.recipe.nest.grid if x not in grid][-1:]:
            outer = self.shuffled([x for x in self.recipe.nest.grid if x not in (axis, row)])
            self.maybe(1, "reorder", (*outer, axis, row))
            self.maybe(1, "vectorise", axis, side)
            self.maybe(1, "transpose", row)

    def tile(self):
        nest = self.recipe.nest
        self.maybe(0.7, "reorder", self.shuffled(nest.grid))
        for axis in self.shuffled(nest.grid):
            self.maybe(0.7, "vectorise", axis, self.width(axis))
        for fold, region in nest.regions.of_fold.items():
            axis = self.rng.choice(nest.regions.axes)
            for each in self.shuffled([axis, *fold.axes])[:1]:
                self.maybe(0.8, "vectorise_fold", fold, each, self.width(each))
            self.maybe(0.5, "reduce_by_lane", fold)
            for value in self.shuffled([x for x in nest.values if x in region.values])[:4]:
                self.maybe(0.5 * is_arithmetic(value), "stage", value, fold.axes[-1])
        if (vector := self.recipe.vector) and (stages := stages_of(nest, vector.axis)):
            self.maybe(0.7, "fission", stages)


def compile_and_run(module, args, seed=0):
    rng = random.Random(str([seed, *(x.shape for x in module.entry.instructions)]))

    def on_one_thread(loops, _):
        steps = RandomSteps(loops.recipe, rng)
        if len(loops.nest.grid) > 1 and rng.random() < 0.2:
            steps.in_squares()
        else:
            steps.rewrite()
        steps.tile()
        return steps.recipe

    def in_tasks(loops, recipe, _):
        steps = RandomSteps(recipe, rng)
        for axis in steps.shuffled(recipe.nest.grid):
            steps.maybe(0.5, "parallelise", axis, rng.choice([1, steps.width(axis), 32]))
        return steps.recipe

    with (
        mock.patch.object(vector_loops, "_recipe", on_one_thread),
        mock.patch.object(vector_loops.Loops, "in_tasks", in_tasks),
    ):
        return direct.run(build(module, cpu_target(), Options(verify=True)).binary, args)
