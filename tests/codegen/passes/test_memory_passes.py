"""Layout assignment, scheduling, donation and copy insertion, seen through the whole pipeline."""

from jax_kiln.codegen.cost.timer import Timer
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.host_program import build_host_program
from jax_kiln.codegen.kernel.table import KernelTable
from jax_kiln.codegen.pipeline import optimize
from jax_kiln.support.options import Options
from tests.helpers import apply_pass, check_against_reference, parse

DONATED = ", buffer_donor={ (0, {}) }"
UPDATE = """x = f32[4096] parameter(0)
  u = f32[2] parameter(1)
  at = s32[] constant(5)
  updated = f32[4096] dynamic-update-slice(x, u, at)"""


def optimized(entry, others="", header=""):
    """The names of the kernels in order, the module, and the bytes of its arena."""
    check_against_reference(parse(entry, others, header))
    module, kernels = parse(entry, others, header), KernelTable(cpu_target("avx2"))
    timer, options = Timer(kernels.target), Options(verify=True)
    apply_pass(lambda each: optimize(each, kernels, timer, Dump(options), options), module)
    fusions = [
        x for each in module.host_computations() for x in each.instructions if x.opcode == "fusion"
    ]
    return (
        [x.name.removesuffix("_fusion") for x in fusions],
        module,
        build_host_program(module, kernels).arenas.device,
    )


def loop_over(shape, step):
    """`step` turns a and b into new_a and new_b, three times."""
    state = f"(s32[], {shape}, {shape})"
    entry = f"""x = {shape} parameter(0)
      a = {shape} negate(x)
      b = {shape} abs(x)
      zero = s32[] constant(0)
      start = {state} tuple(zero, a, b)
      ROOT loop = {state} while(start), condition=test, body=step"""
    others = f"""test {{
        s = {state} parameter(0)
        i = s32[] get-tuple-element(s), index=0
        n = s32[] constant(3)
        ROOT more = pred[] compare(i, n), direction=LT
      }}
      step {{
        s = {state} parameter(0)
        i = s32[] get-tuple-element(s), index=0
        a = {shape} get-tuple-element(s), index=1
        b = {shape} get-tuple-element(s), index=2
        one = s32[] constant(1)
        next = s32[] add(i, one)
        {step}
        ROOT r = {state} tuple(next, new_a, new_b)
      }}"""
    _, module, _ = optimized(entry, others)
    return next(each for each in module.entry.instructions if each.opcode == "while")


def copies_in(computation):
    return sum(each.name == "copy_fusion" for each in computation.instructions)


def test_a_parameter_is_copied_before_an_update_unless_it_is_donated():
    entry = UPDATE.replace("updated", "ROOT updated")
    assert optimized(entry)[0] == ["copy", "dynamic-update-slice"]
    names, module, arena_bytes = optimized(entry, header=DONATED)
    assert (names, module.aliases, arena_bytes) == (["dynamic-update-slice"], {0: 0}, 0)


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


def test_elementwise_loop_state_is_updated_in_place():
    loop = loop_over("f32[500]", "new_a = f32[500] add(a, b)\n new_b = f32[500] subtract(a, b)")
    assert copies_in(loop.called[1]) == 0


def test_swapping_loop_state_takes_three_copies():
    loop = loop_over("f32[500]", "new_a = f32[500] copy(b)\n new_b = f32[500] copy(a)")
    assert copies_in(loop.called[1]) == 3


def test_arrays_with_short_rows_are_stored_with_a_long_dimension_innermost():
    loop = loop_over("f32[64,3]", "new_a = f32[64,3] add(a, b)\n new_b = f32[64,3] abs(a)")
    assert str(loop.shape) == "(s32[], f32[64,3]{0,1}, f32[64,3]{0,1})"


def test_dead_arrays_give_their_memory_to_later_ones():
    dots = [
        f"x{n + 1} = s32[64,64] dot(x{n}, x{n}), lhs_contracting_dims={{1}}, "
        f"rhs_contracting_dims={{0}}"
        for n in range(8)
    ]
    _, _, arena_bytes = optimized(
        "\n".join(["x0 = s32[64,64] parameter(0)", *dots[:-1], "ROOT " + dots[-1]])
    )
    assert 2 * 64 * 64 * 4 <= arena_bytes < 3 * 64 * 64 * 4
