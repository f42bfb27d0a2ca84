"""A kernel that a worker writes is the one that its program's own process would."""

import pytest

from jax_kiln.codegen.cpu.kernel_jobs import KernelJob
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.host.program import launched_fusions
from jax_kiln.codegen.llvm.sources import Sources
from jax_kiln.support import workers
from jax_kiln.support.store import Store
from tests.fuzzing.generator import random_program
from tests.helpers import optimized


@pytest.mark.parametrize("name", ["avx2", "avx512"])
@pytest.mark.parametrize("seed", range(10))
def test_a_worker_writes_the_same_kernel(seed, name):
    target, module = cpu_target(name), random_program(seed, 25).module
    kernels, sources = optimized(module, target), Sources(target.digest, Store())
    numbers = dict.fromkeys(map(kernels.number, launched_fusions(module)))
    jobs = [KernelJob(kernels, sources, target, number, 100) for number in numbers]
    assert workers.call_all(KernelJob.__call__, [[job] for job in jobs]) == [job() for job in jobs]
