"""kiln's options.

`dump` is `KILN_DUMP` in the environment and `kiln_dump` in `compiler_options`.
"""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Any

from jax_kiln.support.errors import InvalidArgument

CPU_LEVELS = ("native", "avx2", "avx512", "aarch64")

_XLA_OPTIONS = ("xla_", "exec_time_optimization_", "memory_fitting_", "optimization_level")


@dataclasses.dataclass(frozen=True)
class Options:
    dump: str = ""
    """A folder that receives the program after each pass, and the generated code."""
    verify: bool = False
    """Whether to run the verifier after each pass, and not just on the input."""
    cpu: str = "native"
    """The instruction set to generate code for."""
    num_threads: int = 0
    """Threads that a CPU program may use; 0 asks the operating system. Read once, at start-up."""

    overlap_bytes: int | None = None
    """Extra memory that overlapping transfers with work may take. 0 turns that off."""
    peer_timeout: int = 30
    """Seconds of silence after which another process counts as dead. Read once, at start-up."""

    def __post_init__(self) -> None:
        if self.cpu not in CPU_LEVELS:
            raise InvalidArgument(f"KILN_CPU is {self.cpu!r}; it must be one of {CPU_LEVELS}.")

    @classmethod
    def read(cls, overrides: Mapping[str, object] | None = None) -> "Options":
        """The environment's options, overridden by the `kiln_*` keys of `overrides`.

        XLA's are ignored.
        """
        defaults: dict[str, Any] = dataclasses.asdict(cls())
        texts = {name: os.environ.get(f"KILN_{name.upper()}", "") for name in defaults}
        for key, value in (overrides or {}).items():
            if not key.startswith(_XLA_OPTIONS):
                texts[_known_name(key, list(defaults))] = str(value)
        given = {name: _parse(name, text, defaults[name]) for name, text in texts.items() if text}
        return cls(**(defaults | given))


def _known_name(key: str, names: list[str]) -> str:
    name = key.removeprefix("kiln_")
    if name in names and name != key:
        return name
    close = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean 'kiln_{close[0]}'?" if close else ""
    raise InvalidArgument(f"No such compile option: {key!r}.{hint}")


def _parse(name: str, text: str, default: object) -> Any:
    if isinstance(default, bool):
        if text.lower() not in ("0", "1", "false", "true"):
            raise InvalidArgument(f"KILN_{name.upper()} is {text!r}; it must be 0 or 1.")
        return text.lower() in ("1", "true")
    if isinstance(default, int | None):
        if not text.isdecimal():
            raise InvalidArgument(f"KILN_{name.upper()} is {text!r}; it must be a whole number.")
        return int(text)
    return text
