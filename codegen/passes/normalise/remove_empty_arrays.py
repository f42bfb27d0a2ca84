"""Leaves no computation that reads or makes an array without elements, so kernels need not care."""

from jax_kiln.hlo.builder import Builder, rewrite_all
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.collectives import TRANSFERS
from jax_kiln.hlo.ops.reduction import inputs_and_inits


def _remove(b: Builder, x: Instruction) -> Instruction | None:
    if 0 not in x.dims and not x.shape.is_tuple and all(0 not in each.dims for each in x.operands):
        return None
    if x.opcode in TRANSFERS:
        return b.zeros(x.shape)
    if OPS[x.opcode].category is Category.HOST or x.opcode == "constant":
        return None
    leaves = x.shape.leaves()
    if x.opcode == "rng-bit-generator" and not leaves[1].size:
        return b.tuple([x.operands[0], b.zeros(leaves[1])])
    if x.opcode == "gather" and x.shape.size and x.operands[0].shape.size:
        return None  # Only the index vectors are empty.
    if not leaves[0].size or x.opcode in ("dot", "convolution", "gather", "fft"):
        return b.one_or_tuple([b.zeros(leaf) for leaf in leaves])
    present = [each for each in x.operands if each.shape.size]
    if len(present) == len(x.operands):
        return None
    if x.opcode == "concatenate":
        return b.concatenate(present, x["dimension"])
    if x.opcode in ("reduce", "reduce-window"):
        _, inits = inputs_and_inits(x)
        return b.one_or_tuple([b.broadcast(init, leaves[0].dims, ()) for init in inits])
    if x.opcode in ("pad", "select-and-scatter"):
        return b.broadcast(x.operands[-1], x.dims, ())
    updated = x.operands[: OPS[x.opcode].updated_operands(x)]
    if x.opcode == "scatter" and x.operands[-1].shape.size:  # Only the index vectors are empty.
        return None
    return b.one_or_tuple(updated)


def remove_empty_arrays(module: Module) -> bool:
    return rewrite_all(module, _remove)
