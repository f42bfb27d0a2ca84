"""Flops, transcendentals and bytes."""

import math
from typing import NamedTuple

from jax_kiln.codegen.analysis.dataflow import joined_in
from jax_kiln.codegen.cost import custom
from jax_kiln.codegen.loops.lowering import loop_in
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.collectives import transfer_kind
from jax_kiln.hlo.ops.grids import grid_in

_ONE_FOR_ONE = (Category.ELEMENTWISE, Category.MOVEMENT)


class Counts(NamedTuple):
    flops: float = 0
    transcendentals: float = 0
    bytes_accessed: float = 0

    def plus(self, other: "Counts", times: float = 1) -> "Counts":
        return Counts(*(mine + theirs * times for mine, theirs in zip(self, other, strict=True)))


def _bytes_written(root: Instruction, updated: int) -> int:
    """An update in place writes only what changes, and a scatter reads that first."""
    if not updated:
        return 0 if root.opcode == "allocate" else root.shape.nbytes
    if root.opcode == "dynamic-update-slice":
        return root.operands[1].shape.nbytes
    leaves, count = root.shape.leaves(), root.operands[updated + 1].shape.size
    changed = sum(min(count, x.size) * x.dtype.itemsize for x in leaves[:updated])
    return 2 * changed + sum(x.nbytes for x in leaves[updated:])


def _bytes_accessed(fused: Computation) -> int:
    """Each byte counts once. Under a slice or a gather, only as many are read as it keeps."""
    updated = OPS[fused.root.opcode].updated_operands(fused.root)
    wanted = {fused.root: math.inf}  # How many elements, with any repeats.
    for x in reversed(fused.instructions):
        is_one_for_one = x.operands and OPS[x.opcode].category in _ONE_FOR_ONE
        count = min(wanted.get(x, 0), x.shape.size) if is_one_for_one else math.inf
        for n, operand in enumerate(x.operands):
            is_index = n and x.opcode == "gather"
            wanted[operand] = wanted.get(operand, 0) + (math.inf if is_index else count)
    read = (
        min(x.shape.nbytes, wanted.get(x, 0) * x.dtype.itemsize) for x in fused.parameters[updated:]
    )
    return _bytes_written(fused.root, updated) + int(sum(read))


def count_fusion(fusion: Instruction) -> Counts:
    (fused,) = fusion.called
    if joined_in(fusion):
        return _count_computation(fused)
    if grid := grid_in(fusion):  # Its blocks stay in the cache, and its arrays pass by once.
        counts = Counts().plus(_count_computation(grid.called[0]), math.prod(grid["sizes"]))
        return counts._replace(bytes_accessed=sum(x.shape.nbytes for x in (grid, *grid.operands)))
    if loop := loop_in(fusion):  # Its state stays in registers, and its arrays pass by once.
        nbytes = sum(x.shape.nbytes for x in fusion.operands)
        return _count_control_flow(loop)._replace(bytes_accessed=nbytes)
    flops = sum(OPS[each.opcode].flops(each) for each in fused.instructions)
    functions = sum(x.shape.size for x in fused.instructions if OPS[x.opcode].is_transcendental)
    share = fusion.attrs.get("executed", 1)
    return Counts(flops * share, functions * share, _bytes_accessed(fused))


def count_step(x: Instruction) -> Counts:
    """For what the host program does in one go. Control flow counts for nothing here."""
    if x.opcode == "fusion":
        return count_fusion(x)
    if "tasks" in x.attrs:  # A loop whose trips are shared out is one step.
        return _count_control_flow(x)
    if x.opcode == "custom-call":
        flops, nbytes, _ = custom.cost_of(x)
        return Counts(flops, 0, nbytes)
    if transfer_kind(x):
        return Counts(OPS[x.opcode].flops(x), 0, x.shape.nbytes + x.operands[0].shape.nbytes)
    return Counts()


def _count_control_flow(x: Instruction) -> Counts:
    totals = [_count_computation(callee) for callee in x.called]
    if x.opcode == "conditional":
        return max(totals)
    return Counts().plus(totals[0].plus(totals[1]), x.attrs.get("trips", 1))


def _count_computation(computation: Computation) -> Counts:
    total = Counts()
    for x in computation.instructions:
        is_control_flow = x.opcode in ("while", "conditional")
        if any(counts := _count_control_flow(x) if is_control_flow else count_step(x)):
            total = total.plus(counts)
    return total


def count_module(module: Module) -> Counts:
    """A loop of unknown length counts once, and a conditional as its most expensive branch."""
    return _count_computation(module.entry)
