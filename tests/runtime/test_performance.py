import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest

from jax_kiln import protos
from jax_kiln.codegen.cost.model import transfer_seconds
from jax_kiln.codegen.measurements import Table
from jax_kiln.hlo.dtypes import F32
from jax_kiln.hlo.shape import Shape
from jax_kiln.protos import text_files
from jax_kiln.runtime.blueprints import Blueprint
from jax_kiln.runtime.executables import Executable
from jax_kiln.runtime.jobs import Job
from jax_kiln.runtime.tuning import calibration, performance, tables
from jax_kiln.support.errors import FailedPrecondition, Internal, InvalidArgument
from jax_kiln.support.options import Options
from tests.helpers import ON_GPU, run_python, running_target

STORED = Path(__file__).parent / "stored"
PRODUCT = b"""HloModule m
ENTRY e {
  x = f32[300,300] parameter(0)
  ROOT y = f32[300,300] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}"""


def compiled():
    return Executable.compile(Blueprint(PRODUCT, "hlo_text"), "").proto


def test_a_table_follows_powers_inside_and_grows_in_proportion_beyond():
    table = Table((x, y, x * y**0.5) for x, y in itertools.product((1, 8, 64), repeat=2))
    assert table.seconds(20, 9) == pytest.approx(60, rel=0.01)
    assert table.seconds(64, 128) == pytest.approx(2 * 64 * 8, rel=0.01)


def test_the_network_is_what_the_user_says():
    options = Options(network_speed=1e6, network_round_trip=0.2, devices_per_host=1)
    target = performance.find_target("native", options)
    assert transfer_seconds(target, "all-gather", 1e6, 4) == pytest.approx(0.1 + 3)
    one_host = dataclasses.replace(target, devices_per_host=4)
    assert transfer_seconds(one_host, "all-gather", 1e6, 4) < 0.01


def test_a_table_written_by_hand_decides_the_estimate(tmp_path, monkeypatch):
    path = tmp_path / "mine.txtpb"
    path.write_bytes(
        b'\xef\xbb\xbfgemms {dtype: "f32" batch: 1 m: 300 n: 300 k: 150 seconds: 4}\r\n'
    )
    monkeypatch.setenv("KILN_CALIBRATION", str(path))
    assert compiled().estimated_seconds == pytest.approx(8, rel=0.01)


@pytest.mark.parametrize(
    "text, error",
    [
        ("format_version: 2 novelty: 1", FailedPrecondition),
        ("gemms {", InvalidArgument),
        ('gemms {dtype: "f32" seconds: -1}', InvalidArgument),
        ("memory {bytes_per_second: nan}", InvalidArgument),
    ],
)
def test_a_bad_table_is_refused_by_name(tmp_path, text, error):
    (tmp_path / "bad.txtpb").write_text(text)
    with pytest.raises(error, match=r"bad\.txtpb"):
        tables.read_calibration(tmp_path / "bad.txtpb")


def test_what_calibration_measures_can_be_read_back(tmp_path, monkeypatch):
    steps = calibration._steps
    monkeypatch.setattr(calibration, "_steps", lambda n: steps(n)[:5] + steps(n)[10::20])
    text_files.write(tmp_path / "a.txtpb", calibration.calibrate())
    measured = performance.find_target(
        "native", Options(calibration=f"{tmp_path}/a.txtpb")
    ).measured
    assert measured.is_calibrated and "f32" in measured.gemms and measured.collectives


@pytest.mark.parametrize("size", [8, 1 << 22])
def test_each_trip_of_a_calibrating_loop_is_a_launch_that_goes_through_its_arrays(size):
    compiled = calibration.Bench().compile(calibration._doubled, [Shape(F32, (size,))] * 2, 8)
    (loop,) = (x for x in compiled.module.entry.instructions if x.opcode == "while")
    assert loop["trips"] == 8 and "tasks" not in loop.attrs
    assert any(x.opcode == "fusion" and x.shape.size == size for x in loop.called[1].instructions)


