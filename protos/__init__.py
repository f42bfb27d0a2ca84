"""Message classes for the `.proto` files here. `make protos` rebuilds `descriptors.binpb`.

They live in a private pool, so they cannot clash with another package's copy of XLA's messages,
and unlike generated code they load under any protobuf runtime.
"""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any

_DESCRIPTORS = (Path(__file__).parent / "descriptors.binpb").read_bytes()
POOL = descriptor_pool.DescriptorPool()
_FILES = descriptor_pb2.FileDescriptorSet.FromString(_DESCRIPTORS).file
for _file in _FILES:
    POOL.Add(_file)
# The pool holds classes weakly, and would make those of inner messages again for each compile.
_CLASSES = message_factory.GetMessageClassesForFiles([each.name for each in _FILES], POOL)


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))


CompileOptionsProto = _message("kiln.xla.CompileOptionsProto")
DeviceAssignmentProto = _message("kiln.xla.DeviceAssignmentProto")
HloModuleProto = _message("kiln.xla.HloModuleProto")
HloModuleProtoWithConfig = _message("kiln.xla.HloModuleProtoWithConfig")
CompiledMemoryStatsProto = _message("kiln.xla.CompiledMemoryStatsProto")
HloProto = _message("kiln.xla.HloProto")
HloSnapshot = _message("kiln.xla.HloSnapshot")
LiteralProto = _message("kiln.xla.LiteralProto")
PjRtExecutableMetadata = _message("kiln.xla.PjRtExecutableMetadata")
XSpace = _message("kiln.xla.XSpace")
OpSharding = _message("kiln.xla.OpSharding")
ShapeProto = _message("kiln.xla.ShapeProto")
Binding = _message("kiln.Binding")
Calibration = _message("kiln.Calibration")
Profile = _message("kiln.Profile")
Envelope = _message("kiln.Envelope")
Exchange = _message("kiln.Exchange")
Executable = _message("kiln.Executable")
KernelSummary = _message("kiln.KernelSummary")
StoredCubin = _message("kiln.StoredCubin")
StoredKernel = _message("kiln.StoredKernel")
StoredProgram = _message("kiln.StoredProgram")
StoredRoutine = _message("kiln.StoredRoutine")
