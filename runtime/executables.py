"""Compiling for a device, and storing and restoring the result."""

import contextlib
import gc
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from jax_kiln import protos
from jax_kiln._native import lib
from jax_kiln.codegen.compiler import compile_module
from jax_kiln.codegen.cpu.host import ABI_VERSION
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.gpu.target import gpu_target
from jax_kiln.hlo.formats import read_module
from jax_kiln.hlo.formats.proto_writer import to_proto
from jax_kiln.hlo.ir import Module
from jax_kiln.protos import Message
from jax_kiln.runtime import envelope
from jax_kiln.runtime.native_calls import CData
from jax_kiln.support.errors import InvalidArgument, Unimplemented
from jax_kiln.support.options import Options


class Request(NamedTuple):
    """What kiln needs from XLA's compile options."""

    device_id: int
    options: Options


def read_request(compile_options: bytes) -> Request:
    try:
        proto = protos.CompileOptionsProto.FromString(compile_options)
    except DecodeError:
        raise InvalidArgument("The compile options are not a CompileOptionsProto.") from None
    build = proto.executable_build_options
    if (count := max(build.num_replicas, 1) * max(build.num_partitions, 1)) > 1:
        raise Unimplemented(
            f"kiln cannot compile one program for {count} devices: it has no partitioner."
        )
    assigned = [
        n for each in build.device_assignment.computation_devices for n in each.replica_device_ids
    ]
    overrides = {
        name: getattr(x, x.WhichOneof("value") or "string_field")
        for name, x in proto.env_option_overrides.items()
    }
    return Request(
        assigned[0] if assigned else max(build.device_ordinal, 0), Options.read(overrides)
    )


def find_device(client: CData, request: Request) -> CData:
    if not 0 <= request.device_id < lib.kiln_client_device_count(client):
        raise InvalidArgument(
            f"The program is for device {request.device_id}, which does not exist."
        )
    return lib.kiln_client_device(client, request.device_id)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Compiling makes many objects, which would set off scans of all of the user's heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Executable:
    def __init__(self, proto: Message, optimized: Module | None = None) -> None:
        self.proto = proto
        self._optimized = optimized

    @classmethod
    @_without_garbage_collection()
    def compile(
        cls, code: bytes, form: str, compile_options: bytes, architecture: str
    ) -> "Executable":
        """`architecture` is a GPU's, such as sm_90, or else empty."""
        options = read_request(compile_options).options
        module = read_module(code, form)
        proto = compile_module(
            module, gpu_target(architecture) if architecture else cpu_target(options.cpu), options
        )
        proto.source, proto.source_format, proto.compile_options = code, form, compile_options
        return cls(proto, module)

    @classmethod
    def deserialize(cls, data: bytes) -> "Executable":
        proto = envelope.unseal(data)
        if proto.abi_version != ABI_VERSION:
            return cls.compile(
                proto.source, proto.source_format, proto.compile_options, proto.gpu_architecture
            )
        return cls(proto)

    def optimized(self) -> Message:
        """Written on first use, since most programs are never printed or stored."""
        if (module := self._optimized) is not None:
            self.proto.optimized.CopyFrom(to_proto(module))
            self._optimized = None
        return self.proto.optimized

    def serialize(self) -> bytes:
        self.optimized()
        return envelope.seal(self.proto)
