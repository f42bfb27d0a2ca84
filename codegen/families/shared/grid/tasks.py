"""Lets another family write a nest inside a task."""

import contextlib
from collections.abc import Iterator

from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.hlo.scalar import Index


class TaskBuilder(ProgramBuilder):
    """What would have been tasks take turns."""

    def __init__(self, outer: ProgramBuilder) -> None:
        super().__init__(outer.program.buffers)
        self.program, self.choices = outer.program, outer.choices

    @contextlib.contextmanager
    def parallel(self, axes: Index) -> Iterator[None]:
        with self.loops(axes):
            yield
