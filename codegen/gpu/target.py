"""The GPUs that kiln generates code for."""

import math

from jax_kiln.codegen.target import Link, TileTarget
from jax_kiln.hlo.dtypes import BF16, F8E4M3FN, F8E5M2, F16, F32, S8, S32, DType
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.contraction import Contraction, MatrixSizes
from jax_kiln.support.errors import Unimplemented
from jax_kiln.support.integers import power_of_two_above
from jax_kiln.support.records import record

# From NVIDIA's specifications of the A100, H100 and B200: multiprocessors, shared memory for one
# block, second-level cache, memory bytes a second, and dense TF32 flops a second.
_SPECIFICATIONS = {
    80: (108, 163 << 10, 40 << 20, 2.0e12, 156e12),
    90: (132, 227 << 10, 50 << 20, 3.35e12, 495e12),
    100: (148, 227 << 10, 126 << 20, 8.0e12, 1100e12),
}
_LEAST_SHARED_BYTES = 99 << 10  # What every other GPU since Ampere has.


@record
class GpuTarget(TileTarget):
    capability: int

    def suits_tiles(self, sizes: MatrixSizes, dtype: DType) -> bool:
        small, large = sorted((sizes.m, sizes.n))
        # A plain reduction would read a long side once for each element of the short one.
        has_rows = small >= 8 or (
            small > 1 and large >= 64 and sizes.k >= 64 and dtype.itemsize < 4
        )
        return (dtype.part.is_float or dtype is S8) and has_rows and large >= 16 and sizes.k >= 8

    def is_tiled(self, instruction: Instruction) -> bool:
        op = OPS[instruction.opcode]
        if not isinstance(op, Contraction):
            return False
        dtype, (left, right) = instruction.dtype, (x.dtype for x in instruction.operands)
        if dtype.is_integer:
            is_wide = left is right is S8 and dtype is S32 and op.sizes(instruction).k >= 32
            return is_wide and self.suits_tiles(op.sizes(instruction), S8)
        is_narrow = left is right and left in self.factor_types and dtype.wide is F32
        return self.suits_tiles(op.sizes(instruction), left if is_narrow else dtype)

    def reduction_chunk(self, length: int, outputs: int, is_contiguous: bool) -> int:
        """A second launch pays once a few blocks would have a long way to go."""
        blocks = outputs if is_contiguous else outputs / 32
        if blocks >= 2 * self.multiprocessors:
            return 1 << 16
        if is_contiguous:
            return length if length <= 16384 else 8192
        # Many short chunks, since a kernel that works on whole rows may take each as one task.
        return length if length <= 1024 else min(max(power_of_two_above(length) // 1024, 32), 256)

    def contraction_chunk(self, sizes: MatrixSizes, is_tiled: bool, is_contiguous: bool) -> int:
        return self.reduction_chunk(sizes.k, sizes.batch * sizes.m * sizes.n, is_contiguous)

    def scan_chunk(self, length: int, rows: int, is_contiguous: bool) -> int:
        if is_contiguous:
            return length if length <= 8192 or rows >= self.multiprocessors else 2048
        return length if length <= 512 or rows >= 32 * self.multiprocessors else 128


def gpu_target(architecture: str) -> GpuTarget:
    number = architecture.removeprefix("sm_")
    if not number.isdecimal() or int(number) < 80:
        raise Unimplemented(f"kiln compiles for sm_80 and newer GPUs, not {architecture}.")
    capability = int(number)
    nearest = max(known for known in _SPECIFICATIONS if known <= capability)
    multiprocessors, shared_bytes, cache_bytes, bandwidth, flops = _SPECIFICATIONS[nearest]
    return GpuTarget(
        name=f"sm_{capability}",
        has_fast_threads=False,
        packs_factors=False,
        shares_memory=False,
        shortest_row=0,
        most_kernel_operands=32,
        cached_bytes=0,
        deepest_product=1 << 17,
        joins_programs=True,
        lanes=32,
        native_floats=(F16, BF16),
        inline_functions=("exp", "log", "log1p", "rsqrt", "tanh", "erf", "lgamma", "pow"),
        operations_per_second=multiprocessors * 128 * 1.5e9,
        matrix_flops_per_second=flops,
        bandwidths=((cache_bytes, 2 * bandwidth), (math.inf, bandwidth)),
        launch_seconds=2e-6,
        link=Link(30e-6, 300e9),  # NVLink on an A100, and PCIe 4.
        host_bandwidth=32e9,
        capability=capability,
        multiprocessors=multiprocessors,
        shared_bytes=shared_bytes if capability == nearest else _LEAST_SHARED_BYTES,
        factor_types=(F16, BF16, S8, *([F8E4M3FN, F8E5M2] if capability >= 89 else [])),
        has_tensor_maps=capability == 90,
    )
