"""The custom calls that stand for the ops in `ops/grids.py`, with their attributes as JSON."""

import json
from collections.abc import Sequence
from typing import Any

from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.formats.stablehlo_operation import Operation, converts
from jax_kiln.hlo.ir import Instruction


@converts("custom_call.kiln_grid", "custom_call.kiln_load", "custom_call.kiln_store")
def _part_of_kernel(b: Builder, op: Operation) -> Sequence[Instruction]:
    opcode = op.value("call_target_name").removeprefix("kiln_")
    given = json.loads(op.value("backend_config"))
    attrs: dict[str, Any] = {
        name: tuple(x) if isinstance(x, list) else x for name, x in given.items()
    }
    called = [op.callee()] if opcode == "grid" else []
    if combiner := attrs.pop("combiner", None):
        called = [b.binary_function(combiner, op.operands[0].dtype)]
    if op.value("has_side_effect", False):
        attrs["has_side_effect"] = True
    return b.unpack(b.make(opcode, op.operands, called=called, **attrs))[: len(op.shapes)]
