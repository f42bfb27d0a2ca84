import math
import mmap
import struct

import jax
import numpy as np
import pytest

from jax_kiln._native import ffi, lib
from jax_kiln.codegen.llvm.machine_code import BASELINE, object_code
from jax_kiln.runtime.loading.linker import Linked
from jax_kiln.runtime.loading.relocations import ARCHITECTURES
from jax_kiln.support.errors import FailedPrecondition, Internal, ResourceExhausted

AARCH64, ADRP, LOAD_64, CALL = 183, 275, 286, 283


def linked(*texts, is_optimised=True):
    return Linked([object_code(text, is_optimised, BASELINE) for text in texts], "entry")


def call(code, signature, *args):
    return ffi.cast(signature, code.address)(*args)


@pytest.mark.parametrize("is_optimised", [False, True])
def test_calls_reach_other_objects_and_the_c_library(is_optimised):
    """Directly, through the table of addresses, and through an address among the constants."""
    caller = """
        declare double @other(double)
        @table = private externally_initialized constant ptr @other
        define double @apply(ptr %f, double %x) noinline {
          %y = call double %f(double %x)
          ret double %y
        }
        define double @entry(double %x) {
          %once = call double @other(double %x)
          %twice = call double @apply(ptr @other, double %once)
          %f = load volatile ptr, ptr @table
          %thrice = tail call double %f(double %twice)
          ret double %thrice
        }"""
    callee = """
        declare double @atan(double)
        define double @other(double %x) {
          %y = tail call double @atan(double %x)
          ret double %y
        }"""
    code = linked(caller, callee, is_optimised=is_optimised)
    assert call(code, "double (*)(double)", 3) == math.atan(math.atan(math.atan(3)))


@pytest.mark.parametrize("is_optimised", [False, True])
def test_constants_of_each_size_are_found_many_pages_away(is_optimised):
    sizes = 8, 16, 32, 64
    text = "".join(
        f"@gap{n} = constant [{70_000 + 99 * n} x i8] zeroinitializer\n"
        f"@c{n} = private externally_initialized constant i{n} {n + 1}, align {n // 8}\n"
        for n in sizes
    )
    text += "define void @entry(ptr %out) {\n"
    for place, n in enumerate(sizes):
        text += f"%x{n} = load volatile i{n}, ptr @c{n}\n"
        text += f"%p{n} = getelementptr i64, ptr %out, i64 {place}\nstore i{n} %x{n}, ptr %p{n}\n"
    text += "%last = getelementptr i64, ptr %out, i64 4\n"
    text += "store <2 x i64> <i64 123456789012, i64 -5>, ptr %last, align 8\nret void\n}"
    out, code = ffi.new("int64_t[6]"), linked(text, is_optimised=is_optimised)
    call(code, "void (*)(int64_t *)", out)
    assert list(out) == [9, 17, 33, 65, 123456789012, -5]


def test_a_missing_function_is_named():
    text = "declare void @no_such()\ndefine void @entry() {\ncall void @no_such()\nret void\n}"
    with pytest.raises(FailedPrecondition, match="no_such"):
        linked(text)


def relocated(instruction, place, kind, target):
    image = mmap.mmap(-1, place + 4)
    struct.pack_into("<I", image, place, instruction)
    ARCHITECTURES[AARCH64].relocate(image, 1 << 40, [(place, kind, target, 0)], {})
    return struct.unpack_from("<I", image, place)[0]


@pytest.mark.parametrize(
    "instruction, place, kind, target, expected",
    [
        (0x94000000, 8, CALL, 4, 0x97FFFFFF),  # bl .-4
        (0x94000000, 0, CALL, (1 << 27) - 4, 0x95FFFFFF),
        (0x90000001, 0xFFC, ADRP, 0x1000, 0xB0000001),  # adrp x1, the next page
        (0x90000001, 0x1000, ADRP, 0xFFF, 0xF0FFFFE1),
        (0xF9400020, 0, LOAD_64, 0x1FF8, 0xF947FC20),  # ldr x0, [x1, 4088]
    ],
)
def test_arms_fields_hold_their_extremes(instruction, place, kind, target, expected):
    assert relocated(instruction, place, kind, target) == expected


def test_what_arms_fields_cannot_hold_is_an_error():
    with pytest.raises(ResourceExhausted, match="128 MiB"):
        relocated(0x94000000, 0, CALL, 1 << 27)
    with pytest.raises(Internal, match="unknown kind 512"):
        relocated(0, 0, 512, 0)


def test_guarded_arrays_suit_the_systems_pages():
    function = jax.jit(lambda x: x * 2 + 1)
    try:
        for side in (-1, 1):
            lib.kiln_guard_arrays(side)
            result = function(np.arange(5001, dtype=np.int32))
            edge = result.unsafe_buffer_pointer() + (result.nbytes if side > 0 else 0)
            assert edge % mmap.PAGESIZE == 0
            assert np.asarray(result)[-1] == 10001
    finally:
        lib.kiln_guard_arrays(0)
