"""Which kiln this is."""

import functools
import hashlib
import importlib.util
import os
from pathlib import Path

from jax_kiln.support import machine

VERSION = "0.1.0"


def _folder(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def compiler_digest() -> str:
    """Changes whenever the same program might compile differently, on the same options."""
    digest = hashlib.sha256(machine.processor_identity().encode())
    for package in filter(None, map(_folder, ("jax_kiln.hlo", "jax_kiln.codegen"))):
        # This runs whenever JAX starts, and pathlib would take several times as long.
        for parent, folders, names in os.walk(package):
            folders[:] = sorted(set(folders) - {"__pycache__"})
            for name in sorted(each for each in names if each.endswith(".py")):
                with open(f"{parent}/{name}", "rb", buffering=0) as file:
                    digest.update(file.read())
    for folder in filter(None, map(_folder, ("llvmlite", "triton"))):
        installed = (x for x in os.listdir(folder.parent) if x.startswith(f"{folder.name}-"))
        digest.update(str(sorted(installed)).encode())
    return digest.hexdigest()[:16]
