"""Translates a kernel's loop programs into the source of one Triton function."""

from collections.abc import Sequence
from typing import cast

from jax_kiln.codegen.gpu import shared
from jax_kiln.codegen.gpu.nests import NestEmitter
from jax_kiln.codegen.gpu.primitives import BYTE_FLOATS, factor_type, pointer_type, type_name
from jax_kiln.codegen.gpu.sizes import Sizes, needs_literals
from jax_kiln.codegen.gpu.tiles import indented
from jax_kiln.codegen.gpu.triton_compiler import TensorMap, TritonKernel
from jax_kiln.codegen.kernel.values import Constant, Load
from jax_kiln.codegen.kernel.windows import MatrixWindow, find_window
from jax_kiln.codegen.loops.counting import block_count, task_count
from jax_kiln.codegen.loops.ir import (
    Barrier,
    Block,
    Compute,
    For,
    If,
    LoopProgram,
    Matmul,
    Parallel,
    Statement,
    While,
    tensor_size,
    walk,
)
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.errors import bug

_IMPORTS = """import triton
import triton.language as tl
from triton.language.extra import libdevice"""


def _rank(body: Sequence[Statement]) -> int:
    tilings = [each.tiling for each in walk(body) if isinstance(each, Compute)]
    blocks = [x for each in tilings for x in (*each.blocks, *dict(each.fold_blocks).values())]
    return max((block.dimension + 1 for block in blocks), default=0)


