import pytest

from jax_kiln.codegen.passes.parallel.overlap_transfers import overlap_transfers
from jax_kiln.hlo.formats.text import to_text
from jax_kiln.hlo.verifier import verify
from tests.helpers import ADD, opcodes, parse

PROGRAM = """
  x = f32[1024] parameter(0)
  y = f32[1024] parameter(1)
  total = f32[{size}] {collective}
  used = f32[{size}] negate(total)
  other = f32[1024] abs(y)
  ROOT both = (f32[{size}], f32[1024]) tuple(used, other)"""
GROUPS = "replica_groups={{0,1}}"
COLLECTIVES = {
    "all-reduce": (1024, f"all-reduce(x), {GROUPS}, to_apply=add"),
    "all-gather": (2048, f"all-gather(x), {GROUPS}, dimensions={{0}}"),
    "reduce-scatter": (512, f"reduce-scatter(x), {GROUPS}, dimensions={{0}}, to_apply=add"),
}


def overlapped(kind, extra_bytes=None):
    size, collective = COLLECTIVES[kind]
    module = parse(PROGRAM.format(size=size, collective=collective), ADD)
    overlap_transfers(module, lambda x: float(x.opcode != "parameter"), extra_bytes)
    verify(module)
    return module


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_later_work_moves_between_start_and_done(kind):
    module = overlapped(kind)
    assert opcodes(module.entry) == [f"{kind}-start", "abs", f"{kind}-done", "negate", "tuple"]
    assert f"{kind}-start(" in to_text(module)


def test_nothing_moves_beyond_the_memory_limit():
    assert opcodes(overlapped("all-reduce", 5000).entry) == ["all-reduce", "negate", "abs", "tuple"]
