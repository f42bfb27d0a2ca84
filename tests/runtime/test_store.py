"""The program store and the kernel store, as programs meet them."""

import dataclasses
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jax_kiln
from jax_kiln import command, protos
from jax_kiln.codegen import extensions
from jax_kiln.codegen.cpu import kernel_jobs
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.llvm import machine_code, sources
from jax_kiln.codegen.llvm.templates import Template
from jax_kiln.codegen.measurements import Measurements
from jax_kiln.hlo.fingerprint import exact_digest
from jax_kiln.hlo.formats import bytecode
from jax_kiln.hlo.literal import Literal
from jax_kiln.pjrt_c_api_shim import entry_points
from jax_kiln.runtime import compiling
from jax_kiln.runtime.blueprints import Blueprint
from jax_kiln.runtime.jobs import Job
from jax_kiln.support import machine, store, version
from jax_kiln.support.options import Options
from tests.helpers import parse

CPU = jax.devices("kiln")[0]
X = np.linspace(-2, 2, 64 * 48, dtype=np.float32).reshape(64, 48)


class Counts:
    """What is compiled, from one run of a script to the next."""

    def __init__(self, monkeypatch):
        self.programs, self.kernels, self.folder = 0, 0, Path(os.environ["KILN_CACHE"])
        self.texts, object_code = [], machine_code.object_code
        monkeypatch.setenv("KILN_VERIFY", "0")
        monkeypatch.setattr(
            machine_code,
            "object_code",
            lambda text, *rest: self.texts.append(text) or object_code(text, *rest),
        )
        for module, name, kind in (
            (compiling, "build", "programs"),
            (kernel_jobs, "translate", "kernels"),
        ):
            monkeypatch.setattr(module, name, self._counting(getattr(module, name), kind))

    def _counting(self, function, kind):
        def counted(*args):
            setattr(self, kind, getattr(self, kind) + 1)
            return function(*args)

        return counted

    def compile(self, function, *args):
        store._shared.cache_clear()
        self.programs, self.kernels, self.texts = 0, 0, []
        return jax.jit(lambda *args: function(*args)).lower(*jax.device_put(args, CPU)).compile()

    def run(self, function, *args):
        results = self.compile(function, *args)(*jax.device_put(args, CPU))
        return [np.asarray(each).tobytes() for each in jax.tree.leaves(results)]

    def entries(self):
        return list(self.folder.glob("?" * 64))


@pytest.fixture
def counts(monkeypatch):
    return Counts(monkeypatch)


def model(x, last=jnp.tanh):
    scores = jax.nn.softmax(x @ x.T)
    _, steps = jax.lax.scan(lambda c, row: (c * 0.5 + row * np.arange(64),) * 2, scores[0], scores)
    spectrum = jnp.abs(jnp.fft.rfft(jnp.sort(steps), axis=1))
    return last(jnp.cumsum(spectrum, 0).T).sum(1), jnp.linalg.slogdet(x[:40, :40] + jnp.eye(40))


def test_a_program_that_was_met_is_not_compiled(counts):
    first = counts.run(model, X)
    assert counts.programs == 1 and counts.kernels > 5
    assert counts.run(model, X) == first and (counts.programs, counts.kernels) == (0, 0)


def test_an_edit_compiles_only_the_kernel_that_it_changes(counts, monkeypatch):
    counts.run(model, X)
    edited = counts.run(lambda x: model(x, jnp.sin), X)
    assert (counts.programs, counts.kernels) == (1, 1)
    monkeypatch.setenv("KILN_CACHE", "off")
    assert counts.run(lambda x: model(x, jnp.sin), X) == edited and counts.kernels > 5


