"""A sample of the other tests, run on `kiln_cuda` through the stand-in driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EMULATE = Path(__file__).parent / "emulate"
SAMPLES = {
    "random programs": ["tests/fuzzing/test_random_programs.py", "-k", "agrees_with_the_reference"],
    "expansions": ["tests/codegen/passes/expand/test_expand_ops.py", "-k", "compiles"],
    "kernels": ["tests/codegen/test_kernels.py", "-k",
                "193-257 or narrow or (softmax and shape0) or wild or attention"],
    "attention": ["tests/codegen/families/shared/test_attention.py", "-k",
                  "(gradients and throughout) or hidden or infinity"],
    "loops": ["tests/codegen/families/shared/test_recurrence.py",
              "tests/codegen/passes/memory/test_alternate_buffers.py",
              "-k", "bits or inside or either"],
    "runtime": ["tests/runtime/test_execution.py", "tests/jax_plugin/test_gates.py", "-k",
                "reuses or strides or layouts or memories or impossible or lapack or callbacks"],
    "several devices": ["tests/jax_plugin/test_sharding.py", "-k",
                        "stencil or offloaded or topology or failure or (one and int8)"],
    "pallas": ["tests/pallas/test_kernels.py", "tests/pallas/test_refs.py", "-k",
               "accumulates or scratch_carries or nest_around or reshape or wild or keeps"],
    "workloads": ["tests/gpu/test_workloads.py", "-k", "reduced"],
    "plans": ["tests/gpu/test_large_workloads.py", "-k", "reduced"],
    "algorithms": ["tests/gpu/test_algorithms.py",
                   "tests/codegen/passes/fuse/test_join_launches.py",
                   "-k", "int16 or overwrites or subnormals"],
    "shared memory": ["tests/gpu/test_shared_memory.py", "tests/gpu/test_odd_rows.py",
                      "tests/codegen/families/gpu/test_elimination.py", "-k", "not qr"],
    "products": ["tests/gpu/test_products.py"],
    "autotuning": ["tests/runtime/test_autotuning.py"],
    "strides": ["tests/gpu/test_strided_accesses.py"],
    "sizes": ["tests/gpu/test_sizes.py", "-k", "right"],
    "ragged all-to-all": ["tests/jax_plugin/test_ragged_all_to_all.py", "-k",
                          "(wild and uint64) or (gradients and pairs) or bfloat16 or stands_in"],
    "several processes": ["tests/runtime/test_processes.py"],
}  # fmt: skip


@pytest.mark.parametrize("sample", SAMPLES)
def test_on_an_emulated_gpu(sample):
    command = [
        EMULATE,
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        *SAMPLES[sample],
    ]
    environment = os.environ | {"KILN_TEST_PLATFORM": "kiln_cuda"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
