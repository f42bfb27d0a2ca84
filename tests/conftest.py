import atexit
import itertools
import os
import shutil
import tempfile

import pytest

is_on_gpu = os.environ.get("KILN_TEST_PLATFORM") == "kiln_cuda"
os.environ["JAX_PLATFORMS"] = "kiln_cuda,kiln" if is_on_gpu else "kiln"
os.environ["JAX_NUM_CPU_DEVICES"] = os.environ["EMULATED_GPUS"] = "4"
os.environ["KILN_VERIFY"] = "1"
os.environ["KILN_CALIBRATION"] = "none"
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["TESTS_STORE"] = tempfile.mkdtemp(prefix="kiln-store-")
    atexit.register(shutil.rmtree, os.environ["TESTS_STORE"], ignore_errors=True)
os.environ["KILN_CACHE"] = os.environ["TESTS_STORE"]


@pytest.fixture(autouse=True)
def shared_store():
    """Tests share a store, so each verifies what the others have kept."""
    os.environ["KILN_CACHE"] = os.environ["TESTS_STORE"]


@pytest.fixture
def monkeypatch(monkeypatch, shared_store, tmp_path_factory):
    """A test that may patch the compiler gets a store of its own, and no workers."""
    monkeypatch.setattr("jax_kiln.support.teams.Team._start_helper", lambda team: None)
    monkeypatch.setattr("jax_kiln.support.errands.Errands.offer", lambda errands, call: None)
    monkeypatch.setenv("KILN_CACHE", str(tmp_path_factory.mktemp("store")))
    return monkeypatch


def pytest_addoption(parser):
    parser.addoption(
        "--every", type=int, default=1, metavar="N", help="run one test in N of a file"
    )


def pytest_collection_modifyitems(config, items):
    files = itertools.groupby(items, lambda item: item.path)
    items[:] = [item for _, tests in files for item in list(tests)[:: config.getoption("every")]]
