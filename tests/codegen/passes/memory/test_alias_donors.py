from jax_kiln.codegen.passes.memory.alias_donors import alias_donors
from tests.helpers import apply_pass, parse

ENTRY = """x = f32[8] parameter(0)
  z = f32[2,4] reshape(x)
  y = s32[2,4] convert(z)
  small = f32[4] slice(x), slice={[0:4]}
  ROOT r = (f32[4], s32[2,4], f32[8]) tuple(small, y, x)"""


def donated():
    return parse(ENTRY, header=", buffer_donor={ (0, {}) }")


def test_a_donor_goes_to_the_first_result_of_its_size_and_only_once():
    assert apply_pass(alias_donors, module := donated())
    assert (module.aliases, module.donors) == ({1: 0}, set())


def test_a_pair_that_the_program_made_stays():
    module = donated()
    module.aliases = {2: 0}
    assert not apply_pass(alias_donors, module) and module.aliases == {2: 0}


def test_a_donor_in_another_memory_is_not_used():
    module = donated()
    module.parameter_memories = {0: "pinned_host"}
    assert not apply_pass(alias_donors, module) and module.aliases == {}
