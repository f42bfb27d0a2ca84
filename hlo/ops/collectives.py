"""Ops that move data between devices, or between one device's memories.

Devices are numbered from 0 in the order of the program's device assignment. The attribute `groups`
lists the sets of devices that take part together.
"""

from typing import Any

from jax_kiln.hlo.dtypes import U32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.op import (
    OPS,
    Category,
    Evaluate,
    Op,
    define,
    require,
    require_callees,
    require_dimensions,
)
from jax_kiln.hlo.ops.reduction import reducer_of
from jax_kiln.hlo.shape import Shape, with_size
from jax_kiln.hlo.sharding import Groups

COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "reduce-scatter",
)
TRANSFERS = (*COLLECTIVES, "copy-to-memory")
"""Each also exists as a pair, `-start` and `-done`, with other work in between."""
BETWEEN_DEVICES = (*COLLECTIVES, "ragged-all-to-all")
"""With the one that the runtime never sees, since a pass rewrites it as the others."""
STARTS = {f"{opcode}-start": opcode for opcode in TRANSFERS}
DONES = {f"{opcode}-done": opcode for opcode in TRANSFERS}


def transfer_kind(instruction: Instruction) -> str | None:
    """Which of `TRANSFERS` an instruction is, or starts."""
    opcode = instruction.opcode
    return opcode if opcode in TRANSFERS else STARTS.get(opcode)


def groups_of(instruction: Instruction) -> Groups:
    """A permute's pairs count as groups. Any other op has none."""
    return instruction.attrs.get("groups") or instruction.attrs.get("pairs") or ()


def group_size(instruction: Instruction) -> int:
    return len(instruction["groups"][0]) if "groups" in instruction.attrs else 2


@define("partition-id", Category.HOST, 0)
class PartitionId(Op):
    """The device's number."""

    def infer(self, instruction: Instruction) -> Shape:
        return Shape(U32)


class _InGroups(Op):
    def infer(self, instruction: Instruction) -> Shape:
        groups = instruction["groups"]
        members = [device for group in groups for device in group]
        require(members and len(set(members)) == len(members), "the groups overlap, or are empty")
        require(len(set(map(len, groups))) == 1, "the groups differ in size")
        require(instruction.operands[0].shape.is_array, "the operand is not an array")
        if self.opcode in ("all-reduce", "reduce-scatter"):
            require_callees(instruction, reducer_of(instruction.operands))
        return instruction.operands[0].shape.without_layout()


class _AlongDimension(_InGroups):
    """Attribute: `dimension`."""

    def resized(self, size: int, members: int) -> int:
        raise NotImplementedError

    def infer(self, instruction: Instruction) -> Shape:
        shape, dim = super().infer(instruction), instruction["dimension"]
        require_dimensions([dim], shape.rank)
        size = self.resized(shape.dims[dim], group_size(instruction))
        return Shape(shape.dtype, with_size(shape.dims, dim, size))


@define("all-reduce", Category.HOST, 1)
class AllReduce(_InGroups):
    """Calls a reducer, which folds the members' arrays in the group's order."""

    def flops(self, instruction: Instruction) -> int:
        return instruction.shape.size


@define("collective-broadcast", Category.HOST, 1)
class CollectiveBroadcast(_InGroups):
    """The first member's array. A device that is in no group gets zeros."""


@define("all-gather", Category.HOST, 1)
class AllGather(_AlongDimension):
    def resized(self, size: int, members: int) -> int:
        return size * members


@define("reduce-scatter", Category.HOST, 1)
class ReduceScatter(_AlongDimension):
    """An all-reduce of which member n keeps part n."""

    def resized(self, size: int, members: int) -> int:
        require(size % members == 0, "the dimension does not divide among the group")
        return size // members

    def flops(self, instruction: Instruction) -> int:
        return instruction.operands[0].shape.size


@define("all-to-all", Category.HOST, 1)
class AllToAll(_AlongDimension):
    """Part m of member n becomes part n of member m."""

    def resized(self, size: int, members: int) -> int:
        require(size % members == 0, "the dimension does not divide among the group")
        return size


@define("ragged-all-to-all", Category.HOST, 6)
class RaggedAllToAll(_InGroups):
    """Copies slices of rows from each member's operand into the members' outputs.

    Operands: the operand, the output, and the four `TABLES`, whose entries are dealt out evenly
    among the members, in order. An output offset is the sender's choice of a row in the receiver.

    A slice stops at the end of either array, or at the smaller of its two sizes. One with a
    negative offset is empty. Where slices overlap, the one that is later in `recv_sizes` wins.
    """

    TABLES = "input_offsets", "send_sizes", "output_offsets", "recv_sizes"

    def infer(self, instruction: Instruction) -> Shape:
        super().infer(instruction)
        operand, output, *tables = (x.shape.without_layout() for x in instruction.operands)
        both = f"the operand {operand} and the output {output}"
        require(operand.dims and output.dims, f"{both} each need a dimension of rows")
        require(operand.dtype is output.dtype, f"{both} differ in element type")
        require(operand.dims[1:] == output.dims[1:], f"{both} differ after their first dimension")
        for name, table in zip(self.TABLES, tables, strict=True):
            is_vector = table.rank == 1 and table.size and table.dtype.is_integer
            require(is_vector, f"{name} is {table}, and must be a vector of one or more integers")
            lengths = f"{name} has {table.size} entries, but {self.TABLES[0]} has {tables[0].size}"
            require(table.dims == tables[0].dims, lengths)
        slices, members = tables[0].size, group_size(instruction)
        require(slices % members == 0, f"{slices} slices do not divide among {members} devices")
        return output


@define("collective-permute", Category.HOST, 1)
class CollectivePermute(Op):
    """Attribute: `pairs` of sender and receiver. A device that receives nothing gets zeros."""

    def infer(self, instruction: Instruction) -> Shape:
        for side in zip(*instruction["pairs"], strict=True):
            require(len(set(side)) == len(side), "a device sends or receives twice")
        return instruction.operands[0].shape.without_layout()


@define("copy-to-memory", Category.HOST, 1)
class CopyToMemory(Op):
    """Attribute: `memory`, such as pinned_host."""

    def infer(self, instruction: Instruction) -> Shape:
        return instruction.operands[0].shape.without_layout()

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return args[0]


class _Start(Op):
    """Only its `-done` may read its result, and its operand stays in use until then."""

    def infer(self, instruction: Instruction) -> Shape:
        return OPS[STARTS[self.opcode]].infer(instruction)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return OPS[STARTS[self.opcode]].reference(instruction, args, evaluate)

    def flops(self, instruction: Instruction) -> int:
        return OPS[STARTS[self.opcode]].flops(instruction)


class _Done(Op):
    def infer(self, instruction: Instruction) -> Shape:
        (start,) = instruction.operands
        require(STARTS.get(start.opcode) == DONES[self.opcode], "the operand is not its start")
        return start.shape

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return args[0]


for _opcode in TRANSFERS:
    define(f"{_opcode}-start", Category.HOST, 1)(_Start)
    define(f"{_opcode}-done", Category.HOST, 1)(_Done)
