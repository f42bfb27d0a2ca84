"""The `kiln` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from jax_kiln.support import files
from jax_kiln.support.errors import KilnError
from jax_kiln.support.options import CPU_LEVELS


def _form_of(code: bytes) -> str:
    if code.startswith(b"ML\xefR") or b"func.func" in code:
        return "mlir"
    return "hlo_text" if code.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"HloModule") else "hlo"


def _compile(arguments: argparse.Namespace) -> None:
    from jax_kiln import protos
    from jax_kiln.runtime.executables import Executable

    code, options = arguments.file.read_bytes(), protos.CompileOptionsProto()
    is_gpu = arguments.target.startswith("sm_")
    if not is_gpu:
        options.env_option_overrides["kiln_cpu"].string_field = arguments.target
    executable = Executable.compile(
        code, _form_of(code), options.SerializeToString(), arguments.target * is_gpu
    )
    files.write_atomically(arguments.output, executable.serialize())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kiln", description="kiln, a JAX backend.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    compile_parser = commands.add_parser("compile", help="compile a program to an executable file")
    compile_parser.add_argument(
        "file", type=Path, help="StableHLO (text or bytecode), HLO text, or an HloModuleProto"
    )
    targets = f"{', '.join(CPU_LEVELS)}, or a GPU such as sm_90; the machine itself is not needed"
    compile_parser.add_argument("--target", default="native", help=targets)
    compile_parser.add_argument("-o", "--output", type=Path, required=True)
    compile_parser.set_defaults(run=_compile)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (KilnError, OSError) as error:
        print(f"kiln: {error}", file=sys.stderr)
        return 1
    return 0
