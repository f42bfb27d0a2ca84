"""Stores the factors of a GPU's large products in the way that tensor cores read fastest.

Copies to shared memory run ahead of the arithmetic only if rows start on 16-byte boundaries. And
only 16-bit factors can be transposed on the way in: the others need their depth innermost.
"""

import math

from jax_kiln.codegen.analysis.contiguity import contiguous_dimension
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import BF16, F32, S8, S32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.contraction import DotNumbers
from jax_kiln.hlo.shape import Shape, picked

_SHORTEST_SIDE = 512  # From here on, the product takes several times as long as a copy.
_ALIGNMENT = 16


def expand(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    dtype = x.operands[0].dtype
    if not isinstance(target, TileTarget):
        return None
    if x["precision"] == "bf16" and any(y.dtype is F32 for y in x.operands) and target.is_tiled(x):
        rounded = [b.convert(y, BF16) for y in x.operands]
        narrow = b.make("dot", rounded, x.shape, **x.attrs)
        return expand(b, narrow, target) or narrow
    if x.operands[1].dtype is not dtype:
        return None
    if dtype is S8 and x.dtype.is_integer and x.dtype.bits < 32:  # Sums wrap around either way.
        wide = b.make("dot", x.operands, Shape(S32), **x.attrs)
        return b.convert(expand(b, wide, target) or wide, x.dtype)
    uses_tensor_cores = dtype in target.factor_types or (
        dtype is F32 and x["precision"] != "highest"
    )
    return _with_stored_factors(b, x) if uses_tensor_cores and target.is_tiled(x) else None


def _with_stored_factors(b: Builder, x: Instruction) -> Instruction | None:
    roles = [x["numbers"].roles(side, each.shape.rank) for side, each in enumerate(x.operands)]
    sizes = [
        [math.prod(picked(each.dims, role)) for role in own]
        for each, own in zip(x.operands, roles, strict=True)
    ]
    if min(*sizes[0][1:], sizes[1][1]) < _SHORTEST_SIDE:
        return None
    itemsize = x.operands[0].dtype.itemsize
    is_deep = [contiguous_dimension(y) in own[2] for y, own in zip(x.operands, roles, strict=True)]
    is_turned = [itemsize != 2 and not each for each in is_deep]

    def lacking(size: int) -> int:
        return -size % (_ALIGNMENT // itemsize)

    more_depth = lacking(sizes[0][2]) if any(is_deep + is_turned) else 0
    more = [0 if is_deep[n] or is_turned[n] else lacking(sizes[n][1]) for n in (0, 1)]
    if not (more_depth or any(more) or any(is_turned)):
        return None
    factors = []
    for side, operand in enumerate(x.operands):
        matrices = b.reshape(b.transpose(operand, sum(roles[side], ())), sizes[side])
        factor = b.pad(b.pad(matrices, 1, 0, more[side]), 2, 0, more_depth)
        if factor is not matrices or is_turned[side]:
            order = (0, 1, 2) if is_deep[side] or is_turned[side] else (0, 2, 1)
            factor = b.transpose(b.barrier(b.transpose(factor, order)), order)
        factors.append(factor)
    numbers = DotNumbers((2,), (2,), (0,), (0,))
    product = b.make("dot", factors, x.shape, numbers=numbers, precision=x["precision"])
    return b.reshape(b.slice(b.slice(product, 1, 0, sizes[0][1]), 2, 0, sizes[1][1]), x.dims)
