"""Compiling for a device, and storing and restoring the result."""

import contextlib
import gc
import math
import signal
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from jax_kiln import protos
from jax_kiln._native import lib
from jax_kiln.codegen.compiler import compile_module
from jax_kiln.codegen.cost.model import timing_key
from jax_kiln.codegen.cpu.host import ABI_VERSION
from jax_kiln.codegen.cpu.target import CpuTarget, cpu_target
from jax_kiln.codegen.gpu.target import GpuTarget, gpu_target
from jax_kiln.hlo.formats import read_module
from jax_kiln.hlo.formats.proto_writer import to_proto
from jax_kiln.hlo.formats.stablehlo_operation import Devices
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.protos import Message
from jax_kiln.runtime import envelope
from jax_kiln.runtime.native_calls import CData
from jax_kiln.support import interrupts
from jax_kiln.support.errors import InvalidArgument
from jax_kiln.support.options import CPU_LEVELS, Options


class Request(NamedTuple):
    """What kiln needs from XLA's compile options."""

    devices: Devices | None
    """None leaves it to the program."""
    device_ids: list[int]
    """Replica by replica. It may be empty."""
    options: Options


def read_request(compile_options: bytes) -> Request:
    try:
        proto = protos.CompileOptionsProto.FromString(compile_options)
    except DecodeError:
        raise InvalidArgument("The compile options are not a CompileOptionsProto.") from None
    build = proto.executable_build_options
    devices = Devices(max(build.num_replicas, 1), max(build.num_partitions, 1))
    columns = [each.replica_device_ids for each in build.device_assignment.computation_devices]
    assigned = [n for row in zip(*columns, strict=False) for n in row]
    if not assigned and devices == Devices() and build.device_ordinal > 0:
        assigned = [build.device_ordinal]
    overrides = {
        name: getattr(x, x.WhichOneof("value") or "string_field")
        for name, x in proto.env_option_overrides.items()
    }
    return Request(devices if build.num_partitions else None, assigned, Options.read(overrides))


def devices_of(executable: Message) -> Devices:
    return Devices(executable.replicas or 1, executable.partitions or 1)


def assigned_ids(request: Request, executable: Message) -> list[int]:
    count = math.prod(devices_of(executable))
    ids = request.device_ids or list(range(count))
    if len(set(ids)) != len(ids) or len(ids) != count:
        raise InvalidArgument(f"The program runs on {count} devices, but was assigned {ids}.")
    return ids


def find_device(client: CData, device_id: int) -> CData:
    if not 0 <= device_id < lib.kiln_client_device_count(client):
        raise InvalidArgument(f"The program is for device {device_id}, which does not exist.")
    return lib.kiln_client_device(client, device_id)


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


def find_target(name: str) -> CpuTarget | GpuTarget:
    if name.startswith("sm_"):
        return gpu_target(name)
    if name not in CPU_LEVELS:
        raise InvalidArgument(f"The target {name!r} is neither in {CPU_LEVELS} nor such as sm_90.")
    return cpu_target(name)


class Executable:
    def __init__(self, proto: Message, optimized: Module | None = None) -> None:
        self.proto = proto
        self._optimized = optimized

    @classmethod
    @_without_garbage_collection()
    def compile(
        cls, code: bytes, form: str, compile_options: bytes, architecture: str
    ) -> "Executable":
        """`architecture` is such as sm_90 or avx512. If it is empty the options name a CPU."""
        devices, _, options = read_request(compile_options)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            lib.kiln_listen_for_interrupts()
        with interrupts.stopped_by(lib.kiln_interrupt_count):
            module = read_module(code, form, devices)
            proto = compile_module(module, find_target(architecture or options.cpu), options)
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
            names: dict[Instruction, str] = {}
            self.proto.optimized.CopyFrom(to_proto(module, names))
            for binding, each in module.steps.items():
                self.proto.steps.add(first_binding=binding, name=names[each], key=timing_key(each))
            self._optimized = None
        return self.proto.optimized

    def serialize(self) -> bytes:
        self.optimized()
        return envelope.seal(self.proto)
