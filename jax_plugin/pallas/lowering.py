"""The lowering rule for `pallas_call`: one `grid`, whose body is the traced kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import core
from jax._src.interpreters import mlir
from jax._src.pallas import core as pallas_core
from jax._src.state import types
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from jax_kiln.pallas.primitives import own_call
from jax_kiln.pallas.tracing import Program, refusal, temporary_refs
from jax_kiln.pallas.views import View, as_index
from jax_kiln.traced_rules import traced_rule

_WRITES = (types.WriteEffect, types.AccumEffect)


def _plain(aval: Any) -> Any:
    """Without what says where it is: its sharding and its memory space."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
        raise refusal(f"a ref of {aval.dtype}")
    if not core.is_constant_shape(aval.shape):
        raise refusal(f"the symbolic shape {aval.shape}")
    return core.ShapedArray(aval.shape, aval.dtype)


def _block(array: Any, mapping: Any, indices: Sequence[Any], is_written: bool) -> View:
    origins, sizes = [], list[int | None]()
    for dim, index, extent in zip(mapping.block_shape, indices, array.shape, strict=False):
        match dim:
            case pallas_core.Squeezed():
                origin, size = as_index(index), None
            case pallas_core.Blocked(block_size=size):
                # Far out of range, the product must not wrap around into it.
                origin = jnp.clip(as_index(index), -1, extent // max(size, 1) + 1) * size
            case pallas_core.Element(block_size=size, padding=(low, _)):
                origin = as_index(index) - low
            case _:
                raise refusal(f"a BlockSpec with {dim}")
        origins.append(origin)
        sizes.append(size)
    return View.of_block(array, origins, sizes, is_written)


class _Call:
    """Refs are numbered as the kernel takes them: prefetched scalars, inputs, outputs, scratch."""

    def __init__(self, jaxpr: Any, mapping: Any, aliases: Sequence[tuple[int, int]]) -> None:
        self.jaxpr, self.mapping = jaxpr, mapping
        count = self.operand_count = mapping.num_index_operands + mapping.num_inputs
        self.outputs = range(count, count + mapping.num_outputs)
        self.homes = {operand: count + output for operand, output in aliases}
        """For each operand that the kernel may change, the ref whose memory it is."""
        changed = {x.input for x in jaxpr.effects if isinstance(x, _WRITES)}
        self.homes = {n: n for n in range(count) if jaxpr.invars[n] in changed} | self.homes
        self.results = list(dict.fromkeys([*self.homes.values(), *self.outputs]))
        self.inputs = [n for n in range(count) if n not in self.homes]
        self.scratch = range(self.outputs.stop, len(jaxpr.invars))
        self.temporaries = temporary_refs(jaxpr)
        is_fixed = [not isinstance(n, pallas_core.DynamicGridDim) for n in mapping.grid]
        self.sizes = mapping.grid[: [*is_fixed, False].index(False)]
        """The grid's. From the first size that is not a constant, they are loops in the body."""
        if not core.is_constant_shape(
            [n for n, x in zip(mapping.grid, is_fixed, strict=True) if x]
        ):
            raise refusal("a symbolic grid")

    def _program(self, ids: Sequence[Any], sizes: Sequence[Any], arrays: dict[Any, Any]) -> None:
        mapping, first = self.mapping, self.mapping.num_index_operands
        own = [dim for dim in range(len(ids)) if dim not in mapping.vmapped_dims]
        names = [mapping.grid_names[dim] for dim in own] if mapping.grid_names else []
        program = Program([ids[n] for n in own], [sizes[n] for n in own], names, arrays)
        scalars = [View.of_whole(arrays[n], n not in self.inputs) for n in range(first)]
        blocks = [
            _block(
                arrays[n], x, program.run(x.index_map_jaxpr, *ids, *scalars), n not in self.inputs
            )
            for n, x in enumerate(mapping.block_mappings, first)
        ]
        scratch = [View.of_whole(arrays[n], is_written=True) for n in self.scratch]
        program.run(self.jaxpr, *scalars, *blocks, *scratch)

    def body(self, *args: Any) -> list[Any]:
        """Takes what the body of a `grid` does. The grid's sizes that vary are its first inputs."""
        given = iter(args)
        ids = [next(given) for _ in self.sizes]
        arrays = {n: next(given) for n in self.results}
        sizes = [
            as_index(View.of_whole(next(given), is_written=False).load())
            if isinstance(n, pallas_core.DynamicGridDim)
            else np.int32(n)
            for n in self.mapping.grid
        ]
        arrays |= zip((*self.inputs, *self.scratch, *self.temporaries), given, strict=True)
        arrays |= {n: arrays[home] for n, home in self.homes.items()}

        def from_here(*point: Any) -> None:
            if len(point) == len(sizes):
                self._program(point, sizes, arrays)
            else:
                lax.fori_loop(
                    np.int32(0), sizes[len(point)], lambda i, _: from_here(*point, i), None
                )

        with self.mapping.trace_env():
            from_here(*ids)
        return []


def _independent(mapping: Any, compiler_params: Any) -> list[int]:
    """The grid's dimensions that `vmap` has added, or that the user has called parallel."""
    own = [dim for dim in range(len(mapping.grid)) if dim not in mapping.vmapped_dims]
    semantics = zip(own, getattr(compiler_params, "dimension_semantics", None) or (), strict=False)
    declared = [dim for dim, x in semantics if getattr(x, "value", x) == "parallel"]
    return sorted([*mapping.vmapped_dims, *declared])


def _function(ctx: Any, body: Callable[..., list[Any]], avals: Sequence[Any]) -> str:
    """Adds a function without results to the module, and returns its name."""
    module = ctx.module_context
    signature = ir.FunctionType.get([mlir.aval_to_ir_type(module, x) for x in avals], [])
    function = func.FuncOp("program", signature, ip=module.ip)
    function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    module.symbol_table.insert(function)
    with ir.InsertionPoint(block := function.add_entry_block()):
        inner = ctx.replace(primitive=None, avals_in=avals, avals_out=[], const_lowering={})
        traced_rule(body, multiple_results=True)(inner, *block.arguments)
        func.return_([])
    return str(function.name.value)


def lower_call(
    ctx: Any,
    *args: Any,
    jaxpr: Any,
    grid_mapping: Any,
    input_output_aliases: Sequence[tuple[int, int]],
    **params: Any,
) -> Sequence[Any]:
    if jaxpr.constvars:
        raise ValueError("Cannot lower a pallas_call with constants.")
    if params.get("mesh") is not None:
        raise refusal("a mesh of cores")
    if params.get("debug"):
        print(f"\nThe kernel jaxpr for pallas_call {jaxpr.debug_info.func_src_info}:\n{jaxpr}")
    call = _Call(jaxpr, grid_mapping, input_output_aliases)
    count = grid_mapping.num_dynamic_grid_bounds
    bounds, operands = args[:count], args[count:]
    scratch = (x.aval for x in (*jaxpr.invars[call.scratch.start :], *call.temporaries))
    avals = list(map(_plain, (*ctx.avals_in[count:], *ctx.avals_out, *scratch)))
    results = [avals[n] for n in call.results]
    parameters = [
        *[core.ShapedArray((), np.int32)] * len(call.sizes),
        *results,
        *map(_plain, ctx.avals_in[:count]),
        *(avals[n] for n in call.inputs),
        *avals[call.scratch.start :],
    ]
    is_empty = 0 in call.sizes
    attrs = {
        "name": params.get("name") or jaxpr.debug_info.func_name,
        "sizes": [max(int(n), 1) for n in call.sizes],
        "outputs": len(results),
        "updated": len(call.homes),
        "independent": _independent(grid_mapping, params.get("compiler_params")),
    }
    body = _function(ctx, (lambda *_: []) if is_empty else call.body, parameters)
    given = [*(operands[n] for n in call.homes), *bounds, *(operands[n] for n in call.inputs)]
    made = own_call(ctx, "grid", given, results, attrs, called_computations=[body])
    return [made[call.results.index(n)] for n in call.outputs]
