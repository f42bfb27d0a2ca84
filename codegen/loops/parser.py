"""Reads the text of a loop program. Python's parser gives the tree, and nothing in it is run."""

import ast
import typing
from collections.abc import Callable, Sequence
from typing import Any

from jax_kiln.codegen.kernel import values as v
from jax_kiln.codegen.kernel.builder import COMPARISONS, ValueBuilder
from jax_kiln.codegen.kernel.ir import Buffer, Nest, Store
from jax_kiln.codegen.loops.ir import (
    Barrier,
    Block,
    Compute,
    For,
    If,
    LoopProgram,
    Matmul,
    Parallel,
    ParallelSplit,
    Sort,
    Statement,
    Tiling,
    Transform,
    While,
)
from jax_kiln.codegen.loops.text import LAUNCH_FIELDS
from jax_kiln.hlo import dtypes
from jax_kiln.hlo.dtypes import PRED, S32, DType
from jax_kiln.hlo.scalar import Opcode, Value
from jax_kiln.support.errors import InvalidArgument

_MOST_AXES = 1 << 12
_FOLDS = {kind.__name__.lower(): kind for kind in (v.Reduce, v.Scan, v.Dot, v.Argsort, v.Fourier)}


class _Parser:
    def __init__(self) -> None:
        self.b, self.program = (b := ValueBuilder()), LoopProgram([])
        self.names: dict[str, Any] = dict(dtypes.BY_NAME)
        self.line = 0
        self.functions: dict[str, Callable[..., Any]] = {
            "buffer": lambda *given: self._declare(self.program.buffers, *given),
            "local": lambda *given: ~self._declare(self.program.locals, *given),
            "shared": self._declare_shared,
            "pinned": lambda x, axes: b.load(x.buffer, x.dtype, x.offset, x.mask, axes),
            "wide": lambda x: b.load(x.buffer, S32, x.offset, x.mask),
            "convert": lambda x, dtype: b.node(v.Convert, dtype, (x,)),
            "bitcast": lambda x, dtype: b.node(v.Bitcast, dtype, (x,)),
            "select": lambda *args: b.node(v.Select, args[1].dtype, args),
            "rarely": b.rarely,
            "library": lambda *args, function: b.library(function, *args),
            "quotient": b.divide_index,
            "remainder": b.wrap_index,
            "cap": b.cap,
            "toindex": lambda x, first, last: b.to_index(x, first, last),
            "within": b.within,
        }

    @staticmethod
    def _declare(buffers: list[Buffer], dtype: DType, size: int) -> int:
        buffers.append(Buffer(dtype, size))
        return len(buffers) - 1

    def _declare_shared(self, dtype: DType, size: int) -> int:
        self.program.shared.add(number := ~self._declare(self.program.locals, dtype, size))
        return number

    def _axis(self, name: str, size: int) -> Value:
        """Axes are named in the order in which they are made, so those between are made too."""
        made = (self.b.new_axis(size) for _ in range(_MOST_AXES))
        return next(axis for axis in made if repr(axis) == name)

    def _index(self, x: Value | int | None) -> Any:
        return self.b.index(x) if isinstance(x, int) else x

    def _arguments(self, call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        named = {str(each.arg): self.expression(each.value) for each in call.keywords}
        return list(map(self.expression, call.args)), named

    def _call(self, name: str, args: list[Any], named: dict[str, Any]) -> Any:
        if name in dtypes.BY_NAME:
            (number,) = args
            return self.b.constant(
                float(number) if isinstance(number, str) else number, self.names[name]
            )
        if name in _FOLDS:
            return self.b.fold(_FOLDS[name], args, *named.values())
        if (opcode := name.rstrip("_")) in typing.get_args(Opcode):
            dtype = PRED if opcode in COMPARISONS else args[0].dtype
            return self.b.node(v.Primitive, dtype, tuple(args), opcode)
        return self.functions[name](*args, **named)

    def _place(self, node: ast.expr) -> tuple[Value, Value | None]:
        offset, mask, *_ = [*self._several(node), None]
        return self._index(offset), mask

    def _several(self, node: ast.expr) -> tuple[Any, ...]:
        items = self.expression(node)
        return items if isinstance(items, tuple) else (items,)

    def expression(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(id=name):
                return self.names[name]
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return tuple(map(self.expression, items))
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                return self.expression(right) * self.expression(left)
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as op, right=right):
                sign = 1 if isinstance(op, ast.Add) else -1
                return self.b.combine((self.expression(left), 1), (self.expression(right), sign))
            case ast.Call(func=ast.Name(id=name)):
                return self._call(name, *self._arguments(node))
            case ast.Subscript(value=whole, slice=part):
                source = self.expression(whole)
                if isinstance(source, int):
                    return self.b.load(
                        source, self.program.buffer(source).dtype, *self._place(part)
                    )
                position = self.expression(part)
                dtype = S32 if isinstance(source, v.Argsort) else source.args[position].dtype
                return self.b.result(source, position, dtype)
        return ast.literal_eval(node)

    def _combiner(self, node: ast.FunctionDef) -> v.Combiner:
        def results(formals: list[Value]) -> Any:
            self.names |= zip((each.arg for each in node.args.args), formals, strict=True)
            self.body(node.body[:-1])
            return self.expression(typing.cast(Any, node.body[-1]).value)

        types = [self.expression(typing.cast(ast.expr, each.annotation)) for each in node.args.args]
        return self.b.combiner(types, results)

    def _compute(
        self, grid: tuple[Value, ...], lines: Sequence[ast.stmt], serial: Any = ()
    ) -> Compute:
        stores = []
        hints: dict[str, list[Any]] = {
            x: [] for x in "block share fold_block stage transpose by_lane fission".split()
        }
        for line in lines:
            match line:
                case ast.Assign(targets=[ast.Subscript(value=buffer, slice=place)], value=value):
                    offset, mask = self._place(place)
                    stores.append(
                        Store(self.expression(buffer), offset, self._several(value), mask)
                    )
                case ast.Expr(value=ast.Call(func=ast.Name(id=name), args=args)):
                    hints[name].append(tuple(map(self.expression, args)))
                case _:
                    self._statement(line)
        tiling = Tiling(
            grid,
            tuple(Block(*each) for each in hints["block"]),
            tuple(ParallelSplit(*each) for each in hints["share"]),
            tuple((fold, Block(*block)) for fold, *block in hints["fold_block"]),
            tuple(hints["stage"]),
            tuple(hints["transpose"]),
            tuple(fold for (fold,) in hints["by_lane"]),
            tuple(hints["fission"]),
        )
        return Compute(Nest(grid, stores, serial), tiling)

    def _while(self, lines: Sequence[ast.stmt], polls: bool = False) -> While:
        for place, line in enumerate(lines):
            match line:
                case ast.Expr(value=ast.Call(func=ast.Name(id="leave_unless"), args=[condition])):
                    test = self.body(lines[:place])
                    return While(
                        test, self.expression(condition), self.body(lines[place + 1 :]), polls
                    )
        raise ValueError("the loop has no leave_unless")

    def _statement(self, node: ast.stmt) -> Statement | None:
        self.line = node.lineno
        match node:
            case ast.Assign(
                targets=[ast.Name(id=name)], value=ast.Call(func=ast.Name(id="axis"), args=[size])
            ):
                self.names[name] = self._axis(name, self.expression(size))
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                self.names[name] = self.expression(value)
            case ast.FunctionDef(name=name):
                self.names[name] = self._combiner(node)
            case ast.For(target=target, iter=ast.Call(func=ast.Name(id=kind)) as call, body=lines):
                axes, (_, named) = self._several(target), self._arguments(call)
                if kind == "grid":
                    return self._compute(axes, lines, **named)
                if kind == "parallel":
                    return Parallel(axes, self.body(lines))
                start, stop = (self._index(named.pop(name, None)) for name in ("start", "stop"))
                return For(axes[0], self.body(lines), start, stop, **named)
            case ast.While(test=ast.Call() as call, body=lines):
                return self._while(lines, **self._arguments(call)[1])
            case ast.If(test=condition, body=lines, orelse=others):
                return If(self.expression(condition), self.body(lines), self.body(others))
            case ast.Expr(value=ast.Call(func=ast.Name(id="matmul")) as call):
                named = self._arguments(call)[1]
                return Matmul(
                    **named | {name: self._index(named[name]) for name in ("n", "skipped")}
                )
            case ast.Expr(value=ast.Call(func=ast.Name(id="sort")) as call):
                return Sort(*self._arguments(call)[0])
            case ast.Expr(value=ast.Call(func=ast.Name(id="transform")) as call):
                return Transform(*self._arguments(call)[0])
            case ast.Expr(value=ast.Call(func=ast.Name(id="barrier"))):
                return Barrier()
            case ast.Expr(value=ast.Call(func=ast.Name(id="launch")) as call):
                for name, given in self._arguments(call)[1].items():
                    setattr(self.program, LAUNCH_FIELDS[LAUNCH_FIELDS.index(name)], given)
            case _ if not isinstance(node, ast.Pass):
                raise ValueError("this is no statement")
        return None

    def body(self, lines: Sequence[ast.stmt]) -> list[Statement]:
        return [statement for line in lines if (statement := self._statement(line))]


def parse(text: str) -> LoopProgram:
    parser = _Parser()
    try:
        parser.program.body = parser.body(ast.parse(text).body)
    except (
        AttributeError,
        LookupError,
        StopIteration,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        line = getattr(error, "lineno", parser.line)
        raise InvalidArgument(
            f"Line {line} of the loop program cannot be read: {error!r}"
        ) from None
    return parser.program
