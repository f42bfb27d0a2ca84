"""The choice between sharing a brief kernel and running it alone, on a made-up clock."""

import subprocess
from pathlib import Path

import pytest

from tests.helpers import needs_programs

pytestmark = needs_programs("cc")

MANY = 1_000_000
NEAR, FAR = (MANY, 1000, 2000), (MANY, 1000, 9000)  # Alone, a launch takes 4000.


@pytest.fixture(scope="module")
def time_a_launch(tmp_path_factory):
    program = tmp_path_factory.mktemp("trials") / "trials"
    subprocess.run(["cc", "-o", program, Path(__file__).with_name("sharing_trials.c")], check=True)

    def run(*phases):
        lines = subprocess.check_output([program, *(",".join(map(str, x)) for x in phases)])
        return [int(line) / x[0] for line, x in zip(lines.split(), phases, strict=True)]

    return run


def test_it_follows_the_quicker_way_as_the_cores_move(time_a_launch):
    assert time_a_launch(NEAR, FAR, NEAR, FAR) == pytest.approx([2000, 4000] * 2, rel=0.04)


def test_trials_cost_little_where_sharing_is_far_better(time_a_launch):
    assert time_a_launch((MANY, 30_000, 30_500)) == pytest.approx([30_500], rel=0.015)


def test_a_long_kernel_is_always_shared(time_a_launch):
    assert time_a_launch((10_000, 50_000, 300_000)) == [300_000]


def test_a_kernel_that_turns_out_long_is_shared_again(time_a_launch):
    second = 10**9
    assert time_a_launch(FAR, (1, second, second), (9, second, second))[1:] == [2 * second, second]
