"""Fills in an executable's cubins, and the host code that launches them."""

from collections.abc import Sequence

from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.gpu.cubins import compile_kernels
from jax_kiln.codegen.gpu.guards import guarded
from jax_kiln.codegen.gpu.statements import translate
from jax_kiln.codegen.gpu.target import GpuTarget
from jax_kiln.codegen.gpu.triton_compiler import Cubin, TritonKernel
from jax_kiln.codegen.host.dependencies import dependencies, known_touches
from jax_kiln.codegen.host.entry_point import call_runtime, emit_host_program
from jax_kiln.codegen.host.program import HostProgram, build_host_program
from jax_kiln.codegen.host.steps import Launch
from jax_kiln.codegen.llvm import objects as llvm
from jax_kiln.codegen.llvm.machine_code import BASELINE
from jax_kiln.codegen.llvm.sources import Sources
from jax_kiln.codegen.llvm.writer import Function
from jax_kiln.codegen.loops.counting import block_count
from jax_kiln.codegen.loops.ir import LoopProgram
from jax_kiln.hlo.ir import Module
from jax_kiln.protos import Message
from jax_kiln.support.errors import ResourceExhausted
from jax_kiln.support.teams import Team

_MOST_BLOCKS = 2**31 - 1


class _Gpu:
    """Each straight run of launches is one call, which lets the runtime replay it as a graph."""

    def __init__(
        self,
        executable: Message,
        kernels: KernelTable,
        program: HostProgram,
        guards: dict[int, int],
    ) -> None:
        self.launches, self.kernels = executable.gpu_launches, kernels
        self.program, self.guards = program, guards

    def launch(self, f: Function, launches: Sequence[Launch]) -> None:
        start, touched = len(self.launches), []
        for kernel, first, touches in launches:
            programs = self.kernels.programs(kernel)
            blocks = sum(map(block_count, programs))
            if blocks > _MOST_BLOCKS:
                shape = self.kernels.fusions[kernel].shape
                raise ResourceExhausted(f"Out of memory: {shape} is too large for a GPU.")
            if blocks:
                count, is_guarded = len(programs[0].buffers), first in self.program.guarded
                self.launches.add(
                    kernel=self.guards[kernel] if is_guarded else kernel,
                    blocks=blocks,
                    first_binding=first,
                    binding_count=count + is_guarded,
                    is_guarded=is_guarded,
                    has_edges=True,
                )
                touched.append(known_touches(touches, self.program.bindings[first : first + count]))
        for launch, earlier in zip(self.launches[start:], dependencies(touched), strict=True):
            launch.after.extend(earlier)
        call_runtime(f, "launch", f"i64 {start}", f"i64 {len(self.launches) - start}")

    def readable(self, f: Function, pointer: str, nbytes: int) -> str:
        slot = f.stack_slot(nbytes)
        call_runtime(f, "read_back", f"ptr {slot}", f"ptr {pointer}", f"i64 {nbytes}")
        return slot


def _add_guards(sources: list[TritonKernel], program: HostProgram) -> dict[int, int]:
    """Returns the guarded kernels' numbers. One that is also launched bare gets a second form."""
    numbers = {}
    for kernel in sorted(set(program.guarded.values())):
        if kernel in program.unguarded:
            numbers[kernel] = len(sources)
            sources.append(guarded(sources[kernel]))
        else:
            numbers[kernel], sources[kernel] = kernel, guarded(sources[kernel])
    return numbers


def _add_kernel(executable: Message, source: TritonKernel, cubin: Cubin) -> None:
    kernel = executable.gpu_kernels.add(
        name=source.name, cubin=cubin.code, threads=cubin.threads, shared_bytes=cubin.shared_bytes
    )
    kernel.sizes.extend(source.sizes)
    for x, (swizzle, box) in zip(source.tensor_maps, cubin.boxes, strict=True):
        kernel.tensor_maps.add(
            binding=x.buffer,
            element_bytes=x.element_bytes,
            swizzle=swizzle,
            dims=x.dims[::-1],
            row_bytes=x.pitch * x.element_bytes,
            box=box[::-1],
        )


def generate(
    executable: Message, module: Module, kernels: KernelTable, target: GpuTarget, dump: Dump
) -> HostProgram:
    program = build_host_program(module, kernels, speculates=True)
    sources = [translate(kernels.name(n), kernels.programs(n)) for n in range(len(kernels.fusions))]
    guards = _add_guards(sources, program)
    for number, source in enumerate(sources):
        dump.code(f"k{number}_{source.name}.py", source.source)
    cubins = compile_kernels(sources, target, kernels.store)
    for number, (source, cubin) in enumerate(zip(sources, cubins, strict=True)):
        dump.code(f"k{number}_{source.name}.ptx", cubin.ptx)
        _add_kernel(executable, source, cubin)
    executable.gpu_architecture = f"sm_{target.capability}"
    host = Sources(target.digest, kernels.store)
    emit_host_program(host.unit, program.steps, _Gpu(executable, kernels, program, guards))
    llvm.dump_unit(host.unit, BASELINE, dump)
    with Team(llvm.STAGE) as team:
        objects = llvm.Objects(BASELINE, kernels.store, team)
        order = objects.order(host.cut(), is_optimised=False)
        team.finish(llvm.STAGE)
    llvm.put_into(executable, [objects.collect(order)], BASELINE)
    return program


def listing(name: str, programs: Sequence[LoopProgram], target: GpuTarget) -> str:
    return translate(name, programs).source
