"""What kiln has compiled before, in memory and on disk, by a digest of all that shaped it.

A store changes only the waiting, so whatever goes wrong with its folder counts as a miss.
"""

import functools
import hashlib
import logging
import os
from pathlib import Path

from jax_kiln.support import files, version
from jax_kiln.support.errors import Internal
from jax_kiln.support.options import Options
from jax_kiln.support.store_folder import NotPrivate, StoreFolder

_GENERATION_BYTES = 16 << 20


def key_of(*parts: object, text: str = "") -> bytes:
    """A digest of this compiler, of `parts`, whose `repr` must tell all about them, and `text`."""
    return hashlib.sha256(f"{(version.compiler_digest(), parts)}{text}".encode()).digest()


def folder_for(options: Options) -> StoreFolder | None:
    """None if it is turned off, or there is no home folder for it."""
    word = options.cache.lower()
    if word in ("off", "0", "false", "none"):
        return None
    is_default = word in ("", "on", "1", "true")
    path = files.in_cache("store") if is_default else Path(os.path.expanduser(options.cache))
    return None if str(path).startswith("~") else StoreFolder(path.absolute(), options.cache_limit)


class _Memory:
    """Recent entries, in two generations. It has no lock for a fork to leave held."""

    def __init__(self) -> None:
        self._newer, self._older, self._nbytes = dict[bytes, bytes](), dict[bytes, bytes](), 0

    def get(self, key: bytes) -> bytes | None:
        if (value := self._newer.get(key)) is None and (value := self._older.get(key)):
            self.put(key, value)
        return value

    def put(self, key: bytes, value: bytes) -> None:
        self._nbytes += len(value)
        if self._nbytes > _GENERATION_BYTES:
            self._newer, self._older, self._nbytes = {}, self._newer, len(value)
        if len(value) <= _GENERATION_BYTES:
            self._newer[key] = value


class Store:
    """One that `verifies` finds nothing, and compares what it is given with what it had."""

    def __init__(self, folder: StoreFolder | None = None, verifies: bool = False) -> None:
        self._folder, self._verifies, self._memory = folder, verifies, _Memory()
        self._has_warned = False

    def _pass_over(self, error: OSError) -> None:
        if isinstance(error, NotPrivate) and not self._has_warned:
            self._has_warned = True
            logging.getLogger("jax_kiln").warning("kiln keeps no compiled code: %s.", error)

    def _stored(self, key: bytes) -> bytes | None:
        if (value := self._memory.get(key)) is None and self._folder:
            try:
                value = self._folder.read(key)
            except OSError as error:
                self._pass_over(error)
            if value:
                self._memory.put(key, value)
        return value

    def find(self, key: bytes, is_of_source: bool = False) -> bytes | None:
        """A key that `is_of_source` digests the very text that another compiler is given, so a
        process verifies it only once."""
        if self._verifies:
            return self._memory.get(key) if is_of_source else None
        return self._stored(key)

    def keep(self, key: bytes, value: bytes, name: str) -> None:
        stored = self._stored(key) if self._verifies else None
        if stored and stored != value:
            raise Internal(f"KILN_VERIFY: the stored {name} differs from a new compile of it.")
        self._memory.put(key, value)
        if self._folder and not stored:
            try:
                self._folder.write(key, value)
            except OSError as error:
                self._pass_over(error)


@functools.lru_cache(8)
def _shared(path: Path | None, limit: int, verifies: bool) -> Store:
    return Store(StoreFolder(path, limit) if path else None, verifies)


def store_for(options: Options) -> Store:
    folder = folder_for(options)
    return _shared(folder.path if folder else None, options.cache_limit, options.verify)
