from jax_kiln.codegen.passes.instrument.add_checks import add_checks
from jax_kiln.codegen.passes.instrument.add_snapshots import add_snapshots
from tests.codegen.passes.instrument.programs import ENTRY, calls
from tests.codegen.passes.pipelines import ready_for
from tests.helpers import opcodes


def test_each_kernel_is_followed_by_a_check_of_its_operands_and_results():
    module, _ = ready_for("add_checks", ENTRY)
    assert add_checks(module, True, None)
    kernels = [x for x in module.entry.instructions if x.opcode == "fusion"]
    assert [x.operands for x in calls(module)] == [[*x.operands, x] for x in kernels]
    assert all(x.has_side_effect for x in calls(module)) and len(kernels) == 2


def test_nothing_is_added_unasked_or_for_several_devices(tmp_path):
    module, _ = ready_for("add_checks", ENTRY)
    assert not add_checks(module, False, None) and not add_snapshots(module, None)
    module.replicas = 2
    assert not add_snapshots(module, tmp_path) and "custom-call" not in opcodes(module.entry)
