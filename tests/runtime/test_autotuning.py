"""The autotuner does not compare results, so each way that it may choose must be right."""

import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from jax_kiln.codegen.compiler import build
from jax_kiln.codegen.families.planning import Way
from jax_kiln.runtime.loading import direct
from jax_kiln.runtime.tuning import autotuning
from jax_kiln.support.options import Options
from tests.helpers import module_of, reference, running_target
from tests.oracle import assert_same


def by_rows(kernel, x):
    rows = pl.BlockSpec((len(x) // 2, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(kernel, x, grid=(2,), in_specs=[rows, pl.BlockSpec()], out_specs=rows)


def in_pallas(x):
    def kernel(rows, whole, out):
        product = rows[...] @ whole[...]
        out[...] = product - product.max(1, keepdims=True)

    return by_rows(kernel, x)(x, x)


def in_a_loop(x):
    start = x.reshape(-1)
    return lax.fori_loop(0, 9, lambda _, y: (3 * y + start) % 11, start + 1)


def until_done(x):
    def kernel(rows, whole, out):
        out[...] = lax.while_loop(lambda y: y.max() < 9, lambda y: y @ whole[...], rows[...])

    return by_rows(kernel, x)(x, x)


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """Compiles a function of a matrix with the autotuner, and gives the ways that it has timed."""
    monkeypatch.setattr(autotuning, "_LIGHTEST_SECONDS", 0)
    options, timed, time_all = (
        Options(autotune="on", autotune_cache=str(tmp_path)),
        [],
        autotuning.time_all,
    )

    def noting(offered, *args):
        for x, seconds in time_all(offered, *args):
            assert np.isfinite(seconds).all()
            timed.extend(offered[x])
            yield x, seconds

    def tuner(fusions, target):
        return autotuning.choose_schedules(options, [], fusions, target)

    def ways_for(function, x):
        build(module_of(function, x), running_target(), options, tuner=tuner)
        return set(timed)

    monkeypatch.setattr(autotuning, "time_all", noting)
    return ways_for


@pytest.mark.parametrize(
    ("function", "way"), [(in_pallas, Way(inner=1)), (in_a_loop, Way(outer=1))]
)
def test_every_way_inside_a_kernel_is_timed_and_right(tuned, function, way):
    x = np.random.default_rng(0).integers(-3, 4, (400, 400)).astype(np.float32)
    expected, ways, codes = reference(module_of(function, x), [x]), tuned(function, x), set()
    assert way in ways
    for each in ways:

        def tuner(fusions, _, chosen=each):
            return [chosen] * len(fusions)

        module = module_of(function, x)
        binary = build(module, running_target(), Options(verify=True), tuner=tuner).binary
        assert_same(direct.run(binary, [x]), expected)
        codes.add((*binary.proto.objects, *(x.cubin for x in binary.proto.gpu_kernels)))
    assert len(codes) > 1


def test_a_kernel_that_made_up_operands_could_keep_from_ending_is_not_timed(tuned):
    assert not tuned(until_done, np.zeros((64, 64), np.float32))
