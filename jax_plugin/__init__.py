"""kiln, a JAX backend. Select it with `JAX_PLATFORMS=kiln`; importing this loads nothing."""

import importlib
from typing import Any

_HOMES = {
    "Cost": "codegen.cost.custom",
    "Report": "reports.report",
    "explain": "reports.explaining",
    "put_infeed": "feeds",
    "register_cost": "costs",
    "save_instruction_times": "costs",
    "take_outfeed": "feeds",
}

__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
