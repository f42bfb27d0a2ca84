"""A program as a function that plain C can call, with no runtime behind it."""

import itertools
import re
from typing import NamedTuple

from jax_kiln.codegen import c_names
from jax_kiln.codegen.binary import ENTRY_POINT
from jax_kiln.codegen.compiler import Compilation
from jax_kiln.codegen.cpu.backend import emit_unit
from jax_kiln.codegen.cpu.shared_loops import in_turn
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.host import entry_point as host
from jax_kiln.codegen.host.buffers import ALIGNMENT
from jax_kiln.codegen.llvm import machine_code
from jax_kiln.codegen.llvm.writer import Function, Unit
from jax_kiln.hlo.formats.proto_shapes import read_shape
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.ops.collectives import transfer_kind
from jax_kiln.hlo.shape import Shape
from jax_kiln.protos import Binding, Message
from jax_kiln.support.errors import InvalidArgument, Unimplemented
from jax_kiln.support.integers import round_up

_RUNTIME = "kiln.library"
_C_TYPES = {"pred": "bool", "f32": "float", "f64": "double", "c64": "float", "c128": "double"}


class Library(NamedTuple):
    object_code: bytes
    header: str


def _check(compiled: Compilation, name: str) -> None:
    if not c_names.is_free_in_c(name):
        raise InvalidArgument(
            f"A C function cannot be called {name!r}; choose another with --name."
        )
    if compiled.module.device_count > 1:
        raise Unimplemented("A library runs on one device, but the program is for several.")
    for x in compiled.module.host_instructions():
        if x.opcode == "custom-call" or transfer_kind(x):
            what = x.attrs.get("target", x.opcode)
            raise Unimplemented(
                f"A library has no runtime, but {what}, used by {x.source}, needs it."
            )


def _swap_float_mode(f: Function, target: CpuTarget, mode: str | None) -> str:
    """Sets `mode`, or else one that flushes subnormals, and returns the one before."""
    if target.triple.startswith("aarch64"):
        before = f.call("i64", "llvm.aarch64.get.fpcr")
        mode = mode or f.emit(f"or i64 {before}, {1 << 24}")
        f.call("void", "llvm.aarch64.set.fpcr", f"i64 {mode}")
        return before
    slot = f.stack_slot(4)
    f.call("void", "llvm.x86.sse.stmxcsr", f"ptr {slot}")
    before = f.emit(f"load i32, ptr {slot}")
    f.do(f"store i32 {mode or f.emit(f'or i32 {before}, {0x8040}')}, ptr {slot}")
    f.call("void", "llvm.x86.sse.ldmxcsr", f"ptr {slot}")
    return before


def _add_entry(unit: Unit, proto: Message, target: CpuTarget) -> int:
    """Returns the size of its workspace: the arenas, scratch memory, and then the bindings."""
    arrays = [f"%a{n}" for n in range(len(proto.parameters))]
    arrays += [f"%r{n}" for n in range(len(proto.results))]
    parameters = ", ".join(f"ptr {each}" for each in (*arrays, "%workspace"))
    f = unit.function(_RUNTIME, "void", parameters)
    scratch = round_up(proto.arena_bytes + proto.host_arena_bytes, ALIGNMENT)
    table = scratch + round_up(proto.scratch_bytes_per_thread, ALIGNMENT)
    buffers = f.advance("%workspace", "i8", table)
    arenas = {Binding.ARENA: "%workspace"}
    arenas[Binding.HOST_ARENA] = f.advance("%workspace", "i8", proto.arena_bytes)
    prefixes = {Binding.PARAMETER: "%a", Binding.RESULT: "%r"}
    for n, x in enumerate(proto.bindings):
        base = arenas.get(x.space) or f"{prefixes.get(x.space, '@constants.')}{x.number}"
        f.do(f"store ptr {f.advance(base, 'i8', x.offset)}, ptr {f.advance(buffers, 'ptr', n)}")

    context, never = f.stack_slot(8 * len(host.CONTEXT)), f.stack_slot(4)
    f.do(f"store i32 0, ptr {never}")
    fields = {
        "cancelled": never,
        "scratch": f.advance("%workspace", "i8", scratch),
        "parallel_for": in_turn(unit),
    }
    for n, name in enumerate(host.CONTEXT):
        f.do(f"store ptr {fields.get(name, 'null')}, ptr {f.advance(context, 'ptr', n)}")
    mode = _swap_float_mode(f, target, None)
    f.emit(f"call i32 @{ENTRY_POINT}(ptr {context}, ptr {buffers})")
    _swap_float_mode(f, target, mode)
    f.do("ret void")
    return round_up(table + 8 * len(proto.bindings) + 1, ALIGNMENT)


def _c_type(shape: Shape) -> str:
    dtype = shape.dtype
    integer = f"{'' if dtype.is_signed else 'u'}int{8 * max(dtype.itemsize, 1)}_t"
    return _C_TYPES.get(dtype.name, integer)


def _header(name: str, proto: Message, workspace_bytes: int) -> str:
    sides = ("const ", "argument", proto.parameters), ("", "result", proto.results)
    parameters = "".join(
        f"    {qualifier}{_c_type(shape)} *{word}{n}, /* {shape} */\n"
        for qualifier, word, arrays in sides
        for n, shape in enumerate(read_shape(each.shape) for each in arrays)
    )
    declaration = f"void {name}(\n{parameters}    void *workspace);"
    if name in c_names.TAKEN_IN_CPP:
        declaration = f"#ifndef __cplusplus /* It reserves this name. */\n{declaration}\n#endif"
    else:
        declaration = f'#ifdef __cplusplus\nextern "C"\n#endif\n{declaration}'
    return f"""/* Written by kiln, for {proto.triple} with: {" ".join(proto.cpu_features)} */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define {name.upper()}_WORKSPACE_BYTES {workspace_bytes}
#define {name.upper()}_WORKSPACE_ALIGNMENT {ALIGNMENT}

/* Arrays are row-major unless a layout is shown, and no two may overlap. Floats that C lacks are
   their bits, and complex numbers are pairs. Calls with their own workspaces may overlap. */
{declaration}
"""


def _constants(number: int, data: bytes | Array) -> str:
    text = "\\" * bool(len(data)) + bytes(data).hex("\\")
    array = f'[{len(data)} x i8] c"{text}"'
    return f"@constants.{number} = private constant {array}, align {ALIGNMENT}\n"


def to_library(compiled: Compilation, target: CpuTarget, name: str) -> Library:
    """The module must not have had donated parameters."""
    _check(compiled, name)
    (proto, large_constants, _), unit = compiled.binary, Unit()
    emit_unit(unit, compiled.module, compiled.kernels, target)
    workspace_bytes = _add_entry(unit, proto, target)
    constants = "".join(map(_constants, itertools.count(), [proto.constants, *large_constants]))
    hidden = unit.text(unit.functions.values()).replace("define dso_local", "define internal")
    if re.search(rf"@{name}\b", hidden):
        raise InvalidArgument(f"The program uses the name {name!r} itself; choose another.")
    text = constants + hidden.replace(f"internal void @{_RUNTIME}", f"void @{name}")
    code = machine_code.object_code(text, True, target.for_llvm)
    return Library(code, _header(name, proto, workspace_bytes))
