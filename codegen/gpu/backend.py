"""Fills in an executable's cubins, and the host code that launches them."""

from collections.abc import Sequence

from jax_kiln.codegen.cpu import host
from jax_kiln.codegen.cpu.llvm import Function
from jax_kiln.codegen.cpu.objects import compiled_into
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.gpu.cubins import compile_kernels
from jax_kiln.codegen.gpu.kernels import emit_kernel
from jax_kiln.codegen.gpu.target import GpuTarget
from jax_kiln.codegen.host_program import HostProgram, Launch
from jax_kiln.codegen.kernel.table import KernelTable
from jax_kiln.protos import Message
from jax_kiln.support.errors import ResourceExhausted

_MOST_BLOCKS = 2**31 - 1


class _Gpu:
    """Each straight run of launches is one call, which lets the runtime replay it as a graph."""

    def __init__(self, executable: Message, kernels: KernelTable, blocks: Sequence[int]) -> None:
        self.launches, self.kernels, self.blocks = executable.gpu_launches, kernels, blocks

    def launch(self, f: Function, launches: Sequence[Launch]) -> None:
        start = len(self.launches)
        for kernel, first in launches:
            if self.blocks[kernel] > _MOST_BLOCKS:
                raise ResourceExhausted(
                    f"Out of memory: {self.kernels.fusions[kernel].shape} is too large for a GPU."
                )
            if self.blocks[kernel]:
                bindings = {
                    "first_binding": first,
                    "binding_count": len(self.kernels.kernels[kernel].buffers),
                }
                self.launches.add(kernel=kernel, blocks=self.blocks[kernel], **bindings)
        host.call_runtime(f, "launch", f"i64 {start}", f"i64 {len(self.launches) - start}")

    def readable(self, f: Function, pointer: str, nbytes: int) -> str:
        slot = f.stack_slot(nbytes)
        host.call_runtime(f, "read_back", f"ptr {slot}", f"ptr {pointer}", f"i64 {nbytes}")
        return slot


def generate(
    executable: Message, program: HostProgram, kernels: KernelTable, target: GpuTarget, dump: Dump
) -> None:
    emitted = [
        emit_kernel(kernels.name(n), kernel, kernels.target_of(n, target))
        for n, kernel in enumerate(kernels.kernels)
    ]
    sources = [source for source, _ in emitted]
    for number, source in enumerate(sources):
        dump.code(f"k{number}_{source.name}.py", source.source)
    cubins = compile_kernels(sources, target)
    for number, (source, cubin) in enumerate(zip(sources, cubins, strict=True)):
        dump.code(f"k{number}_{source.name}.ptx", cubin.ptx)
        executable.gpu_kernels.add(
            name=source.name,
            cubin=cubin.code,
            threads=cubin.threads,
            shared_bytes=cubin.shared_bytes,
        )
    executable.gpu_architecture = f"sm_{target.capability}"
    device = _Gpu(executable, kernels, [blocks for _, blocks in emitted])
    with compiled_into(executable, cpu_target("baseline"), dump) as objects:
        host.emit_host_program(objects.unit, program.steps, device)
