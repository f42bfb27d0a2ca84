"""Cubins for Triton kernels: from the store, or else compiled in parallel."""

import importlib.util
from collections.abc import Callable, Container, Sequence

from jax_kiln import protos
from jax_kiln.codegen.gpu.target import GpuTarget
from jax_kiln.codegen.gpu.triton_compiler import Cubin, TritonKernel, compile_kernel, try_to_compile
from jax_kiln.support import version, workers
from jax_kiln.support.errors import FailedPrecondition
from jax_kiln.support.store import Store, key_of


def _read(entry: bytes) -> Cubin:
    x = protos.StoredCubin.FromString(entry)
    boxes = [(box.swizzle, list(box.sizes)) for box in x.boxes]
    return Cubin(x.code, x.ptx, x.threads, x.shared_bytes, boxes)


def _entry(cubin: Cubin) -> bytes:
    boxes = [{"swizzle": swizzle, "sizes": sizes} for swizzle, sizes in cubin.boxes]
    return bytes(protos.StoredCubin(**cubin._asdict() | {"boxes": boxes}).SerializeToString())


def _cubins(
    kernels: Sequence[TritonKernel],
    target: GpuTarget,
    store: Store,
    compiler: Callable[..., Cubin | None],
) -> dict[TritonKernel, Cubin]:
    if not importlib.util.find_spec("triton"):
        raise FailedPrecondition("kiln_cuda needs Triton, which comes with kiln's extra [cuda].")
    machine, tools = (target.capability, target.shared_bytes), version.gpu_tools()
    keys = {x: key_of("cubin", tools, machine, x) for x in map(TritonKernel.template, kernels)}
    found = {each: store.find(key, is_of_source=True) for each, key in keys.items()}
    cubins = {each: _read(entry) for each, entry in found.items() if entry}
    missing = [each for each in keys if each not in cubins]
    compiled = workers.call_all(compiler, [(each, *machine) for each in missing])
    for kernel, cubin in zip(missing, compiled, strict=True):
        if cubin:
            cubins[kernel] = cubin
            store.keep(keys[kernel], _entry(cubin), f"cubin of {kernel.name}")
    return {each: cubin for each in kernels if (cubin := cubins.get(each.template()))}


def those_that_compile(
    kernels: Sequence[TritonKernel], target: GpuTarget, store: Store
) -> Container[TritonKernel]:
    """Their cubins are then in the store."""
    return _cubins(kernels, target, store, try_to_compile)


def compile_kernels(
    kernels: Sequence[TritonKernel], target: GpuTarget, store: Store
) -> list[Cubin]:
    cubins = _cubins(kernels, target, store, compile_kernel)
    return [cubins[kernel] for kernel in kernels]
