"""Runs code in a process of its own, against the emulated driver."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

EMULATE = Path(__file__).parent / "emulate"


def cuda_headers():
    """NVIDIA's own, which come with Triton."""
    return Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"


def run_emulated(*arguments, **variables):
    environment = os.environ | {"JAX_PLATFORMS": "kiln_cuda"} | variables
    command = [EMULATE, sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )


def emulated_output(*arguments, **variables):
    done = run_emulated(*arguments, **variables)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout.strip()
