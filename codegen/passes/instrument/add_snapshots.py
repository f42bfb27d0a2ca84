"""`KILN_DUMP_SNAPSHOTS`: makes a program save its arguments and results each time that it runs."""

from pathlib import Path

from jax_kiln.codegen.passes.instrument.add_checks import observe
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Module


def add_snapshots(module: Module, folder: Path | None) -> bool:
    """Each run then saves its arguments and results, with the program as it arrived."""
    entry = module.entry
    if folder is None or module.device_count > 1:
        return False
    b = Builder(entry.root.source)
    observe(b, "kiln_snapshot", module, [*entry.parameters, *b.leaves(entry.root)], folder)
    entry.instructions += b.instructions
    return True
