"""Reading and writing modules."""

from jax_kiln.hlo.formats import proto_reader, stablehlo, text
from jax_kiln.hlo.formats.stablehlo_operation import Devices
from jax_kiln.hlo.ir import Module
from jax_kiln.hlo.verifier import verify
from jax_kiln.support.errors import InvalidArgument


def read_module(code: bytes, form: str, devices: Devices | None = None) -> Module:
    """Reads and verifies `mlir` (StableHLO text or bytecode), `hlo` (a proto) or `hlo_text`."""
    if form == "mlir":
        module = stablehlo.read(code, devices)
    elif form == "hlo":
        module = proto_reader.read(code)
    elif form == "hlo_text":
        module = text.parse(code.decode("utf-8-sig", errors="replace"))
    else:
        raise InvalidArgument(f"kiln reads mlir, hlo and hlo_text programs, not {form!r}.")
    if devices:
        module.replicas, module.partitions = devices
    verify(module)
    return module
