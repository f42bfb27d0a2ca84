"""A kernel's tasks are work that can run at once: none needs another, and each has its share."""

import dataclasses
import itertools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.kernel.substitution import builder_of, replace_axes
from jax_kiln.codegen.kernel.values import varying
from jax_kiln.codegen.loops.counting import task_count
from jax_kiln.codegen.loops.interpreter import _Interpreter, _points
from jax_kiln.codegen.loops.ir import Compute, Parallel
from jax_kiln.codegen.schedule.tasks import tasks_for
from tests.fuzzing import interpreted
from tests.helpers import module_of, reference

# Its memory is slow, so that arrays which the interpreter gets through are worth many tasks.
TARGET = dataclasses.replace(
    cpu_target("avx2"), threads=8, fork_seconds=0, bandwidths=((math.inf, 2e7),)
)


class Watched(np.ndarray):
    def __setitem__(self, offsets, values):
        self.written.update(offsets.tolist())
        super().__setitem__(offsets, values)


class Task(_Interpreter):
    """It runs on copies of the buffers, and notes what it reads and writes."""

    def __init__(self, program, buffers, body, point):
        super().__init__(program, [x.copy().view(Watched) for x in buffers])
        self.read, self.loads = [set() for _ in buffers], 0
        for n in range(len(buffers)):
            self.memory[n].written = set()
        with np.errstate(all="ignore"):
            self.run(body, point)

    def _load(self, load, offset, mask=True):
        offsets = np.extract(*np.broadcast_arrays(mask, offset))
        self.loads += offsets.size
        if load.buffer >= 0:
            self.read[load.buffer].update(offsets.tolist())
        return super()._load(load, offset, mask)


def share_of(nest, shares, parts):
    for (axis, count, span), part in zip(shares, parts, strict=True):
        own = builder_of(axis).new_axis(span if part < count - 1 else axis.extent - part * span)
        nest = replace_axes(nest, {axis: (own + part * span, varying([own]))})
    return [Compute(nest)]


def tasks_of(program, buffers):
    match program.body:
        case [Parallel(axes=axes, body=body)]:
            return [Task(program, buffers, body, point) for point in _points(axes)]
        case [Compute(nest=nest, tiling=tiling)]:
            every = itertools.product(*(range(share.parts) for share in tiling.shares))
            return [Task(program, buffers, share_of(nest, tiling.shares, x), {}) for x in every]
    return [Task(program, buffers, program.body, {})]


def run_apart(program, buffers):
    """Each task sees only the buffers as they were. Returns how many times faster they could be."""
    tasks = tasks_of(program, buffers)
    assert len(tasks) == task_count(program)
    for n, buffer in enumerate(buffers):
        for task in tasks:
            offsets = list(task.memory[n].written)
            buffer[offsets] = task.memory[n][offsets]
        for task in tasks:
            written = task.memory[n].written
            assert not any(written & other.read[n] for other in tasks if other is not task)
            np.testing.assert_array_equal(buffer[list(written)], task.memory[n][list(written)])
    loads = [task.loads for task in tasks]
    return sum(loads) / max(loads) if any(loads) else len(tasks)


def kernel_gradient(x, at):
    images, kernel = x.reshape(8, 4, 16, 24), jnp.ones((8, 4, 3, 3))
    return jax.grad(lambda k: (lax.conv(images, k, (1, 1), "SAME") * images[:, :1]).sum())(kernel)


CASES = {
    "rows": lambda x, at: x - x.max(1, keepdims=True),
    "a transpose": lambda x, at: x[1:].T,
    "a product": lambda x, at: x[:100] @ x[:70].T,
    "a deep product": lambda x, at: jnp.tile(x, (16, 1)).T @ jnp.tile(x, (16, 1)),
    "a kernel's gradient": kernel_gradient,
    "a scatter of rows": lambda x, at: x.at[at].add(x[at[::-1]]),
    "a scatter of numbers": lambda x, at: x.ravel().at[at * 47].set(at.astype(x.dtype)),
    "a sort": lambda x, at: jnp.sort(x[:40].ravel()),
}


@pytest.mark.parametrize("case", CASES)
def test_tasks_can_run_at_once(case):
    rng, gains = np.random.default_rng(0), []
    args = [rng.integers(-9, 9, (256, 48)).astype("f4"), rng.integers(0, 256, 600, np.int32)]
    modules = [module_of(CASES[case], *args, keep_unused=True) for _ in range(2)]

    def interpret(program, buffers):
        gains.append((run_apart(program, buffers), task_count(program)))

    with (
        mock.patch.object(interpreted, "interpret", interpret),
        mock.patch.object(interpreted, "through_text", lambda program: program),
    ):
        got = interpreted.run_interpreted(modules[0], args, TARGET)
    np.testing.assert_array_equal(got, reference(modules[1], args))
    assert all(gain >= tasks / 2 for gain, tasks in gains), gains
    assert max(tasks for _, tasks in gains) >= TARGET.threads


def test_a_short_kernel_forks_fewer_threads():
    target = dataclasses.replace(cpu_target("avx2"), threads=64)
    counts = [tasks_for(us * 1e-6, target) for us in (2, 5, 12, 100)]
    assert counts == [1, 8, 16, 64]
    assert target.team_seconds(1) < target.team_seconds(2) < target.team_seconds(64)
