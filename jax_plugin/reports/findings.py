"""Advice in plain words. Each rule speaks only when the figures bear it out."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jax_kiln.hlo.dtypes import F64
from jax_kiln.reports.data import Finding, Kernel, Line
from jax_kiln.reports.outline import Outline, Step
from jax_kiln.reports.table import count, duration, place, size
from jax_kiln.runtime.calls.host_callbacks import PYTHON_TARGETS

_MOST_FINDINGS = 5
_LEAST_SHARE = 0.15  # Of the program's time, or of its peak memory.
_LEAST_DONATED_BYTES = 1 << 20
_LEAST_COPIED_BYTES = 64 << 10
_FEWEST_CALLBACKS = 10
_LEAST_SECONDS = 100e-6
_LEAST_SERIAL_SECONDS = 300e-6  # Of one run. A shorter kernel would gain little from threads.

_WAYS_TO_SHARE = {
    "while": "Each step needs the one before. `vmap` several such loops together, or use "
    "`lax.associative_scan` if the steps can be regrouped.",
    "scatter": "Its updates may collide, so they go in order. Pass `unique_indices=True` if they "
    "cannot, or give it a batch dimension with `vmap`.",
    "argsort": "So few threads would gain little by sharing a row. Use `lax.top_k` if you need "
    "only the ends, or sort several shorter rows.",
}


class _Timed(NamedTuple):
    step: Step
    kernel: Kernel
    """With the figures of one call."""

    @property
    def line(self) -> Line | None:
        return next(iter(self.kernel.lines), None)


class _Program(NamedTuple):
    outline: Outline
    steps: list[_Timed]
    """The slowest first."""
    calls: int
    seconds: float

    def total(self, steps: Iterable[_Timed]) -> float:
        return self.calls * sum(each.kernel.seconds for each in steps)

    def is_costly(self, steps: Iterable[_Timed]) -> bool:
        return self.total(steps) >= max(_LEAST_SHARE * self.seconds, _LEAST_SECONDS)


def _at(line: Line | None) -> str:
    return f" at {place(line)}" if line else ""


def _donations(p: _Program) -> Iterator[Finding]:
    numbers = collections.defaultdict(list)
    for number, x in enumerate(p.outline.parameters):
        if x.is_worth_donating:
            numbers[re.split(r"[.\[]", x.name)[0]].append(number)
    for name, own in numbers.items():
        nbytes = sum(p.outline.parameters[n].shape.nbytes for n in own)
        copies = [x for x in p.steps if x.step.copied_parameter in own]
        if nbytes >= max(_LEAST_DONATED_BYTES, _LEAST_SHARE * p.outline.peak_bytes):
            copying = f", and copying it takes {duration(p.total(copies))}" if copies else ""
            way = f'donate_argnames="{name}"' if name.isidentifier() else "donate_argnums"
            yield Finding(
                "donation",
                f"{p.outline.name} holds both its argument `{name}` and an update of it, which "
                f"costs {size(nbytes)}{copying}.",
                f"If you do not use the old value after the call, give `jax.jit` `{way}`.",
                p.total(copies),
                nbytes,
                copies[0].line if copies else None,
            )


def _copies_in_loops(p: _Program) -> Iterator[Finding]:
    for x in p.steps:
        nbytes = int(x.step.kernel.bytes_accessed) // 2
        is_large = x.step.copy_cause and nbytes >= _LEAST_COPIED_BYTES
        if is_large and x.step.is_in_loop and x.kernel.runs > 1 and p.is_costly([x]):
            is_for_layout = "layout" in x.step.copy_cause
            yield Finding(
                "copy in a loop",
                f"A loop copies {x.kernel.shape} ({size(nbytes)}){_at(x.line)} at each step, "
                f"for {duration(p.total([x]))}, because {x.step.copy_cause}.",
                "Keep the array in one order of dimensions throughout the loop."
                if is_for_layout
                else "Carry the array once, and take what you need of its old value before you "
                "update it. The update can then happen in place.",
                p.total([x]),
                nbytes,
                x.line,
            )


def _callbacks(p: _Program) -> Iterator[Finding]:
    for x in p.steps:
        runs = round(x.kernel.runs * p.calls)
        if x.kernel.ops[0] in PYTHON_TARGETS and runs >= _FEWEST_CALLBACKS and p.is_costly([x]):
            yield Finding(
                "callback in a loop",
                f"The callback or print{_at(x.line)} goes back to Python {runs:,} times, "
                f"for {duration(p.total([x]))}.",
                "Return the values and handle them afterwards, or call back only now and then, "
                "under `lax.cond`.",
                p.total([x]),
                0,
                x.line,
            )


def _accidental_f64(p: _Program) -> Iterator[Finding]:
    floats = [x.shape for x in p.outline.parameters if x.shape.is_array and x.shape.dtype.is_float]
    narrow = sum(x.size for x in floats if x.dtype is not F64)
    wide = [x for x in p.steps if x.step.is_f64]
    line = next((x.step.widening for x in p.steps if x.step.widening), None)
    if line and 2 * narrow >= sum(x.size for x in floats) > 0 and p.is_costly(wide):
        yield Finding(
            "f64",
            f"The inputs of {p.outline.name} are mostly narrower, but they become f64{_at(line)}, "
            f"and kernels in f64 take {duration(p.total(wide))}.",
            "NumPy makes f64 by default. Unless you need the precision, give the other operand "
            "there `dtype=np.float32`, which about halves that time.",
            p.total(wide),
            0,
            line,
        )


def _serial_kernels(p: _Program) -> Iterator[Finding]:
    for x in p.steps if p.outline.threads > 1 else ():
        kernel = x.kernel
        is_long = kernel.seconds > _LEAST_SERIAL_SECONDS * kernel.runs
        if kernel.schedules and kernel.tasks == 1 and is_long and p.is_costly([x]):
            ways = (way for op, way in _WAYS_TO_SHARE.items() if op in kernel.ops)
            yield Finding(
                "one thread",
                f"{kernel.name}{_at(x.line)} takes {duration(p.total([x]))} on one thread "
                f"of {p.outline.threads}.",
                next(ways, "Give it a batch dimension with `vmap`, for the threads to share."),
                p.total([x]),
                0,
                x.line,
            )


_RULES = _donations, _copies_in_loops, _callbacks, _accidental_f64, _serial_kernels


def in_program(outline: Outline, kernels: Sequence[Kernel], calls: int = 1) -> list[Finding]:
    """`kernels` are the outline's steps, with the figures of one call."""
    steps = sorted(map(_Timed, outline.steps, kernels), key=lambda x: -x.kernel.seconds)
    program = _Program(outline, steps, calls, calls * sum(x.seconds for x in kernels))
    return [finding for rule in _RULES for finding in rule(program)]


