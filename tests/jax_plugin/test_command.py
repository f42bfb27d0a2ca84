import gzip
import io
import json
import random
import subprocess
import sys
import sysconfig
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jaxlib import _hlo
from jaxlib.mlir import ir

from jax_kiln import command
from jax_kiln.hlo import evaluator
from jax_kiln.hlo.formats import mlir
from jax_kiln.hlo.formats.reading import read_module
from jax_kiln.support.errors import InvalidArgument
from tests.helpers import ON_GPU, mutated, output_of

X = np.float32([[1, 2], [3, 4]])
on_cpus = pytest.mark.skipif(ON_GPU, reason="the command compiles for the CPU unless told")


def model(x):
    return jax.lax.fori_loop(0, 2, lambda _, x: x @ x - 1, x).sum(0), jnp.sort(-x)


@pytest.fixture
def kiln(tmp_path, monkeypatch, capsys):
    """Runs the command beside model.mlir and x.npy, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)
    Path("model.mlir").write_text(jax.jit(model).lower(X).as_text(debug_info=True))
    np.save("x.npy", X)

    def run(line, status=0):
        returned, printed = command.main(line.split()), "".join(capsys.readouterr())
        assert returned == status, printed
        return printed

    return run


def assert_runs_as_the_model(kiln, file):
    assert "results agree" in kiln(f"run {file} x.npy --check reference -o results")
    for number, expected in enumerate(model(X)):
        np.testing.assert_array_equal(np.load(f"results/result{number}.npy"), expected)


@pytest.mark.parametrize("name", ["model.hlo", "model.pb", "again.mlir"])
def test_a_converted_program_is_the_same_program(kiln, name):
    kiln(f"convert model.mlir -o {name}")
    assert_runs_as_the_model(kiln, name)
    first = Path(name).read_bytes()
    kiln(f"convert model.mlir -o {name}")
    assert Path(name).read_bytes() == first


def test_jaxlib_reads_what_kiln_writes_and_kiln_what_jaxlib_writes(kiln):
    kiln("convert model.mlir -o model.pb")
    module = _hlo.HloModule.from_serialized_hlo_module_proto(Path("model.pb").read_bytes())
    Path("theirs.txt").write_bytes(b"\xef\xbb\xbf" + module.to_string().encode() + b"\r\n\r\n")
    Path("theirs.gz").write_bytes(gzip.compress(module.as_serialized_hlo_module_proto()))
    assert_runs_as_the_model(kiln, "theirs.txt")
    assert_runs_as_the_model(kiln, "theirs.gz")


def test_xlas_own_dumps_run(kiln):
    options = {"xla_dump_to": "xla", "xla_dump_hlo_as_text": True, "xla_dump_hlo_as_proto": True}
    jax.jit(model, compiler_options=options)(jax.device_put(X, jax.devices("cpu")[0]))
    for suffix in ("txt", "hlo.pb"):
        assert_runs_as_the_model(kiln, *Path("xla").glob(f"*before_optimizations.{suffix}"))


def test_an_executable_is_stored_inspected_and_run(kiln):
    kiln("compile model.mlir -o model.kiln")
    assert "an executable" in (facts := kiln("inspect model.kiln")) and "temp size" in facts
    assert_runs_as_the_model(kiln, "model.kiln")
    kiln("compile model.mlir --target aarch64 -o arm.kiln")
    assert "aarch64" in kiln("run arm.kiln", status=1)


def test_a_literal_goes_through_every_form(kiln):
    kiln("convert x.npy -o x.txt")
    kiln("convert x.txt -o x.pb")
    kiln("convert x.pb -o x.bin")
    kiln("convert x.bin --shape f32[2,2] -o again.npy")
    np.testing.assert_array_equal(np.load("again.npy"), X)
    assert "f32[2,2] {1.0, 2.0, 3.0, 4.0}" in kiln("inspect x.pb")


def test_opt_runs_only_the_passes_named(kiln):
    assert " fusion(" in kiln("opt model.mlir")
    inlined = kiln("opt model.mlir --passes inline_calls,simplify")
    assert " fusion(" not in inlined and " call(" not in inlined
    assert "Did you mean simplify?" in kiln("opt model.mlir --passes simplfy", status=1)


def test_explain_measures_or_only_predicts(kiln):
    assert "test_command.py:" in kiln("explain model.mlir --json a.json --html a.html")
    assert json.loads(Path("a.json").read_text())["measured_seconds"] > 0
    assert "measured -" in kiln("explain model.mlir --no-run --target avx512")


@on_cpus
def test_info_names_the_library_and_the_features(kiln):
    facts = dict(line.split(":", 1) for line in kiln("info").splitlines())
    assert Path(facts["PJRT library"].strip()).is_file() and "dlpack" in facts["features on"]


def test_a_reader_that_stops_early_is_no_error(kiln):
    line = [sys.executable, "-m", command.__name__, "opt", "model.mlir"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"pipe" not in process.stderr.read()
    assert process.returncode == 141


def test_a_dumped_snapshot_replays(kiln):
    options = {"kiln_dump": "dump", "kiln_dump_snapshots": True, "kiln_dump_passes": "^fuse$"}
    options |= {"kiln_dump_formats": "proto,html", "kiln_dump_compress": True}
    jax.block_until_ready(jax.jit(model, compiler_options=options)(X))
    *passes, snapshot = sorted(Path("dump").glob("*/*"))
    assert [each.name for each in passes] == ["00.fuse.pb.gz", "01.fuse.html.gz"]
    assert "recorded results agree" in kiln(f"run {snapshot} --check recorded")
    recorded = np.asarray(model(X)[0]).tobytes()
    snapshot.write_bytes(snapshot.read_bytes().replace(recorded, bytes(len(recorded))))
    assert "results differ: result 0" in kiln(f"run {snapshot} --check recorded", status=1)


def test_check_names_the_first_kernel_that_differs_and_saves_it(kiln, monkeypatch):
    checked = jax.jit(model, compiler_options={"kiln_check": True, "kiln_dump": "dump"})
    np.testing.assert_array_equal(checked(X)[0], model(X)[0])
    evaluate = evaluator.evaluate  # With no wrong kernel to hand, it gets wrong arguments.
    monkeypatch.setattr(evaluator, "evaluate", lambda f, args: evaluate(f, [x + x for x in args]))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"kernel \S+, from .*test_command.py"):
        jax.block_until_ready(checked(X))
    (snapshot,) = Path("dump").glob("*/*.snapshot")
    assert "results agree" in kiln(f"run {snapshot} --check recorded")


def test_a_c_program_runs_the_example_network(kiln):
    folder = Path(__file__).parents[2] / "examples/mlp_from_c"
    script = (folder / "export.py").read_text().split('"""')[1].split("\n\n")[1]
    for each in folder.glob("*.*"):
        Path(each.name).write_bytes(each.read_bytes())
    path = f"PATH={sysconfig.get_path('scripts')}:{Path(sys.executable).parent}:$PATH\n"
    printed = subprocess.check_output(["sh", "-ec", path + script], text=True, timeout=200)
    assert [line.split()[-1] for line in printed.splitlines()] == ["inside"] * 2 + ["outside"] * 2


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_library_without_a_linker_is_an_object_file(kiln, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    assert "object file" in kiln("compile model.mlir --emit shared -o libmodel.so")
    assert Path("model.o").read_bytes()[:4] == b"\x7fELF" and Path("model.h").exists()


@on_cpus
def test_lapack_runs_but_cannot_be_in_a_library(kiln):
    Path("eigh.mlir").write_text(jax.jit(jnp.linalg.eigvalsh).lower(X).as_text())
    assert "result 0: f32[2] {-0.41" in kiln("run eigh.mlir x.npy")
    assert "lapack_ssyevd" in kiln("compile eigh.mlir --emit shared -o libeigh.so", status=1)


@pytest.mark.parametrize(
    "data, complaint",
    [
        (b"", "is empty"),
        (b"\x89PNG\r\n", "not a program"),
        (b"func.func cut short", "not valid StableHLO"),
        (b"ML\xefR\x0d", "not valid StableHLO"),
        (b"HloModule m\nENTRY e { ROOT x = " + b"(" * 100_000, "nest more than 200"),
        (b"HloModule m\nENTRY e { ROOT x = f32[9999999999,999999999] parameter(0) }", "large|hold"),
        (gzip.compress(b"HloModule m")[:-5], "compressed file is damaged"),
        (b"\x93NUMPY\x01\x00\x76\x00{'descr': '<f4', 'shape': (", ".npy"),
        (b"f32[] 1", "needs a program"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_gets_one_clear_line(kiln, data, complaint):
    Path("bad").write_bytes(data)
    printed = kiln("run bad", status=1)
    assert printed.startswith("kiln: ") and any(x in printed for x in complaint.split("|"))


def test_wrong_arguments_are_named(kiln):
    assert "takes (f32[2,2]), but got" in kiln("run model.mlir x.npy x.npy", status=1)
    assert "No such file" in kiln("run missing.mlir", status=1)


def test_a_damaged_proto_is_compiled_or_refused_but_never_a_traceback(kiln):
    kiln("convert model.mlir -o model.pb")
    rng, data = random.Random(0), Path("model.pb").read_bytes()
    statuses = []
    for _ in range(400):
        Path("bad.pb").write_bytes(mutated(rng, data))
        statuses.append(command.main(["compile", "bad.pb", "-o", "bad.kiln"]))
    assert set(statuses) == {0, 1}


def test_a_stored_snapshot_and_literal_still_open(kiln):
    stored = Path(__file__).parents[1] / "runtime/stored"
    assert "results agree" in kiln(f"run {stored}/square.snapshot --check recorded")
    assert "{1.0, 4.0, 9.0}" in kiln(f"run {stored}/square.snapshot {stored}/numbers.pb")


def test_attention_as_the_first_release_optimised_it_still_runs(kiln):
    q, k, v = np.random.default_rng(0).normal(size=(3, 1024, 16)).astype("f4")
    for name, x in zip("qkv", (q, k, v), strict=True):
        np.save(f"{name}.npy", x)
    stored = Path(__file__).parents[1] / "runtime/stored/softmax-dot.hlo"
    kiln(f"run {stored} q.npy k.npy v.npy -o out")
    weights = np.exp(q.astype("f8") @ k.T)
    expected = weights @ v / weights.sum(1)[:, None]
    np.testing.assert_allclose(np.load("out/result0.npy"), expected, atol=2e-5)


def doubling(name="main", t="tensor<2x2xf32>", visibility=""):
    body = f"%y = stablehlo.add %x, %x : {t}\nreturn %y : {t}"
    return f"func.func {visibility} @{name}(%x: {t}) -> {t} {{{body}}}\n"


def test_the_only_public_function_runs_whatever_its_name(kiln):
    Path("one.mlir").write_text(doubling("helper", visibility="private") + doubling("twice"))
    assert "{2.0, 4.0, 6.0, 8.0}" in kiln("run one.mlir x.npy")
    Path("two.mlir").write_text(doubling("first") + doubling("second"))
    assert "main" in kiln("run two.mlir x.npy", status=1)


def test_more_dimensions_than_numpy_has_get_one_clear_line(kiln):
    Path("deep.mlir").write_text(doubling(t=f"tensor<{'1x' * 70}f32>"))
    assert "64" in (printed := kiln("run deep.mlir", status=1)) and printed.count("\n") == 1


def test_writing_to_an_open_file_keeps_what_it_held(kiln):
    Path("log").write_bytes(b"earlier")
    with open("log", "ab") as log:
        kiln(f"convert x.npy --to packed -o /dev/fd/{log.fileno()}")
    assert Path("log").read_bytes() == b"earlier" + X.tobytes()


@pytest.mark.parametrize("name", ["int", "linux", "uint8_t", "INT32_MAX", "stdint", "main"])
def test_a_name_that_c_has_taken_is_refused(kiln, name):
    assert name in kiln(f"compile model.mlir --emit shared -o libf.so --name {name}", status=1)
    assert "--name" in kiln(f"compile model.mlir --emit shared -o lib{name}.so", status=1)


def test_a_name_that_only_cpp_has_taken_gives_a_header_that_both_accept(kiln):
    kiln("compile model.mlir --emit shared -o libclass.so")
    for language in ("c", "c++"):
        subprocess.run(["cc", "-fsyntax-only", "-x", language, *Path().glob("*.h")], check=True)


@on_cpus
def test_what_jax_stores_is_inspected_and_run(kiln):
    compiled = jax.jit(model).lower(X).compile()
    Path("pickled").write_bytes(serialize_executable.serialize(compiled)[0])
    Path("bare").write_bytes(compiled.runtime_executable().serialize())
    code = "from tests.jax_plugin.test_command import *; jax.jit(model)(X)"
    cache = {
        "JAX_COMPILATION_CACHE_DIR": "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    output_of(code, **cache, PYTHONPATH=str(Path(__file__).parents[2]))
    for path in ("pickled", "bare", *Path("cache").glob("jit_model*-cache")):
        assert "an executable" in kiln(f"inspect {path}")
        assert_runs_as_the_model(kiln, path)
    assert path != "bare"


def with_resource(t, array, name="weights"):
    constant = f"%w = stablehlo.constant dense_resource<{name}> : tensor<{t}>"
    code = f"func.func @main() -> tensor<{t}> {{ {constant}\nreturn %w : tensor<{t}> }}\n"
    blobs = "" if array is None else f'{name}: "0x04000000{array.tobytes().hex()}"'
    return code + "{-# dialect_resources: { builtin: { " + blobs + " } } #-}"


def as_bytecode(code):
    ir.Module.parse(code, mlir.context()).operation.write_bytecode(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("encode", [str.encode, as_bytecode])
@pytest.mark.parametrize(
    "t, array, name",
    [
        ("2x2xf32", X, "weights"),
        ("f64", np.float64(-2.5), "layer.0_bias"),
        ("9xi1", np.arange(9) % 4 == 0, '"a mask: 1"'),
        ("2xcomplex<f32>", np.complex64([1j, 2]), "c"),
        ("3xi8", np.int8([-1, 2, 3]), "q"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_resource_is_read_and_stored(kiln, t, array, name, encode):
    Path("kept").write_bytes(encode(with_resource(t, array, name)))
    kiln("compile kept -o kept.kiln")
    for file in ("kept", "kept.kiln"):
        kiln(f"run {file} --check reference -o results")
        np.testing.assert_array_equal(np.load("results/result0.npy"), array, strict=True)


def test_a_resource_of_the_wrong_size_is_refused(kiln):
    Path("short.mlir").write_text(with_resource("5xf32", X))
    assert "f32[5] constant holds 16 bytes" in kiln("run short.mlir", status=1)


ELIDED = {
    "mlir": with_resource("40xf32", None, "__elided__"),
    "hlo_text": "HloModule m\nENTRY e { ROOT c = f32[40]{0} constant({...}), metadata={} }",
}


@pytest.mark.parametrize("form", ELIDED)
def test_elided_constants_are_made_up_with_a_warning_but_never_stored(kiln, form):
    Path("dump").write_text(ELIDED[form])
    for line in ("run dump --check reference", "explain dump --no-run", "opt dump -o after.hlo"):
        assert "elided constants: f32[40]. Made-up numbers" in kiln(line)
    assert "elided" in kiln("inspect after.hlo")
    for line in ("compile dump -o out.kiln", "convert dump -o out.pb"):
        assert "elided" in kiln(line, status=1) and not list(Path().glob("out.*"))
    with pytest.raises(InvalidArgument, match="elided"):
        read_module(ELIDED[form].encode(), form)


@pytest.mark.parametrize("line", ["convert", "opt --passes inline_calls"])
def test_written_text_keeps_large_constants(kiln, line):
    weights = np.linspace(-1, 1, 40, dtype=np.float32)
    Path("kept.mlir").write_text(with_resource("40xf32", weights))
    kiln(f"{line} kept.mlir -o kept.hlo")
    assert "elided" not in kiln("run kept.hlo -o results")
    np.testing.assert_array_equal(np.load("results/result0.npy"), weights)


DOUBLING = "ENTRY e {\n x = f32[2,2] parameter(0)\n ROOT y = f32[2,2] add(x, x)\n}"
OPENINGS = {
    "a block comment": f"/*\n * Was func.func, with constant({{...}})\n **/HloModule m\n{DOUBLING}",
    "a comment with a header": f"// HloModule old, replica_count=64\nHloModule m\n{DOUBLING}",
    "a long comment": "// CHECK: HloModule ROOT f(\n" * 5000 + doubling(),
    "no header": DOUBLING,
    "a type alias": "!t = tensor<2x2xf32>\n" + doubling(t="!t"),
    "an attribute alias": '#place=loc("f")\n' + doubling(),
    "resources": "{-# dialect_resources: {} #-}\n" + doubling(),
    "blank lines": "\n\n" + doubling(),
}


@pytest.mark.parametrize("opening", OPENINGS)
def test_a_program_may_open_with_whatever_its_parser_takes(kiln, opening):
    Path("program").write_text(OPENINGS[opening])
    Path("x.txt").write_text("/** Four numbers. */\n// x\nf32[2,2] {{1, 2}, /*i0=1*/ {3, 4}}")
    printed = kiln("run program x.txt")
    assert printed.startswith("result 0: f32[2,2] {2.0, 4.0, 6.0, 8.0}\ntime")


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_a_tiny_file_takes_little_memory_to_read(kiln, encode):
    Path("tiny").write_bytes(encode(doubling().encode()))
    tracemalloc.start()
    try:
        kiln("inspect tiny")
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()
