"""Writing files that other processes may be reading, and where kiln keeps its own."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jax_kiln.support import machine


def _descriptor(path: Path) -> int | None:
    """Which open file a name such as /dev/stdout means. Opening it again would empty it."""
    while path.is_symlink() and path.exists():
        if path.parent.resolve() == machine.OPEN_FILES.resolve():
            return int(path.name)
        path = path.parent / path.readlink()
    return None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A reader sees the old file or the whole new one, never a part."""
    descriptor = _descriptor(path)
    if descriptor is not None or (path.exists() and not path.is_file()):  # Such as a pipe.
        with open(path if descriptor is None else os.dup(descriptor), "wb") as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".kiln-") as folder:
        draft = Path(folder) / path.name
        with draft.open("wb") as file:
            yield file
        os.replace(draft, path)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


_path = functools.lru_cache(16)(Path)  # Each compile asks, and making one takes many microseconds.


def in_cache(name: str) -> Path:
    """A file or folder in the user's cache for kiln."""
    return _path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kiln", name)


def calibration_path() -> Path:
    """Named after the processor, since machines may share a home folder."""
    name = hashlib.sha256(machine.processor_identity().encode()).hexdigest()[:16]
    return in_cache(f"calibration/{name}.txtpb")
