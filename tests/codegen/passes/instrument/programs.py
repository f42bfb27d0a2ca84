"""The program that the instrumenting passes are tested on."""

ENTRY = """x = f32[8] parameter(0)
  y = f32[9] parameter(1)
  a = f32[8] negate(x)
  b = f32[9] abs(y)
  ROOT r = (f32[8], f32[9]) tuple(a, b)"""


def calls(module):
    return [x for x in module.entry.instructions if x.opcode == "custom-call"]
