"""Reads an HloModuleProto."""

import json
from collections.abc import Iterable
from typing import Any

from google.protobuf.message import DecodeError

from jax_kiln import protos
from jax_kiln.hlo.builder import Builder, branch_number
from jax_kiln.hlo.dtypes import PRED, TOKEN, U32
from jax_kiln.hlo.formats import batch_norms, maps, migrations, stateful_rng
from jax_kiln.hlo.formats.proto_fields import FIELDS, OWN_OP_PREFIX
from jax_kiln.hlo.formats.proto_shapes import HOST_MEMORY_SPACE, dynamic_dims, leaves_of, read_shape
from jax_kiln.hlo.ir import Computation, Instruction, Module, Source, post_order
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.collectives import BETWEEN_DEVICES, STARTS, groups_of
from jax_kiln.hlo.ops.contraction import DotNumbers
from jax_kiln.hlo.shape import Dims, Shape, tuple_shape
from jax_kiln.hlo.sharding import check_device_count
from jax_kiln.protos import Message
from jax_kiln.support.errors import InvalidArgument, Unimplemented

_NORMAL = 2
_LOCAL_ID = 0xFFFF_FFFF  # Newer XLA keeps the computation's id in the upper half.


def read(code: bytes, device_count: int = 1) -> Module:
    try:
        module = from_proto(protos.HloModuleProto.FromString(code))
    except (DecodeError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise InvalidArgument(f"The program is not a valid HloModuleProto: {error!r}") from None
    _settle_devices(module, device_count)
    return module


def _settle_devices(module: Module, at_least: int) -> None:
    """The proto does not say how many devices it is for, so its collectives have to."""
    collectives = [x for x in module.instructions() if x.opcode in BETWEEN_DEVICES]
    if collectives:
        named = (device for x in collectives for group in groups_of(x) for device in group)
        module.replicas = max(at_least, 1 + max(named, default=0))
        check_device_count(module.replicas)
    for x in collectives:
        if x.attrs.get("groups") == ():
            x.attrs["groups"] = (tuple(range(module.replicas)),)


def from_proto(proto: Message) -> Module:
    by_id = {each.id: each for each in proto.computations}
    computations: dict[int, Computation] = {}

    def callees(number: int) -> list[int]:
        instructions = by_id[number].instructions
        return [callee for each in instructions for callee in each.called_computation_ids]

    for number in post_order([proto.entry_computation_id], callees):
        frames = proto.stack_frame_index
        computations[number] = _read_computation(by_id[number], computations, frames)
    module = Module(proto.name, computations[proto.entry_computation_id])
    for alias in proto.input_output_alias.entries:
        module.aliases[sum(alias.output_shape_index)] = alias.parameter_number
    module.donors = {donor.parameter_number for donor in proto.buffer_donor.entries}
    signature = proto.host_program_shape
    parameters = map(read_shape, signature.parameters)
    results = read_shape(signature.result).leaves()
    module.parameter_layouts = {n: s.layout for n, s in enumerate(parameters) if s.layout}
    module.result_layouts = {n: s.layout for n, s in enumerate(results) if s.layout}
    module.parameter_memories = _host_memories(signature.parameters)
    module.result_memories = _host_memories(leaves_of(signature.result))
    module.dynamic_parameters = _dynamic_arrays(signature.parameters)
    module.dynamic_results = _dynamic_arrays(leaves_of(signature.result))
    return module


def _dynamic_arrays(shapes: Iterable[Message]) -> dict[int, Dims]:
    return {number: dims for number, dims in enumerate(map(dynamic_dims, shapes)) if dims}


def _host_memories(shapes: Iterable[Message]) -> dict[int, str]:
    spaces = enumerate(each.layout.memory_space for each in shapes)
    return {number: "pinned_host" for number, space in spaces if space == HOST_MEMORY_SPACE}


def _source(metadata: Message, frames: Message) -> Source:
    if not 0 < metadata.stack_frame_id <= len(frames.stack_frames):
        return Source(metadata.op_name, metadata.source_file, metadata.source_line)
    frame = frames.stack_frames[metadata.stack_frame_id - 1]
    place = frames.file_locations[frame.file_location_id - 1]
    return Source(metadata.op_name, frames.file_names[place.file_name_id - 1], place.line)


def _read_computation(
    proto: Message, callees: dict[int, Computation], frames: Message
) -> Computation:
    b, by_id = Builder(), dict[int, Instruction]()
    for each in proto.instructions:
        b.source = _source(each.metadata, frames)
        operands = [by_id[number & _LOCAL_ID] for number in each.operand_ids]
        called = tuple(callees[number] for number in each.called_computation_ids)
        instruction = by_id[each.id & _LOCAL_ID] = _read_instruction(b, each, operands, called)
        instruction.name = instruction.name or each.name
        earlier = each.control_predecessor_ids
        instruction.after = tuple(by_id[number & _LOCAL_ID] for number in earlier)
    parameters = [each for each in b.instructions if each.opcode == "parameter"]
    b.parameters = sorted(parameters, key=lambda each: each["number"])
    return b.finish(proto.name, by_id[proto.root_id & _LOCAL_ID])


def _read_instruction(
    b: Builder, proto: Message, operands: list[Instruction], called: tuple[Computation, ...]
) -> Instruction:
    opcode, shape = proto.opcode, read_shape(proto.shape)
    attrs = {name: field.read(proto) for name, field in FIELDS.get(opcode, {}).items()}
    if proto.custom_call_target.startswith(OWN_OP_PREFIX):
        opcode = proto.custom_call_target.removeprefix(OWN_OP_PREFIX)
        stored = json.loads(proto.backend_config or "{}")
        attrs = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}
        if "numbers" in attrs:
            attrs["numbers"] = DotNumbers(*map(tuple, attrs["numbers"]))
        if opcode == "softmax-dot":
            return migrations.softmax_dot(b, operands, shape, attrs)
    elif proto.custom_call_target == "Sharding":
        return operands[0]
    elif opcode == "custom-call":
        attrs = _custom_call_attributes(proto, shape, len(operands))
    elif opcode == "rng":
        is_normal = proto.distribution == _NORMAL
        return stateful_rng.draw(b, is_normal, operands[0], operands[1], shape.dims)
    elif opcode in ("batch-norm-grad", "batch-norm-inference", "batch-norm-training"):
        kind = opcode.rpartition("-")[2]
        return batch_norms.batch_norm(b, kind, operands, proto.feature_index, proto.epsilon)
    elif opcode == "map":
        return maps.apply_map(b, called[0], operands)
    elif opcode in ("infeed", "outfeed") or proto.is_host_transfer:
        return _read_host_transfer(b, proto, operands, shape)
    if opcode not in OPS or opcode == "manual" or opcode in STARTS:
        raise Unimplemented(f"kiln cannot compile the operation {opcode}, used by {b.source}.")

    if opcode == "while":
        called = called[::-1]  # XLA lists the body first.
    elif opcode == "conditional" and operands[0].dtype is PRED:
        operands[0] = branch_number(b, operands[0])
    elif opcode in ("clamp", "select"):
        operands = [x if x.dims else b.broadcast(x, shape.dims, ()) for x in operands]
    elif opcode == "compare":
        attrs["total_order"] &= operands[0].dtype.is_float
    elif opcode in ("reshape", "dynamic-reshape") and (dynamic := dynamic_dims(proto.shape)):
        attrs["dynamic"] = dynamic
    if opcode != "grid" and any(callee.has_side_effect for callee in called):
        attrs["has_side_effect"] = True
    return b.append(Instruction(opcode, shape.without_layout(), operands, attrs, called, b.source))