def test_results_have_the_same_bits_whatever_is_left_in_the_store(counts):
    expected, random = counts.run(model, X), np.random.default_rng(0)
    for _ in range(4):
        for path in counts.entries():
            data = bytearray(path.read_bytes())
            if (kind := random.integers(4)) == 0:
                path.unlink()
            elif kind == 1:
                data[random.integers(len(data))] ^= 16
                path.write_bytes(data[: random.choice([len(data), len(data) // 2])])
        assert counts.run(model, X) == expected


def test_a_program_made_of_stored_kernels_is_the_one_that_a_fresh_compile_makes(
    counts, monkeypatch
):
    counts.run(model, X)
    counts.run(lambda x: model(x, jnp.sin), X)
    monkeypatch.setenv("KILN_VERIFY", "1")
    counts.run(lambda x: model(x, jnp.sin), X)  # It fails if any entry differs.
    assert counts.programs == 1 and counts.kernels > 5


def test_a_routine_is_compiled_once_for_all_shapes(counts):
    def work(x):
        return jnp.sort(x[0]), jnp.fft.fft(x[:, :64]), x @ x.T[:, :32]

    routines = "sort", "fft_stage", "product"
    for columns, expected in (5000, routines), (6001, ()):
        counts.run(work, np.zeros((48, columns), np.float32))
        defined = "".join(re.findall("define .*", "".join(counts.texts)))
        assert tuple(name for name in routines if name in defined) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.tanh(x) * 2,
        lambda x: jax.nn.softmax(x, axis=1),
        lambda x: jnp.cumsum(x, axis=1),
        lambda x: x[:, jnp.array([5, 1, 40])],
        lambda x: jax.nn.softmax(x.reshape(48, -1), axis=1),
        lambda x: x.reshape(48, -1).var(1),
        lambda x: x[x[:, 0].astype(int)],
        lambda x: (x + x.reshape(48, -1).T).max(1),
    ],
)
def test_a_new_size_needs_no_llvm_and_has_the_bits_of_a_fresh_compile(
    counts, monkeypatch, function
):
    monkeypatch.setenv("KILN_NUM_THREADS", "1")  # Or one may be shared out, and the other not.
    # Rows 32 apart waste as many lanes, so both get the same vectors with AVX2 too.
    first, second = (np.resize(X, (rows, 48)) for rows in (174, 206))
    counts.run(function, first)
    results = counts.run(function, second)
    assert counts.programs == 1 and not counts.texts
    monkeypatch.setenv("KILN_CACHE", "off")
    monkeypatch.setattr(sources, "template_of", lambda text: Template(text, [], []))
    assert counts.run(function, second) == results and counts.texts


def written_at(line, body):
    names = {"jax": jax, "jnp": jnp}
    exec(
        compile("\n" * (line - 1) + f"f = lambda x: {body}", f"/home/script{line}.py", "exec"),
        names,
    )
    return names["f"]


def test_moved_lines_are_a_hit_and_are_reported_where_they_are_now(counts):
    before = counts.compile(written_at(3, "jnp.linalg.eigvalsh(x @ x.T)"), X)
    after = counts.compile(written_at(17, "jnp.linalg.eigvalsh(x @ x.T)"), X)
    assert counts.programs == 0
    assert "script17.py" in after.as_text() and "script3.py" not in after.as_text()
    assert not any(b"script3" in path.read_bytes() for path in counts.entries())
    assert after.memory_analysis().temp_size_in_bytes == before.memory_analysis().temp_size_in_bytes


def test_a_stored_program_can_be_serialised_and_traced(counts, tmp_path):
    counts.compile(model, X)
    compiled, x = counts.compile(model, X), jax.device_put(X, CPU)
    assert counts.programs == 0
    with jax.profiler.trace(tmp_path):
        expected = jax.block_until_ready(compiled(x))
    assert jax_kiln.save_instruction_times(tmp_path, tmp_path / "times") and counts.kernels == 0
    stored = serialize_executable.serialize(compiled)
    loaded = serialize_executable.deserialize_and_load(*stored, CPU.client, [CPU])
    np.testing.assert_array_equal(loaded(x)[0], expected[0])


def test_an_error_names_todays_line(counts):
    for line in 3, 17:
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"script{line}.py:{line}"):
            counts.compile(written_at(line, "jax.ffi.ffi_call('absent', x)(x)"), X)


@pytest.mark.parametrize("rows", [5, 300, 5000])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x @ w.T,
        lambda x, w: [x[n] * jnp.asarray(w)[n] for n in range(5)],
        lambda x, w: jax.lax.fori_loop(0, 5, lambda n, c: c * jnp.asarray(w)[n], x[0]),
    ],
    ids=["whole", "in slices", "in a fused loop"],
)
def test_a_users_data_is_never_written(counts, use, rows):
    x = np.resize(X, (64, 64))
    one, other = np.random.default_rng(0).normal(size=(2, rows, 64)).astype(np.float32)
    expected = counts.run(lambda x: use(x, one), x)
    assert counts.run(lambda x: use(x, one), x) == expected and counts.programs == 0
    assert counts.run(lambda x: use(x, other), x) != expected
    stored = b"".join(path.read_bytes() for path in counts.entries())
    assert not any(row[8:12].tobytes() in stored for row in (*one[:5], one[-1], other[1]))


