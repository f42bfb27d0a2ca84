import functools

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.passes.fuse.fuse import fuse
from jax_kiln.codegen.passes.fuse.remove_barriers import remove_barriers
from tests.helpers import apply_pass, check_unchanged, opcodes, parse

run_fuse = functools.partial(fuse, target=cpu_target("avx2"))


def test_nothing_fuses_across_a_barrier_which_then_goes():
    module = parse(
        """x = f32[8] parameter(0)
        a = f32[8] negate(x)
        barrier = f32[8] opt-barrier(a)
        ROOT b = f32[8] abs(barrier)"""
    )
    apply_pass(run_fuse, module)
    assert apply_pass(remove_barriers, module)
    assert opcodes(module.entry) == ["fusion", "fusion"]


def test_a_program_without_one_stays():
    check_unchanged(
        remove_barriers,
        """pair = (f32[8], f32[8]) parameter(0)
        ROOT x = f32[8] get-tuple-element(pair), index=1""",
    )
