"""On a GPU, computes no more of a product or a sort than the one slice of it that is used."""

from jax_kiln.codegen.expansions.sorts import start_of_sort
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.builder import Builder, rewrite
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.ops.movement import Range

Users = dict[Instruction, list[Instruction]]


def _smaller_product(b: Builder, x: Instruction, dot: Instruction) -> Instruction:
    numbers, operands = dot["numbers"], []
    count = len(numbers.lhs_batch_dimensions)
    of_batch, of_free = x["ranges"][:count], iter(x["ranges"][count:])
    for side, operand in enumerate(dot.operands):
        batch, free, _ = numbers.roles(side, operand.shape.rank)
        given = dict(zip(batch, of_batch, strict=True)) | {dim: next(of_free) for dim in free}
        ranges = tuple(given.get(dim, Range(0, size)) for dim, size in enumerate(operand.dims))
        operands.append(b.make("slice", [operand], ranges=ranges))
    return b.make("dot", operands, dot.shape, **dot.attrs)


def _used_length(sort: Instruction, users: Users, root: Instruction) -> int:
    """How much of the start of each row."""
    dim, results = sort["dimension"], users[sort] if sort.shape.is_tuple else [sort]
    reads = [user for x in results for user in users[x]]
    is_sliced = all(x.opcode == "slice" for x in reads) and root not in (sort, *results)
    if not is_sliced or any(x.opcode not in ("sort", "get-tuple-element") for x in results):
        return int(sort.operands[0].dims[dim])
    return max([1, *(x["ranges"][dim][1] for x in reads)])


def _narrow(computation: Computation, target: Target) -> bool:
    users, root = computation.users(), computation.root
    lengths = {x: _used_length(x, users, root) for x in users if x.opcode == "sort"}

    def narrow(b: Builder, x: Instruction) -> Instruction | None:
        if x in lengths:
            return start_of_sort(b, x, lengths[x], target)
        if x.opcode == "get-tuple-element" and x.operands[0].opcode == "tuple":
            return b.element(x.operands[0], x["index"])
        if x.opcode == "slice" and (dot := x.operands[0]).opcode == "dot":
            is_private = users.get(dot) == [x] and dot is not root and not dot.after
            return _smaller_product(b, x, dot) if is_private else None
        return None

    return rewrite(computation, narrow, ["slice"])


def narrow_results(module: Module, target: Target) -> bool:
    computations = module.host_computations() if isinstance(target, TileTarget) else []
    return any([_narrow(each, target) for each in computations])
