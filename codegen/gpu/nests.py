"""Emits maps, reductions, scans and scatters."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax_kiln.codegen.gpu import primitives
from jax_kiln.codegen.gpu.schedule import Block, choose_schedule
from jax_kiln.codegen.gpu.target import GpuTarget
from jax_kiln.codegen.gpu.tiles import TileEmitter, indented
from jax_kiln.codegen.kernel.ir import (
    Combiner,
    Nest,
    mask_of,
    needs_wide_indices,
    reads_what_it_writes,
)
from jax_kiln.codegen.kernel.regions import Regions, fold_inits, fold_inputs
from jax_kiln.hlo.dtypes import PRED
from jax_kiln.hlo.scalar import Value


class Body(NamedTuple):
    """The code for one nest. It finds its program's number in `program`."""

    lines: list[str]
    programs: int
    warps: int
    stages: int = 1
    helpers: Sequence[str] = ()


def _packed(name: str, value: Value) -> str:
    """Triton's reductions and scans mishandle booleans, so those travel as integers."""
    return f"{name}.to(tl.int32)" if value.dtype is PRED else name


def _unpacked(name: str, value: Value) -> str:
    return f"({name} != 0)" if value.dtype is PRED else name


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names)


class NestEmitter(TileEmitter):
    def __init__(self, nest: Nest, target: GpuTarget, prefix: str) -> None:
        self.nest, self.regions, self.prefix = nest, Regions(nest), prefix
        self.schedule = choose_schedule(nest, self.regions, target)
        super().__init__(self.schedule.rank, needs_wide_indices(self.regions.values), prefix)
        self._helpers: dict[Combiner, tuple[str, str]] = {}

    def emit(self) -> Body:
        nest, blocks, looped = self.nest, self.schedule.blocks, self.schedule.looped
        scan = next((x for x in self.regions.main.values if x.op == "scan"), None)
        walked = [axis for axis in looped if scan or not self._is_resident(axis)]
        spread = [axis for axis in nest.grid if axis not in walked]
        program = self.assign(f"program.to({self.index_type})")
        programs = self.spread_over_programs(program, spread, blocks)
        with contextlib.ExitStack() as loops:
            for axis in walked:
                if scan:
                    loops.enter_context(self._scan_loop(scan, blocks[axis]))
                else:
                    loops.enter_context(self.axis_loop(axis, blocks.get(axis)))
            # One element may be loaded by several threads, but only one of them stores it.
            is_in_place = reads_what_it_writes(nest, self.regions.values)
            has_several = bool(nest.serial) or sum(len(store.values) for store in nest.stores) > 1
            self.store(nest.stores, may_race=is_in_place and has_several)
            if nest.serial:
                self.scope.lines.append("tl.debug_barrier()")
        helpers = [text for _, text in self._helpers.values()]
        return Body(self.top.lines, programs, self.schedule.warps, helpers=helpers)

    def _is_resident(self, axis: Value) -> bool:
        """Whether the tile holds the whole of a row, so that all passes over it share registers."""
        block = self.schedule.blocks.get(axis)
        return axis in self.schedule.looped and block is not None and block.size >= axis.extent

    def _function(self, combiner: Combiner) -> str:
        if combiner not in self._helpers:
            name, inner = f"combine_{self.prefix}{len(self._helpers)}", TileEmitter(0, False, "t")
            parameters = [f"x{n}" for n in range(len(combiner.formals))]
            for formal, parameter in zip(combiner.formals, parameters, strict=True):
                inner.top.values[formal] = _unpacked(parameter, formal)
            results = [_packed(inner.value(x), x) for x in combiner.results]
            body = indented([*inner.top.lines, f"return {_listed(results)}"])
            text = "\n".join(["@triton.jit", f"def {name}({_listed(parameters)}):", *body])
            self._helpers[combiner] = name, text
        return self._helpers[combiner][0]

    def _assign_all(self, count: int, expression: str) -> list[str]:
        if count == 1:
            return [self.assign(expression)]
        whole = self.assign(expression)
        return [self.assign(f"{whole}[{n}]") for n in range(count)]

    def _combined(self, fold: Value, totals: Sequence[str], inputs: Sequence[str]) -> list[str]:
        call = f"{self._function(fold.attr.combiner)}({_listed([*totals, *inputs])})"
        return self._assign_all(len(totals), call)

    def _filled(self, values: Sequence[Value], shape: list[int]) -> list[str]:
        return [self.assign(self.broadcast(_packed(self.value(x), x), shape)) for x in values]

    def _collective(
        self, operation: str, fold: Value, names: Sequence[str], block: Block, options: str = ""
    ) -> list[str]:
        tensors = names[0] if len(names) == 1 else f"({_listed(names)})"
        function = self._function(fold.attr.combiner)
        call = f"tl.{operation}({tensors}, {block.dimension}, {function}{options})"
        return self._assign_all(len(names), call)

    def compute(self, value: Value, args: list[Any]) -> Any:
        if value.op in ("reduce", "dot"):
            return self._reduce(value)
        return super().compute(value, args)

    def _step(
        self, fold: Value, totals: Sequence[str], shape: list[int], block: Block | None
    ) -> None:
        inputs = self._filled(fold_inputs(fold), shape)
        if fold.op == "reduce":
            new = self._combined(fold, totals, inputs)
        elif fold.args[0].dtype.is_float:
            new = [self.assign(f"tl.fma({_listed([*inputs, *totals])})")]
        else:
            new = [self.assign(f"{inputs[0]} * {inputs[1]} + {totals[0]}")]
        valid = self.validity(block.axis.free) if block else []
        for total, name in zip(totals, new, strict=True):
            new_total = f"tl.where({valid[0]}, {name}, {total})" if valid else None
            self.scope.lines.append(f"{total} = {new_total or self.broadcast(name, shape)}")

    def _reduce(self, wanted: Value) -> list[str]:
        """Each position in the tile keeps a total of its own, until the loop is over."""
        folds = self.regions.siblings[wanted]
        block = self.schedule.fold_blocks.get(folds[0])
        shape = self.shape(wanted.free, *([block] if block else []))
        totals = [self._filled(fold_inits(fold), shape) for fold in folds]
        with contextlib.ExitStack() as loops:
            for axis in wanted.attr.axes:
                if not block or axis is not block.axis:
                    loops.enter_context(self.axis_loop(axis, None))
                elif not self._is_resident(axis):
                    loops.enter_context(self.axis_loop(axis, block))
            for fold, names in zip(folds, totals, strict=True):
                self._step(fold, names, shape, block)
        for fold, names in zip(folds, totals, strict=True):
            if block and self.shape(wanted.free):
                names = self._collective("reduce", fold, names, block, ", keep_dims=True")
            elif block:
                flat = [self.assign(f"tl.reshape({name}, [{block.size}])") for name in names]
                names = self._collective("reduce", fold, flat, block._replace(dimension=0))
            self.scope.values[fold] = list(map(_unpacked, names, fold_inits(fold)))
        return list(self.scope.values[wanted])

    @contextlib.contextmanager
    def _scan_loop(self, scan: Value, block: Block) -> Iterator[None]:
        # Over the whole tile, since Triton fails on a scan whose result is then broadcast.
        inits, others = fold_inits(scan), mask_of(self.nest.grid) & ~block.axis.free
        shape, is_looped = self.shape(others, block), block.size < block.axis.extent
        before = self._filled(inits, shape) if is_looped else []
        with self.axis_loop(block.axis, block):
            inputs = self._filled(fold_inputs(scan), shape)
            names = self._collective("associative_scan", scan, inputs, block)
            if is_looped:
                names = self._combined(scan, before, names)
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
