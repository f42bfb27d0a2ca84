"""What overlapping transfers with work gains, for a training step in two processes.

They talk over TCP in a network namespace of their own, whose loopback `tc` slows down.
"""

import argparse
import functools
import os
import subprocess
import sys
import time

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from benchmarks.sharded import training_step

ADDRESS = "127.0.0.1:7000"
MEGABITS = (4000, 1000, 400)
ROUNDS = 15


def _work(process: int, label: str) -> None:
    jax.distributed.initialize(ADDRESS, 2, process, coordinator_bind_address=ADDRESS)
    mesh = Mesh(np.array(jax.devices()), "i")
    step = functools.partial(training_step, P("i"), P(), P(), mesh, rows=4096, width=128)
    calls, times = [step({"kiln_overlap_bytes": 0}), step({})], np.zeros((ROUNDS, 2))
    for round_number, n in np.ndindex(times.shape):  # Both processes must make the same calls.
        start = time.perf_counter()
        jax.block_until_ready(calls[n]())
        times[round_number, n] = time.perf_counter() - start
    plain, overlapped = np.median(times, 0) * 1e3
    if process == 0:
        print(f"| {label} | {plain:.1f} | {overlapped:.1f} | {plain / overlapped:.2f}x |")


def _launch(megabits: int) -> None:
    script = """ip link set lo up
        tc qdisc add dev lo root tbf rate "$1"mbit burst 128k latency 1s
        "$0" -m benchmarks.overlap --process 1 &
        "$0" -m benchmarks.overlap --process 0 --label "$1 Mbit/s"
        wait"""
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {
        "JAX_PLATFORMS": "kiln",
        "KILN_NUM_THREADS": "1",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "MPIR_CVAR_NOLOCAL": "1",
    }
    environment["KILN_NETWORK_SPEED"] = str(megabits * 1e6 / 8 / 2)  # Both directions share it.
    command = ["unshare", "--map-root-user", "--net", "sh", "-ec", script, sys.executable]
    subprocess.run([*command, str(megabits)], env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--process", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--label", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.process is not None:
        _work(options.process, options.label)
        return
    print("| Link | In order (ms) | Overlapped (ms) | Gain |", flush=True)
    print("| --- | ---: | ---: | ---: |", flush=True)
    for megabits in MEGABITS:
        _launch(megabits)


if __name__ == "__main__":
    main()
