import dataclasses
import functools

import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.passes.expand.split_reductions import split_reductions
from tests.helpers import ADD, apply_pass, check_unchanged, parse

split = functools.partial(split_reductions, target=cpu_target("avx2"))


def column_sums(rows):
    return f"""x = f32[{rows},8] parameter(0)
      init = f32[] constant(5)
      ROOT r = f32[8] reduce(x, init), dimensions={{0}}, to_apply=add"""


def test_a_long_reduction_of_prime_length_takes_two_stages_and_its_initial_value_once():
    module = parse(column_sums(1009), ADD)
    assert apply_pass(split, module, reorders_sums=True)
    assert [each.dims for each in module.entry.instructions if each.opcode == "reduce"] == [
        (8, 8),
        (8,),
    ]


def test_a_short_one_stays():
    check_unchanged(split, column_sums(200), ADD)


def test_a_long_dot_becomes_a_batch_of_short_ones():
    module = parse(
        """x = f32[20000] parameter(0)
        ROOT r = f32[] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}"""
    )
    assert apply_pass(split, module, reorders_sums=True)
    assert [each.dims for each in module.entry.instructions if each.opcode == "dot"] == [(4,)]


@pytest.mark.parametrize(
    "processor, rows, columns, parts",
    [("znver3", 576, 1024, 36), ("icelake-server", 576, 1024, 9), ("znver3", 16384, 32, 256)],
)
def test_a_vector_meets_as_many_rows_at_once_as_the_processor_follows(
    processor, rows, columns, parts
):
    target = dataclasses.replace(cpu_target("avx2"), processor=processor)
    module = parse(
        f"""x = f32[{rows}] parameter(0)
        w = f32[{rows},{columns}] parameter(1)
        ROOT r = f32[{columns}] dot(x, w), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}"""
    )
    pass_ = functools.partial(split_reductions, target=target)
    assert apply_pass(pass_, module, reorders_sums=True)
    dots = [each.dims for each in module.entry.instructions if each.opcode == "dot"]
    assert dots == [(parts, columns)]
