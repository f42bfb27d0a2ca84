"""Kernels that can be launched before it is known whether they should run."""

import re

from jax_kiln.codegen.gpu.triton_compiler import TritonKernel
from jax_kiln.support.errors import bug


def guarded(kernel: TritonKernel) -> TritonKernel:
    """Adds a last parameter, which points at a byte. If that is zero, the kernel does nothing."""
    guard, comma = (
        f"p{len(kernel.pointer_types)}",
        ", " * bool(kernel.pointer_types or kernel.sizes),
    )
    source, count = re.subn(
        rf"^(def {kernel.name}\(.*)\):$",
        rf"\1{comma}{guard}):\n    if tl.load({guard}) == 0:\n        return",
        kernel.source,
        flags=re.MULTILINE,
    )
    if count != 1:
        raise bug(f"the source of {kernel.name} has no place for a guard")
    return kernel._replace(source=source, pointer_types=(*kernel.pointer_types, "*u8"))
