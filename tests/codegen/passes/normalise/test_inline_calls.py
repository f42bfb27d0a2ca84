from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from tests.helpers import ADD, apply_pass, check_pass, check_unchanged, parse

TWICE = "twice {\n p = f32[4] parameter(0)\n ROOT s = f32[4] add(p, p)\n}\n"
LOOP = """
test {
  i = s32[] parameter(0)
  n = s32[] constant(3)
  ROOT more = pred[] compare(i, n), direction=LT
}
step {
  i = s32[] parameter(0)
  one = s32[] constant(1)
  ROOT next = s32[] add(i, one)
}"""


def test_each_call_becomes_its_own_copy():
    check_pass(
        inline_calls,
        before="""x = f32[4] parameter(0)
          a = f32[4] call(x), to_apply=twice
          ROOT b = f32[4] call(a), to_apply=twice""",
        after="""x = f32[4] parameter(0)
          a = f32[4] add(x, x)
          ROOT b = f32[4] add(a, a)""",
        others=TWICE,
    )


def test_loops_stop_sharing_their_bodies():
    module = parse(
        """x = s32[] constant(-2)
        a = s32[] while(x), condition=test, body=step
        ROOT b = s32[] while(a), condition=test, body=step""",
        LOOP,
    )
    apply_pass(inline_calls, module)
    second = module.entry.root
    assert not set(second.called) & set(second.operands[0].called)


def test_a_reducer_is_not_a_call():
    entry = """x = s32[4] parameter(0)
      zero = s32[] constant(0)
      ROOT r = s32[] reduce(x, zero), dimensions={0}, to_apply=add"""
    check_unchanged(inline_calls, entry, ADD.replace("f32", "s32"))
