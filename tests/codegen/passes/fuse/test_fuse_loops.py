import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.hlo.formats import text
from tests.helpers import check_against_reference, module_of, optimized


def loops_in(function, x):
    optimized(module := module_of(function, x), cpu_target("avx2"))
    return [
        x.name or x.opcode for x in module.host_instructions() if "while" in (x.name or x.opcode)
    ]


def repeated(step, trips=9):
    return lambda x: lax.fori_loop(0, trips, lambda _, x: step(x), x)


def logged(x):
    jax.debug.print("{}", x)
    return x


X = np.ones(3, np.int32)


def test_an_outer_loop_takes_its_inner_one_with_it():
    assert loops_in(repeated(repeated(jnp.cumsum)), X) == ["while_fusion"]


def test_an_inner_loop_is_fused_where_the_outer_one_cannot_be():
    assert loops_in(repeated(lambda x: logged(repeated(jnp.cumsum)(x))), X) == [
        "while_fusion",
        "while",
    ]


KEPT = {
    "it has a side effect": (repeated(lambda x: logged(x) + 1), X),
    "it is short": (repeated(jnp.cumsum, trips=2), X),
    "it multiplies matrices": (repeated(lambda x: x @ x), np.ones((32, 32), "f")),
    "its steps are long": (repeated(jnp.flip), np.ones(50_000, "f")),
}


@pytest.mark.parametrize("case", KEPT)
def test_other_loops_stay_on_the_host(case):
    assert loops_in(*KEPT[case]) == ["while"]


def test_the_optimised_program_can_be_read_and_compiled_again():
    optimized(module := module_of(repeated(jnp.cumsum), X), cpu_target("avx2"))
    check_against_reference(text.parse(text.to_text(module)))
