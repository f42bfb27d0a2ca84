"""A CPU's Cholesky factors of matrices that exceed one core's cache, a panel at a time.

Most of the work is then in products and solves, which all threads share. All matrices are
[batch, rows, columns].
"""

from jax_kiln.codegen.expansions.blocked_matrices import less_product, solve_in_chunks, transposed
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Instruction
from jax_kiln.support.integers import ceil_div, round_up

WIDEST_PANEL = 512
_PANELS = 6  # Or more, if these would be too wide. Each has its own kernels to compile.


def panel_width(n: int) -> int:
    return round_up(ceil_div(n, max(_PANELS, ceil_div(n, WIDEST_PANEL))), 32)


def cholesky(b: Builder, a: Instruction, chunk: int) -> Instruction:
    """Left-looking, from the lower triangle. A solve takes `chunk` right-hand sides at a time."""
    if (n := a.dims[1]) <= WIDEST_PANEL:
        return b.make("eliminate", [a], method="cholesky")
    panels, done, a = [], None, transposed(b, a)  # `done` is the factor's rows, right of the panel.
    for start in range(0, n, width := panel_width(n)):
        own, rest = min(width, n - start), n - start
        panel = b.slice(b.slice(a, 1, start, start + own), 2, start, n)
        if done:
            panel = less_product(b, panel, transposed(b, b.slice(done, 2, 0, own)), done)
        parts = [corner := cholesky(b, transposed(b, b.slice(panel, 2, 0, own)), chunk)]
        if own < rest:
            rows = solve_in_chunks(b, corner, b.slice(panel, 2, own, rest), False, chunk)
            done = b.concatenate([b.slice(done, 2, own, rest), rows], 1) if done else rows
            parts.append(transposed(b, rows))
        panels.append(b.pad(b.concatenate(parts, 1), 1, start, 0))
    return b.concatenate(panels, 2)
