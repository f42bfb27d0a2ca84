"""Makes a program watch itself, through calls of handlers that the runtime has for this."""

import base64
from collections.abc import Sequence
from pathlib import Path

from jax_kiln.hlo.builder import Builder, copy_of
from jax_kiln.hlo.dtypes import TOKEN
from jax_kiln.hlo.formats.proto_writer import to_proto
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.shape import Shape


def observe(
    b: Builder, target: str, module: Module, arrays: Sequence[Instruction], folder: Path | str
) -> None:
    """`arrays` are the arguments and results of `module`."""
    values = {"module": to_proto(module).SerializeToString(), "folder": bytes(Path(folder))}
    config = ", ".join(f'{name} = "{base64.b64encode(x).decode()}"' for name, x in values.items())
    attrs = {"config": f"{{{config}}}", "operand_layouts": tuple(x.shape.layout for x in arrays)}
    b.runtime_call(target, arrays, Shape(TOKEN), device=0, **attrs)


def add_checks(module: Module, is_wanted: bool, folder: Path | None) -> bool:
    """Each kernel's results are then compared with the reference evaluator's."""
    for computation in module.host_computations() if is_wanted else ():
        b = Builder()
        for x in computation.instructions:
            b.source = b.append(x).source
            if x.opcode == "fusion" and x.shape.nbytes:
                kernel = Module(x.name, copy_of(x.called[0]))
                observe(b, "kiln_check", kernel, [*x.operands, *b.unpack(x)], folder or "")
        computation.instructions = b.instructions
    return is_wanted
