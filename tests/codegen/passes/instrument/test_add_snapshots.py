from jax_kiln.codegen.passes.instrument.add_snapshots import add_snapshots
from tests.helpers import parse

ENTRY = """x = f32[8] parameter(0)
  y = f32[9] parameter(1)
  a = f32[8] negate(x)
  b = f32[9] abs(y)
  ROOT r = (f32[8], f32[9]) tuple(a, b)"""


def calls(module):
    return [x for x in module.entry.instructions if x.opcode == "custom-call"]


def test_a_snapshot_sees_the_arguments_and_results(tmp_path):
    module = parse(ENTRY)
    assert add_snapshots(module, tmp_path)
    (call,) = calls(module)
    assert call.operands == [*module.entry.parameters, *module.entry.results]
