"""What the shared passes need to know about the machine that they compile for."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Collection
from typing import Any, NamedTuple

from jax_kiln.codegen.measurements import UNMEASURED, Measurements
from jax_kiln.hlo.dtypes import F32, DType
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.contraction import Contraction, MatrixSizes
from jax_kiln.support.records import keyword_record


class Link(NamedTuple):
    round_trip: float
    """In seconds."""
    bytes_per_second: float


class Core(NamedTuple):
    """What one core of a CPU sustains. Times are in cycles for each instruction."""

    cycles_per_second: float
    vector_cycles: float
    scalar_cycles: float
    division_cycles: float
    load_cycles: float
    gather_cycles: float
    """For each lane."""
    multiply_add_cycles: float
    window: int
    """How many instructions can wait for their arguments while later ones go ahead."""
    bytes_per_cycle: tuple[float, float, float, float]
    """From each of three caches, and from memory."""


CYCLES_PER_SECOND = 3e9
"""Of the nominal CPU whose rates the passes use, so that alike processors get the same plans."""

FEWEST_FOR_MORE_KERNELS = 3
"""Of a CPU's threads. With fewer, no kernel is added just to share another's work better."""

_LAUNCH_CYCLES, _FORK_CYCLES = 20, 2700
_TEN_GIGABIT_ETHERNET = Link(100e-6, 1.25e9)


@keyword_record
class Target:
    name: str
    lanes: int
    """32-bit elements in a CPU's vector, or threads in a GPU's warp."""
    native_floats: tuple[DType, ...]
    """Narrow floats that the hardware converts to and from f32."""
    has_scale: bool = False
    """Whether one instruction multiplies a float by any power of two."""
    inline_functions: tuple[str, ...] = ()
    """Maths functions of f32 that the library does faster than kiln's own code."""
    operations_per_second: float
    matrix_flops_per_second: float
    bandwidths: tuple[tuple[float, float], ...]
    """For each level of the memory hierarchy: its size in bytes, and bytes a second."""
    launch_seconds: float
    link: Link
    """Between the devices of one host."""
    host_bandwidth: float
    """To and from host memory."""
    network: Link = _TEN_GIGABIT_ETHERNET
    devices_per_host: int = 1 << 20
    threads: int = 1
    threads_per_core: int = 1
    """With SMT, so many share each core's caches."""
    fork_seconds: float = 2e-6
    """For handing a kernel to one other thread, and waiting for it."""
    measured: Measurements = UNMEASURED
    has_fast_threads: bool
    """Whether one thread alone gets through a long loop, such as a sort, in good time."""
    packs_factors: bool
    """Whether a tiled product copies and widens its factors, and can compute them on the way."""
    shares_memory: bool
    """Whether a kernel can read another device's arrays."""
    shortest_row: int
    """Rows shorter than this waste lanes, so an array had better have another one innermost."""
    most_kernel_operands: int
    cached_bytes: int
    """The size up to which an array between two kernels costs next to nothing to store."""
    deepest_product: int
    """The most terms that a tiled product sums accurately by itself."""
    joins_programs: bool
    """Whether the loop programs of one kernel always share a launch."""

    @functools.cached_property
    def digest(self) -> bytes:
        """Of every field, for keys in the store."""
        return hashlib.sha256(repr(self).encode()).digest()

    def team_seconds(self, threads: float) -> float:
        """The cost of a fork and join of `threads`. They hear of it and report back in a tree."""
        return self.fork_seconds * (3 + math.log2(threads)) / 4 if threads > 1 else 0.0

    def suits_tiles(self, sizes: MatrixSizes, dtype: DType) -> bool:
        raise NotImplementedError

    def reduction_chunk(self, length: int, outputs: int, is_contiguous: bool) -> int:
        """The most elements that one stage of a reduction should fold into each output."""
        raise NotImplementedError

    def contraction_chunk(self, sizes: MatrixSizes, is_tiled: bool, is_contiguous: bool) -> int:
        """The same, for a dot. A GPU's tiled ones are split by their cost."""
        raise NotImplementedError

    def scan_chunk(self, length: int, rows: int, is_contiguous: bool) -> int:
        """The same, for a scan."""
        raise NotImplementedError

    def is_tiled(self, instruction: Instruction) -> bool:
        """Whether this runs as a tiled matrix product, and not as a plain reduction."""
        op = OPS[instruction.opcode]
        if not isinstance(op, Contraction):
            return False
        return self.suits_tiles(op.sizes(instruction), instruction.dtype)


@keyword_record
class VectorTarget(Target):
    """A machine whose threads each run loops over vectors, with caches."""

    registers: int
    """How many vector registers there are."""
    l1_bytes: int
    shared_cache_bytes: int
    """Of the last level, as far as it is much faster than memory."""
    has_two_register_permutes: bool = False
    """With those, a short table is looked up sooner in registers than by a gather."""
    has_mask_registers: bool = False
    """Whether storing some lanes of a vector is as quick as storing all."""
    core: Core

    @functools.cached_property
    def at_own_rates(self) -> "VectorTarget":
        """With its core's rates in place of the nominal ones. Those that were measured stay."""
        core, shared = self.core, self.shared_cache_bytes / self.threads
        sizes = self.l1_bytes, self.cached_bytes, shared, math.inf
        rates = (each * core.cycles_per_second for each in core.bytes_per_cycle)
        lanes_per_second = self.lanes * core.cycles_per_second
        own: dict[str, Any] = {
            "operations_per_second": lanes_per_second / core.vector_cycles,
            "matrix_flops_per_second": 2 * lanes_per_second / core.multiply_add_cycles,
            "bandwidths": tuple(zip(sizes, rates, strict=True)),
            "launch_seconds": _LAUNCH_CYCLES / core.cycles_per_second,
            "fork_seconds": _FORK_CYCLES / core.cycles_per_second,
        }
        return dataclasses.replace(self, **own | self.measured.rates(self.threads))

    def seconds_of(self, cycles: float) -> float:
        """It goes by the rate of operations, which a calibration measures."""
        return cycles / self.core.vector_cycles * self.lanes / self.operations_per_second

    def packings(self) -> Collection[str]:
        """Of `STEPS_IN_A_LANE`, those that one instruction multiplies and adds."""
        raise NotImplementedError

    def sorts_in_vectors(self, dtype: DType) -> bool:
        """Whether it has the minimum, maximum and permutations of such unsigned integers."""
        return self.lanes >= {4: 8, 8: 16}.get(dtype.itemsize, math.inf)

    def product_extension(self, packing: str) -> str:
        """Which of Arm's forms of multiply-add a microkernel uses: "neon", "i8mm", or nothing."""
        raise NotImplementedError

    def tile_rows(self, vectors: int, packing: str) -> int:
        """The most rows of sums, each of `vectors`, that fit in registers beside their factors."""
        raise NotImplementedError

    def lanes_of(self, dtype: DType) -> int:
        return self.lanes * 4 // dtype.itemsize


def uses_tensor_cores(dtype: DType, precision: str) -> bool:
    """Whether a GPU's tiled product of such factors does. Else it is plain multiply-adds."""
    return dtype.itemsize <= 2 or (dtype is F32 and precision != "highest")


@keyword_record
class TileTarget(Target):
    """A machine whose threads work in blocks, each on a tile that it holds in registers."""

    multiprocessors: int
    shared_bytes: int
    factor_types: tuple[DType, ...]
    """Narrow types that tensor cores multiply as they are."""
    has_tensor_maps: bool
    """Whether kiln uses its tensor memory accelerator (TMA)."""
