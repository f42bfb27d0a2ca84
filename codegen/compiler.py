"""From a module to an executable."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

from jax_kiln import protos
from jax_kiln.codegen.backend import backend_for
from jax_kiln.codegen.binary import ABI_VERSION, Binary
from jax_kiln.codegen.cost.counts import count_module
from jax_kiln.codegen.cost.timer import Timer, is_bounded
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.families.planning import Way
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.gpu.target import GpuTarget
from jax_kiln.codegen.host.program import HostProgram, launched_fusions
from jax_kiln.codegen.passes.memory.assign_layouts import signature
from jax_kiln.codegen.pipeline import optimize
from jax_kiln.hlo.formats.op_sharding import write_sharding
from jax_kiln.hlo.formats.proto_shapes import mark_dynamic, write_shape
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.protos import Message
from jax_kiln.support.errors import ResourceExhausted
from jax_kiln.support.options import Options
from jax_kiln.support.store import Store

_LARGEST_ARRAY = 1 << 60  # Bytes. Offsets within it must fit in 64 bits with room to spare.

AnyTarget = CpuTarget | GpuTarget
Tuner = Callable[[Sequence[Instruction], AnyTarget], Sequence[Way]]
"""Chooses how each fusion is scheduled."""


@dataclasses.dataclass
class Compilation:
    binary: Binary
    module: Module
    kernels: KernelTable
    program: HostProgram
    timer: Timer


def build(
    module: Module,
    target: AnyTarget,
    options: Options,
    profile: Mapping[str, float] | None = None,
    tuner: Tuner | None = None,
    store: Store | None = None,
) -> Compilation:
    """It needs no device, and leaves `module` optimised. `profile` has times by `timing_key`."""
    check_sizes(module)
    dump = Dump(options, module.name)
    # A dump shows the code of every kernel, under names that only this program has.
    kernels = KernelTable(target, options.verify, None if dump else store)
    optimize(module, kernels, Timer(target, profile), dump, options)
    return generate(module, kernels, target, dump, profile, tuner)


def generate(
    module: Module,
    kernels: KernelTable,
    target: AnyTarget,
    dump: Dump,
    profile: Mapping[str, float] | None = None,
    tuner: Tuner | None = None,
) -> Compilation:
    """The code for a module that has been through the passes."""
    if tuner:
        distinct = {kernels.digest(x): x for x in launched_fusions(module)}
        kernels.tuned = dict(zip(distinct, tuner([*distinct.values()], target), strict=True))
    executable = without_code(module)
    launched = launched_fusions(module) if dump.wants("code") else []
    for number in dict.fromkeys(map(kernels.number, launched)):
        dump.code(f"k{number}_{kernels.name(number)}.loops", kernels.text(number))
    program = backend_for(target).generate(executable, module, kernels, target, dump)
    _describe_memory(executable, program)
    names = "flops", "transcendentals", "bytes accessed"
    executable.costs.update(zip(names, count_module(module), strict=True))
    footprint = executable.arena_bytes + sum(x.nbytes for side in signature(module) for x in side)
    timer = Timer(target, profile, kernels.work, footprint, identify=kernels.digest)
    executable.estimated_seconds = timer.total(module.entry) if is_bounded(module) else math.inf
    binary = Binary(executable, [each.bytes for each in program.large_constants])
    return Compilation(binary, module, kernels, program, timer)


def check_sizes(module: Module) -> None:
    for x in module.instructions():
        if x.shape.size * 16 > _LARGEST_ARRAY:
            message = f"Out of memory: no machine can hold {x.shape}, made by {x.source}."
            raise ResourceExhausted(message)


def without_code(module: Module) -> Message:
    """An executable that has only the module's name and signature."""
    executable = protos.Executable(name=module.name, abi_version=ABI_VERSION)
    parameters, results = signature(module)
    executable.replicas, executable.partitions = module.replicas, module.partitions
    for number, shape in enumerate(parameters):
        memory_kind = module.parameter_memories.get(number, "device")
        write_shape(shape, executable.parameters.add(memory_kind=memory_kind).shape)
    for number, shape in enumerate(results):
        memory_kind = module.result_memories.get(number, "device")
        result = executable.results.add(memory_kind=memory_kind, donor=module.aliases.get(number))
        write_shape(shape, result.shape)
    for number, dims in module.dynamic_parameters.items():
        mark_dynamic(executable.parameters[number].shape, dims)
    for number, dims in module.dynamic_results.items():
        mark_dynamic(executable.results[number].shape, dims)
    for number, sharding in module.parameter_shardings.items():
        write_sharding(sharding, executable.parameters[number].sharding)
    for number, sharding in module.result_shardings.items():
        write_sharding(sharding, executable.results[number].sharding)
    return executable


def _describe_memory(executable: Message, program: HostProgram) -> None:
    executable.constants = bytes(program.constants)
    executable.arena_bytes, executable.host_arena_bytes = program.arenas
    executable.exchanges.extend(program.exchanges)
    for space, number, offset in program.bindings:
        executable.bindings.add(space=space, number=number, offset=offset)
    for call in program.custom_calls:
        proto = executable.custom_calls.add(
            target=call["target"], attributes=call["config"], origin=str(call.source)
        )
        for operand in call.operands:
            write_shape(operand.shape, proto.operands.add())
        for result in call.shape.leaves():
            write_shape(result, proto.results.add())
