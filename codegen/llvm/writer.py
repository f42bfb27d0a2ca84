"""Writes LLVM IR as text. It is not optimised, so it is written in its final shape."""

import contextlib
import itertools
import re
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from jax_kiln.codegen.llvm.machine_code import HAS_VARIABLES, WALKS_POINTERS, suits_quick_selection
from jax_kiln.codegen.loops import scopes
from jax_kiln.hlo.dtypes import F32, F64, PRED, DType

RARELY = ', !prof !{!"branch_weights", i32 1, i32 2000}'
USUALLY = ', !prof !{!"branch_weights", i32 2000, i32 1}'


def scalar_type(dtype: DType) -> str:
    """Narrow floats are just their bits."""
    if dtype is F32 or dtype is F64:
        return "float" if dtype is F32 else "double"
    return "i1" if dtype is PRED else f"i{8 * dtype.itemsize}"


def vector(scalar: str, width: int) -> str:
    return scalar if width == 1 else f"<{width} x {scalar}>"


def literal(number: Any, scalar: str, width: int = 1) -> str:
    if scalar in ("float", "double"):
        text = "0x" + struct.pack(">d", number).hex()
    else:
        text = str(int(number))
    return text if width == 1 else f"splat ({scalar} {text})"


def lane_numbers(numbers: Sequence[int], scalar: str = "i32") -> str:
    return "<" + ", ".join(f"{scalar} {number}" for number in numbers) + ">"


def _mangled(type_name: str) -> str:
    width, _, scalar = type_name.strip("<>").rpartition(" x ")
    scalar = {"float": "f32", "double": "f64", "ptr": "p0"}.get(scalar, scalar)
    return f"v{width}{scalar}" if width else scalar


def _is_straight_and_scalar(body: str) -> bool:
    """Such code gains nothing from LLVM's slower way of choosing instructions."""
    return "<" not in body and " = phi " not in body and suits_quick_selection(body)


class Unit:
    """An LLVM module."""

    def __init__(self, is_known: Callable[[str], bool] = lambda routine: False) -> None:
        self._is_known = is_known
        self.declarations: dict[str, str] = {}
        self.functions: dict[str, Function] = {}
        self.written: list[Function] = []
        self.helpers: set[Function] = set()

    def declare(self, name: str, returns: str, parameters: str) -> None:
        """For a function that another object defines."""
        self.functions[name] = Function(self, f"{returns} @{name}({parameters})")

    def function(self, name: str, returns: str, parameters: str) -> "Function":
        self.declare(name, returns, parameters)
        self.written.append(self.functions[name])
        return self.functions[name]

    def helper(
        self, name: str, returns: str, parameters: str, body: Callable[["Function"], object]
    ) -> str:
        """Writes a routine the first time that it is asked for. Its name must decide its code."""
        if name not in self.functions:
            if self._is_known(name):
                self.declare(name, returns, parameters)
            else:
                body(self.function(name, returns, parameters))
            self.helpers.add(self.functions[name])
        return f"@{name}"

    def text(self, defined: Collection["Function"]) -> str:
        """A module that defines some of the functions, and declares the others that they use."""
        bodies = "\n".join(each.text() for each in defined)
        names = dict.fromkeys(re.findall(r"@([\w.]+)", bodies))
        used = map(self.functions.get, names)
        others = [f"declare {each.header}" for each in used if each and each not in defined]
        return "\n".join([*filter(None, map(self.declarations.get, names)), *others, bodies])


class Scope(scopes.Scope):
    def __init__(self, parent: "Scope | None", block: str, is_fence: bool = False) -> None:
        super().__init__(parent, is_fence)
        self.block = block
        """The label of the block that is being written."""
        self.known: dict[str, str] = {}


class Loop:
    def __init__(self, counter: str, carried: list[str]) -> None:
        self.counter = counter
        self.carried = carried
        self.following = list(carried)
        """Set by the body: what the next iteration starts with, and so the final result."""


