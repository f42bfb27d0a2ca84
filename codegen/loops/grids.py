"""Turns a fusion that holds a `grid` into one program's statements, whose nests have no tiling.

The body has been through the passes, so it is lowered as a loop's steps are. The program's ids are
axes, and most offsets are therefore sums of axes, whose bounds show that they need no mask.
"""

import collections
import dataclasses
from collections.abc import Sequence

from jax_kiln.codegen.analysis.dataflow import Output, array_of, inputs_of
from jax_kiln.codegen.analysis.loop_state import invariant_numbers
from jax_kiln.codegen.kernel.builder import ValueBuilder
from jax_kiln.codegen.kernel.ir import Kernel, Nest, Store
from jax_kiln.codegen.kernel.values import Fold, Load, only, reachable
from jax_kiln.codegen.loops.ir import (
    Compute,
    LoopProgram,
    Statement,
    bodies_of,
    with_bodies,
)
from jax_kiln.codegen.loops.lowering import StepWriter
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.grids import BlockPosition, RefAccess, parameters_of
from jax_kiln.hlo.scalar import Index
from jax_kiln.hlo.shape import Dims, Shape


@dataclasses.dataclass(eq=False, kw_only=True)
class GridKernel(Kernel):
    program: LoopProgram
    """What each point of `ids` does."""
    builder: ValueBuilder
    ids: Index
    independent: Index
    """Those along which no program needs what another has left in scratch."""
    scratch: dict[int, Dims]
    """The local buffers that keep their contents from one program to the next, with their sizes."""
    accesses: dict[int, list[list[BlockPosition]]]
    """For each output, where each of its loads and stores is."""
    workspaces: range
    """Results that only the kernel itself uses."""


class _Writer(StepWriter):
    def __init__(self, fusion: Instruction, target: Target) -> None:
        super().__init__(fusion, target)
        self.accesses: dict[int, list[list[BlockPosition]]] = collections.defaultdict(list)

    def compute(self, fusion: Instruction, buffers: Sequence[int]) -> None:
        root = fusion.called[0].root
        op, ref = OPS[root.opcode], 0
        if isinstance(op, RefAccess):
            ref = root.operands[0]["number"]
        if root.opcode == "store":  # It writes to its ref as though that were its result.
            fusion, buffers = fusion.clone(fusion.operands), [*buffers[:-1], buffers[ref]]
            fusion.shape = fusion.operands[ref].shape
        nests = self.nests_of(fusion, buffers)
        self.p.extend([Compute(nest) for nest in nests])
        if isinstance(op, RefAccess) and root.has_side_effect:
            self.accesses[buffers[ref]].append(op.places(self.b, root, self.b.axes(op.dims(root))))
        elif len(nests) == 1:
            self._remember(fusion, buffers[len(fusion.operands) :], nests[0])

    def _remember(self, fusion: Instruction, results: Sequence[int], nest: Nest) -> None:
        """The integers that are made from axes alone."""
        for store in nest.stores:
            array, value = Output(fusion, results.index(store.buffer)), store.values[0]
            is_integer = not array.shape.dims and not array.shape.dtype.part.is_float
            if is_integer and not nest.grid and not store.mask:
                if not any(isinstance(x, (Load, Fold)) for x in reachable([value])):
                    self.known[array] = value

    def step(self, x: Instruction, inputs: list[int], outputs: list[int]) -> None:
        if x.opcode != "fusion":
            is_loop = x.opcode == "while"
            given = list(map(array_of, inputs_of(x)[0 if is_loop else 1 :]))
            for n in invariant_numbers(x) if is_loop else range(len(given)):
                for callee in x.called if given[n] in self.known else ():
                    self.known[Output(callee.parameters[0], n)] = self.known[given[n]]
        super().step(x, inputs, outputs)

    def local(self, shape: Shape) -> int:
        return super().local(shape if shape.nbytes else Shape(S32))


def _without_stores(body: Sequence[Statement], loaded: set[int]) -> list[Statement]:
    kept: list[Statement] = []
    for s in body:
        if not isinstance(s, Compute):
            kept.append(with_bodies(s, [_without_stores(each, loaded) for each in bodies_of(s)]))
        elif stores := [x for x in s.nest.stores if x.buffer >= 0 or x.buffer in loaded]:
            kept.append(Compute(dataclasses.replace(s.nest, stores=stores)))
    return kept


def _remove_dead_stores(program: LoopProgram) -> None:
    """Such as those of the scalars that are known."""
    before = None
    while (loaded := {x.buffer for x in only(Load, program.values())}) != before:
        program.body, before = _without_stores(program.body, loaded), loaded


def lower_grid(fusion: Instruction, grid: Instruction, target: Target) -> GridKernel:
    w, parameters, count = (
        _Writer(fusion, target),
        parameters_of(grid),
        len(grid.operands),
    )
    ids = tuple(map(w.b.new_axis, grid["sizes"]))
    w.known |= {Output(x): axis.to(S32) for x, axis in zip(parameters.ids, ids, strict=True)}
    numbers = [w.local(x.shape) for x in parameters.ids]
    for number, axis in zip(numbers, ids, strict=True):  # For control flow that starts from one.
        w.p.add(Compute(Nest((), [Store(number, w.b.index(0), (axis.to(S32),))])))
    outputs = range(count, count + len(parameters.outputs))
    scratch = {w.local(x.shape): x.dims + (2,) * x.dtype.is_complex for x in parameters.scratch}
    refs = [*outputs, *range(grid["updated"], count), *scratch]
    w.p.extend(w.block(grid.called[0], numbers + refs, [])[0])
    _remove_dead_stores(program := w.p.program)
    return GridKernel(
        program.buffers,
        count,
        [],
        program=program,
        builder=w.b,
        ids=ids,
        independent=tuple(ids[dim] for dim in grid["independent"] if dim < len(ids)),
        scratch=scratch,
        accesses={n: w.accesses[n] for n in outputs if w.accesses[n]},
        workspaces=range(outputs.stop, count + len(fusion.shape.leaves())),
    )
