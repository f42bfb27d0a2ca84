"""Runs Triton on one kernel. It needs no GPU or driver, and is called in worker processes."""

import linecache
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_kiln.support.errors import ResourceExhausted, bug

_FILE = "<kiln>"
# Triton's defaults contract multiplies with adds, and make libdevice flush subnormals.
_IEEE_754 = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


class TensorMap(NamedTuple):
    """A matrix that the tensor memory accelerator loads windows of. Pairs have the rows first."""

    buffer: int
    element_type: str
    element_bytes: int
    dims: tuple[int, int]
    pitch: int
    window: tuple[int, int]


class TritonKernel(NamedTuple):
    name: str
    source: str
    pointer_types: tuple[str, ...]
    warps: int
    stages: int
    tensor_maps: tuple[TensorMap, ...] = ()
    """Its first parameters."""
    static_bytes: int = 0
    """Of shared memory, beside what Triton takes."""
    sizes: tuple[int, ...] = ()
    """The arguments after its tensor maps."""

    def template(self) -> "TritonKernel":
        """Without the numbers that only a launch needs. Kernels with one template share a cubin."""
        maps = tuple(each._replace(dims=(0, 0), pitch=0) for each in self.tensor_maps)
        return self._replace(tensor_maps=maps, sizes=(0,) * len(self.sizes))


class Cubin(NamedTuple):
    code: bytes
    ptx: str
    threads: int
    shared_bytes: int
    boxes: Sequence[tuple[int, Sequence[int]]]
    """For each tensor map, the swizzle and the size of the pieces that Triton copies."""


def _function(kernel: TritonKernel) -> Any:
    """Triton reads its source back, and puts the file's name into the cubin: so that is fixed."""
    lines, names = kernel.source.splitlines(keepends=True), {"__name__": "kernel"}
    linecache.cache[_FILE] = len(kernel.source), None, lines, _FILE
    exec(compile(kernel.source, _FILE, "exec"), names)
    return names[kernel.name]


def _cubin(kernel: TritonKernel, compiled: Any) -> Cubin:
    needs = compiled.metadata
    if needs.global_scratch_size or needs.profile_scratch_size:
        raise bug(f"the kernel {kernel.name} wants Triton's scratch memory, which no launch passes")
    boxes = [(x["swizzle"], list(x["block_size"])) for x in needs.tensordesc_meta or ()]
    return Cubin(
        compiled.asm["cubin"], compiled.asm["ptx"], 32 * needs.num_warps, needs.shared, boxes
    )


def _dialect(capability: int) -> dict[str, int]:
    """PTX that both of Triton's assemblers read, so that a dump can be given to either."""
    import triton

    newest = triton.backends.nvidia.compiler.ptx_get_version(triton.knobs.nvidia.ptxas.version)
    return {"ptx_version": newest} if capability < 100 else {}


def compile_kernel(kernel: TritonKernel, capability: int, shared_bytes: int) -> Cubin:
    import triton

    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder  # kiln has a cache of its own, for just what it needs.
        maps = [f"tensordesc<{x.element_type}{list(x.window)}>" for x in kernel.tensor_maps]
        signature = {f"m{n}": name for n, name in enumerate(maps)}
        signature |= {f"s{n}": "i32" for n in range(len(kernel.sizes))}
        pointers = range(len(signature), len(signature) + len(kernel.pointer_types))
        signature |= {f"p{n}": name for n, name in enumerate(kernel.pointer_types)}
        aligned = {(n,): [["tt.divisibility", 16]] for n in pointers}
        source = triton.compiler.ASTSource(_function(kernel), signature, attrs=aligned)
        target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        for stages in range(kernel.stages, 0, -1):  # Triton does not check shared memory itself.
            options = {"num_warps": kernel.warps, "num_stages": stages} | _IEEE_754
            options |= _dialect(capability)
            compiled = triton.compile(source, target, options)
            if compiled.metadata.shared + kernel.static_bytes <= shared_bytes:
                return _cubin(kernel, compiled)
    raise ResourceExhausted(
        f"The kernel {kernel.name} needs more shared memory than sm_{capability} has."
    )


def try_to_compile(kernel: TritonKernel, capability: int, shared_bytes: int) -> Cubin | None:
    try:
        return compile_kernel(kernel, capability, shared_bytes)
    except Exception:  # Triton's passes raise errors of any kind.
        return None
