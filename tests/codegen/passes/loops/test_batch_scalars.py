import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.passes.loops.batch_scalars import batch_scalars
from jax_kiln.codegen.passes.normalise.flatten_tuples import flatten_tuples
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from jax_kiln.codegen.passes.simplify.simplify import simplify
from tests.codegen.plans import planned
from tests.helpers import apply_pass, check_against_reference, module_of

BATCH = functools.partial(batch_scalars, target=cpu_target("avx2"))


def compartments(squash, levels, doses):
    def step(levels, dose):
        flows = [squash(x) * 0.5 for x in levels]
        return [x + a - b for x, a, b in zip(levels, [dose, *flows], flows, strict=False)], flows[
            -1
        ]

    return lax.scan(step, list(levels), doses)[1].sum()


def simplified(function, *args):
    module = module_of(function, *args)
    for run in (inline_calls, flatten_tuples, simplify):
        run(module)
    return module


def sizes(module, opcode):
    return [x.shape.size for x in module.instructions() if x.opcode == opcode]


def arguments(count):
    return np.linspace(-1, 1, count, dtype=np.float32), np.linspace(0, 1, 5, dtype=np.float32)


@pytest.mark.parametrize(
    ("squash", "opcode", "expected"),
    [
        (jnp.tanh, "tanh", [7]),
        (lambda x: 1 / (1 + jnp.exp(-x)), "divide", [7]),
        (lambda x: jnp.sin(jnp.sin(x) + x), "sine", [7, 7]),
        (lambda x: jnp.arctan2(x, x + 1), "atan2", [7]),
        (lambda x: x / (1 + jnp.exp(-x)), "divide", [1] * 7),
    ],
)
def test_independent_functions_and_their_equal_steps_become_vectors(squash, opcode, expected):
    module = simplified(functools.partial(compartments, squash), *arguments(7))
    assert apply_pass(BATCH, module, rtol=1e-6)
    assert sizes(module, opcode) == expected


def test_a_few_functions_and_a_chain_of_them_stay():
    assert not BATCH(simplified(functools.partial(compartments, jnp.tanh), *arguments(5)))

    def nested(x):
        return functools.reduce(lambda y, _: jnp.tanh(y), range(9), x)

    assert not BATCH(simplified(functools.partial(compartments, nested), *arguments(1)))


def test_the_gradient_of_a_loop_over_dozens_of_scalars_is_two_kernels():
    gradient = jax.grad(functools.partial(compartments, jnp.tanh))
    module, _ = planned(gradient, *arguments(30))
    assert "while" not in [x.opcode for x in module.entry.instructions]
    check_against_reference(module_of(gradient, *arguments(30)), list(arguments(30)), rtol=1e-4)
