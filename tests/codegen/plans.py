"""For tests of how a JAX function is planned on a CPU."""

import jax
import numpy as np

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.loops.ir import Compute, walk
from tests.helpers import module_of, optimized


def shaped(dtype, *dims):
    return jax.ShapeDtypeStruct(dims, np.dtype(dtype))


def plans_of(module, cpu):
    """Optimises the module in place, and gives the plans of its kernels."""
    kernels = optimized(module, cpu_target(cpu))
    fusions = [x for x in module.host_instructions() if x.opcode == "fusion"]
    return [plan for x in fusions for plan in kernels.plans(kernels.number(x))]


def planned(function, *args, cpu="avx2"):
    """The optimised module, and the loop programs of its kernels."""
    module = module_of(function, *args)
    return module, [plan.program for plan in plans_of(module, cpu)]


def computes(function, *args, cpu="avx2"):
    """Every nest of its kernels, with its tiling."""
    _, programs = planned(function, *args, cpu=cpu)
    return [x for program in programs for x in walk(program.body) if isinstance(x, Compute)]
