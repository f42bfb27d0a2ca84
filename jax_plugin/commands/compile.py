"""`kiln compile`."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from jax_kiln import protos
from jax_kiln.codegen.compiler import build
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.library import to_library
from jax_kiln.commands import reading
from jax_kiln.runtime.executables import Executable
from jax_kiln.runtime.tuning.performance import find_target
from jax_kiln.support import files
from jax_kiln.support.errors import InvalidArgument
from jax_kiln.support.options import CPU_LEVELS, Options


def _link(object_code: bytes, output: Path) -> str:
    """Returns why it could not, if so."""
    compiler = shutil.which(os.environ.get("CC") or "cc")
    if compiler is None:
        return "there is no cc to link with"
    with tempfile.TemporaryDirectory() as folder:
        source, linked = Path(folder, "program.o"), Path(folder, "program.so")
        source.write_bytes(object_code)
        command = [compiler, "-shared", str(source), "-lm", "-o", str(linked)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            reason = done.stderr.strip().partition("\n")[0] or f"status {done.returncode}"
            return f"cc could not link it ({reason})"
        files.write_atomically(output, linked.read_bytes())
    return ""


def _write_library(contents: reading.Contents, arguments: Namespace) -> None:
    options, module, output = Options.read(), contents.module(), arguments.output
    target = find_target(arguments.target or options.cpu, options)
    if not isinstance(target, CpuTarget):
        raise InvalidArgument("A shared library is for a CPU.")
    module.aliases, module.donors = {}, set()
    stem = output.name.partition(".")[0].removeprefix("lib")
    name = arguments.name or re.sub(r"\W", "_", stem, flags=re.ASCII)
    library = to_library(build(module, target, options), target, name)
    files.write_atomically(output.with_name(f"{name}.h"), library.header.encode())
    if obstacle := _link(library.object_code, output):
        files.write_atomically(path := output.with_name(f"{name}.o"), library.object_code)
        print(f"kiln: Wrote the object file {path} instead: {obstacle}.", file=sys.stderr)


def main(arguments: Namespace) -> None:
    contents = reading.read(arguments.file, needs_constants=True)
    if arguments.emit == "shared":
        _write_library(contents, arguments)
        return
    blueprint = contents.blueprint()
    options = protos.CompileOptionsProto.FromString(blueprint.compile_options)
    if arguments.target in CPU_LEVELS:  # So that a later kiln compiles it again for the same.
        options.env_option_overrides["kiln_cpu"].string_field = arguments.target
    blueprint = dataclasses.replace(blueprint, compile_options=options.SerializeToString())
    executable = Executable.compile(blueprint, arguments.target)
    files.write_atomically(arguments.output, executable.serialize())
