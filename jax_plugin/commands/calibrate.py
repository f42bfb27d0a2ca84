"""`kiln calibrate`."""

import sys
from argparse import Namespace

from jax_kiln.codegen.measurements import peak_flops
from jax_kiln.protos import text_files
from jax_kiln.runtime.tuning.calibration import calibrate
from jax_kiln.support import files

_BAR_WIDTH = 40


def _show(done: int, total: int) -> None:
    filled = _BAR_WIDTH * done // total
    if sys.stderr.isatty() or filled > _BAR_WIDTH * (done - 1) // total:
        bar = f"\r[{'#' * filled:{_BAR_WIDTH}}] {done / total:.0%}"
        print(bar, end="\n" * (done == total), file=sys.stderr, flush=True)


def main(arguments: Namespace) -> None:
    path, found = arguments.output or files.calibration_path(), calibrate(_show)
    text_files.write(path, found)
    flops = peak_flops(found)
    rates = ", ".join(f"{x.bytes_per_second / 1e9:.0f}" for x in found.memory)
    print(f"{found.threads} threads reach {flops / 1e9:.0f} GFLOP/s in f32 matrix products,")
    print(f"and {rates} GB/s from the nearest cache to memory.\nWrote {path}")
