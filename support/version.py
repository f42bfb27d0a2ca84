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
    for folder in filter(None, map(_folder, ("jax_kiln.hlo", "jax_kiln.codegen"))):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    for folder in filter(None, map(_folder, ("llvmlite", "triton"))):
        installed = (
            name for name in os.listdir(folder.parent) if name.startswith(f"{folder.name}-")
        )
        digest.update(str(sorted(installed)).encode())
    return digest.hexdigest()[:16]
