import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.llvm import machine_code
from jax_kiln.codegen.llvm.templates import kernel_name, template_of
from jax_kiln.codegen.llvm.writer import Unit


def text_of(rows, pitch, key=b"a" * 16, has_variables=False):
    """Two functions, whose values have the same names."""
    unit = Unit()
    for name in kernel_name(key), f"{kernel_name(key)}_1":
        f = unit.function(name, "void", "ptr %x")
        f.has_variables = has_variables
        with f.loop(0, rows) as row:
            start = f.advance("%x", "float", f.emit(f"mul i64 {row.counter}, {pitch}"))
            f.do(f"store float 0.0, ptr {f.advance(start, 'float', 19)}, align 4")
        f.do("ret void")
    return unit.text(unit.functions.values())


def test_sizes_and_names_leave_the_text():
    one, other = template_of(text_of(100, 37)), template_of(text_of(2**31 - 1, 50, b"b" * 16))
    assert one.text == other.text
    assert one.sizes == [37, 100] * 2 and other.sizes == [50, 2**31 - 1] * 2


def test_short_axes_shifts_and_fused_loops_keep_their_literals():
    assert template_of(text_of(16, 64)).sizes == [16, 16]  # The loops' bounds.
    assert template_of(text_of(100, 12)).sizes == [100, 100]
    assert template_of(text_of(100, 37, has_variables=True)).sizes == []


@pytest.mark.parametrize("name", ["avx2", "aarch64"])
@pytest.mark.parametrize("is_optimised", [False, True])
def test_an_object_gets_its_own_sizes_and_names(name, is_optimised):
    template = template_of(text_of(0x1234567, 37))
    code = machine_code.object_code(template.text, is_optimised, cpu_target(name).for_llvm)
    filled = template.filled_in(code)
    assert len(filled) == len(code) and b"stand_in" not in filled
    assert f"{kernel_name(b'a' * 16)}_1\0".encode() in filled
    assert filled.count((0x1234567).to_bytes(8, "little")) == 2