def _read_host_transfer(
    b: Builder, proto: Message, operands: list[Instruction], shape: Shape
) -> Instruction:
    """A send or recv is complete at once. Its shape also has a context, which nothing reads."""
    kind, token = proto.opcode, Shape(TOKEN)
    if kind.endswith("-done"):
        data, _, done = b.unpack(operands[0])
        return done if kind == "send-done" else b.tuple([data, done])
    is_outward = kind in ("send", "outfeed")
    wanted = token if is_outward else tuple_shape([*shape.elements[0].leaves(), token])
    inputs = [leaf for x in operands for leaf in b.leaves(x)]
    *arrays, done = b.unpack(b.host_transfer(kind, inputs, wanted, proto.channel_id))
    data = operands[0] if is_outward else b.nested(shape.elements[0], iter(arrays))
    if kind in ("send", "recv"):
        return b.tuple([data, b.full(0, U32), done])
    return done if is_outward else b.tuple([data, done])


def _custom_call_attributes(proto: Message, shape: Shape, arity: int) -> dict[str, Any]:
    layouts = tuple(read_shape(each).layout for each in proto.operand_shapes_with_layout)
    aliases = proto.output_operand_aliasing
    return {
        "target": proto.custom_call_target,
        "config": proto.backend_config.decode(errors="replace"),
        "has_side_effect": proto.custom_call_has_side_effect,
        "operand_layouts": layouts or (None,) * arity,
        "result_layouts": tuple(leaf.layout for leaf in shape.leaves()),
        "aliases": tuple((sum(each.output_shape_index), each.operand_index) for each in aliases),
    }
