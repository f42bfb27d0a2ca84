"""Writing a loop program, statement by statement."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from jax_kiln.codegen.kernel.ir import Buffer
from jax_kiln.codegen.kernel.values import varying
from jax_kiln.codegen.loops.ir import For, If, LoopProgram, Parallel, Statement
from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.scalar import Index, Value

Schedule = TypeVar("Schedule")


class Choices:
    """Takes the schedule of one rank wherever several are offered, and notes which it took."""

    def __init__(self, rank: int = 0) -> None:
        self.rank, self.taken = rank, list[object]()
        self.was_offered = False
        """Whether any choice had a schedule of that rank. The others got their best."""

    def take(self, schedules: Iterator[Schedule]) -> Schedule:
        offered = list(itertools.islice(schedules, self.rank + 1))
        self.was_offered |= (has_rank := len(offered) > self.rank)
        self.taken.append(chosen := offered[-1] if has_rank else offered[0])
        return chosen


class ProgramBuilder:
    def __init__(self, buffers: Sequence[Buffer], rank: int = 0) -> None:
        self.program = LoopProgram(list(buffers))
        self.choices = Choices(rank)
        """Of schedules for the nests that its family hands to others."""
        self._body = self.program.body

    def local(self, dtype: DType, size: int) -> int:
        self.program.locals.append(Buffer(dtype, size))
        return -len(self.program.locals)

    def shared(self, dtype: DType, size: int) -> int:
        self.program.shared.add(number := self.local(dtype, size))
        return number

    def add(self, statement: Statement) -> None:
        self._body.append(statement)

    def extend(self, statements: Sequence[Statement]) -> None:
        self._body += statements

    @contextlib.contextmanager
    def inside(self, body: list[Statement]) -> Iterator[list[Statement]]:
        outer, self._body = self._body, body
        yield body
        self._body = outer

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.inside([]) as body:
            yield
        self.add(If(condition, body, []))

    @contextlib.contextmanager
    def parallel(self, axes: Index) -> Iterator[None]:
        with self.inside([]) as body:
            yield
        self.add(Parallel(varying(axes), body))

    @contextlib.contextmanager
    def loops(
        self,
        axes: Index,
        start: Value | None = None,
        stop: Value | None = None,
        *,
        is_brief: bool = False,
    ) -> Iterator[None]:
        """One loop for each axis. The bounds are those of the last."""
        with self.inside([]) as body:
            yield
        for axis in reversed(varying(axes)):
            bounds = (start, stop) if axis is axes[-1] else (None, None)
            body = [For(axis, body, *bounds, is_brief=is_brief)]
        self.extend(body)