def test_data_that_the_reader_changes_keeps_its_program_out(counts):
    table = np.random.default_rng(0).integers(-8, 8, 4096).astype(jnp.int4)
    function = lambda n: jnp.asarray(table)[n].astype(np.int32)  # noqa: E731
    expected = counts.run(function, np.arange(9))
    assert counts.run(function, np.arange(9)) == expected and counts.kernels == 0
    assert not any(table[:64].tobytes() in path.read_bytes() for path in counts.entries())


def test_a_cost_that_is_declared_later_counts(counts, monkeypatch):
    counts.compile(jnp.linalg.eigvalsh, X @ X.T)
    monkeypatch.setitem(extensions.costs, "lapack_ssyevd_ffi", lambda *_: jax_kiln.Cost(flops=7e9))
    assert counts.compile(jnp.linalg.eigvalsh, X @ X.T).cost_analysis()["flops"] >= 7e9


def test_other_autotuning_results_are_a_miss(counts, monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_AUTOTUNE", "on")
    monkeypatch.setenv("KILN_AUTOTUNE_CACHE", str(tmp_path))
    x = np.ones((256, 256), np.float32)
    for programs in 1, 0:
        counts.compile(lambda x: x @ x, x)
        assert counts.programs == programs
    (result,) = tmp_path.iterdir()
    result.unlink()
    counts.compile(lambda x: x @ x, x)
    assert counts.programs == 1 and result.exists()


def test_verifying_catches_a_compiler_that_changed_unseen(counts, monkeypatch):
    counts.run(jnp.exp, X)
    monkeypatch.setenv("KILN_VERIFY", "1")
    counts.run(jnp.exp, X)
    assert counts.programs == 1
    monkeypatch.setattr("jax_kiln.codegen.cpu.effort._UNNOTICED_SECONDS", 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"the stored program .* differs"):
        counts.run(jnp.exp, X)


def job_key(architecture=""):
    return Job.of(Blueprint(b"HloModule m", "hlo_text"), architecture).key


OTHER_VALUES = {
    "autotune": "read",
    "check": "1",
    "cpu": "avx2",
    "devices_per_host": "3",
    "dump_snapshots": "1",
    "fusion": "never",
    "network_round_trip": "1",
    "network_speed": "1",
    "num_threads": "37",
    "overlap_bytes": "0",
}
SAME_CODE = """autotune_cache cache cache_limit dump dump_compress dump_formats dump_modules
    dump_passes gpu_memory_limit peer_timeout verify""".split()


def test_the_key_covers_each_option_and_table(monkeypatch, tmp_path):
    files = {"calibration": "launch_seconds: 1", "profile": 'instructions {key: "k" seconds: 1}'}
    names = {field.name for field in dataclasses.fields(Options)}
    assert names == {*OTHER_VALUES, *SAME_CODE, *files}
    keys = [job_key(), job_key("sm_80"), job_key("sm_90")]
    for name, value in OTHER_VALUES.items():
        monkeypatch.setenv(f"KILN_{name.upper()}", value)
        keys.append(job_key())
    monkeypatch.setenv("KILN_AUTOTUNE_CACHE", str(tmp_path))
    keys.append(job_key())
    for name, text in files.items():
        monkeypatch.setenv(f"KILN_{name.upper()}", str(path := tmp_path / name))
        for number in 1, 2:
            path.write_text(text.replace("1", str(number)))
            os.utime(path, (number, number))
            keys.append(job_key())
    keys.append(job_key("sm_90"))
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    keys.append(job_key("sm_90"))
    assert len(set(keys)) == len(keys)


def test_the_key_covers_the_calibration_that_is_found_by_default(monkeypatch, tmp_path):
    monkeypatch.delenv("KILN_CALIBRATION")
    monkeypatch.setattr("jax_kiln.support.files.calibration_path", lambda: tmp_path / "found")
    before = job_key()
    (tmp_path / "found").write_text("launch_seconds: 1")
    assert job_key() != before


def test_the_key_covers_the_processor_the_libraries_and_the_source(monkeypatch, tmp_path):
    digest, folder = version.compiler_digest.__wrapped__, version._folder
    digests = [digest()]
    for name, value in ("processor_identity", "other flags"), ("cache_bytes", 1):
        monkeypatch.setattr(machine, name, lambda *_, value=value: value)
        digests.append(digest())
    moved = {}
    monkeypatch.setattr(version, "_folder", lambda name: moved.get(name) or folder(name))
    for name in "jaxlib", "llvmlite", "ml_dtypes", "numpy", "triton":
        moved[name] = str(tmp_path / name)
        (tmp_path / f"{name}-99.dist-info").mkdir()
        digests.append(digest())
    for name in "codegen", "hlo", "protos", "runtime", "support":
        (tmp_path / name / "inner").mkdir(parents=True)
        moved[f"jax_kiln.{name}"] = str(tmp_path / name)
        for text in "a = 1", "a = 2":
            (tmp_path / name / "inner/rule.py").write_text(text)
            digests.append(digest())
    assert len(set(digests)) == len(digests)


def test_a_kernels_key_covers_each_fact_about_the_target():
    target = cpu_target("avx2")
    changes = {field.name: "other" for field in dataclasses.fields(target)}
    changes["measured"] = Measurements(protos.Calibration(element_seconds={"exp": 1}))
    digests = {dataclasses.replace(target, **{name: x}).digest for name, x in changes.items()}
    assert len(digests - {target.digest}) == len(changes)
    assert dataclasses.replace(target, measured=Measurements()).digest == target.digest


def test_a_kernels_key_covers_all_but_names():
    def digest(text, name="x"):
        return exact_digest(parse(f"{name} = f32[4,4] parameter(0)\n{text}").entry)

    scaled = "c = f32[] constant({})\nb = f32[4,4] broadcast(c), dimensions={{}}\n"
    scaled += "ROOT r = f32[4,4] subtract({})"
    texts = [
        *(scaled.format(number, "x, b") for number in ("0", "-0", "1e-45", "nan", "-nan")),
        scaled.format("0", "b, x"),
        "ROOT r = f32[4,4] reverse(x), dimensions={0}",
        "ROOT r = f32[4,4] reverse(x), dimensions={1}",
        "ROOT r = s32[4,4] convert(x)",
        "ROOT r = u32[4,4] convert(x)",
    ]
    assert len(set(map(digest, texts))) == len(texts)
    assert digest("ROOT r = f32[4,4] abs(x)") == digest("ROOT s = f32[4,4] abs(y)", "y")
    tables = np.zeros((2, 5000), np.float32)
    tables[1, 2500] = 1  # NumPy would print both alike.
    entry = parse("ROOT x = f32[] parameter(0)").entry
    assert len({exact_digest(entry, Literal(each)) for each in tables}) == 2


SCRIPT = """
    import json, sys, jax, jax.numpy as jnp, numpy as np
    from jax.sharding import NamedSharding, PartitionSpec

    seen, x = [], jnp.arange(64.0).reshape(8, 8)
    jax.jit(lambda x: jax.debug.callback(lambda y: seen.append(float(y)), x.sum()))(x)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "rows")
    rows = jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows")))
    answers = [jnp.linalg.eigvalsh(x @ x.T)[-1], jax.jit(lambda x: (x @ x.T).sum())(rows)]
    jax.effects_barrier()
    heavy = "llvmlite", "jax_kiln.hlo.ops", "jax_kiln.codegen.compiler"
    print(json.dumps([[*map(float, answers), *seen], [x for x in heavy if x in sys.modules]]))
"""


def test_a_second_run_does_not_import_the_compiler(tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "kiln", "KILN_VERIFY": "0"}
    environment["KILN_CACHE"] = str(tmp_path)
    first, second = (
        json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))
        for code in (textwrap.dedent(SCRIPT), "\n\n" + textwrap.dedent(SCRIPT))
    )
    assert second == [first[0], []] and len(first[1]) == 3 and first[0][-1] == 2016


