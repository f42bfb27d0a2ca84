"""Makes each `grid` a fusion, so that later passes treat it as any other kernel."""

import re

from jax_kiln.hlo.builder import Builder, rewrite_all
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.ops.grids import parameters_of


def _begins_with_a_load(grid: Instruction) -> bool:
    """Whether it loads from an output that nothing can have stored to yet."""
    users = grid.called[0].users()
    fresh = parameters_of(grid).outputs[grid["updated"] :]
    return any(x.opcode == "load" for ref in fresh for x in users[ref][:1])


def outline_grids(module: Module, clears_outputs: bool = False) -> bool:
    """With `clears_outputs`, even what a kernel never stores to can be compared afterwards."""

    def outline(b: Builder, x: Instruction) -> Instruction | None:
        if x.opcode != "grid":
            return None
        operands, updated, inner = list(x.operands), x["updated"], Builder(x.source)
        if clears_outputs or _begins_with_a_load(x):
            operands[updated:updated] = map(b.zeros, x.shape.elements[updated:])
            updated = x["outputs"]
        grid = inner.append(x.clone([inner.parameter(each.shape) for each in operands]))
        grid.attrs["updated"] = updated
        attrs = {"kind": "kCustom", "aliases": tuple((n, n) for n in range(updated))}
        fusion = Instruction(
            "fusion", x.shape, operands, attrs, (inner.finish("fused", grid),), x.source
        )
        fusion.name = re.sub(r"\W", "_", x["name"], flags=re.ASCII)
        return b.append(fusion)

    return rewrite_all(module, outline, ["grid"])
