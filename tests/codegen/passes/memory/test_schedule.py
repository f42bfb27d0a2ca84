import pytest

from jax_kiln.codegen.passes.memory.schedule import schedule
from jax_kiln.support.errors import Internal
from tests.codegen.passes.pipelines import DONATED, UPDATE, optimized, ready_for
from tests.helpers import apply_pass


def test_a_late_reader_is_scheduled_early_to_save_a_copy():
    entry = UPDATE + (
        "\n old = f32[9] slice(x), slice={[0:9]}\n ROOT r = (f32[4096], f32[9]) tuple(updated, old)"
    )
    assert optimized(entry, header=DONATED)[0] == ["slice", "dynamic-update-slice"]


def test_control_dependencies_order_kernels():
    entry = """x = f32[8] parameter(0)
      y = f32[9] parameter(1)
      b = f32[9] abs(y)
      a = f32[8] negate(x), control-predecessors={b}
      ROOT r = (f32[8], f32[9]) tuple(a, b)"""
    names, module, _ = optimized(entry)
    first, second = module.entry.root.operands
    assert (names, first.after) == (["abs", "negate"], (second,))


BOTH = """x = f32[8] parameter(0)
  y = f32[9] parameter(1)
  a = f32[8] negate(x)
  b = f32[9] abs(y)
  ROOT r = (f32[9], f32[8]) tuple(b, a)"""


def test_an_order_that_costs_no_copy_stays():
    module, _ = ready_for("schedule", BOTH)
    assert not apply_pass(schedule, module)


def test_a_cycle_is_an_error():
    module, _ = ready_for("schedule", BOTH)
    b, a = module.entry.root.operands
    a.after, b.after = (b,), (a,)
    with pytest.raises(Internal, match="cannot be scheduled"):
        schedule(module)