def test_the_command_shows_and_clears_it(counts, capsys):
    counts.run(jnp.exp, X)
    assert command.main(["cache"]) == 0
    assert f"{counts.folder}\nholds:  5 entries" in capsys.readouterr().out
    assert command.main(["cache", "clear"]) == 0 and not counts.entries()
    counts.run(jnp.exp, X)
    assert counts.programs == 1


@pytest.fixture
def sent(monkeypatch):
    """The programs that jaxlib has serialised for kiln."""
    programs, copy_of = [], bytecode.copy_of
    monkeypatch.setattr(bytecode, "copy_of", lambda code: programs.append(1) or copy_of(code))
    return programs


@pytest.mark.parametrize(
    "function",
    [
        model,
        lambda x: jax.lax.top_k(jax.lax.erf(x) + jax.lax.erf_inv(x / 3), 3),
        lambda x: x[:10, :40] + np.arange(400.0).reshape(10, 40),
    ],
)
def test_a_program_that_was_met_is_not_serialised_and_can_still_be_printed_and_stored(
    counts, sent, function
):
    first = counts.compile(function, X)
    again = counts.compile(function, X)
    assert len(sent) == 1 and counts.programs == 0
    assert again.cost_analysis() == first.cost_analysis() and again.as_text().count("fusion")
    stored = serialize_executable.serialize(again)
    restored = serialize_executable.deserialize_and_load(*stored, CPU.client, [CPU])
    results = [jax.tree.leaves(each(jax.device_put(X, CPU))) for each in (first, again, restored)]
    for one, *others in zip(*results, strict=True):
        assert all(np.asarray(one).tobytes() == np.asarray(x).tobytes() for x in others)


