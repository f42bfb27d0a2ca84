"""Plans a corpus with the compiler of another tree, and prints its kernels as JSON.

It runs as a script, with that tree, the corpus and a target as its arguments. It uses only as much
of the compiler as makes loop programs, so nothing has to be built there.
"""

import collections
import hashlib
import json
import sys
import types
from pathlib import Path
from typing import Any


def kernels_of(path: Path, target_name: str) -> dict[str, dict[str, Any]]:
    """By the digests of their loop programs."""
    from jax_kiln.codegen.cost.timer import Timer
    from jax_kiln.codegen.dump import Dump
    from jax_kiln.codegen.families.table import KernelTable
    from jax_kiln.codegen.host.program import launched_fusions
    from jax_kiln.codegen.loops.text import to_text
    from jax_kiln.codegen.pipeline import optimize
    from jax_kiln.hlo.formats.reading import read_module
    from jax_kiln.runtime.tuning.performance import find_target
    from jax_kiln.support.options import Options

    options = Options(calibration="none", num_threads=2)
    module, target = (
        read_module(path.read_bytes(), path.suffix[1:]),
        find_target(target_name, options),
    )
    optimize(module, kernels := KernelTable(target), Timer(target), Dump(options), options)
    launches = collections.Counter(map(kernels.number, launched_fusions(module)))
    timer = Timer(target, work_of=kernels.work)

    def digest(number: int) -> str:
        return hashlib.sha256("".join(map(to_text, kernels.programs(number))).encode()).hexdigest()

    return {
        digest(number): {
            "name": f"{kernels.name(number)} {kernels.fusions[number].shape}",
            "schedule": ", ".join(plan.schedule for plan in kernels.plans(number)),
            "launches": count,
            "seconds": timer(kernels.fusions[number]),
        }
        for number, count in launches.items()
    }


def main(tree: str, corpus: str, target: str) -> None:
    package = sys.modules["jax_kiln"] = types.ModuleType("jax_kiln")
    package.__path__ = [tree]
    # An editable install would still find its own tree.
    sys.meta_path[:] = [x for x in sys.meta_path if "editable" not in x.__module__]
    found: dict[str, object] = {}
    for path in sorted(Path(corpus).iterdir()):
        try:
            found[path.stem] = kernels_of(path, target)
        except Exception as error:  # That is a change too.
            found[path.stem] = f"{type(error).__name__}: {error}"
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
