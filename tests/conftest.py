import itertools
import os

is_on_gpu = os.environ.get("KILN_TEST_PLATFORM") == "kiln_cuda"
os.environ["JAX_PLATFORMS"] = "kiln_cuda,kiln" if is_on_gpu else "kiln"
os.environ["JAX_NUM_CPU_DEVICES"] = os.environ["EMULATED_GPUS"] = "4"
os.environ["KILN_VERIFY"] = "1"
os.environ["KILN_CALIBRATION"] = "none"


def pytest_addoption(parser):
    parser.addoption(
        "--every", type=int, default=1, metavar="N", help="run one test in N of a file"
    )


def pytest_collection_modifyitems(config, items):
    files = itertools.groupby(items, lambda item: item.path)
    items[:] = [item for _, tests in files for item in list(tests)[:: config.getoption("every")]]
