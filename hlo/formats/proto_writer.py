"""Writes an HloModuleProto that XLA's tools can read."""

import collections
import json
import re

from jax_kiln import protos
from jax_kiln.hlo.formats.proto_fields import FIELDS, OWN_OP_PREFIX, OWN_OPS, write_shape
from jax_kiln.hlo.ir import Computation, Instruction, Module, Source
from jax_kiln.protos import Message

_MAY_ALIAS = 1
_TYPED_FFI = 4


class _Writer:
    def __init__(self, proto: Message) -> None:
        self.proto = proto
        self.ids: dict[Computation | Instruction, int] = {}
        self.uses_of_name: collections.Counter[str] = collections.Counter()
        self.frames: dict[tuple[str, int], int] = {}
        self.files: dict[str, int] = {}

    def name(self, wanted: str) -> str:
        """Unique in the module, and made of characters that HLO text allows."""
        stem = re.sub(r"[^\w-]|^(?=[\d-])", "_", re.sub(r"\.\d+$", "", wanted), flags=re.ASCII)
        self.uses_of_name[stem] += 1
        return f"{stem}.{self.uses_of_name[stem]}"

    def frame(self, source: Source) -> int:
        index = self.proto.stack_frame_index
        if source.file not in self.files:
            index.file_names.append(source.file)
            self.files[source.file] = len(index.file_names)
        if source[1:] not in self.frames:
            index.file_locations.add(
                file_name_id=self.files[source.file], function_name_id=1, line=source.line
            )
            index.stack_frames.add(file_location_id=len(index.file_locations))
            index.function_names[:] = ["<function>"]
            self.frames[source[1:]] = len(index.stack_frames)
        return self.frames[source[1:]]

    def computation(self, computation: Computation) -> Message:
        self.ids[computation] = len(self.ids) + 1
        proto = self.proto.computations.add(
            name=self.name(computation.name), id=self.ids[computation]
        )
        for each in computation.instructions:
            self.ids[each] = len(self.ids) + 1
            self.instruction(each, proto.instructions.add(id=self.ids[each]))
        proto.root_id = self.ids[computation.root]
        for number, parameter in enumerate(computation.parameters):
            write_shape(parameter.shape, proto.program_shape.parameters.add())
            proto.program_shape.parameter_names.append(f"p{number}")
        write_shape(computation.root.shape, proto.program_shape.result)
        return proto

    def instruction(self, each: Instruction, proto: Message) -> None:
        proto.name, proto.opcode = self.name(each.name or each.opcode), each.opcode
        write_shape(each.shape, proto.shape)
        called = each.called[::-1] if each.opcode == "while" else each.called
        proto.operand_ids.extend([self.ids[operand] for operand in each.operands])
        proto.control_predecessor_ids.extend([self.ids[earlier] for earlier in each.after])
        proto.called_computation_ids.extend([self.ids[callee] for callee in called])
        if each.source.op_name:
            proto.metadata.op_name = each.source.op_name
        if each.source.file:
            proto.metadata.stack_frame_id = self.frame(each.source)
        for name, field in FIELDS.get(each.opcode, {}).items():
            field.write(each[name], proto)
        if each.opcode in OWN_OPS:
            proto.opcode, proto.custom_call_target = "custom-call", OWN_OP_PREFIX + each.opcode
            proto.backend_config, proto.custom_call_api_version = json.dumps(each.attrs).encode(), 1
        elif each.opcode == "custom-call":
            _write_custom_call(each, proto)
        elif each.opcode == "sort":
            proto.is_stable = True


def _write_custom_call(call: Instruction, proto: Message) -> None:
    proto.custom_call_target, proto.backend_config = call["target"], call["config"].encode()
    proto.custom_call_has_side_effect = call.has_side_effect
    proto.custom_call_api_version, proto.constrain_layout = _TYPED_FFI, True
    for operand, layout in zip(call.operands, call["operand_layouts"], strict=True):
        write_shape(operand.shape.with_layout(layout), proto.operand_shapes_with_layout.add())
    leaves = zip(call.shape.leaves(), call["result_layouts"], strict=True)
    proto.ClearField("shape")
    write_shape(
        call.shape.with_leaves(leaf.with_layout(layout) for leaf, layout in leaves), proto.shape
    )
    for result, operand_number in call["aliases"]:
        index = [result] if call.shape.is_tuple else []
        proto.output_operand_aliasing.add(output_shape_index=index, operand_index=operand_number)


def to_proto(module: Module) -> Message:
    writer = _Writer(protos.HloModuleProto(name=module.name))
    *_, entry = map(writer.computation, module.computations())
    proto = writer.proto
    proto.entry_computation_name, proto.entry_computation_id = entry.name, entry.id
    proto.host_program_shape.CopyFrom(entry.program_shape)
    for result, number in sorted(module.aliases.items()):
        index = [result] if module.entry.root.shape.is_tuple else []
        entries = proto.input_output_alias.entries
        entries.add(output_shape_index=index, parameter_number=number, kind=_MAY_ALIAS)
    for number in sorted(module.donors):
        proto.buffer_donor.entries.add(parameter_number=number)
    return proto
