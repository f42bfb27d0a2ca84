"""Leaves only ops that the target's kernels can compute."""

import math
from collections.abc import Callable

from jax_kiln.codegen.analysis.loop_state import runs_of
from jax_kiln.codegen.cost.vectors import tile_side
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.builder import Builder, rewrite_all
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.support import lazy

Expansion = Callable[[Builder, Instruction, Target], Instruction | None]

_FEWEST_TRANSPOSED = 256  # Elements of a column.
_FEWEST_REPEATS = 200


def _in(path: str) -> Expansion:
    return lazy.function(f"codegen.expansions.{path}")


def _in_groups(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    """A kernel may take only so many operands."""
    pieces, most = x.operands, target.most_kernel_operands
    if len(pieces) <= most:
        return None
    while len(pieces) > 1:
        starts = range(0, len(pieces), most)
        pieces = [b.concatenate(pieces[n : n + most], x["dimension"]) for n in starts]
    return pieces[0]


def _concatenate(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    """A CPU stores many columns as rows, in whole vectors, and transposes them in squares."""
    dim, count = x["dimension"], len(x.operands)
    are_columns = math.prod(x.dims[dim:]) == x.dims[dim] == count
    is_square = (
        count >= max(tile_side(x.dtype), target.shortest_row + 1)
        and x.shape.size >= _FEWEST_TRANSPOSED * count
    )
    if not isinstance(target, VectorTarget) or not are_columns or not is_square:
        return _in_groups(b, x, target)
    if any(each.dims[dim] != 1 for each in x.operands):
        return None
    rows = b.concatenate([b.reshape(each, (1, *x.dims[:dim])) for each in x.operands], 0)
    return b.reshape(b.transpose(rows, (*range(1, dim + 1), 0)), x.dims)


def _library_call(
    b: Builder, x: Instruction, target: Target, is_repeated: bool
) -> Instruction | None:
    from jax_kiln.codegen.expansions import lapack, sparse

    if x["target"] == sparse.TARGET and isinstance(target, VectorTarget):
        return sparse.expand(b, x)
    return lapack.expand(b, x, target, is_repeated)


_EXPANSIONS: dict[str, Expansion] = {
    "all-gather": _in("collectives.expand"),
    "all-reduce": _in("collectives.expand"),
    "all-to-all": _in("collectives.expand"),
    "cholesky": _in("linear_algebra.expand_cholesky"),
    "concatenate": _concatenate,
    "convolution": _in("products.expand_convolution"),
    "dot": _in("products.expand_dot"),
    "fft": _in("fft.expand"),
    "power": _in("powers.expand_power"),
    "ragged-all-to-all": _in("ragged_all_to_all.expand"),
    "reduce-scatter": _in("collectives.expand"),
    "reduce-window": _in("windows.expand_window"),
    "rng-bit-generator": _in("random_bits.expand"),
    "scatter": _in("scatters.expand_scatter"),
    "select-and-scatter": _in("scatters.expand_select_and_scatter"),
    "sort": _in("sorts.expand_sort"),
    "topk": _in("sorts.expand_top_k"),
    "triangular-solve": _in("linear_algebra.expand_triangular_solve"),
}
_WITH_UNUSED_RESULTS = (1, _in("small_matrices.expand_eigenvalues")), (3, _in("tridiagonal.expand"))
"""For custom calls, each with how many of their first results must be unused."""


def _first_used_results(module: Module) -> dict[Instruction, int]:
    """For each custom call whose results are only taken apart, how many come before any in use."""
    found = {}
    for computation in module.host_computations():
        if calls := [x for x in computation.instructions if x.opcode == "custom-call"]:
            users = computation.users()
            for x in (x for x in calls if x is not computation.root):
                if all(y.opcode == "get-tuple-element" for y in users[x]):
                    found[x] = min((y["index"] for y in users[x]), default=len(x.shape.elements))
    return found


def _repeated_calls(module: Module) -> set[Instruction]:
    """The custom calls that loops may run so often that a kernel would pay for its compile."""
    runs = runs_of(module)
    inside = (each for each in runs if runs[each] >= _FEWEST_REPEATS)
    return {x for each in inside for x in each.instructions if x.opcode == "custom-call"}


def expand_ops(module: Module, target: Target) -> bool:
    first_used, repeated = _first_used_results(module), _repeated_calls(module)

    def expand(b: Builder, x: Instruction) -> Instruction | None:
        for unused, in_part in _WITH_UNUSED_RESULTS:
            if first_used.get(x, 0) >= unused and (results := in_part(b, x, target)):
                return results
        if x.opcode == "custom-call":
            return _library_call(b, x, target, x in repeated)
        expansion = _EXPANSIONS.get(x.opcode)
        return expansion(b, x, target) if expansion else None

    return rewrite_all(module, expand, {*_EXPANSIONS, "custom-call"})
