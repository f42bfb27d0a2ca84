"""Plans the same programs at two commits, and lists the kernels that changed.

The programs are the benchmarks' and seeded random ones. A kernel has changed if the text of its
loop programs has. Times are the cost model's, for one launch on two threads or one
GPU. The status is 1 if anything changed.
"""

import argparse
import importlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
TARGETS = ("avx2", "avx512", "sm_90")
CPU_SETS = "workloads", "hard_workloads", "field_workloads", "pallas_workloads"
GPU_SETS = ("gpu_workloads",)

Kernels = dict[str, dict[str, Any]] | str
"""A program's, by their digests, or else the error that planning it gave."""


def _write_corpus(folder: Path, is_for_gpu: bool, pattern: str, seeds: int) -> None:
    import jax

    from jax_kiln.hlo.formats.proto_writer import to_proto

    folder.mkdir()
    jax.devices()  # It registers kiln's lowerings.
    platforms = ("kiln_cuda" if is_for_gpu else "kiln",)
    for name in GPU_SETS if is_for_gpu else CPU_SETS:
        workloads = importlib.import_module(f"benchmarks.{name}").WORKLOADS
        for workload in (each for each in workloads if re.search(pattern, each.name)):
            function, args = workload.build()
            lowered = jax.jit(function).trace(*args).lower(lowering_platforms=platforms)
            (folder / f"{workload.name}.mlir").write_text(lowered.as_text())
    random_program = importlib.import_module("tests.fuzzing.generator").random_program
    for seed in (n for n in range(seeds) if re.search(pattern, f"seed{n}")):
        proto = to_proto(random_program(seed, 20, may_have_effects=False).module)
        (folder / f"seed{seed}.hlo").write_bytes(proto.SerializeToString())


def _checked_out(commit: str | None, folder: Path) -> Path:
    if commit is None:
        return ROOT
    archive = subprocess.check_output(["git", "archive", "--end-of-options", commit], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def _planned(trees: list[Path], corpus: Path, target: str) -> list[dict[str, Kernels]]:
    script = Path(__file__).with_name("plan.py")
    commands = ([sys.executable, "-P", *map(str, (script, tree, corpus)), target] for tree in trees)
    children = [subprocess.Popen(each, stdout=subprocess.PIPE) for each in commands]
    return [json.loads(child.communicate()[0]) for child in children]


def changes(before: Kernels, after: Kernels) -> Iterator[str]:
    """Lines that say how one program's kernels differ."""
    if isinstance(before, str) or isinstance(after, str):
        sides = zip("-+", (before, after), strict=True)
        yield from (f"{sign} {x}" for sign, x in sides if isinstance(x, str) and before != after)
        return
    for sign, own, other in ("-", before, after), ("+", after, before):
        for digest, x in own.items():
            if x["launches"] != other.get(digest, {}).get("launches"):
                time = f"{x['launches']} x {x['seconds'] * 1e6:.3g} µs"
                yield f"{sign} {time:>16}  {x['name']}  {x['schedule']}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools.replay", description=__doc__)
    parser.add_argument("before", help="a commit")
    parser.add_argument("after", nargs="?", help="another (default: the working tree)")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--match", default="", help="only programs whose names match this")
    parser.add_argument("--seeds", type=int, default=100, help="how many random programs")
    options, changed, count = parser.parse_args(), 0, 0
    os.environ["JAX_PLATFORMS"] = "kiln"
    with tempfile.TemporaryDirectory() as scratch:
        commits = {"before": options.before, "after": options.after}
        trees = [_checked_out(commit, Path(scratch, side)) for side, commit in commits.items()]
        for target in options.targets:
            is_for_gpu = target.startswith("sm_")
            if not (corpus := Path(scratch, "gpu" if is_for_gpu else "cpu")).exists():
                _write_corpus(corpus, is_for_gpu, options.match, options.seeds)
            before, after = _planned(trees, corpus, target)
            for name in before:
                if lines := list(changes(before[name], after[name])):
                    print(f"{name} on {target}", *lines, sep="\n  ", flush=True)
                changed, count = changed + bool(lines), count + 1
    print(f"{changed} of {count} programs changed.")
    return int(changed > 0)


if __name__ == "__main__":
    sys.exit(main())
