"""`jax.default_device("kiln")`."""

from collections.abc import Sequence
from typing import Any

from jax._src import config


def open_gate(platforms: Sequence[str]) -> None:
    parse = config.default_device._parser

    def parse_with_kiln(value: Any) -> Any:
        return value if isinstance(value, str) and value in platforms else parse(value)

    config.default_device._parser = parse_with_kiln
