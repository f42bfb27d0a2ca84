"""The PJRT entry points that are in Python. The C side imports this module on first use.

A program that the store has needs little more than this, so the rest is imported when it is used.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from types import TracebackType
from typing import TYPE_CHECKING, Any

from jax_kiln import protos
from jax_kiln._native import ffi, lib
from jax_kiln.codegen.binary import Binary
from jax_kiln.codegen.extensions import custom_partitioners
from jax_kiln.hlo.formats import bytecode
from jax_kiln.pjrt_c_api_shim.description import add_analyses, describe, pjrt_type
from jax_kiln.runtime import tickets
from jax_kiln.runtime.blueprints import Blueprint, device_ids
from jax_kiln.runtime.executables import Executable, assigned_ids, compile_module, read_job
from jax_kiln.runtime.jobs import Job
from jax_kiln.runtime.loading.loader import (
    LoadedProgram,
    devices_of,
    find_device,
    gpu_architecture,
    loaded_program,
)
from jax_kiln.runtime.native_calls import CData, bytes_of, error_for, new_error, raise_if_error
from jax_kiln.support import explicit_compiles
from jax_kiln.support.errors import Code, InvalidArgument, KilnError, NotFound
from jax_kiln.support.garbage import without_garbage_collection

if TYPE_CHECKING:
    from jax_kiln.codegen.compiler import Compilation
    from jax_kiln.hlo.ir import Module

_OPTIMIZED_FORMAT = ffi.new("char[]", b"hlo_with_config")

executables: weakref.WeakKeyDictionary[LoadedProgram, Executable] = weakref.WeakKeyDictionary()
watchers: list[Callable[[LoadedProgram, "Compilation | None"], None]] = []
"""Profilers. Each hears of every program before it can run, and of its compilation if any."""
_interruptions: list[BaseException] = []


def _partition(*args: Any) -> Any:
    from jax_kiln.pjrt_c_api_shim.custom_partitioning import partition

    return partition(*args)


custom_partitioners["CustomSPMDPartitioning"] = _partition


def _on_error(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> CData:
    """On the main thread a signal's handler may raise, and that is meant for the user's code."""
    if isinstance(error, Exception) or threading.current_thread() is not threading.main_thread():
        return error_for(kind, error, trace)
    _interruptions.append(error)
    return new_error(Code.CANCELLED, "Interrupted.")


def raise_interruption() -> None:
    """The C side has Python call this once a cancelled entry point has returned."""
    if _interruptions:
        raise _interruptions.pop()


def entry_point(body: Callable[[CData], None]) -> None:
    @functools.wraps(body)
    def succeeds(args: CData) -> CData:
        body(args)
        return ffi.NULL

    ffi.def_extern(onerror=_on_error)(succeeds)


def executable_of(program: CData) -> Executable:
    """Once it has been compiled."""
    if program.compiled != ffi.NULL:
        raise_if_error(lib.kiln_event_wait(program.compiled))
    return executables[loaded_program(program)]


def _copy_of(data: bytes) -> CData:
    view = ffi.from_buffer(data)
    return lib.pjrt_copy_of((view, len(data)))


def _required(pointer: CData, what: str) -> CData:
    if pointer == ffi.NULL:
        raise InvalidArgument(f"The {what} is missing.")
    return pointer


def _load(
    client: CData,
    executable: Executable,
    compile_options: bytes,
    compiled: "Compilation | None" = None,
) -> CData:
    ids = assigned_ids(compile_options, executable.proto)
    loaded = LoadedProgram(executable.binary, [find_device(client, n) for n in ids], pjrt_type)
    executables[loaded] = executable
    for watcher in list(watchers):
        watcher(loaded, compiled)
    return describe(loaded, executable.proto, ids, compile_options)


def _finish_loading(loaded: LoadedProgram, outcome: Future[Binary | KilnError]) -> None:
    """Calls of the program then go ahead, or fail."""
    error = ffi.NULL
    try:
        if isinstance(binary := outcome.result(), KilnError):
            raise binary
        loaded.set_code(binary)
        executables[loaded].binary = binary
    except Exception as failure:
        error = error_for(type(failure), failure, failure.__traceback__)
    lib.kiln_event_set(loaded.program.compiled, error)
    lib.kiln_program_release(loaded.program)


def _compile_in_background(client: CData, job: Job, module: "Module") -> CData | None:
    """A program that can be called already, if a worker has taken the job."""
    from jax_kiln.codegen.compiler import without_code
    from jax_kiln.runtime import background

    if not (outcome := background.offer(job, module)):
        return None
    signature, options = without_code(module), job.blueprint.compile_options
    signature.source_digest = job.blueprint.digests.program
    binary, ids = Binary(signature, (), job.is_for_this_processor), assigned_ids(options, signature)
    loaded = LoadedProgram(binary, [find_device(client, n) for n in ids], pjrt_type, has_code=False)
    executables[loaded] = Executable(binary, job.blueprint, job)
    lib.kiln_program_retain(loaded.program)
    outcome.add_done_callback(functools.partial(_finish_loading, loaded))
    return describe(loaded, signature, ids, options)


def _imagined_target(client: CData) -> str:
    return str(ffi.string(lib.kiln_client_target(client)).decode())


def _job_for(client: CData, blueprint: Blueprint) -> Job:
    first = next(iter(device_ids(blueprint.compile_options)), 0)
    architecture = _imagined_target(client) or gpu_architecture(find_device(client, first))
    return Job.of(blueprint, architecture, lib.kiln_client_devices_per_host(client))


@without_garbage_collection()
def _compile(client: CData, program: CData, options: bytes) -> CData:
    start = _required(_required(program, "program").code, "program's code")
    code = bytecode.copy_of(memoryview(ffi.buffer(start, program.code_size)))
    job = _job_for(client, Blueprint(code, bytes_of(program.format).decode(), options))
    if stored := Executable.stored(job):
        with contextlib.suppress(KilnError):  # A new compile's error will name the user's line.
            return _load(client, stored, options)
    module = read_job(job, with_callers=bool(watchers))
    may_be_late = not (explicit_compiles.may_be_under_way() or watchers or _imagined_target(client))
    if may_be_late and (described := _compile_in_background(client, job, module)):
        return described
    compiled = compile_module(job, module)
    return _load(client, Executable.of(compiled, job), options, compiled)


@entry_point
def python_compile(args: CData) -> None:
    args.executable = _compile(args.client, args.program, bytes_of(args.options))


@entry_point
def python_compile_for_topology(args: CData) -> None:
    args.executable = _compile(args.topology, args.program, bytes_of(args.options))


@entry_point
def python_analyse(described: CData) -> None:
    program = described.program
    add_analyses(described, loaded_program(program), executable_of(program).proto)


@entry_point
def python_load(args: CData) -> None:
    executable = executable_of(_required(args.executable, "executable").program)
    options = bytes_of(args.options) or executable.blueprint.compile_options
    args.loaded = _load(args.client, executable, options)


@entry_point
def python_join_processes(args: CData) -> None:
    from jax_kiln.pjrt_c_api_shim.store import CallbackStore
    from jax_kiln.runtime.distributed import processes

    processes.join(args.client, CallbackStore(args.store), args.process, args.process_count)


@entry_point
def python_deserialize(args: CData) -> None:
    has_options = args.struct_size >= ffi.sizeof("pjrt_deserialize_args")
    data, options = bytes_of(args.serialized), bytes_of(args.options) if has_options else b""
    blueprint = tickets.redeem(data, options)
    executable = (
        Executable.stored(_job_for(args.client, blueprint))
        if blueprint
        else Executable.deserialize(data)
    )
    if not executable:
        raise NotFound("The store has no program for this ticket.")
    args.executable = _load(
        args.client, executable, options or executable.blueprint.compile_options
    )


@entry_point
def python_serialize(args: CData) -> None:
    program = args.executable.program
    if tickets.is_asked_for():  # That need not wait for the code.
        args.serialized = _copy_of(tickets.issue(executables[loaded_program(program)].blueprint))
    else:
        args.serialized = _copy_of(executable_of(program).serialize())


@entry_point
def python_write_profile(args: CData) -> None:
    from jax_kiln.runtime.profiling import profiler, xplane

    spans = profiler.read_spans(args.trace, executable_of)
    args.space = _copy_of(xplane.write_space(spans, args.trace.dropped).SerializeToString())


@entry_point
def python_optimized_program(args: CData) -> None:
    """It is called once for the size, and again with room for the bytes."""
    executable = executable_of(args.executable.program)
    module, (replicas, partitions) = executable.optimized(), devices_of(executable.proto)
    # jaxlib aborts on a config without the entry's layout.
    config = {
        "entry_computation_layout": module.host_program_shape,
        "replica_count": replicas,
        "num_partitions": partitions,
    }
    data = protos.HloModuleProtoWithConfig(hlo_module=module, config=config).SerializeToString()
    program = _required(args.program, "program")
    if program.code != ffi.NULL:
        if program.code_size < len(data):
            raise InvalidArgument(
                f"The program has {len(data)} bytes, but there is room for {program.code_size}."
            )
        ffi.memmove(program.code, data, len(data))
    program.code_size, program.format = len(data), (_OPTIMIZED_FORMAT, len(_OPTIMIZED_FORMAT) - 1)
