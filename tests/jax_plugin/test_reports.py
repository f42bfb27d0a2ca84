import html.parser
import importlib
import json
import linecache
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jax_kiln
from jax_kiln import protos
from jax_kiln.codegen import extensions
from jax_kiln.runtime import compiling
from jax_kiln.runtime.blueprints import Blueprint
from jax_kiln.runtime.executables import Executable
from jax_kiln.runtime.loading.tallies import Measured
from jax_kiln.support.errors import InvalidArgument

X = np.ones((128, 128), np.float32)
LIBRARY = """
import jax

def product(x, depth=12):
    if depth:
        return product(x, depth - 1)
    return x @ x @ x

in_a_function = jax.jit(lambda x: product(x, 0))

@jax.jit
def in_a_loop(x):
    return jax.lax.fori_loop(0, 5, lambda _, y: product(y, 0), x)
"""


def model(x):
    hidden = jnp.tanh(x @ x)
    return jax.lax.fori_loop(0, 3, lambda _, y: jnp.sort(y * x), hidden)


def test_each_kernel_has_its_line_its_times_and_its_code():
    report = jax_kiln.explain(model, X)
    product = next(each for each in report.kernels if "dot" in each.ops)
    assert product.lines[0].text == "hidden = jnp.tanh(x @ x)"
    assert (product.runs, product.flops) == (1, 2 * 128**3)
    assert product.measured_seconds > 0 and product.predicted_seconds > 0
    assert product.code and product.why_not_fused and 0 < product.roofline_share <= 1
    assert any(each.runs == 3 for each in report.kernels)
    assert max(nbytes for _, nbytes in report.live_bytes) >= 2 * X.nbytes
    assert product.name in str(report)
    assert len(json.loads(report.to_json())["kernels"]) == len(report.kernels)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """An installed package whose own frames are more than JAX keeps."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "deep_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "deep_library", raising=False)
    return importlib.import_module("deep_library")


@pytest.mark.parametrize("name", ["product", "in_a_function", "in_a_loop"])
def test_time_in_a_library_counts_for_the_users_line(library, name):
    def program(x):
        y = getattr(library, name)(x)
        return y + 1

    jax.jit(program)(X)  # JAX's caches now hold it with too few frames.
    report = jax_kiln.explain(program, X)
    first = report.lines[0]
    assert (first.line.file, first.line.text) == (__file__, "y = getattr(library, name)(x)")
    assert first.inside[0].line.text == "return x @ x @ x"
    assert report.kernels[0].lines[0].library.file == library.__file__
    assert sum(x.seconds for x in report.lines) == pytest.approx(
        sum(x.seconds for x in report.kernels)
    )
    assert str(report).index("test_reports.py") < str(report).index("in deep_library.py")


def test_a_kernel_shows_its_shapes_runs_op_and_schedule_and_a_custom_call_its_name():
    report = jax_kiln.explain(lambda x: jnp.linalg.eigh(model(x)), X)
    product = next(each for each in report.kernels if each.ops[0] == "dot")
    assert "dot(f32[128,128]) -> f32[128,128]" in str(report)
    assert product.schedules[0] in str(report) and "lapack_ssyevd_ffi(" in str(report)


def test_every_run_of_a_brief_kernel_is_counted_though_few_are_timed():
    def program(x):
        return jax.lax.fori_loop(0, 500, lambda _, y: jnp.sort(-y), x)

    kernels = jax_kiln.explain(program, X[0, :20]).kernels
    assert all(x.measured_seconds > 0 for x in kernels) and max(x.runs for x in kernels) == 500


def test_explaining_compiles_once(monkeypatch):
    built, build = [], compiling.build
    monkeypatch.setattr(compiling, "build", lambda x, *rest: built.append(x) or build(x, *rest))
    jax_kiln.explain(lambda x: model(x) + 1, X)
    assert [module.name for module in built] == ["jit__lambda"]


def fields_of(value, path=""):
    if isinstance(value, dict):
        return {x for name, each in value.items() for x in fields_of(each, f"{path}.{name}")}
    if isinstance(value, list):
        return {x for each in value for x in fields_of(each, f"{path}[]")}
    return {(path, "text" if isinstance(value, str) else "number")} if value is not None else set()


def test_the_json_has_every_field_of_its_first_version():
    stored = json.loads((Path(__file__).parents[1] / "runtime/stored/explain-1.json").read_text())
    written = json.loads(jax_kiln.explain(model, X).to_json())
    assert written["format_version"] == 1 and fields_of(stored) <= fields_of(written)


def test_attention_gets_no_credit_for_the_blocks_that_it_skips():
    def kernel(mask_of, given=None):
        def attend(x, given):
            return jax.nn.dot_product_attention(x, x, x, mask=mask_of(given))

        report = jax_kiln.explain(attend, np.ones((1, 2048, 1, 16), np.float32), given)
        return next(x for x in report.kernels if x.name.startswith("attention"))

    whole, causal = kernel(lambda _: None), kernel(lambda _: jnp.tri(2048, dtype=bool))
    banded = kernel(lambda _: jnp.tri(2048, dtype=bool) & ~jnp.tri(2048, k=-64, dtype=bool))
    of_data = kernel(lambda mask: mask, np.tri(2048, dtype=bool))
    assert 0.5 < causal.flops / whole.flops < 0.65 and banded.flops < 0.25 * whole.flops
    assert banded.predicted_seconds < causal.predicted_seconds < whole.predicted_seconds
    assert causal.roofline_share and of_data.roofline_share is None


@pytest.mark.parametrize(
    "whole, expected",
    [(20, {0: 4, 1: 6, 2: 2}), (8, {0: 4, 1: 3, 2: 1}), (3, {0: 1, 1: 1.5, 2: 0.5})],
)
def test_sampled_steps_share_the_time_that_the_others_leave(whole, expected):
    measured = Measured(1, whole, {0: 4, 1: 6, 2: 2}, {}, sampled={1, 2})
    assert measured.fitted().step_seconds == expected


def test_explaining_donates_nothing():
    x = jnp.array(X)
    jax_kiln.explain(jax.jit(model, donate_argnums=0), x)
    assert not x.is_deleted()


def test_a_collective_is_a_step_of_its_own():
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("x")))
    assert "transfer" in {each.bound for each in jax_kiln.explain(jnp.sum, x).kernels}


def test_the_users_text_stays_text():
    markup = "</style></title><script>'\"\x1b[2J"
    source, name = f"def f(x): return (x @ x).sum()  # {markup}\n", f"<{markup}>"
    linecache.cache[name] = len(source), None, [source], name
    exec(compile(source, name, "exec"), scope := {})
    scope["f"].__name__ = markup
    report, tags, texts = jax_kiln.explain(scope["f"], X), set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report.to_html() + report._repr_html_())
    assert "script" not in tags and any(markup in each for each in texts)
    assert "\x1b" not in str(report)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    folder, function = tmp_path_factory.mktemp("trace"), jax.jit(model)
    function(X).block_until_ready()
    with jax.profiler.trace(folder):
        function(X).block_until_ready()
    return folder


def test_a_trace_has_each_kernel_and_the_module(trace):
    space = protos.XSpace.FromString(next(trace.rglob("*.xplane.pb")).read_bytes())
    planes = {plane.name: plane for plane in space.planes}
    device = next(plane for name, plane in planes.items() if name.startswith("/device:"))
    events = [device.event_metadata[x.metadata_id].name for y in device.lines for x in y.events]
    (stored,) = (  # XLA's modules are there too, if any are loaded.
        x.stats[0].bytes_value
        for plane in space.planes
        for x in plane.event_metadata.values()
        if plane.name == "/host:metadata" and x.name in events
    )
    computations = protos.HloProto.FromString(stored).hlo_module.computations
    fusions = {x.name for each in computations for x in each.instructions if x.opcode == "fusion"}
    assert {events.count(name) for name in fusions if "dot" in name or "sort" in name} == {1, 3}


def test_measured_times_replace_the_models(trace, tmp_path, monkeypatch):
    path, source = tmp_path / "times.txtpb", jax.jit(model).lower(X).as_text().encode()
    times = jax_kiln.save_instruction_times(trace, path)
    assert all(module == "jit_model" and seconds >= 0 for (module, _), seconds in times.items())
    path.write_text(path.read_text().replace("seconds:", "seconds: 100 #"))
    monkeypatch.setenv("KILN_PROFILE", str(path))
    architecture = getattr(jax.devices()[0], "compute_capability", "").replace(".", "")
    compiled = Executable.compile(Blueprint(source, "mlir"), architecture and f"sm_{architecture}")
    assert compiled.proto.estimated_seconds >= 100 * len(times)
    with pytest.raises(InvalidArgument, match="no trace"):
        jax_kiln.save_instruction_times(tmp_path, path)


def test_a_custom_call_costs_what_its_user_says(request):
    request.addfinalizer(extensions.costs.clear)

    def cost(operands, results):
        return jax_kiln.Cost(flops=700 * operands[0].size, bytes_accessed=len(results))

    jax_kiln.register_cost("lapack_sgetrf_ffi", cost)
    analysis = jax.jit(jax.lax.linalg.lu).lower(X).compile().cost_analysis()
    assert 700 * X.size <= analysis["flops"] < 710 * X.size
