"""tests/fuzzing spreads whole programs at random. These are about what is sent."""

import functools

import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.passes.parallel.partition import partition
from jax_kiln.hlo.ops.collectives import COLLECTIVES
from jax_kiln.hlo.sharding import WHOLE, Sharding, Split
from jax_kiln.support.errors import InvalidArgument
from tests.helpers import ADD, check_against_reference, check_unchanged, opcodes, parse

run_partition = functools.partial(partition, target=cpu_target("avx2"))
FOUR = Split(4, (0, 1, 2, 3))
SUM = """x = f32[{rows},8] parameter(0)
  zero = f32[] constant(0)
  ROOT r = f32[{kept}] reduce(x, zero), dimensions={{{dim}}}, to_apply=add"""


def by_rows(entry, result):
    module = parse(entry, ADD)
    module.partitions, module.parameter_shardings = 4, {0: Sharding((FOUR, WHOLE))}
    module.result_shardings = {0: Sharding((result,))}
    return module


@pytest.mark.parametrize("dim, result, sent", [(1, FOUR, []), (0, WHOLE, ["all-reduce"])])
def test_only_a_sum_across_shards_needs_a_collective(dim, result, sent):
    entry = SUM.format(rows=8, kept=8, dim=dim)
    assert run_partition(module := by_rows(entry, result))
    assert module.entry.parameters[0].dims == (2, 8)
    assert [each for each in opcodes(module.entry) if each in COLLECTIVES] == sent
    check_against_reference(by_rows(entry, result))


def test_an_uneven_argument_is_refused():
    with pytest.raises(InvalidArgument, match="cannot be split evenly"):
        run_partition(by_rows(SUM.format(rows=7, kept=8, dim=0), WHOLE))


def test_a_program_for_one_device_stays():
    check_unchanged(run_partition, SUM.format(rows=8, kept=8, dim=0), ADD)
