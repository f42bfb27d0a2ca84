"""Compiling for a device, and storing and restoring the result."""

import contextlib
import dataclasses
import functools
import gc
import math
import signal
import threading
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from jax_kiln import protos
from jax_kiln._native import lib
from jax_kiln.codegen.compiler import Compilation, build
from jax_kiln.codegen.cpu.host import ABI_VERSION
from jax_kiln.hlo.formats import read_module
from jax_kiln.hlo.formats.stablehlo_operation import Devices
from jax_kiln.hlo.ir import Module
from jax_kiln.protos import Message
from jax_kiln.runtime import envelope, metadata, performance
from jax_kiln.runtime.autotuning import choose_variant
from jax_kiln.runtime.loader import devices_of
from jax_kiln.support import interrupts
from jax_kiln.support.errors import InvalidArgument
from jax_kiln.support.options import Options

_describing = threading.Lock()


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
    wanted = proto.executable_build_options
    devices = Devices(max(wanted.num_replicas, 1), max(wanted.num_partitions, 1))
    columns = [each.replica_device_ids for each in wanted.device_assignment.computation_devices]
    assigned = [n for row in zip(*columns, strict=False) for n in row]
    if not assigned and devices == Devices() and wanted.device_ordinal > 0:
        assigned = [wanted.device_ordinal]
    overrides = {
        name: getattr(x, x.WhichOneof("value") or "string_field")
        for name, x in proto.env_option_overrides.items()
    }
    overrides = {field.name: x for field, x in wanted.debug_options.ListFields()} | overrides
    return Request(devices if wanted.num_partitions else None, assigned, Options.read(overrides))


def assigned_ids(request: Request, executable: Message) -> list[int]:
    count = math.prod(devices_of(executable))
    ids = request.device_ids or list(range(count))
    if len(set(ids)) != len(ids) or len(ids) != count:
        raise InvalidArgument(f"The program runs on {count} devices, but was assigned {ids}.")
    return ids


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Compiling makes many objects, which would set off scans of all of the user's heap."""
    if not gc.isenabled():  # Perhaps by another compile, which may be just about to enable it.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def compile_source(code: bytes, form: str, request: Request, architecture: str) -> Compilation:
    """`architecture` is such as sm_90 or avx512. If it is empty the options name a CPU."""
    options = request.options
    tuner = None if options.autotune == "off" else functools.partial(choose_variant, options)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        lib.kiln_listen_for_interrupts()
    with _without_garbage_collection(), interrupts.stopped_by(lib.kiln_interrupt_count):
        target = performance.find_target(architecture or options.cpu, options)
        module = read_module(code, form, request.devices)
        return build(module, target, options, performance.read_profile(options), tuner)


class Executable:
    def __init__(self, proto: Message, optimized: Module | None = None) -> None:
        self.proto = proto
        self._optimized = optimized

    @classmethod
    def compile(
        cls,
        code: bytes,
        form: str,
        compile_options: bytes,
        architecture: str,
        devices_per_host: int = 0,
    ) -> "Executable":
        request = read_request(compile_options)
        if devices_per_host and not request.options.devices_per_host:
            options = dataclasses.replace(request.options, devices_per_host=devices_per_host)
            request = request._replace(options=options)
        compiled = compile_source(code, form, request, architecture)
        proto = compiled.executable
        proto.source, proto.source_format, proto.compile_options = code, form, compile_options
        return cls(proto, compiled.module)

    @classmethod
    def deserialize(cls, data: bytes) -> "Executable":
        proto = envelope.unseal(data)
        if proto.abi_version != ABI_VERSION:
            source = proto.source, proto.source_format
            return cls.compile(*source, proto.compile_options, proto.gpu_architecture)
        return cls(proto)

    def optimized(self) -> Message:
        """Written on first use, since most programs are never printed, profiled or stored."""
        with _describing:
            if self._optimized is not None:
                metadata.describe_module(self.proto, self._optimized)
                self._optimized = None
        return self.proto.optimized

    def hlo_proto(self) -> Message:
        module = self.optimized()
        return protos.HloProto(hlo_module=module, buffer_assignment=self.proto.buffer_assignment)

    def serialize(self) -> bytes:
        self.optimized()
        return envelope.seal(self.proto)
