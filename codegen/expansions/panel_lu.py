"""A CPU's LU factors of large square matrices, a panel at a time.

LAPACK factorises the panels. The rest of the work is in products and solves, which all threads
share. All matrices are [batch, rows, columns].
"""

from jax_kiln.codegen.expansions.blocked_matrices import (
    Arrays,
    less_product,
    solve_in_chunks,
    take_rows,
)
from jax_kiln.codegen.expansions.panel_cholesky import panel_width
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.shape import Shape, tuple_shape

_COLUMN_MAJOR = 1, 2, 0


def _factorised(b: Builder, panel: Instruction, getrf: Instruction) -> Arrays:
    batch, _, width = panel.dims
    shape = tuple_shape([panel.shape, Shape(S32, (batch, width)), Shape(S32, (batch,))])
    layouts = {"operand_layouts": (_COLUMN_MAJOR,), "result_layouts": (_COLUMN_MAJOR, None, None)}
    call = b.make("custom-call", [panel], shape, (), **getrf.attrs | layouts)
    factors, pivots, _ = b.unpack(call)
    return factors, b.apply("subtract", pivots, 1)


def _permutation(b: Builder, pivots: Instruction, count: int) -> Instruction:
    """Where each of `count` rows comes from. Every row goes back through the swaps by itself."""
    batch, swaps = pivots.dims

    def undo(b: Builder, done: Instruction, pivots: Instruction, rows: Instruction) -> Arrays:
        step = b.apply("subtract", swaps - 1, done)
        other = b.reshape(b.dynamic_slice(pivots, 1, step, 1), (batch,))
        row, other = b.broadcast(step, rows.dims, ()), b.broadcast(other, rows.dims, (0,))
        rest = b.select(b.compare(rows, "EQ", other), row, rows)
        return pivots, b.select(b.compare(rows, "EQ", row), other, rest)

    return b.repeat(swaps, [pivots, b.iota((batch, count), 1)], undo)[1]


def lu(b: Builder, a: Instruction, getrf: Instruction, chunk: int) -> Arrays:
    """Both factors in one matrix, and the row that each was swapped with, as LAPACK has them.

    It is right-looking. `getrf` is the call of LAPACK that it replaces, and a solve takes `chunk`
    right-hand sides at a time. Barriers keep a step from gathering through all the earlier ones.
    """
    n, width = a.dims[1], panel_width(a.dims[1])
    finished, pivots, left = [], [], list[Instruction]()  # `left` is the lower factor beside `a`.
    for start in range(0, n, width):
        own, rest = min(width, n - start), n - start
        panel, swaps = _factorised(b, b.slice(a, 2, 0, own), getrf)
        moves = _permutation(b, swaps, rest)
        above, below = b.slice(moves, 1, 0, own), b.slice(moves, 1, own, rest)
        corner, columns = b.slice(panel, 1, 0, own), b.slice(panel, 1, own, rest)
        parts = [*(take_rows(b, x, above) for x in left), corner]
        if own < rest:
            right = b.slice(a, 2, own, rest)
            parts.append(solve_in_chunks(b, corner, take_rows(b, right, above), True, chunk))
            a = b.barrier(less_product(b, take_rows(b, right, below), columns, parts[-1]))
            lower = b.concatenate([*(take_rows(b, x, below) for x in left), columns], 2)
            left = [b.barrier(lower)]
        finished.append(b.barrier(b.concatenate(parts, 2)))
        pivots.append(b.apply("add", swaps, start))
    return b.concatenate(finished, 1), b.concatenate(pivots, 1)
