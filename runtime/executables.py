"""Compiling for a device, and storing and restoring the result."""

import contextlib
import copy
import dataclasses
import functools
import gc
import math
import signal
import threading
from collections.abc import Iterator

import numpy as np

from jax_kiln import protos
from jax_kiln._native import lib
from jax_kiln.codegen.compiler import Binary, Compilation, build
from jax_kiln.codegen.host.entry_point import ABI_VERSION
from jax_kiln.hlo.formats import read_module
from jax_kiln.hlo.ir import Module
from jax_kiln.hlo.literal import aligned_copy
from jax_kiln.protos import Message
from jax_kiln.runtime.loading import envelope, metadata
from jax_kiln.runtime.loading.loader import devices_of
from jax_kiln.runtime.recipes import Recipe, Request, read_request
from jax_kiln.runtime.tuning import performance, profile_use
from jax_kiln.runtime.tuning.autotuning import choose_schedules, is_wanted
from jax_kiln.support import interrupts, progress
from jax_kiln.support.errors import InvalidArgument

_describing = threading.Lock()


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


def compile_recipe(
    recipe: Recipe, architecture: str, devices_per_host: int = 0, with_callers: bool = False
) -> tuple[Compilation, Recipe]:
    """`architecture` is such as sm_90 or avx512. If it is empty the options name a CPU.

    The recipe comes back with the tables that were used.
    """
    devices, _, options = read_request(recipe.compile_options)
    if devices_per_host and not options.devices_per_host:
        options = dataclasses.replace(options, devices_per_host=devices_per_host)
    tables = performance.read_tables(options, recipe.tables)
    profile = protos.Profile.FromString(tables.profile or b"")
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        lib.kiln_listen_for_interrupts()
    with _without_garbage_collection(), interrupts.stopped_by(lib.kiln_interrupt_count):
        target = performance.find_target(architecture or options.cpu, options, tables)
        with progress.doing("reading a program"):
            module = read_module(recipe.code, recipe.form, devices, with_callers)
        tunes = is_wanted(options, architecture, module.device_count)
        tuner = functools.partial(choose_schedules, options) if tunes else None
        with progress.doing(f"compiling {module.name}"):
            compiled = build(module, target, options, performance.times_by_key(profile), tuner)
    if options.profile and profile.instructions:
        profile_use.report(profile, options.profile, module)
    return compiled, dataclasses.replace(recipe, tables=tables)


class Executable:
    def __init__(self, binary: Binary, recipe: Recipe, optimized: Module | None = None) -> None:
        self.binary, self.proto, self.recipe = binary, binary.proto, recipe
        self._optimized = optimized

    @classmethod
    def compile(cls, recipe: Recipe, architecture: str) -> "Executable":
        return cls.of(*compile_recipe(recipe, architecture))

    @classmethod
    def of(cls, compiled: Compilation, recipe: Recipe) -> "Executable":
        compiled.binary.proto.source_digest = recipe.digest()
        return cls(compiled.binary, recipe, compiled.module)

    @classmethod
    def deserialize(cls, data: bytes) -> "Executable":
        proto = envelope.unseal(data)
        recipe = Recipe.of(proto)
        if proto.abi_version != ABI_VERSION:
            return cls.compile(recipe, proto.gpu_architecture)
        constants = [aligned_copy(np.frombuffer(each, np.uint8)) for each in proto.large_constants]
        proto.ClearField("large_constants")
        proto.ClearField("source")
        # A message keeps the memory of the fields that it once had.
        return cls(Binary(copy.deepcopy(proto), constants), recipe)

    def optimized(self) -> Message:
        """Written on first use, since most programs are never printed, profiled or stored."""
        with _describing:
            if self._optimized is not None:
                metadata.describe_module(self.binary, self._optimized)
                self._optimized = None
        return self.proto.optimized

    def hlo_proto(self) -> Message:
        module = self.optimized()
        return protos.HloProto(hlo_module=module, buffer_assignment=self.proto.buffer_assignment)

    def serialize(self) -> bytes:
        self.optimized()
        whole = copy.deepcopy(self.proto)
        whole.large_constants.extend(map(bytes, self.binary.large_constants))
        self.recipe.store_in(whole)
        return envelope.seal(whole)
