"""Every patch to JAX's private parts, one gate a file.

JAX allows some features only on platforms that it knows by name. Each module here has an
`open_gate(platforms)` that adds kiln's names and leaves other backends as they were, and a
docstring whose first line names the feature. `cpu` and `cuda` are among those names when kiln
stands in for them.
"""

import importlib
import logging
from collections.abc import Sequence

GATES = (
    "stand_ins",  # First, since it changes which platforms are selected.
    "background_compiles",
    "buffer_callbacks",
    "compilation_cache",
    "complex_sqrt",
    "complex_trigonometry",
    "default_device",
    "dlpack",
    "donation",
    "effect_tokens",
    "exports",
    "ffi_targets",
    "forks",
    "gamma_functions",
    "host_callbacks",
    "host_platform",
    "inspect_sharding",
    "lowered_cost",
    "lowering_rules",
    "memory_transfers",
    "pivots",
    "pallas_calls",
    "platform_dependent",
    "quick_start",
    "ragged_all_to_all",
    "ragged_products",
    "stored_programs",
    "xla_passes",
)

closed: dict[str, str] = {}
"""The features that are off because JAX has moved what they patch, and what went wrong."""


def open_all(platforms: Sequence[str]) -> None:
    for name in GATES:
        try:
            importlib.import_module(f"{__name__}.{name}").open_gate(platforms)
        except (AttributeError, ImportError, LookupError, TypeError) as error:
            closed[name] = repr(error)
            logging.getLogger("jax_kiln").warning(
                "kiln's support for %s is off with this version of JAX: %r",
                name.replace("_", " "),
                error,
            )
