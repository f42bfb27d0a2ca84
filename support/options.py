"""kiln's options, which docs/options.md describes.

`dump` is `KILN_DUMP` in the environment and `kiln_dump` in `compiler_options`.
"""

import dataclasses
import difflib
import functools
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_kiln.support import files, machine
from jax_kiln.support.errors import InvalidArgument
from jax_kiln.support.records import record

CPU_LEVELS = ("native", "avx2", "avx512", "aarch64")

_CHOICES = {
    "autotune": ("auto", "off", "read", "on"),
    "cpu": CPU_LEVELS,
    "dump_formats": ("text", "proto", "html"),
    "fusion": ("model", "never", "always"),
}
_NOT_SHAPING = frozenset(
    """autotune_cache cache cache_limit calibration dump dump_compress dump_formats dump_modules
    dump_passes gpu_memory_limit num_threads peer_timeout profile verify""".split()
)
_XLA_OPTIONS = ("xla_", "exec_time_optimization_", "memory_fitting_", "optimization_level")
_XLA_NAMES = {
    "xla_dump_to": "dump",
    "xla_dump_hlo_module_re": "dump_modules",
    "xla_dump_hlo_pass_re": "dump_passes",
}


@record
class Options:
    dump: str = ""
    dump_formats: str = "text"
    dump_compress: bool = False
    dump_modules: str = ""
    dump_passes: str = ""
    dump_snapshots: bool = False
    verify: bool = False
    check: bool = False

    cpu: str = "native"
    num_threads: int = 0
    fusion: str = "model"
    overlap_bytes: int | None = None
    autotune: str = "auto"
    autotune_cache: str = ""
    cache: str = ""
    cache_limit: int = 1 << 30

    calibration: str = ""
    profile: str = ""
    network_speed: float = 0.0
    network_round_trip: float = 0.0
    devices_per_host: int = 0
    peer_timeout: int = 30
    gpu_memory_limit: int = 0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not set(value.split(",") if name == "dump_formats" else [value]) <= set(choices):
                raise _bad(name, value, f"it must be one of {choices}")
        for name in ("dump_modules", "dump_passes"):
            try:
                re.compile(pattern := getattr(self, name))
            except re.error as error:
                raise _bad(name, pattern, f"it is no regular expression ({error})") from None

    @property
    def threads(self) -> int:
        return self.num_threads or machine.usable_cores()

    @property
    def autotuning_folder(self) -> Path:
        return Path(self.autotune_cache or files.in_cache("autotuning"))

    def shaping(self) -> tuple[object, ...]:
        """The values of all that may change generated code, but for the files that they name."""
        return self.threads, *(x for name, x in vars(self).items() if name not in _NOT_SHAPING)

    @classmethod
    def read(cls, overrides: Mapping[str, object] | None = None) -> "Options":
        """The environment's options, overridden by the `kiln_*` keys of `overrides`.

        XLA's are ignored, but for those that say where to dump.
        """
        texts = {name: os.environ.get(f"KILN_{name.upper()}", "") for name in _DEFAULTS}
        for key, value in (overrides or {}).items():
            if key in _XLA_NAMES:
                texts[_XLA_NAMES[key]] = texts[_XLA_NAMES[key]] or str(value)
            elif not key.startswith(_XLA_OPTIONS):
                texts[_known_name(key)] = str(value)
        return _parsed(tuple((name, text) for name, text in texts.items() if text))


_DEFAULTS: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(Options)}


@functools.lru_cache(64)
def _parsed(texts: tuple[tuple[str, str], ...]) -> Options:
    return Options(**{name: _parse(name, text) for name, text in texts})


def _bad(name: str, text: str, rule: str) -> InvalidArgument:
    return InvalidArgument(f"KILN_{name.upper()} is {text!r}; {rule}.")


def _known_name(key: str) -> str:
    name = key.removeprefix("kiln_")
    if name in _DEFAULTS and name != key:
        return name
    close = difflib.get_close_matches(name, _DEFAULTS, n=1)
    hint = f" Did you mean 'kiln_{close[0]}'?" if close else ""
    raise InvalidArgument(f"No such compile option: {key!r}.{hint}")


def check_environment() -> None:
    """A variable that is nearly an option's is a slip. Others may be another program's."""
    for variable in (each for each in os.environ if each.startswith("KILN_")):
        name = variable.removeprefix("KILN_").lower()
        close = difflib.get_close_matches(name, _DEFAULTS, n=1, cutoff=0.8)
        if close and f"KILN_{close[0].upper()}" != variable:
            raise InvalidArgument(
                f"No such option: {variable}. Did you mean KILN_{close[0].upper()}?"
            )


def _parse(name: str, text: str) -> Any:
    default = _DEFAULTS[name]
    if isinstance(default, bool):
        if text.lower() not in ("0", "1", "false", "true"):
            raise _bad(name, text, "it must be 0 or 1")
        return text.lower() in ("1", "true")
    if isinstance(default, int | None):
        if not text.isdecimal():
            raise _bad(name, text, "it must be a whole number")
        return int(text)
    if isinstance(default, float):
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text) or math.isinf(float(text)):
            raise _bad(name, text, "it must be a number, and not a negative one")
        return float(text)
    return text
