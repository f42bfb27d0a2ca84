from jax_kiln.codegen.passes.normalise.flatten_tuples import flatten_tuples
from tests.helpers import apply_pass, check_against_reference, describe, parse

NESTED = """
test {
  s = (s32[], (f32[2], f32[2])) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] constant(5)
  ROOT more = pred[] compare(i, n), direction=LT
}
step {
  s = (s32[], (f32[2], f32[2])) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  one = s32[] constant(1)
  next = s32[] add(i, one)
  pair = (f32[2], f32[2]) get-tuple-element(s), index=1
  a = f32[2] get-tuple-element(pair), index=0
  b = f32[2] get-tuple-element(pair), index=1
  sum = f32[2] add(a, b)
  new = (f32[2], f32[2]) tuple(b, sum)
  ROOT r = (s32[], (f32[2], f32[2])) tuple(next, new)
}"""
ENTRY = """x = f32[2] parameter(0)
  zero = s32[] constant(0)
  pair = (f32[2], f32[2]) tuple(x, x)
  start = (s32[], (f32[2], f32[2])) tuple(zero, pair)
  ROOT loop = (s32[], (f32[2], f32[2])) while(start), condition=test, body=step"""


def test_a_nested_state_becomes_flat():
    module = parse(ENTRY, NESTED)
    apply_pass(flatten_tuples, module)
    (loop,) = (each for each in module.entry.instructions if each.opcode == "while")
    assert str(loop.shape) == str(module.entry.root.shape) == "(s32[], f32[2], f32[2])"


def test_it_compiles():
    check_against_reference(parse(ENTRY, NESTED))


def test_a_program_without_control_flow_or_tuples_stays():
    module = parse(entry := "x = f32[2] parameter(0)\n ROOT y = f32[2] abs(x)")
    apply_pass(flatten_tuples, module)
    assert describe(module.entry) == describe(parse(entry).entry)
