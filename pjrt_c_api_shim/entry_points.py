"""The PJRT entry points that need the compiler. The C side imports this module on first use."""

import functools
import weakref
from collections.abc import Callable

from jax_kiln import protos
from jax_kiln._native import ffi, lib
from jax_kiln.pjrt_c_api_shim.description import describe, pjrt_type
from jax_kiln.runtime.executables import Executable, find_device, read_request
from jax_kiln.runtime.loader import LoadedProgram, gpu_architecture, loaded_program
from jax_kiln.runtime.native_calls import CData, error_for
from jax_kiln.support.errors import InvalidArgument

_OPTIMIZED_FORMAT = ffi.new("char[]", b"hlo_with_config")

_executables: weakref.WeakKeyDictionary[LoadedProgram, Executable] = weakref.WeakKeyDictionary()


def entry_point(body: Callable[[CData], None]) -> None:
    @functools.wraps(body)
    def succeeds(args: CData) -> CData:
        body(args)
        return ffi.NULL

    ffi.def_extern(onerror=error_for)(succeeds)


def _bytes(text: CData) -> bytes:
    return bytes(ffi.buffer(text.data, text.size)) if text.size else b""


def _load(client: CData, executable: Executable, compile_options: bytes) -> CData:
    request = read_request(compile_options)
    loaded = LoadedProgram(executable.proto, find_device(client, request), pjrt_type)
    _executables[loaded] = executable
    return describe(loaded, executable.proto, request.device_id, compile_options)


@entry_point
def python_compile(args: CData) -> None:
    options, program = _bytes(args.options), args.program
    architecture = gpu_architecture(find_device(args.client, read_request(options)))
    code, form = bytes(ffi.buffer(program.code, program.code_size)), _bytes(program.format).decode()
    args.executable = _load(
        args.client, Executable.compile(code, form, options, architecture), options
    )


@entry_point
def python_deserialize(args: CData) -> None:
    executable = Executable.deserialize(_bytes(args.serialized))
    has_options = args.struct_size >= ffi.sizeof("pjrt_deserialize_args") and args.options.size
    options = _bytes(args.options) if has_options else executable.proto.compile_options
    args.executable = _load(args.client, executable, options)


@entry_point
def python_serialize(args: CData) -> None:
    data = _executables[loaded_program(args.executable.program)].serialize()
    lib.pjrt_hand_over(args, data, len(data))


@entry_point
def python_optimized_program(args: CData) -> None:
    """It is called once for the size, and again with room for the bytes."""
    module = _executables[loaded_program(args.executable.program)].optimized()
    # jaxlib aborts on a config without the entry's layout.
    config = {
        "entry_computation_layout": module.host_program_shape,
        "replica_count": 1,
        "num_partitions": 1,
    }
    data = protos.HloModuleProtoWithConfig(hlo_module=module, config=config).SerializeToString()
    program = args.program
    if program.code != ffi.NULL:
        if program.code_size < len(data):
            raise InvalidArgument(
                f"The program has {len(data)} bytes, but there is room for {program.code_size}."
            )
        ffi.memmove(program.code, data, len(data))
    program.code_size, program.format = len(data), (_OPTIMIZED_FORMAT, len(_OPTIMIZED_FORMAT) - 1)
