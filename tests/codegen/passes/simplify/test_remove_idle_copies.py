import pytest

from jax_kiln.codegen.passes.simplify.remove_idle_copies import remove_idle_copies
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import F32
from jax_kiln.hlo.ir import Module
from jax_kiln.hlo.shape import Shape
from tests.helpers import apply_pass, opcodes

STEPS = {
    "nothing": lambda b, x: x,
    "arithmetic": lambda b, x: b.apply("negate", x),
    "a move": lambda b, x: b.reverse(x, 0),
}


@pytest.mark.parametrize(
    "source, step, target, stays",
    [
        ("device", "nothing", "device", False),
        ("pinned_host", "nothing", "pinned_host", False),
        ("pinned_host", "arithmetic", "device", False),
        ("device", "nothing", "pinned_host", True),
        ("pinned_host", "nothing", "device", True),
        ("pinned_host", "a move", "device", True),
    ],
)
def test_a_copy_goes_only_if_its_array_is_known_to_be_there(source, step, target, stays):
    b = Builder()
    x = STEPS[step](b, b.parameter(Shape(F32, (8,))))
    module = Module("m", b.finish("main", b.make("copy-to-memory", [x], memory=target)))
    module.parameter_memories = {0: source}
    assert apply_pass(remove_idle_copies, module) != stays
    assert ("copy-to-memory" in opcodes(module.entry)) == stays