class _Translator(NestEmitter):
    def __init__(
        self, program: LoopProgram, prefix: str, maps: dict[TensorMap, str], sizes: Sizes
    ) -> None:
        """`maps` gets the name of each tensor map that it uses."""
        rank = min(_rank(program.body), 2)  # That of variables and factors. A nest may have more.
        super().__init__(program, rank, prefix, sizes)
        self.maps, self.maps_tensors = maps, program.maps_tensors

    def _now(self, value: Value) -> str:
        """A scalar, from what memory holds at this point."""
        with self.nested(is_fence=True):
            self.pairs = {}
            return str(self.value(value))

    def _bind_matrix(self, down: Value, across: Value) -> list[int]:
        """Returns the shape of its tile."""
        for dimension, axis in enumerate((down, across)):
            self.bind(axis, "0", Block(axis, tensor_size(axis.extent), dimension))
        return self.shape(down.free | across.free)

    def _window(self, load: Value, w: MatrixWindow, down: Value) -> str:
        assert isinstance(load, Load)
        element, size = (
            (factor_type(load.dtype), load.dtype.itemsize),
            (w.down.extent, w.across.extent),
        )
        described = TensorMap(load.buffer, *element, (w.height, w.width), w.pitch, size)
        name = self.maps.setdefault(described, f"m{len(self.maps)}")
        top, left = (f"tl.cast({self.value(x)}, tl.int32)" for x in (w.top, w.left))
        return self.assign(f"{name}.load([{top}, {left}]){'.T' * (w.down is not down)}")

    def _factor(self, value: Value, down: Value, across: Value, depth: Value) -> str:
        """A whole tile, with zeros beyond the end of the axis that is summed over."""
        with self.nested(is_fence=True):
            self.pairs = {}
            if self.maps_tensors and (window := find_window(value, down, across)):
                return self._window(value, window, down)
            shape = self._bind_matrix(down, across)
            is_load = isinstance(value, Load) and value.buffer >= 0
            if is_load and value.dtype in BYTE_FLOATS and self.shape(value.free) == shape:
                # A cast of the loaded bytes would take them through registers.
                return self.load(cast(Load, value), BYTE_FLOATS[value.dtype])
            name, valid = self.value(value), self.validity(depth.free)
            if valid and not (is_load and value.free & depth.free):
                name = f"tl.where({valid[0]}, {name}, 0)"
            tile = self.broadcast(name, shape)
            if value.dtype in BYTE_FLOATS:
                tile += f".to({BYTE_FLOATS[value.dtype]}, bitcast=True)"
            return self.assign(tile)

    def _matmul(self, s: Matmul) -> None:
        (m,), (k,) = s.m, s.k
        assert isinstance(s.adds, Constant)
        a, b = self._factor(s.a, m, k, k), self._factor(s.b, k, s.n, k)
        with self.nested(is_fence=True):
            self._bind_matrix(m, s.n)
            sums = self.variable(s.result.buffer, s.result)
        precision = "ieee" if s.precision == "highest" else "tf32"
        options = f'input_precision="{precision}", out_dtype={type_name(s.result.dtype)}'
        if s.a.dtype in BYTE_FLOATS:  # An sm_90's tensor cores keep only 14 bits of such a sum.
            options += f", max_num_imprecise_acc={tensor_size(k.extent)}"
        self.scope.lines.append(
            f"{sums} = tl.dot({a}, {b}, {sums if s.adds.literal else None}, {options})"
        )

    def _while(self, loop: While) -> None:
        self.body(loop.test)
        goes_on = self.assign(self._now(loop.condition))
        with self.nested(f"while {goes_on}:"):
            self.body([*loop.body, *loop.test])
            self.scope.lines.append(f"{goes_on} = {self._now(loop.condition)}")

    def body(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Compute(nest=nest, tiling=tiling):
                    usual, self.rank = self.rank, max(self.rank, _rank([statement]))
                    self.emit(nest, tiling)
                    self.rank = usual
                case Barrier():
                    self.scope.lines.append("tl.debug_barrier()")
                case Matmul():
                    self._matmul(statement)
                case Parallel(axes=axes, body=body):
                    self.spread_over_programs(axes, {})
                    self.body(body)
                case For(axis=axis, body=body, start=start, stop=stop):
                    end = self._now(stop) if stop else axis.extent
                    # From 0, or Triton knows nothing of the addresses and loads element by element.
                    first = self._now(start) if start else None
                    hints = ", num_stages=1" * statement.is_brief
                    # Addresses that are hoisted out of attention's loops make its sums spill.
                    hints += ", disable_licm=True" * (statement.is_brief or bool(start))
                    with self.loop(0, f"{end} - {first}" if first else end, 1, hints) as counter:
                        self.bind(
                            axis, self.assign(f"{counter} + {first}") if first else counter, None
                        )
                        self.body(body)
                case While():
                    self._while(statement)
                case If(condition=condition, body=body, otherwise=otherwise):
                    for header, branch in (
                        (f"if {self._now(condition)}:", body),
                        ("else:", otherwise),
                    ):
                        with self.nested(header):
                            self.body(branch)
                case _:
                    raise bug(f"a GPU has no {type(statement).__name__}")


def _over_tasks(program: LoopProgram, number: int, sizes: Sizes) -> str:
    """The loop of a persistent block. Flattened, it loads for one task during the one before."""
    if not (blocks := program.persistent_blocks):
        return ""
    end = sizes.argument((number, "tasks"), task_count(program))
    step = sizes.argument((number, "blocks"), blocks)
    return f"for program in tl.range(block, {end}, {step}, flatten=True):"


def translate(name: str, programs: Sequence[LoopProgram]) -> TritonKernel:
    """Several programs share one launch, each with its own range of blocks."""
    lines, helpers, maps = ["block = tl.program_id(0)"], list[str](), dict[TensorMap, str]()
    is_joined = len(programs) > 1
    sizes = Sizes(most=0) if any(map(needs_literals, programs)) else Sizes()
    if static_bytes := max((shared.layout(x)[1] for x in programs), default=0):
        lines.append(shared.declaration(static_bytes))
    for n, program in enumerate(programs):
        blocks = sizes.argument(n, block_count(program)) if is_joined else ""
        t = _Translator(program, f"n{n}v" if is_joined else "v", maps, sizes)
        with t.nested(f"if (block >= 0) & (block < {blocks}):" * is_joined):
            t.scope.lines += [] if program.persistent_blocks else ["program = block"]
            with t.nested(_over_tasks(program, n, sizes)):
                t.body(program.body)
        lines += t.top.lines + [f"block -= {blocks}"] * is_joined
        helpers += (text for _, text in t.helpers.values())
    pointers = [pointer_type(buffer.dtype) for x in programs[:1] for buffer in x.buffers]
    numbered = [
        f"{x}{n}" for x, each in (("s", sizes.numbers), ("p", pointers)) for n in range(len(each))
    ]
    parameters = ", ".join([*maps.values(), *numbered])
    function = "\n".join(["@triton.jit", f"def {name}({parameters}):", *indented(lines)])
    source = "\n\n\n".join([_IMPORTS, *helpers, function]) + "\n"
    warps, stages = (
        max([1, *counts]) for counts in ([x.warps for x in programs], [x.stages for x in programs])
    )
    return TritonKernel(
        name,
        source,
        tuple(pointers),
        warps,
        stages,
        tuple(maps),
        static_bytes,
        tuple(sizes.numbers),
    )