def test_a_ticket_gives_the_artifact_that_jaxlib_would_have_sent(counts):
    def function(x):
        return jax.lax.top_k(jax.lax.erf(x) + jax.lax.lgamma(x), 3)

    for _ in range(2):
        kept = counts.compile(function, X)
    blueprint = [*entry_points.executables.values()][-1].blueprint
    assert kept and isinstance(blueprint.code, bytecode.UnsentBytecode)
    assert Blueprint(bytes(blueprint.code), "mlir").digests.program == blueprint.code.digest


@pytest.mark.parametrize("size", [8, 1024, 1025, 3000])
def test_programs_that_differ_in_one_bit_of_a_constant_get_their_own_results(counts, size):
    table = np.linspace(1, 2, size, dtype=np.float32)
    nearly = table.copy()
    nearly.view(np.uint32)[size // 2] ^= 1
    for each in (table, nearly, table, nearly):
        assert counts.run(lambda x, each=each: x * each, np.float32(1)) == [each.tobytes()]


def test_a_ticket_whose_program_is_gone_costs_only_a_compile(counts, sent):
    first = counts.run(jnp.tanh, X)
    for path in counts.entries():
        if b"kiln ticket" not in path.read_bytes():
            path.unlink()
    assert len(counts.entries()) == 1
    assert counts.run(jnp.tanh, X) == first and counts.programs == 1 and len(sent) == 2