def test_autotuning_times_once_and_ignores_a_damaged_entry(tmp_path, monkeypatch):
    trials, x = [], np.eye(300, dtype=np.float32) * 2

    def later_is_faster(runner, buffers):
        trials.append(runner)
        np.testing.assert_array_equal(runner([x])[0], x * 2)
        return 1 / len(trials)

    monkeypatch.setattr("jax_kiln.runtime.tuning.trials._best_seconds", later_is_faster)
    monkeypatch.setenv("KILN_AUTOTUNE_CACHE", str(tmp_path))
    untuned = compiled().objects
    monkeypatch.setenv("KILN_AUTOTUNE", "read")
    assert compiled().objects == untuned and not trials and not any(tmp_path.iterdir())
    monkeypatch.setenv("KILN_AUTOTUNE", "on")
    tuned, count = compiled().objects, len(trials)
    assert count > 1 and tuned != untuned
    assert compiled().objects == tuned and len(trials) == count
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert compiled().objects == tuned and len(trials) == 2 * count


def test_a_candidate_that_fails_loses_and_operands_are_uploaded_once(tmp_path, monkeypatch):
    given = []

    def all_but_the_second_fail(runner, buffers):
        given.append(buffers)
        if len(given) != 2:
            raise Internal("It failed.")
        return 1

    monkeypatch.setattr("jax_kiln.runtime.tuning.trials._best_seconds", all_but_the_second_fail)
    monkeypatch.setenv("KILN_AUTOTUNE_CACHE", str(tmp_path))
    untuned = compiled().objects
    monkeypatch.setenv("KILN_AUTOTUNE", "on")
    assert compiled().objects != untuned
    assert len(given) > 2 and all(each == given[0] for each in given)


def test_by_default_only_a_single_gpu_that_is_present_is_autotuned():
    def is_tuned(architecture, devices=1, mode="auto"):
        return Job.of(with_options(kiln_autotune=mode), architecture).is_tuned(devices)

    assert Options().autotune == "auto"
    assert not is_tuned("") and not is_tuned("sm_999") and is_tuned("", 4, "on")
    if ON_GPU:
        name = running_target().name
        assert is_tuned(name) and not is_tuned(name, 2) and not is_tuned(name, 1, "off")


def test_stored_tables_of_every_version_still_open():
    for version in range(1, tables.CALIBRATION_VERSION + 1):
        options = Options(calibration=f"{STORED}/calibration-{version}.txtpb")
        target = performance.find_target("native", options)
        assert (target.fork_seconds, target.bandwidths[0]) == (2e-6, (32768, 1e11))
        assert transfer_seconds(target, "all-reduce", 1024, 4) == pytest.approx(1e-5)
    for version in range(1, tables.PROFILE_VERSION + 1):
        options = Options(profile=f"{STORED}/profile-{version}.txtpb")
        profile = protos.Profile.FromString(tables.read_tables(options).profile)
        assert performance.times_by_key(profile) == {"0123456789abcdef": 0.5}


def with_options(**overrides):
    options = protos.CompileOptionsProto()
    for name, value in overrides.items():
        options.env_option_overrides[name].string_field = str(value)
    return Blueprint(PRODUCT, "hlo_text", options.SerializeToString())


def write_profile(path, times):
    executable = Executable.compile(with_options(), "")
    executable.optimized()
    (key,) = [step.key for step in executable.proto.steps]
    entries = [f'instructions {{module: "m" key: "{x or key}" seconds: {n}}}' for x, n in times]
    path.write_text("\n".join(entries))


@pytest.mark.parametrize("option", ["kiln_calibration", "kiln_profile"])
def test_an_executable_is_compiled_again_without_the_files_that_it_used(tmp_path, option):
    path = tmp_path / "mine.txtpb"
    path.write_text('gemms {dtype: "f32" batch: 1 m: 300 n: 300 k: 300 seconds: 8}')
    if option == "kiln_profile":
        write_profile(path, [(None, 8)])
    executable = Executable.compile(with_options(**{option: path}), "")
    path.unlink()
    for _ in range(2):
        executable.proto.abi_version = 0
        executable = Executable.deserialize(executable.serialize())
        assert executable.proto.estimated_seconds == pytest.approx(8, rel=0.01)


def test_a_profile_says_how_much_of_it_applies(tmp_path, caplog):
    write_profile(tmp_path / "old.txtpb", [(None, 1), ("stale", 2), ("staler", 3)])
    Executable.compile(with_options(kiln_profile=tmp_path / "old.txtpb"), "")
    assert "1 of the 3 times for m in" in caplog.text and "out of date" in caplog.text


def test_a_profile_that_never_applies_is_reported_at_exit():
    code = "import jax.numpy as jnp; jnp.ones(3) + 1"
    done = run_python(code, KILN_PROFILE=f"{STORED}/profile-1.txtpb")
    assert done.returncode == 0 and done.stderr.count("0 of the times in") == 1
