"""On a CPU, computes a loop's independent maths functions of scalars together, in vectors.

A model whose state is dozens of separate numbers would otherwise repeat each function's long code
dozens of times, which is slow to compile and to run.
"""

import collections

from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.builder import Builder, remove_dead_code
from jax_kiln.hlo.ir import Computation, Instruction, Module, post_order
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS

_FEWEST = 6  # Fewer overlap well enough as they are.
_LEAST_WORK = 10  # Operations. Packing and unpacking take about that.


def _is_slow_scalar(x: Instruction) -> bool:
    op = OPS[x.opcode]
    is_plain = op.category is Category.ELEMENTWISE and not x.dims and not x.after
    return is_plain and op.is_transcendental and x.dtype.is_float and op.work(x) >= _LEAST_WORK


def _batches(body: Computation) -> list[list[Instruction]]:
    """Those with equally many such functions on the longest path to them cannot use each other."""
    depths: dict[Instruction, int] = {}
    alike = collections.defaultdict[object, list[Instruction]](list)
    for x in body.instructions:
        depths[x] = max((depths[each] for each in (*x.operands, *x.after)), default=0)
        if _is_slow_scalar(x):
            depths[x] += 1
            alike[x.opcode, x.dtype, depths[x], *x.attrs.items()].append(x)
    return [each for each in alike.values() if len(each) >= _FEWEST]


def _is_alike(batch: list[Instruction], inner: list[Instruction]) -> bool:
    """Whether each of `batch` does the same to its own of `inner`, with the same constants."""
    forms = {
        (x.opcode, x.shape, *x.attrs.items(), *(None if y is own else y for y in x.operands))
        for x, own in zip(batch, inner, strict=True)
    }
    first = batch[0]
    is_plain = OPS[first.opcode].category is Category.ELEMENTWISE and not any(
        x.after for x in batch
    )
    others = (x for x in first.operands if x is not inner[0])
    return is_plain and len(forms) == 1 and all(x.opcode == "constant" for x in others)


def _in_vectors(
    b: Builder, batch: list[Instruction], users: dict[Instruction, list[Instruction]]
) -> dict[Instruction, Instruction]:
    """The replacements for `batch`, or for the end of the equal steps that follow each of it."""
    first, columns = batch[0], zip(*(x.operands for x in batch), strict=True)
    b.source, count = first.source, len(batch)
    packed = [b.concatenate([b.reshape(x, (1,)) for x in each], 0) for each in columns]
    results = b.make(first.opcode, packed, **first.attrs)
    while all(len(users[x]) == 1 for x in batch):
        following = [users[x][0] for x in batch]
        if not _is_alike(following, batch) or _is_slow_scalar(step := following[0]):
            break
        args = [results if x is batch[0] else b.broadcast(x, (count,), ()) for x in step.operands]
        results, batch = b.make(step.opcode, args, step.shape, **step.attrs), following
    stored = b.barrier(results)
    return {x: b.reshape(b.slice(stored, 0, n, n + 1), ()) for n, x in enumerate(batch)}


def _batch(body: Computation) -> bool:
    if body.has_side_effect or not (batches := _batches(body)):
        return False
    b, users = Builder(), body.users()
    replacements = {x: y for each in batches for x, y in _in_vectors(b, each, users).items()}
    for x in (*body.instructions, *b.instructions):
        x.operands = [replacements.get(each, each) for each in x.operands]
        x.after = tuple(replacements.get(each, each) for each in x.after)
    body.instructions = post_order(body.instructions, lambda x: (*x.operands, *x.after))
    remove_dead_code(body)
    return True


def batch_scalars(module: Module, target: Target) -> bool:
    if not isinstance(target, VectorTarget):
        return False
    return any([_batch(x.called[1]) for x in module.host_instructions() if x.opcode == "while"])
