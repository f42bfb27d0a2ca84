from jax_kiln.codegen.host.dependencies import dependencies, known_touches
from jax_kiln.codegen.host.steps import Place, Span, Touches
from jax_kiln.protos import Binding


def at(offset, nbytes=128):
    return Span(Place(Binding.ARENA, 0, offset), nbytes)


def test_readers_of_one_array_run_side_by_side_and_implied_edges_are_left_out():
    a, b, c, d = map(at, range(0, 512, 128))
    steps = [Touches([], [a]), Touches([a], [b]), Touches([a], [c]), Touches([a, b, c], [d])]
    assert dependencies(steps) == [[], [0], [0], [1, 2]]


def test_reusing_part_of_an_array_waits_for_its_reader_or_else_its_writer():
    large, inside, apart = at(0, 1024), at(512), at(1024)
    assert dependencies([Touches([large], [apart]), Touches([], [inside])]) == [[], [0]]
    assert dependencies([Touches([], [large]), Touches([], [inside])]) == [[], [0]]
    assert dependencies([Touches([], [large]), Touches([], [apart])]) == [[], []]


def test_a_launch_with_memory_that_is_not_accounted_for_runs_alone():
    a, b, c = map(at, range(0, 384, 128))
    assert known_touches(Touches([], [a]), [a.place, Place(Binding.CONSTANTS)]) == ([], [a])
    unknown = known_touches(Touches([], [a]), [a.place, at(4096).place])
    steps = [Touches([], [b]), Touches([], [c]), unknown, Touches([], [at(1024)])]
    assert dependencies(steps) == [[], [], [0, 1], [2]]
