"""Matrix products beside NumPy's OpenBLAS, and beside what the processor can do at all."""

import functools
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.compare import ROUNDS, agree, median_seconds
from jax_kiln.support import machine

SQUARES = [(n, n, n) for n in (128, 300, 512, 1024, 2048)]
SKINNY = [(4096, 64, 64), (64, 4096, 512), (64, 64, 16384), (16, 2048, 1024), (2048, 16, 1024)]
CASES = [
    *((np.float32, "nn", sizes) for sizes in [*SQUARES, *SKINNY, (1, 2048, 2048)]),
    *((np.float32, layout, (1000, 1000, 1000)) for layout in ("nt", "tn", "tt")),
    *((np.float64, "nn", sizes) for sizes in SQUARES[1::2]),
]
_BLAS_SPIN_SECONDS = 0.15  # OpenBLAS's threads keep the cores busy for this long after a call.


def _peak(program: Path) -> float:
    """With all the cores at work."""
    cores = range(machine.usable_cores())
    runs = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in cores]
    return sum(float(run.communicate()[0]) for run in runs)


def _product(layout: str, *factors: Any) -> Any:
    a, b = (x.T if letter == "t" else x for x, letter in zip(factors, layout, strict=True))
    return a @ b


def _row(dtype: Any, layout: str, sizes: tuple[int, int, int], peak_program: Path) -> str:
    (m, n, k), rng = sizes, np.random.default_rng(0)
    stored = zip(((m, k), (k, n)), layout, strict=True)
    factors = [rng.random(dims[:: -1 if letter == "t" else 1], dtype) for dims, letter in stored]
    product = functools.partial(_product, layout)
    ours = functools.partial(jax.jit(product), *jax.device_put(factors))
    theirs = functools.partial(product, *factors)
    if not agree(np.asarray(ours()), theirs(), 1e-5):
        raise SystemExit(f"{sizes}: kiln and OpenBLAS disagree.")
    rounds = []
    for _ in range(ROUNDS):
        time.sleep(_BLAS_SPIN_SECONDS)
        peak = _peak(peak_program) * 4 / np.dtype(dtype).itemsize
        rounds.append([peak, *(2 * m * n * k / median_seconds(x) for x in (ours, theirs))])
    peak, own, blas = np.max(rounds, 0)
    name = f"{dtype.__name__} | {m}, {n}, {k} | {layout}"
    return f"| {name} | {own / 1e9:.0f} | {own / peak:.0%} | {own / blas:.2f}x |"


def main() -> None:
    jax.config.update("jax_platforms", "kiln")
    jax.config.update("jax_enable_x64", True)
    print("| Type | m, n, k | Transposes | GFLOP/s | Of peak | Beside OpenBLAS |")
    print("| --- | --- | --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.c"), Path(folder, "peak")
        flags = ["-O2", "-march=native", "-mtune=generic", "-ffp-contract=fast"]
        subprocess.run(["cc", *flags, source, "-o", program], check=True)
        for case in CASES:
            print(_row(*case, program), flush=True)


if __name__ == "__main__":
    main()
