"""Compiling for a device, and storing and restoring the result."""

import contextlib
import copy
import math
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jax_kiln import protos
from jax_kiln._native import lib
from jax_kiln.codegen.binary import ABI_VERSION, Binary
from jax_kiln.hlo.literal import aligned_copy
from jax_kiln.protos import Message
from jax_kiln.runtime import program_store
from jax_kiln.runtime.blueprints import Blueprint, device_ids
from jax_kiln.runtime.jobs import Job
from jax_kiln.runtime.loading import envelope
from jax_kiln.runtime.loading.loader import devices_of
from jax_kiln.support import interrupts, progress
from jax_kiln.support.errors import InvalidArgument
from jax_kiln.support.garbage import without_garbage_collection

if TYPE_CHECKING:
    from jax_kiln.codegen.compiler import Compilation
    from jax_kiln.hlo.ir import Module

_describing = threading.Lock()


def assigned_ids(compile_options: bytes, executable: Message) -> list[int]:
    count = math.prod(devices_of(executable))
    ids = list(device_ids(compile_options) or range(count))
    if len(set(ids)) != len(ids) or len(ids) != count:
        raise InvalidArgument(f"The program runs on {count} devices, but was assigned {ids}.")
    return ids


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        lib.kiln_listen_for_interrupts()
    with without_garbage_collection(), interrupts.stopped_by(lib.kiln_interrupt_count):
        yield


@_compiling()
def read_job(job: Job, with_callers: bool = False) -> "Module":
    from jax_kiln.hlo.formats.reading import read_module

    with progress.doing("reading a program"):
        return read_module(job.blueprint.code, job.blueprint.form, job.devices, with_callers)


@_compiling()
def compile_module(job: Job, module: "Module") -> "Compilation":
    from jax_kiln.runtime import compiling

    return compiling.compile_module(job, module)


def compile_job(job: Job, with_callers: bool = False) -> "Compilation":
    """Compiles it even if the store has it, though perhaps from kernels that the store has."""
    return compile_module(job, read_job(job, with_callers))


class Executable:
    def __init__(
        self, binary: Binary, blueprint: Blueprint, origin: "Compilation | Job | None" = None
    ) -> None:
        """`origin` is what it can be described from, unless it has been."""
        self.binary, self.blueprint = binary, blueprint
        self._origin = origin if origin is None or isinstance(origin, Job) else origin.module

    @property
    def proto(self) -> Message:
        return self.binary.proto

    @classmethod
    def compile(cls, blueprint: Blueprint, architecture: str) -> "Executable":
        job = Job.of(blueprint, architecture)
        return cls.stored(job) or cls.of(compile_job(job), job)

    @classmethod
    def stored(cls, job: Job) -> "Executable | None":
        binary = program_store.find(job)
        return binary and cls(binary, job.blueprint, job)

    @classmethod
    def of(cls, compiled: "Compilation", job: Job) -> "Executable":
        return cls(compiled.binary, job.blueprint, compiled)

    @classmethod
    def deserialize(cls, data: bytes) -> "Executable":
        proto = envelope.unseal(data)
        blueprint = Blueprint.of(proto)
        if proto.abi_version != ABI_VERSION:
            return cls.compile(blueprint, proto.gpu_architecture)
        constants = [aligned_copy(np.frombuffer(each, np.uint8)) for each in proto.large_constants]
        proto.ClearField("large_constants")
        proto.ClearField("source")
        # A message keeps the memory of the fields that it once had.
        return cls(Binary(copy.deepcopy(proto), constants), blueprint)

    def optimized(self) -> Message:
        """Written on first use, since most programs are never printed, profiled or stored."""
        from jax_kiln.runtime.loading.describing import describe_module

        with _describing:
            if isinstance(self._origin, Job):  # The store has no source lines.
                compiled = compile_job(self._origin)
                calls = zip(
                    self.proto.custom_calls, compiled.binary.proto.custom_calls, strict=True
                )
                for own, fresh in calls:
                    own.origin = fresh.origin
                self._origin = compiled.module
            if self._origin is not None:
                describe_module(self.binary, self._origin)
                self._origin = None
        return self.proto.optimized

    def hlo_proto(self) -> Message:
        module = self.optimized()
        return protos.HloProto(hlo_module=module, buffer_assignment=self.proto.buffer_assignment)

    def serialize(self) -> bytes:
        self.optimized()
        whole = copy.deepcopy(self.proto)
        whole.large_constants.extend(map(bytes, self.binary.large_constants))
        self.blueprint.store_in(whole)
        return envelope.seal(whole)