def recompiles(name: str, changes: Sequence[str], seconds: float, line: Line | None) -> Finding:
    """`changes` says for each compile but the first how its arguments differed, if they did."""
    if any(changes):
        cause = f"such as when {next(filter(None, changes))}"
        advice = "Pad the argument to one of a few fixed shapes, and keep its type the same."
    else:
        cause = "although no array changed its shape or type"
        advice = (
            "Define the function and apply `jax.jit` once, outside the loop, and pass values "
            "that change as arrays, not as static arguments."
        )
    text = f"{name}{_at(line)} was compiled {len(changes) + 1} times, {cause}. "
    text += f"All but the first took {duration(seconds)}."
    return Finding("recompiles", text, advice, seconds, 0, line)


def eager(calls: int, programs: int, waited: float, seconds: float, line: Line | None) -> Finding:
    """For all the ops outside `jit`. `line` is where they take longest."""
    where = f", and cost most{_at(line)}" if line else ""
    text = f"{count(calls)} ops ran one at a time outside `jax.jit`{where}. "
    text += f"Their {count(programs)} programs took {duration(waited)} to trace and compile."
    advice = (
        "Put the work in a function under `jax.jit`, which makes one program of it. For arrays "
        "that are made once or keep changing shape, use NumPy, which compiles nothing."
    )
    return Finding("eager", text, advice, seconds, 0, line)


def best(findings: Iterable[Finding]) -> list[Finding]:
    """The few with most at stake, and one of each kind for a line."""
    unique: dict[tuple[str, Line | str], Finding] = {}
    for each in sorted(findings, key=lambda x: (-x.seconds, -x.nbytes)):
        unique.setdefault((each.kind, each.line or each.advice), each)
    return list(unique.values())[:_MOST_FINDINGS]
