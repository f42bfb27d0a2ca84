import os
import subprocess
import sys
import sysconfig

import pytest

from jax_kiln import _native
from tests.helpers import output_of

SQUARE = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.multiply %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""


def test_pypjrt_compiles_and_runs_a_program_without_jax():
    code = f"""
import array, sys, pypjrt
with pypjrt.Client.create({_native.__file__!r}) as client, client.devices() as devices:
    x = client.buffer_from_host(array.array("f", [1, 2, 3, 4]), 11, [4], devices[0])
    (y,) = client.compile({SQUARE!r})(x)
    print(array.array("f", bytes(y.to_host())).tolist(), "jax" in sys.modules)
"""
    assert output_of(code) == "[1.0, 4.0, 9.0, 16.0] False"


@pytest.mark.skipif(not sysconfig.get_config_var("Py_ENABLE_SHARED"), reason="no libpython")
def test_a_c_program_does_too(tmp_path):
    client = tmp_path / "client"
    subprocess.check_call(
        ["cc", "-Wall", "-Werror", "examples/pjrt_client.c", "-ldl", "-o", client]
    )
    libpython = os.path.join(*map(sysconfig.get_config_var, ("LIBDIR", "LDLIBRARY")))
    environment = os.environ | {"PYTHONEXECUTABLE": sys.executable}
    command = [client, libpython, _native.__file__]
    assert subprocess.check_output(command, env=environment, timeout=100) == b"1 4 9 16\n"