class Function:
    def __init__(self, unit: Unit, header: str) -> None:
        self.unit = unit
        self.header = header
        self.entry = self.scope = Scope(None, "entry")
        self._numbers = itertools.count()
        self._slots: list[str] = []
        self.has_variables = False
        """Whether some of its stack slots should become registers."""
        self.walks_pointers = False
        """Whether its inner loop has no slot to spare for working out addresses."""

    def text(self) -> str:
        lines = self._slots + self.entry.lines
        body = "\n".join([line if line[-1] == ":" else "  " + line for line in lines])
        haste = "noinline optnone" * _is_straight_and_scalar(body)
        marks = HAS_VARIABLES if self.has_variables else haste
        marks += f" {WALKS_POINTERS}" * self.walks_pointers
        return f"define dso_local {self.header} nounwind {marks} {{\nentry:\n{body}\n}}"

    def do(self, instruction: str) -> None:
        self.scope.lines.append(instruction)

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.scope.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Like `emit`, but reuses an equal instruction of this scope."""
        known = self.scope.known
        if instruction not in known:
            known[instruction] = self.emit(instruction)
        return known[instruction]

    def stack_slot(self, nbytes: int) -> str:
        name = f"%slot{next(self._numbers)}"
        self._slots.append(f"{name} = alloca [{nbytes} x i8], align 64")
        return name

    def call(self, returns: str, name: str, *args: str) -> str:
        """Calls an external function. Each argument is a type and a value."""
        if name not in self.unit.declarations:
            types = ", ".join(x[: x.index(">") + 1] if x[0] == "<" else x.split()[0] for x in args)
            self.unit.declarations[name] = f"declare {returns} @{name}({types})"
        instruction = f"call {returns} @{name}({', '.join(args)})"
        if returns != "void":
            return self.emit(instruction)
        self.do(instruction)
        return ""

    def intrinsic(self, returns: str, name: str, overloads: Sequence[str], *args: str) -> str:
        return self.call(returns, ".".join(["llvm", name, *map(_mangled, overloads)]), *args)

    def masked(
        self, name: str, returns: str, overloads: Sequence[str], align: int, *args: str
    ) -> str:
        """Older LLVM takes the alignment after the pointer, and newer LLVM upgrades that."""
        place = 2 if returns == "void" else 1
        args = *args[:place], f"i32 {align}", *args[place:]
        return self.intrinsic(returns, f"masked.{name}", overloads, *args)

    def advance(self, pointer: str, scalar: str, count: str | int) -> str:
        if count in (0, "0"):
            return pointer
        return self.pure(f"getelementptr {scalar}, ptr {pointer}, i64 {count}")

    def size(self, number: int) -> str:
        """A long stride, in a form that a template can take out. Otherwise LLVM folds it."""
        return self.pure(f"mul i64 1, {number}")

    def prefetch(self, pointer: str) -> None:
        """It may point anywhere: a prefetch never faults."""
        self.intrinsic("void", "prefetch", ["ptr"], f"ptr {pointer}", "i32 0", "i32 2", "i32 1")

    def smaller(self, x: str | int, y: str | int) -> str:
        return self.intrinsic("i64", "smin", ["i64"], f"i64 {x}", f"i64 {y}")

    def select(self, condition: str, type_name: str, x: str, y: str, width: int) -> str:
        mask = vector("i1", width)
        # In a scalar loop LLVM would bet on a branch, which the data then makes it lose.
        note = ", !unpredictable !{}" * (self.has_variables and width == 1)
        return self.emit(f"select {mask} {condition}, {type_name} {x}, {type_name} {y}{note}")

    def multiply_add(self, type_name: str, x: str, y: str, total: str) -> str:
        if "float" in type_name or "double" in type_name:
            args = (f"{type_name} {each}" for each in (x, y, total))
            return self.intrinsic(type_name, "fma", [type_name], *args)
        return self.emit(f"add {type_name} {total}, {self.emit(f'mul {type_name} {x}, {y}')}")

    def splat(self, name: str, scalar: str, width: int) -> str:
        if width == 1:
            return name
        if name[0] != "%":
            return f"splat ({scalar} {name})"
        one = self.pure(f"insertelement <1 x {scalar}> poison, {scalar} {name}, i32 0")
        return self.pure(
            f"shufflevector <1 x {scalar}> {one}, <1 x {scalar}> poison, "
            f"<{width} x i32> zeroinitializer"
        )

    def shuffle(self, type_name: str, x: str, y: str, picks: Sequence[int]) -> str:
        mask = f"<{len(picks)} x i32> {lane_numbers(picks)}"
        return self.emit(f"shufflevector {type_name} {x}, {type_name} {y}, {mask}")

    def label(self, hint: str) -> str:
        return f"{hint}{next(self._numbers)}"

    def start_block(self, label: str) -> None:
        self.scope.lines.append(f"{label}:")
        self.scope.block = label

    @contextlib.contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        inner, self.scope = self.scope, scope
        yield
        self.scope = inner

    @contextlib.contextmanager
    def fence(self) -> Iterator[None]:
        """A scope that nothing is hoisted out of."""
        outer = self.scope
        inner = self.scope = Scope(outer, outer.block, is_fence=True)
        yield
        self.scope = outer
        outer.lines += inner.lines
        outer.block = inner.block

    @contextlib.contextmanager
    def when(self, condition: str, odds: str = "") -> Iterator[None]:
        """Values made inside are not visible after it. The `odds` are `RARELY` or `USUALLY`."""
        then, after, known = self.label("then"), self.label("after"), self.scope.known
        self.do(f"br i1 {condition}, label %{then}, label %{after}{odds}")
        self.start_block(then)
        self.scope.known = {}
        yield
        self.scope.known = known
        self.do(f"br label %{after}")
        self.start_block(after)

    def replace_when(
        self,
        condition: str,
        type_name: str,
        usual: Sequence[str],
        compute: Callable[[], Sequence[str]],
        is_rare: bool = False,
    ) -> list[str]:
        """`usual`, or what `compute` emits behind a branch that is taken when `condition` holds."""
        before = self.scope.block
        with self.when(condition, RARELY * is_rare):
            others, inside = compute(), self.scope.block
        pairs = zip(usual, others, strict=True)
        return [self.emit(f"phi {type_name} [{x}, %{before}], [{y}, %{inside}]") for x, y in pairs]

    def any_lane(self, mask: str, width: int, is_set: bool = True) -> str:
        if width == 1:
            return self.emit(f"icmp eq i1 {mask}, {int(is_set)}")
        bits = self.emit(f"bitcast <{width} x i1> {mask} to i{width}")
        return self.emit(f"icmp ne i{width} {bits}, {0 if is_set else -1}")

    @contextlib.contextmanager
    def loop(
        self,
        start: str | int,
        end: str | int,
        step: str | int = 1,
        carried: Sequence[tuple[str, str]] = (),
    ) -> Iterator[Loop]:
        """A loop that runs at least once.

        `carried` gives the type and first value of each variable.
        """
        outer = self.scope
        is_known = isinstance(start, int) and isinstance(end, int) and isinstance(step, int)
        is_single = is_known and int(end) - int(start) <= int(step)
        if is_single:
            # It has no block of its own to hoist in front of, so start one.
            head = self.label("once")
            loop = Loop(str(start), [first for _, first in carried])
        else:
            head = self.label("loop")
            loop = Loop(f"%{head}.i", [f"%{head}.c{n}" for n in range(len(carried))])
        body = self.scope = Scope(outer, head)
        yield loop
        self.scope = outer
        outer.lines += [f"br label %{head}", f"{head}:"]
        if is_single:
            outer.lines += body.lines
            outer.block = body.block
            return
        variables = zip(
            [loop.counter, *loop.carried],
            [("i64", start), *carried],
            [f"%{head}.next", *loop.following],
            strict=True,
        )
        for name, (type_name, first), following in variables:
            sources = f"[{first}, %{outer.block}], [{following}, %{body.block}]"
            outer.lines.append(f"{name} = phi {type_name} {sources}")
        outer.lines += body.lines
        outer.lines.append(f"%{head}.next = add nsw i64 {loop.counter}, {step}")
        again = self.emit(f"icmp slt i64 %{head}.next, {end}")
        self.do(f"br i1 {again}, label %{head}, label %{head}.end")
        self.start_block(f"{head}.end")
