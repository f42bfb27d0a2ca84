"""The processors that kiln generates code for."""

import functools
import math

import llvmlite.binding as llvm

from jax_kiln.codegen.cpu.cores import core_of
from jax_kiln.codegen.llvm.machine_code import Processor, host_features
from jax_kiln.codegen.loops.ir import BF16_PAIRS, PAIRS, QUADS, SIGNED_QUADS
from jax_kiln.codegen.target import CYCLES_PER_SECOND, Link, VectorTarget
from jax_kiln.hlo.dtypes import F16, DType
from jax_kiln.hlo.ops.contraction import MatrixSizes
from jax_kiln.support import machine
from jax_kiln.support.integers import ceil_div, power_of_two_below
from jax_kiln.support.records import record

_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "popcnt", "sse4.2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_MOST_BLOCKS = 18
_LARGEST_FAST_CACHE = 32 << 20  # A larger one is spread over a mesh that other machines use too.
_NAMED = {
    "avx2": ("x86_64-unknown-linux-gnu", "x86-64-v3", _AVX2),
    "avx512": ("x86_64-unknown-linux-gnu", "x86-64-v4", _AVX512),
    "aarch64": ("aarch64-unknown-linux-gnu", "generic", ("neon", "fp-armv8")),
}
_BLOCK_SIDE = 128  # A task with a smaller block of a product spends much of its time packing.
_ENOUGH_BLOCKS = 64
_SHALLOWEST_PART = 512  # Storing and adding a part's sums costs as much as some 30 more terms.
_FEWEST_PART_STEPS = 1 << 19


@record
class CpuTarget(VectorTarget):
    triple: str
    processor: str
    features: tuple[str, ...]
    lacks: tuple[str, ...]

    @property
    def for_llvm(self) -> Processor:
        return Processor(self.triple, self.processor, self.features, self.lacks)

    @property
    def is_zen(self) -> bool:
        return self.processor.startswith("znver")

    def packings(self) -> list[str]:
        needed = {
            4: {SIGNED_QUADS: "dotprod", BF16_PAIRS: "bf16"},
            8: {QUADS: "avxvnni", PAIRS: "avx2"},
            16: {QUADS: "avx512vnni", PAIRS: "avx512bw"},
        }.get(self.lanes, {})
        if self.is_zen:  # On Intel's, it may lose to widening first.
            needed[BF16_PAIRS] = "avx512bf16"
        return [packing for packing, feature in needed.items() if feature in self.features]

    def product_extension(self, packing: str) -> str:
        if "neon" not in self.features or self.lanes != 4:
            return ""
        return "i8mm" if packing == SIGNED_QUADS and "i8mm" in self.features else "neon"

    def tile_rows(self, vectors: int, packing: str) -> int:
        match self.product_extension(packing):
            case "neon":  # Each row of `a` has a register.
                return (self.registers - vectors) // (vectors + 1)
            case "i8mm":  # An even number. LLVM spills with more, since it interleaves `b` early.
                return _MOST_BLOCKS // vectors // 2 * 2
        return (self.registers - vectors - 1) // vectors

    def suits_tiles(self, sizes: MatrixSizes, dtype: DType) -> bool:
        small, large = sorted((sizes.m, sizes.n))
        return small >= 2 and large >= 8 and sizes.k > 4 and small * large * sizes.k >= 1024

    def reduction_chunk(self, length: int, outputs: int, is_contiguous: bool) -> int:
        if is_contiguous:  # Each of a few dozen lanes then adds at most 256 numbers in turn.
            return 8192
        return length if length <= 256 else 128

    def contraction_chunk(self, sizes: MatrixSizes, is_tiled: bool, is_contiguous: bool) -> int:
        if is_tiled:  # It sums in blocks anyway; only too few tiles for the threads is a problem.
            blocks = sizes.batch * ceil_div(sizes.m, _BLOCK_SIDE) * ceil_div(sizes.n, _BLOCK_SIDE)
            deep_enough = max(_SHALLOWEST_PART, _FEWEST_PART_STEPS // (sizes.m * sizes.n))
            parts = min(_ENOUGH_BLOCKS // blocks, sizes.k // deep_enough)
            is_deep = parts >= 4 and sizes.k >= 8 * max(sizes.m, sizes.n)
            chunk = ceil_div(sizes.k, power_of_two_below(parts)) if is_deep else sizes.k
            return min(chunk, 16384) if blocks == 1 else chunk
        if is_contiguous:
            return 8192
        narrow, row = sorted((sizes.m, sizes.n))
        if narrow != 1 or row * sizes.k < 1 << 19:
            return 1024
        # Down the columns of a large matrix, Zen 3's prefetcher keeps up with only so many rows.
        # Short rows are one stream to it, and a few rows are not worth a second stage.
        return 16 if self.is_zen and self.lanes < 16 and row >= 256 and sizes.k > 64 else 64

    def scan_chunk(self, length: int, rows: int, is_contiguous: bool) -> int:
        return length if length <= 16384 else 4096


@functools.cache
def cpu_target(name: str = "native") -> CpuTarget:
    triple, processor, features = _NAMED.get(name) or (
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        host_features(),
    )
    is_arm = triple.startswith("aarch64")
    # Neoverse V cores have four vector pipes, and N cores have two, as x86-64's do.
    pipes = 4 if processor.startswith(("neoverse-v", "apple")) else 2
    if is_arm:  # A core's name would bring SVE, which a hypervisor may have hidden.
        processor = "generic"
    has_avx512 = set(_AVX512) <= set(features)
    lanes = 16 if has_avx512 else 8 if "avx2" in features else 4
    l1_bytes, l2_bytes, l3_bytes = (
        machine.NEOVERSE_CACHE_BYTES[n] if name == "aarch64" else machine.cache_bytes(n)
        for n in (1, 2, 3)
    )
    return CpuTarget(
        name=name,
        has_fast_threads=True,
        packs_factors=True,
        shares_memory=True,
        shortest_row=8,
        most_kernel_operands=1 << 30,
        cached_bytes=l2_bytes,
        threads_per_core=machine.threads_per_core(),
        deepest_product=1 << 22,
        joins_programs=False,
        lanes=lanes,
        native_floats=(F16,) if is_arm or "f16c" in features else (),
        has_scale=has_avx512,
        operations_per_second=pipes * lanes * CYCLES_PER_SECOND,
        matrix_flops_per_second=2 * pipes * lanes * CYCLES_PER_SECOND,
        bandwidths=((l1_bytes, 100e9), (l2_bytes, 50e9), (math.inf, 20e9)),
        launch_seconds=30e-9,
        link=Link(10e-6, 8e9),
        host_bandwidth=10e9,
        triple=triple,
        processor=processor,
        features=features,
        lacks=() if name in _NAMED else host_features(present=False),
        registers=32 if is_arm or has_avx512 else 16,
        l1_bytes=l1_bytes,
        shared_cache_bytes=min(l3_bytes, _LARGEST_FAST_CACHE),
        has_mask_registers=has_avx512,
        has_two_register_permutes=has_avx512,
        core=core_of(processor, lanes),
    )
