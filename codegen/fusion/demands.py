"""Where, and how often, a kernel would compute an instruction if it were fused in.

Ops say what they read by expanding under a builder that only takes notes, so fusion and lowering
cannot disagree.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax_kiln.codegen.fusion.groups import Group
from jax_kiln.codegen.kernel.lowering import AxisBuilder
from jax_kiln.codegen.kernel.values import Quotient, Remainder, mask_of, operation, varying, volume
from jax_kiln.hlo.dtypes import INDEX, DType
from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.scalar import Index, Value, Write

_REPACKS = 3  # A tiled product reads each factor about this many times.


_Expansion = tuple[list[tuple[int, Index]], Index, int]
"""Which operands an op reads and where, the axes that it loops over, and `Demand.together`."""


class Demand(NamedTuple):
    group: Group
    position: Index
    loops: Index
    """The loops around it, once it has moved out of those that it does not depend on."""
    fold_depth: int | None = None
    """If it is inside a reduction's loop, how many loops are outside that one."""
    depth: int = 0
    """How many index maps lie between it and the root."""
    packed: int = 0
    """If it is a factor of a tiled product, how many of its elements are read."""
    together: int = 0
    """If the kernel's points take turns, how many of them it can do at once."""

    @property
    def evaluations(self) -> int:
        return self.packed or volume(self.loops)


@operation
class _Placeholder(Value):
    tag: object


class Probe(AxisBuilder):
    """A `KernelBuilder` whose values are placeholders."""

    def __init__(self) -> None:
        super().__init__()
        self._together = 0
        self._reads: list[tuple[Instruction, Index]] = []
        self._new_axes: list[Value] = []
        self._is_data_dependent = False
        self._expansions: dict[tuple[object, ...], _Expansion] = {}
        self._divisions: dict[Value, int] = {}

    def divisions(self, index: Value) -> int:
        """How deeply quotients and remainders nest in it."""
        if index not in self._divisions:
            inner = max((self.divisions(x) for x in index.args if x.dtype is INDEX), default=0)
            self._divisions[index] = inner + isinstance(index, (Quotient, Remainder))
        return self._divisions[index]

    def operand_demands(
        self, instruction: Instruction, demand: Demand, is_tiled: bool
    ) -> list[tuple[Instruction, Demand]]:
        op = OPS[instruction.opcode]
        if op.category is Category.ELEMENTWISE or instruction.opcode == "get-tuple-element":
            return [(operand, demand) for operand in instruction.operands]
        is_root = demand.group.grid is None and instruction is demand.group.results[0]
        reads, new_axes, together = self._expand(instruction, None if is_root else demand.position)
        together = together or demand.together
        loops, fold_depth = demand.loops + new_axes, demand.fold_depth
        if fold_depth is None and op.category is Category.REDUCTION:
            fold_depth = len(demand.loops)
        demands = []
        for number, position in reads:
            free, count = mask_of(position), len(loops)
            while count and not loops[count - 1].free & free:
                count -= 1
            needed = tuple(axis for axis in loops if axis.free & free)
            inside = fold_depth if fold_depth is not None and count > fold_depth else None
            packed = _REPACKS * volume(needed) if is_tiled or demand.packed else 0
            inner = Demand(
                demand.group, position, loops[:count], inside, demand.depth + 1, packed, together
            )
            demands.append((instruction.operands[number], inner))
        return demands

    def _expand(self, x: Instruction, position: Index | None) -> _Expansion:
        """With no position, `x` writes its own loops."""
        numbers = {operand: n for n, operand in enumerate(x.operands)}
        operands = tuple([(numbers[each], each.shape) for each in x.operands])
        key = (x.opcode, x.shape, operands, position, *x.attrs.values())
        if key in self._expansions:
            return self._expansions[key]
        self._reads, self._new_axes, self._is_data_dependent, self._together = [], [], False, 0
        if position is None:
            OPS[x.opcode].write(self, x)
        else:
            OPS[x.opcode].element(self, x, position)
        reads = [(numbers[operand], at) for operand, at in self._reads]
        expansion = reads, tuple(dict.fromkeys(self._new_axes)), self._together
        if not self._is_data_dependent:
            self._expansions[key] = expansion
        return expansion

    def clamped_index(self, integer: Value, low: int, high: int) -> Value:
        self._is_data_dependent = True
        return super().clamped_index(integer, low, high)

    def axes(self, extents: Sequence[int], beside: Sequence[Value] = ()) -> Index:
        axes = super().axes(extents, beside)
        self._new_axes += varying(axes)
        return axes

    def _placeholder(self, dtype: DType, args: Sequence[Value], tag: object = None) -> Value:
        if dtype.is_complex:
            real, imag = (self._placeholder(dtype.part, args, (tag, part)) for part in "ri")
            return self.complex(real, imag)
        return self.node(_Placeholder, dtype, tuple(args), tag)

    def read(self, instruction: Instruction, index: Sequence[Value], leaf: int = 0) -> Value:
        position = self.canonical(index, instruction.dims)
        self._reads.append((instruction, position))
        return self._placeholder(instruction.dtype, position, instruction)

    def call(self, computation: Computation, args: Sequence[Value]) -> list[Value]:
        return [self._placeholder(leaf.dtype, args) for leaf in computation.root.shape.leaves()]

    def reduce(
        self,
        reducer: Computation,
        axes: Index,
        values: Sequence[Value],
        inits: Sequence[Value],
        ordered: bool = False,
    ) -> list[Value]:
        return list(values)

    def dot(self, contraction: Instruction, axes: Index, lhs: Value, rhs: Value) -> Value:
        return self._placeholder(contraction.dtype, ())

    def scan(
        self, reducer: Computation, axis: Value, values: Sequence[Value], inits: Sequence[Value]
    ) -> list[Value]:
        return list(values)

    def argsort(
        self, less: Computation | None, axis: Value, keys: Sequence[Value], run: int = 0
    ) -> Value:
        return keys[0]

    def fourier(self, axis: Value, z: Value, root: Value) -> Value:
        return z

    def eliminate(self, method: str, axes: Index, args: Sequence[Value]) -> list[Value]:
        return [args[0]] * 3

    def current(self, leaf: int, index: Index, grid: Index) -> Value:
        return self.index(0)

    def write(self, grid: Index, writes: Sequence[Write], serial: Index = ()) -> None:
        self._together = volume(grid) // volume(serial) if serial else 0
