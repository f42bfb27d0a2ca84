"""Translates a nest's maps, reductions, scans and scatters."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jax_kiln.codegen.gpu import primitives, rows
from jax_kiln.codegen.gpu.memory import MemoryEmitter, find_pairs
from jax_kiln.codegen.gpu.sizes import Sizes
from jax_kiln.codegen.gpu.tiles import TileEmitter, indented
from jax_kiln.codegen.kernel.atomics import atomic_update
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.values import (
    Accumulation,
    Argsort,
    Combiner,
    Dot,
    Reduce,
    Scan,
    mask_of,
)
from jax_kiln.codegen.loops.ir import Block, LoopProgram, Tiling
from jax_kiln.codegen.loops.partial_sums import Level, is_float_sum, levels_of
from jax_kiln.hlo.dtypes import PRED
from jax_kiln.hlo.scalar import Value


def _packed(name: str, value: Value) -> str:
    """Triton's reductions and scans mishandle booleans, so those travel as integers."""
    return f"{name}.to(tl.int32)" if value.dtype is PRED else name


def _unpacked(name: str, value: Value) -> str:
    return f"({name} != 0)" if value.dtype is PRED else name


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names)


class NestEmitter(MemoryEmitter):
    def __init__(self, program: LoopProgram, rank: int, prefix: str, sizes: Sizes) -> None:
        super().__init__(program, rank, prefix, sizes)
        self.prefix = prefix
        self.helpers: dict[Combiner, tuple[str, str]] = {}
        """The name and source of each combiner's function."""

    def emit(self, nest: Nest, tiling: Tiling) -> None:
        self._nest, self._fold_blocks = nest, dict(tiling.fold_blocks)
        self.pairs = find_pairs(nest.values)
        blocks, shared = {x.axis: x for x in tiling.blocks}, [x.axis for x in tiling.shares]
        self._blocks, scans = blocks, nest.regions.scans
        # All passes over a row that the tile holds whole share their registers.
        whole = (axis for axis, size, _ in tiling.blocks if size >= axis.extent and not scans)
        self._resident = {axis for axis in whole if axis not in shared}
        spread = [axis for axis in tiling.order if axis in shared or axis in self._resident]
        with contextlib.ExitStack() as loops:
            loops.enter_context(self.nested(is_fence=True))
            self.spread_over_programs(spread, blocks)
            for axis in (axis for axis in tiling.order if axis not in spread):
                if scans and axis in scans[0].axes:
                    loops.enter_context(self._scan_loop(scans[0], blocks[axis]))
                else:
                    loops.enter_context(self.axis_loop(axis, blocks.get(axis)))
            if set(nest.serial) & {*shared, *blocks} and (update := atomic_update(nest)):
                self.update_atomically(nest.stores[0], update, mask_of(nest.grid))
                return
            # One element may be loaded by several threads, but only one of them stores it.
            stored = sum(len(store.values) for store in nest.stores if store.buffer >= 0)
            self.store(
                nest.stores, may_race=nest.may_be_in_place and (bool(nest.serial) or stored > 1)
            )
            if nest.serial:
                self.scope.lines.append("tl.debug_barrier()")

    def _function(self, combiner: Combiner) -> str:
        if combiner not in self.helpers:
            name, inner = (
                f"combine_{self.prefix}{len(self.helpers)}",
                TileEmitter(0, False, "t", Sizes(most=0)),
            )
            parameters = [f"x{n}" for n in range(len(combiner.formals))]
            for formal, parameter in zip(combiner.formals, parameters, strict=True):
                inner.top.values[formal] = _unpacked(parameter, formal)
            results = [_packed(inner.value(x), x) for x in combiner.results]
            body = indented([*inner.top.lines, f"return {_listed(results)}"])
            text = "\n".join(["@triton.jit", f"def {name}({_listed(parameters)}):", *body])
            self.helpers[combiner] = name, text
        return self.helpers[combiner][0]

    def _assign_all(self, count: int, expression: str) -> list[str]:
        if count == 1:
            return [self.assign(expression)]
        whole = self.assign(expression)
        return [self.assign(f"{whole}[{n}]") for n in range(count)]

    def _call(self, function: Combiner, args: Sequence[str]) -> list[str]:
        call = f"{self._function(function)}({_listed(args)})"
        return self._assign_all(len(function.results), call)

    def _filled(self, values: Sequence[Value], shape: list[int]) -> list[str]:
        return [self.assign(self.broadcast(_packed(self.value(x), x), shape)) for x in values]

    def _collective(
        self,
        operation: str,
        fold: Accumulation,
        names: Sequence[str],
        block: Block,
        options: str = "",
    ) -> list[str]:
        tensors = names[0] if len(names) == 1 else f"({_listed(names)})"
        function = self._function(fold.combiner)
        call = f"tl.{operation}({tensors}, {block.dimension}, {function}{options})"
        return self._assign_all(len(names), call)

    def compute(self, value: Value, args: list[Any]) -> Any:
        if isinstance(value, Reduce):
            return self._reduce(value)
        if isinstance(value, Argsort):
            return rows.argsort(self, value, self._blocks[value.axes[0]])
        return super().compute(value, args)

    def _step(
        self, fold: Reduce, totals: Sequence[str], shape: list[int], block: Block | None
    ) -> None:
        inputs = self._filled(fold.inputs, shape)
        if not isinstance(fold, Dot):
            new = self._call(fold.combiner, [*totals, *inputs])
        elif fold.args[0].dtype.is_float:
            new = [self.assign(f"tl.fma({_listed([*inputs, *totals])})")]
        else:
            new = [self.assign(f"{inputs[0]} * {inputs[1]} + {totals[0]}")]
        valid = self.validity(block.axis.free) if block else []
        for total, name in zip(totals, new, strict=True):
            new_total = f"tl.where({valid[0]}, {name}, {total})" if valid else None
            self.scope.lines.append(f"{total} = {new_total or self.broadcast(name, shape)}")

    @contextlib.contextmanager
    def _level_loop(self, level: Level, start: str, block: Block | None) -> Iterator[str]:
        extent = level.axis.extent
        end = self.assign(f"tl.minimum({start} + {level.span}, {extent})") if level.span else extent
        with self.loop(start if level.span else 0, end, level.step) as position:
            if level.is_innermost:
                self.bind(level.axis, position, block)
            yield position

    @contextlib.contextmanager
    def _afresh(
        self, folds: Sequence[Reduce], totals: list[list[str]], shape: list[int]
    ) -> Iterator[list[list[str]]]:
        """Gives the sums new totals, which it then adds to their old ones."""
        pairs = list(zip(folds, totals, strict=True))
        fresh = [self._filled(x.inits, shape) if is_float_sum(x) else old for x, old in pairs]
        yield fresh
        for old, new in zip(totals, fresh, strict=True):
            if new is not old:
                self.scope.lines += [f"{x} = {x} + {y}" for x, y in zip(old, new, strict=True)]

    def _reduce(self, wanted: Reduce) -> list[str]:
        """Each position in the tile keeps a total of its own, until the loop is over."""
        folds = self._nest.regions.siblings[wanted]
        block = self._fold_blocks.get(folds[0])
        shape = self.shape(wanted.free, *([block] if block else []))
        totals = [self._filled(fold.inits, shape) for fold in folds]
        own = {block.axis: block} if block else {}
        looped = (axis for axis in wanted.axes if axis not in own or axis not in self._resident)
        steps = [(axis, own[axis].size if axis in own else 1) for axis in looped]
        with contextlib.ExitStack() as loops:
            start, running = "0", totals
            for level in levels_of(folds, steps):
                start = loops.enter_context(self._level_loop(level, start, own.get(level.axis)))
                if level.starts_afresh:
                    running = loops.enter_context(self._afresh(folds, running, shape))
            for fold, names in zip(folds, running, strict=True):
                self._step(fold, names, shape, block)
        for fold, names in zip(folds, totals, strict=True):
            if block and self.shape(wanted.free):
                names = self._collective("reduce", fold, names, block, ", keep_dims=True")
            elif block:
                flat = [self.assign(f"tl.reshape({name}, [{block.size}])") for name in names]
                names = self._collective("reduce", fold, flat, block._replace(dimension=0))
            self.scope.values[fold] = list(map(_unpacked, names, fold.inits))
        return list(self.scope.values[wanted])

    @contextlib.contextmanager
    def _scan_loop(self, scan: Scan, block: Block) -> Iterator[None]:
        # Over the whole tile, since Triton fails on a scan whose result is then broadcast.
        inits, others = scan.inits, mask_of(self._nest.grid) & ~block.axis.free
        shape, is_looped = self.shape(others, block), block.size < block.axis.extent
        before = self._filled(inits, shape) if is_looped else []
        with self.axis_loop(block.axis, block):
            inputs = self._filled(scan.inputs, shape)
            names = self._collective("associative_scan", scan, inputs, block)
            if is_looped:
                names = self._call(scan.combiner, [*before, *names])
                position = self.value(block.axis)
                is_last = self.assign(f"{position} % {block.size} == {block.size - 1}")
                for total, name, init in zip(before, names, inits, strict=True):
                    last = self.broadcast(_last(name, init, is_last, block), shape)
                    self.scope.lines.append(f"{total} = {last}")
            self.scope.values[scan] = list(map(_unpacked, names, inits))
            yield


def _last(name: str, like: Value, is_last: str, block: Block) -> str:
    """Triton cannot index a tensor, but xor with zeros keeps exactly the bits of one element."""
    bits = name if like.dtype is PRED else primitives.bitcast(name, like.dtype.storage)
    last = f"tl.xor_sum(tl.where({is_last}, {bits}, 0), {block.dimension}, keep_dims=True)"
    return last if like.dtype is PRED else primitives.bitcast(last, like.dtype)
