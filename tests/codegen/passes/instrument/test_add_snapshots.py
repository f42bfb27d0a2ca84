from jax_kiln.codegen.passes.instrument.add_snapshots import add_snapshots
from tests.codegen.passes.instrument.programs import ENTRY, calls
from tests.helpers import parse


def test_a_snapshot_sees_the_arguments_and_results(tmp_path):
    module = parse(ENTRY)
    assert add_snapshots(module, tmp_path)
    (call,) = calls(module)
    assert call.operands == [*module.entry.parameters, *module.entry.results]
