import gc
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_kiln import protos
from jax_kiln.runtime.blueprints import Blueprint
from jax_kiln.runtime.executables import Executable
from jax_kiln.runtime.loading import direct, envelope
from jax_kiln.runtime.loading.loader import devices_of
from jax_kiln.support.errors import DataLoss, FailedPrecondition, InvalidArgument

SOURCE = b"HloModule m\nENTRY e {\n x = f32[3] parameter(0)\n ROOT y = f32[3] multiply(x, x)\n}"


@pytest.fixture
def executable():
    return Executable.compile(Blueprint(SOURCE, "hlo_text"), "")


def assert_squares(data):
    (result,) = direct.run(Executable.deserialize(data).binary, [np.float32([1, 2, 3])])
    assert result.tolist() == [1, 4, 9]


def test_a_stored_executable_runs(executable):
    assert_squares(executable.serialize())


def test_every_released_format_still_opens():
    stored = sorted((Path(__file__).parent / "stored").glob("format-*.kiln"))
    versions = {protos.Envelope.FromString(path.read_bytes()).format_version for path in stored}
    assert versions == set(range(1, envelope.FORMAT_VERSION + 1))
    for path in stored:
        assert_squares(path.read_bytes())


def test_one_for_another_abi_is_compiled_again(executable):
    executable.proto.abi_version, executable.proto.objects[:] = 0, [b"stale"]
    assert_squares(executable.serialize())


def test_damage_anywhere_is_noticed(executable):
    data = executable.serialize()
    for position in range(0, len(data), 7):
        for damaged in (
            data[:position],
            data[:position] + bytes([data[position] ^ 16]) + data[position + 1 :],
        ):
            with pytest.raises((DataLoss, InvalidArgument, FailedPrecondition)):
                envelope.unseal(damaged)


def test_a_newer_format_is_refused_as_such(executable):
    sealed = protos.Envelope.FromString(executable.serialize())
    sealed.format_version += 1
    with pytest.raises(FailedPrecondition, match="newer kiln"):
        envelope.unseal(sealed.SerializeToString())


def test_code_for_another_processor_is_refused(executable):
    executable.proto.cpu_features.append("imaginary")
    with pytest.raises(FailedPrecondition, match="lacks: imaginary"):
        assert_squares(executable.serialize())


def test_a_compile_that_overlaps_the_end_of_another_leaves_garbage_collection_on(monkeypatch):
    def as_the_other_ends():
        gc.enable()
        return False

    monkeypatch.setattr(gc, "isenabled", as_the_other_ends)
    Executable.compile(Blueprint(SOURCE, "hlo_text"), "")
    monkeypatch.undo()
    assert gc.isenabled()


def sharded_text():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"))
    return jax.jit(lambda x: x * x.sum(), in_shardings=rows).lower(np.ones(8, "f")).as_text()


def test_text_is_stored_in_a_form_that_lasts():
    sources = [(SOURCE, "hlo_text"), (sharded_text().encode(), "mlir")]
    hlo, mlir = (
        envelope.unseal(Executable.compile(Blueprint(*x), "").serialize()) for x in sources
    )
    assert hlo.source_format == "hlo" and b"StableHLO_v1.17.0" in mlir.source[:64]
    mlir.abi_version = 0
    again = Executable.deserialize(envelope.seal(mlir))
    assert devices_of(again.proto).partitions == 4
    assert direct.run(again.binary, [np.arange(8, dtype="f")])[0].tolist() == [*range(0, 224, 28)]
