"""Emits values as Triton tensors.

All tensors of a program have one rank. A value has size 1 along the dimensions that it does not
depend on, and is a scalar if it depends on none.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jax_kiln.codegen.gpu import primitives
from jax_kiln.codegen.gpu.sizes import WIDEST_ACCESS, Sizes
from jax_kiln.codegen.kernel.values import (
    Affine,
    Cap,
    Constant,
    Quotient,
    Rarely,
    Reduce,
    Remainder,
    Result,
    ToIndex,
    Within,
)
from jax_kiln.codegen.loops.ir import Block
from jax_kiln.codegen.loops.scopes import Scope
from jax_kiln.codegen.size_limits import SHORTEST
from jax_kiln.hlo.dtypes import S32, S64
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div, round_up

_NEAR = 4096


def indented(lines: Sequence[str]) -> list[str]:
    return ["    " + line for line in lines]


class TileEmitter:
    def __init__(self, rank: int, has_wide_indices: bool, prefix: str, sizes: Sizes) -> None:
        self.rank, self.sizes = rank, sizes
        self.alignments: dict[Value, int] = {}
        self.variable_constants: set[Value] = set()
        self.index_type = primitives.type_name(S64 if has_wide_indices else S32)
        self.top = self.scope = Scope(None)
        self._names = (f"{prefix}{n}" for n in itertools.count())

    def assign(self, expression: str) -> str:
        name = next(self._names)
        self.scope.lines.append(f"{name} = {expression}")
        return name

    def size(self, value: Value, number: int, part: int = 0) -> str:
        """A number that belongs to `value`, as an argument."""
        alignment = self.alignments.get(value, WIDEST_ACCESS)
        return self.sizes.argument((self, value, part), number, alignment)

    # Axes

    def bind(self, axis: Value, start: str, block: Block | None) -> None:
        """`start` is the first of the block's positions."""
        if block is None:
            self.scope.bind(axis, start)
            return
        slots = ", ".join(":" if n == block.dimension else "None" for n in range(self.rank))
        name = self.assign(f"{start} + tl.arange(0, {block.size})[{slots}].to({self.index_type})")
        self.scope.bind(axis, name)
        self.scope.values[axis.free, "block"] = block
        if axis.extent % block.size:
            self.scope.values[axis.free, "valid"] = self.assign(
                f"{name} < {self.size(axis, axis.extent)}"
            )

    def spread_over_programs(self, axes: Sequence[Value], blocks: dict[Value, Block]) -> None:
        """Binds `axes` from the number in `program`, the last one fastest."""
        rest = "program"
        for axis in reversed(axes):
            size = blocks[axis].size if axis in blocks else 1
            steps, digit = ceil_div(axis.extent, size), rest
            if steps > 1 and axis is not axes[0]:
                rest, digit = self._divided(rest, axis, steps)
            start = f"{digit}.to({self.index_type})" + f" * {size}" * (size > 1)
            self.bind(axis, "0" if steps == 1 else self.assign(start), blocks.get(axis))

    def _divided(self, number: str, axis: Value, steps: int) -> tuple[str, str]:
        """The quotient and the remainder."""
        quotient = self.assign(self.sizes.quotient((self, axis), number, steps))
        product = f"{quotient} * {self.sizes.argument((self, axis), steps)}"
        return quotient, self.assign(f"{number} - {product}")

    @contextlib.contextmanager
    def nested(self, header: str = "", is_fence: bool = False) -> Iterator[None]:
        """A scope of its own, whose lines are indented under `header` if there is one."""
        outer = self.scope
        body = self.scope = Scope(outer, is_fence)
        yield
        self.scope = outer
        outer.lines += [header, *indented(body.lines or ["pass"])] if header else body.lines

    @contextlib.contextmanager
    def loop(
        self, start: int | str, stop: int | str, step: int = 1, hints: str = ""
    ) -> Iterator[str]:
        """A known `stop` stays literal, so that the loop can be unrolled, but in whole steps."""
        stop = round_up(stop, step) if start == 0 and isinstance(stop, int) else stop
        counter, is_single = next(self._names), start == 0 and stop in range(step + 1)
        header = f"for {counter} in tl.range({start}, {stop}, {step}{hints}):"
        with self.nested("" if is_single else header):
            yield "0" if is_single else f"{counter}.to({self.index_type})"

    @contextlib.contextmanager
    def axis_loop(self, axis: Value, block: Block | None) -> Iterator[None]:
        with self.loop(0, axis.extent, block.size if block else 1) as start:
            self.bind(axis, start, block)
            yield

    def _about_axes(self, free: int, what: str) -> list[Any]:
        bits = (1 << n for n in range(free.bit_length()) if free >> n & 1)
        return [found for bit in bits if (found := self.scope.home(bit).values.get((bit, what)))]

    def blocks(self, free: int) -> list[Block]:
        return self._about_axes(free, "block")

    def shape(self, free: int, *also: Block) -> list[int]:
        blocks = [*self.blocks(free), *also]
        sizes = {block.dimension: block.size for block in blocks}
        return [sizes.get(dimension, 1) for dimension in range(self.rank)] if blocks else []

    def validity(self, free: int) -> list[str]:
        """The masks that hide positions beyond the ends of these axes."""
        return self._about_axes(free, "valid")

    def broadcast(self, name: str, shape: list[int]) -> str:
        return f"tl.broadcast_to({name}, {shape})" if shape else name

    # Values

    def needs(self, value: Value) -> Sequence[Value]:
        """What is computed before it. Threads skip slow paths themselves."""
        if isinstance(value, Reduce):
            return ()
        return value.args[1:2] if isinstance(value, Rarely) else value.args

    def value(self, root: Value) -> Any:
        return self.scope.evaluate(root, self.needs, self._compute_in)

    def _compute_in(self, value: Value, home: Scope) -> Any:
        here, self.scope = self.scope, home
        result = self.compute(value, [self.value(x) for x in self.needs(value)])
        self.scope = here
        return result

    def _bound(self, value: Value, number: int) -> int | str:
        return (
            self.size(value, number)
            if number >= SHORTEST or not self.blocks(value.free)
            else number
        )

    def _sum(self, index: Affine, names: Sequence[str]) -> str:
        """Aligned strides within a tile and near offsets stay literal, as parts of addresses."""
        parts = []
        for n, (term, stride) in enumerate(zip(index.args, index.coefficients, strict=True)):
            is_aligned = stride % WIDEST_ACCESS == 0 and self.blocks(term.free)
            is_literal = is_aligned or abs(stride) < SHORTEST or stride.bit_count() == 1
            factor = stride if is_literal else self.size(index, stride, n)
            parts.append(names[n] if stride == 1 else f"{names[n]} * {factor}")
        if offset := index.constant:
            parts.append(str(offset) if abs(offset) < _NEAR else self.size(index, offset, -1))
        return " + ".join(parts)

    def compute(self, value: Value, args: list[Any]) -> Any:
        match value:
            case Result(position=position):
                return args[0][position]
            case Rarely():
                return args[0]
            case Constant(literal=literal) if value in self.variable_constants:
                size = self.size(value, int(literal))
                return self.assign(f"tl.cast({size}, {primitives.type_name(value.dtype)})")
            case Constant(literal=literal):
                return self.assign(primitives.constant(literal, value.dtype))
            case Affine(constant=constant):
                return self.assign(self._sum(value, args)) if args else str(constant)
            case Within(args=(index,), size=size):
                tests = [f"({args[0]} >= 0)"] * (index.low < 0)
                tests += [f"({args[0]} < {self._bound(value, size)})"] if index.high >= size else []
                return self.assign(" & ".join(tests))
            case ToIndex():
                return self.assign(f"{args[0]}.to({self.index_type})")
            case Cap(limit=limit):
                return self.assign(f"tl.minimum({args[0]}, {self._bound(value, limit)})")
            case Quotient(divisor=divisor):
                return self.assign(f"{args[0]} // {divisor}")
            case Remainder(divisor=divisor):
                return self.assign(f"{args[0]} % {divisor}")
        return self.assign(primitives.expression(value, args))
