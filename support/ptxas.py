"""Versions of NVIDIA's assembler, which Triton brings and a user may replace."""

import contextlib
import functools
import importlib.util
import os
import re
import subprocess
from pathlib import Path

_RELEASE = re.compile(rb"Cuda compilation tools, release [\d.]+, V([\d.]+)")
_OLDER_CUBIN = b"\x7fELF\x02\x01\x01\x33\x07"


def version_in(data: bytes) -> str:
    """Such as "12.9.86", from a cubin or the assembler's banner. Empty if there is none."""
    if found := _RELEASE.search(data):
        return found[1].decode()
    if data.startswith(_OLDER_CUBIN):  # It has no banner, but its e_version is 129 for 12.9.
        return "{}.{}".format(*divmod(int.from_bytes(data[20:24], "little"), 10))
    return ""


@functools.cache
def _version_of(path: str) -> str:
    with contextlib.suppress(OSError):
        return version_in(subprocess.run([path, "--version"], capture_output=True).stdout)
    return ""


def versions() -> tuple[str, ...]:
    """Of each assembler that Triton may pick. Asking Triton would mean importing it."""
    spec = importlib.util.find_spec("triton")
    if not spec or not spec.origin:
        return ()
    folder, found = Path(spec.origin).parent / "backends/nvidia/bin", []
    for name in ("ptxas", "ptxas-blackwell"):
        chosen = os.environ.get(f"TRITON_{name.upper().replace('-', '_')}_PATH", "")
        found.append(_version_of(chosen) or _version_of(str(folder / name)))
    return tuple(found)
