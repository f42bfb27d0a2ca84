"""Custom calls: JAX's annotations, calls of FFI handlers, and traffic with the host."""

import re
from collections.abc import Sequence
from typing import Any

from jaxlib.mlir.dialects import stablehlo

from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import F64, S32
from jax_kiln.hlo.formats import mlir
from jax_kiln.hlo.formats.bytecode import STAND_IN
from jax_kiln.hlo.formats.stablehlo_operation import CONVERTERS, Operation, converts
from jax_kiln.hlo.formats.stablehlo_ops import constant_of
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.shape import Dims, Shape, one_or_tuple, placed
from jax_kiln.support.errors import Unimplemented

GSPMD = "GSPMD's sharding annotations (turn jax_use_shardy_partitioner back on)"

_GSPMD_TARGETS = ("Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape")
_GAMMA_FUNCTIONS = {"cpu_lgamma_ffi": "lgamma", "cpu_digamma_ffi": "digamma"}
_MOVES = {"MoveToHost": "pinned_host", "MoveToDevice": "device"}


def _layouts(op: Operation, name: str, shapes: Sequence[Shape]) -> tuple[Dims | None, ...]:
    attribute = op.attribute(name)
    if attribute is None:
        return (None,) * len(shapes)
    orders = [re.findall(r"\d+", str(each).partition(":")[0]) for each in attribute]
    pairs = zip(shapes, orders, strict=True)
    return tuple(shape.with_layout(list(map(int, order))).layout for shape, order in pairs)


def _text(config: Any) -> str:
    return str(config.value_bytes.decode("latin-1"))


def _approximate_top_k(b: Builder, op: Operation) -> list[Instruction]:
    """The exact answer is a fine approximation."""
    dim = op.attribute("mhlo.backend_config")["reduction_dim"].value
    (values, *others), less, k = op.operands[: len(op.shapes)], op.callee(), op.shapes[0].dims[dim]
    test, rank = less.root, values.shape.rank
    is_by_value = test.opcode == "compare" and test.operands == less.parameters[:2]
    has_places = [(x.opcode, x.dtype, x.attrs) for x in others] == [
        ("iota", S32, {"dimension": dim})
    ]
    if is_by_value and has_places and test["direction"] in ("GT", "LT"):
        order = [*(d for d in range(rank) if d != dim), dim]
        top = b.make("topk", [b.transpose(values, order)], k=k, largest=test["direction"] == "GT")
        return [b.transpose(x, placed(range(rank), order)) for x in b.unpack(top)]
    ordered = b.make("sort", [values, *others], called=[less], dimension=dim)
    return [b.slice(x, dim, 0, k) for x in b.unpack(ordered)]


@converts("custom_call")
def _custom_call(b: Builder, op: Operation) -> Instruction | Sequence[Instruction]:
    target = op.value("call_target_name")
    if converter := CONVERTERS.get(f"custom_call.{target}"):
        return converter(b, op)
    if target.startswith(STAND_IN) and op.scope.constants:
        data = op.scope.constants[int(target.removeprefix(STAND_IN))]
        return constant_of(b, mlir.raw_elements(data, op.shapes[0]), op.shapes[0].dims)
    if target in _GSPMD_TARGETS and op.scope.devices.partitions > 1:
        raise Unimplemented(GSPMD)
    if target in _GSPMD_TARGETS or target.startswith("xla.sdy."):
        return op.operands
    if memory := _MOVES.get(target) or op.frontend_attribute("_xla_buffer_placement"):
        if target != "AllocateBuffer":
            return [b.make("copy-to-memory", [x], memory=memory) for x in op.operands]
    if target in ("annotate_device_placement", "Pin", "Unpin", "compute-on-done"):
        return op.operands
    if target == "compute-on-start":
        return b.make("call", op.operands, called=[op.callee()])
    if target == "control_dep":  # Advice on the order of work, which kiln's model decides.
        return []
    if target in ("AllocateBuffer", "CreateBuffer"):
        return [b.full(0, shape.dtype, shape.dims) for shape in op.shapes]
    if target == "LayoutConstraint":
        shape = op.shapes[0].with_layout(_layouts(op, "result_layouts", op.shapes)[0])
        return b.make("layout-constraint", op.operands, layout=shape.minor_to_major)
    if (name := _GAMMA_FUNCTIONS.get(target)) and (name, op.shapes[0].dtype) != ("digamma", F64):
        return b.make(name, op.operands)
    if target == "ApproxTopK":
        return _approximate_top_k(b, op)
    config = op.attribute("mhlo.backend_config") or op.attribute("backend_config")
    is_dictionary = str(config).startswith("{")
    aliases = map(stablehlo.OutputOperandAlias, op.attribute("output_operand_aliases") or ())
    shape = one_or_tuple(op.shapes)
    placement: dict[str, Any] = {
        "device": op.scope.meshes.only_device(op.attribute("sdy.sharding")),
        "batch_rank": int(op.frontend_attribute("num_batch_dims") or 0),
    }
    return b.make(
        "custom-call",
        op.operands,
        shape,
        target=target,
        config=str(config) if is_dictionary else "" if config is None else _text(config),
        has_side_effect=op.value("has_side_effect", False),
        operand_layouts=_layouts(op, "operand_layouts", [x.shape for x in op.operands]),
        result_layouts=_layouts(op, "result_layouts", shape.leaves()),
        aliases=tuple((sum(each.output_tuple_indices), each.operand_index) for each in aliases),
        **(placement if op.scope.devices.partitions > 1 else {}),
    )


@converts("infeed", "outfeed")
def _feed(b: Builder, op: Operation) -> Instruction:
    return host_transfer(b, op, 0)


def host_transfer(b: Builder, op: Operation, channel: int) -> Instruction:
    name = op.mlir.name.removeprefix("stablehlo.")
    return b.host_transfer(name, op.operands, one_or_tuple(op.shapes), channel)
