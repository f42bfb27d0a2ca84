"""Runs executables on NumPy arrays, without JAX or PJRT in between."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

from jax_kiln._native import ffi, lib
from jax_kiln.hlo.formats.proto_fields import read_shape
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.shape import Shape
from jax_kiln.protos import Message
from jax_kiln.runtime.loader import LoadedProgram
from jax_kiln.runtime.native_calls import CData, raise_if_error
from jax_kiln.support import machine
from jax_kiln.support.errors import InvalidArgument
from jax_kiln.support.options import Options


@functools.cache
def first_device(is_gpu: bool) -> CData:
    client = ffi.new("kiln_client **")
    lib.kiln_pool_configure(Options.read().num_threads or machine.usable_cores())
    raise_if_error(
        lib.kiln_client_new(b"kiln_cuda" if is_gpu else b"kiln", b"", 0 if is_gpu else 1, client)
    )
    return lib.kiln_client_device(client[0], 0)


def _address_and_strides(array: Array) -> tuple[CData, list[int]]:
    return ffi.cast("void *", array.ctypes.data), [*array.strides, 0]


def _to_host(buffer: CData, shape: Shape) -> Array:
    array, done = np.empty(shape.dims, shape.dtype.numpy), ffi.new("kiln_event **")
    raise_if_error(lib.kiln_buffer_to_host(buffer, *_address_and_strides(array), done))
    error = lib.kiln_event_wait(done[0])
    lib.kiln_event_release(done[0])
    raise_if_error(error)
    return array


def run(executable: Message, args: Sequence[Array]) -> list[Array]:
    parameters = [read_shape(each.shape) for each in executable.parameters]
    if [(x.dtype, x.shape) for x in args] != [(p.dtype.numpy, p.dims) for p in parameters]:
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in args)
        raise InvalidArgument(
            f"The program takes ({', '.join(map(str, parameters))}), but got ({given})."
        )
    device = first_device(bool(executable.gpu_architecture))
    program = LoadedProgram(executable, device, lambda dtype: dtype.xla_number).program
    inputs = ffi.new("kiln_buffer *[]", len(args))
    outputs = ffi.new("kiln_buffer *[]", len(executable.results))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(lib.kiln_program_release, program)
        memory = lib.kiln_device_memory(device, lib.KILN_DEVICE_MEMORY)
        for n, array in enumerate(args):
            raise_if_error(
                lib.kiln_buffer_from_host(
                    program.parameters + n, memory, *_address_and_strides(array), inputs + n
                )
            )
            cleanup.callback(lib.kiln_buffer_release, inputs[n])
        raise_if_error(
            lib.kiln_execute(program, device, inputs, len(args), ffi.NULL, 0, outputs, ffi.NULL)
        )
        for buffer in outputs:
            cleanup.callback(lib.kiln_buffer_release, buffer)
        return [
            _to_host(buffer, read_shape(x.shape))
            for buffer, x in zip(outputs, executable.results, strict=True)
        ]
