"""On a CPU, cuts a loop's invariant matrices into the panels that products read, before the loop.

One with short rows that is only summed over, as in a regression, is transposed instead.

It leaves the packing in the body as a copy, which `simplify_loops` then hoists.
"""

from jax_kiln.codegen.analysis.loop_state import invariant_numbers, state_number, trips_of
from jax_kiln.codegen.families.cpu.packed_product.schedule import panel_width
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.builder import Builder, rewrite
from jax_kiln.hlo.dtypes import F32, F64
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS

_FEWEST_TRIPS = 8
_MOST_ROWS = 96  # With more on the other side, packing is a small part of the product.
_MOST_BYTES = 16 << 20  # For each loop. A large model's weights must not be held twice.
_LONG_ROW = 8  # Vectors. Beside so many, the end of a row costs little.

Users = dict[Instruction, list[Instruction]]


def _packed(b: Builder, matrix: Instruction, depth_dim: int, width: int, lanes: int) -> Instruction:
    """The same matrix, read back from a copy that is stored as [panel, depth, width].

    If panels do not divide it, the copy is [depth, columns], with rows of whole vectors.
    """
    upright = b.transpose(matrix, (depth_dim, 1 - depth_dim))
    depth, columns = upright.dims
    if columns % width:
        rows = b.make("copy", [b.pad(upright, 1, 0, -columns % lanes)])
        return b.transpose(b.slice(rows, 1, 0, columns), (depth_dim, 1 - depth_dim))
    panels = b.transpose(b.reshape(upright, (depth, columns // width, width)), (1, 0, 2))
    again = b.reshape(b.transpose(b.make("copy", [panels]), (1, 0, 2)), upright.dims)
    return b.transpose(again, (depth_dim, 1 - depth_dim))


def _is_only_summed(matrix: Instruction, users: Users, target: Target) -> bool:
    """Whether it goes, perhaps through arithmetic, only into reductions and plain products."""
    inside, pending = {matrix}, [matrix]
    while pending:
        for user in users[pending.pop()]:
            if user.opcode == "transpose" or OPS[user.opcode].category is Category.ELEMENTWISE:
                pending += [user] * (user not in inside)
                inside.add(user)
            elif user.opcode not in ("dot", "reduce") or target.is_tiled(user):
                return False
    others = {x for each in inside - {matrix} for x in each.operands} - inside
    return all(x.opcode == "broadcast" for x in others)


def _transpose_short_rows(loop: Instruction, target: VectorTarget) -> bool:
    """Vectors then run along its columns, whichever way the sums go."""
    body, invariant, room = loop.called[1], invariant_numbers(loop), _MOST_BYTES
    users, chosen = body.users(), set[Instruction]()
    for x in body.instructions:
        if state_number(body, x) in invariant and x.shape.rank == 2 and x.shape.nbytes <= room:
            users[x] = [each for each in users[x] if each is not body.root]
            (rows, length), lanes = x.dims, target.lanes
            is_tall = 1 < length < _LONG_ROW * lanes and rows >= 4 * max(length, lanes)
            if is_tall and users[x] and _is_only_summed(x, users, target):
                chosen.add(x)
                room -= x.shape.nbytes
    b = Builder()
    for x in body.instructions if chosen else ():
        b.append(x)
        if x in chosen:
            b.source = x.source
            again = b.transpose(b.make("copy", [b.transpose(x, (1, 0))]), (1, 0))
            for user in users[x]:
                user.operands = [again if each is x else each for each in user.operands]
    body.instructions = b.instructions or body.instructions
    return bool(chosen)


def _pack(loop: Instruction, target: VectorTarget) -> bool:
    body, invariant, room = loop.called[1], invariant_numbers(loop), _MOST_BYTES
    copies: dict[tuple[Instruction, int, int], Instruction] = {}

    def pack(b: Builder, x: Instruction) -> Instruction | None:
        nonlocal room
        if x.opcode != "dot" or x.dtype not in (F32, F64) or not target.is_tiled(x):
            return None
        width, lanes = panel_width(target, x.dtype), target.lanes_of(x.dtype)
        for side, matrix in enumerate(x.operands):
            source = matrix.operands[0] if matrix.opcode == "transpose" else matrix
            batch, free, inner = x["numbers"].roles(side, matrix.shape.rank)
            if state_number(body, source) not in invariant or batch or len(free) * len(inner) != 1:
                continue
            columns, nbytes = matrix.dims[free[0]], matrix.shape.nbytes
            is_ready = (
                source is matrix and inner == (0,) and (columns > width or not columns % lanes)
            )
            rows = x.shape.size // columns
            if rows > _MOST_ROWS or (columns % width and (is_ready or rows > columns)):
                continue
            if (way := (matrix, inner[0], width)) not in copies and nbytes <= room:
                copies[way], room = _packed(b, *way, lanes), room - nbytes
            if way in copies:
                operands = list(x.operands)
                operands[side] = copies[way]
                return b.append(x.clone(operands))
        return None

    return rewrite(body, pack)


def pack_invariants(module: Module, target: Target) -> bool:
    if not isinstance(target, VectorTarget):
        return False
    loops = [x for x in module.host_instructions() if x.opcode == "while"]
    long = [x for x in loops if trips_of(x) not in range(_FEWEST_TRIPS)]
    return any([change(x, target) for x in long for change in (_pack, _transpose_short_rows)])
