import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.gpu.target import gpu_target
from jax_kiln.hlo.formats import proto_reader, proto_writer, text
from tests.fuzzing import batches, fuzz, recipes, sizes
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import ON_GPU, output_of, reference, run_with_lanes


@pytest.mark.parametrize("seed", range(60 if ON_GPU else 400))
def test_compiled_code_agrees_with_the_reference(seed):
    fuzz.check(seed)


@pytest.mark.parametrize("target", [cpu_target("avx2"), gpu_target("sm_90")], ids=["cpu", "gpu"])
@pytest.mark.parametrize("seed", range(100))
def test_interpreted_loop_programs_agree_with_the_reference(seed, target):
    fuzz.check(seed, run=lambda module, args: run_interpreted(module, args, target))


@pytest.mark.parametrize("seed", range(4000, 4100))
def test_any_legal_steps_keep_the_meaning(seed):
    fuzz.check(seed, run=recipes.compile_and_run)


@pytest.mark.parametrize("seed", range(40))
def test_a_module_means_the_same_after_a_trip_through_proto_and_text(seed):
    def after_both_trips(module, args):
        again = proto_reader.from_proto(proto_writer.to_proto(module))
        return reference(text.parse(text.to_text(again)), args)

    fuzz.check(seed, run=after_both_trips)


@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize("seed", range(2000, 2060))
def test_schedules_for_other_vector_widths_agree_too(seed, lanes):
    fuzz.check(seed, run=lambda module, args: run_with_lanes(module, args, lanes))


@pytest.mark.parametrize("seed", range(10 if ON_GPU else 60))
def test_results_do_not_depend_on_the_size_of_the_batch(seed):
    batches.check_seed(seed)


@pytest.mark.parametrize("seed", range(12))
def test_sizes_that_share_machine_code_are_each_right(seed):
    sizes.check_seed(seed)


def test_code_limited_to_avx2_agrees_too():
    code = (
        "from tests.fuzzing import fuzz\nfor seed in range(1000, 1060): fuzz.check(seed)\nprint(60)"
    )
    assert output_of(code, KILN_CPU="avx2", KILN_TEST_PLATFORM=None) == "60"


@pytest.mark.parametrize("side", [1, -1], ids=["after", "before"])
def test_no_access_strays_into_a_forbidden_page(side):
    code = f"""
from jax_kiln._native import lib
from tests.fuzzing import fuzz
lib.kiln_guard_arrays({side})
for seed in range(5000, 5080):
    fuzz.check(seed + 100 * {side})
print("agreed")
"""
    assert output_of(code, KILN_TEST_PLATFORM=None) == "agreed"


def test_a_select_between_scalars_reads_no_more_than_they_are():
    code = """
from jax_kiln._native import lib
from tests.helpers import check_against_reference, parse
lib.kiln_guard_arrays(1)
check_against_reference(parse('''
    x = f32[] parameter(0)
    y = f32[] parameter(1)
    z = f32[] parameter(2)
    is_less = pred[] compare(x, y), direction=LT
    ROOT r = f32[] select(is_less, z, x)'''))
print("agreed")
"""
    assert output_of(code, KILN_TEST_PLATFORM=None) == "agreed"


@pytest.mark.parametrize("seed", range(3000, 3015 if ON_GPU else 3200))
def test_random_shardings_give_the_result_of_one_device(seed):
    fuzz.check(seed, sharded=True)
