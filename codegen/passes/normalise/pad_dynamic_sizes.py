"""Leaves only static shapes. A dynamic array keeps its bounds, and its sizes become scalars.

Each dynamic parameter and result gets one more, after all the others: an s32 for each of its
dimensions. As in XLA, its own elements are packed at the start of its memory.
"""

from jax_kiln.codegen.padding.functions import Padder
from jax_kiln.codegen.padding.padded import Padded, arrays_of, clamped, renumbered
from jax_kiln.codegen.padding.reshapes import packed, unpacked
from jax_kiln.hlo.builder import Builder, remove_dead_code
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.ops.sizes import SIZE_OPS
from jax_kiln.hlo.shape import Dims, Shape, placed
from jax_kiln.support.errors import Unimplemented


def _memory_order(x: Instruction, layout: Dims | None) -> tuple[Dims, Dims]:
    """The transpose that puts dimensions in the order that memory has them, and its inverse."""
    order = x.shape.with_layout(layout).minor_to_major[::-1]
    return order, placed(range(len(order)), order)


def _argument(b: Builder, x: Instruction, dynamic: Dims, layout: Dims | None) -> Padded:
    vector = b.parameter(Shape(S32, (x.shape.rank,)))
    given = {dim: b.reshape(b.slice(vector, 0, dim, dim + 1), ()) for dim in dynamic}
    sizes = {dim: clamped(b, size, x.dims[dim]) for dim, size in given.items()}
    order, back = _memory_order(x, layout)
    stored = unpacked(b, b.transpose(x, order), renumbered(sizes, enumerate(order)))
    return Padded(b.transpose(stored.array, back), sizes)


def _result(
    b: Builder, x: Padded, dynamic: Dims, layout: Dims | None
) -> tuple[Instruction, Instruction]:
    """The array and its sizes. A dimension that is declared static has its bound."""
    x = Padded(x.array, {dim: size for dim, size in x.sizes.items() if dim in dynamic})
    order, back = _memory_order(x.array, layout)
    stored = Padded(b.transpose(x.array, order), renumbered(x.sizes, enumerate(order)))
    sizes = [b.reshape(x.size(b, dim), [1]) for dim in range(len(order))]
    return b.transpose(packed(b, stored), back), b.concatenate(sizes, 0)


def pad_dynamic_sizes(module: Module) -> bool:
    has_ops = any(x.opcode in SIZE_OPS for x in module.instructions())
    if not has_ops and not module.lacks_size_vectors:
        return False
    if module.lacks_size_vectors and module.partitions > 1:
        raise Unimplemented(f"kiln cannot shard {module.name}: an argument or result is dynamic.")
    b, entry, args = Builder(), module.entry, list[Padded]()
    for old in entry.parameters:
        new = b.parameter(old.shape)
        new.name, new.source = old.name, old.source
    for n, x in enumerate(list(b.parameters)):
        if dynamic := module.dynamic_parameters.get(n):
            args.append(_argument(b, x, dynamic, module.parameter_layouts.get(n)))
        else:
            args += [Padded(leaf, {}) for leaf in b.leaves(x)]
    results = Padder().inline(b, entry, args)
    arrays, vectors = arrays_of(results), []
    for n, dynamic in sorted(module.dynamic_results.items()):
        arrays[n], vector = _result(b, results[n], dynamic, module.result_layouts.get(n))
        vectors.append(vector)
    root = b.tuple(arrays + vectors) if vectors else b.nested(entry.root.shape, iter(arrays))
    module.entry, module.has_size_vectors = b.finish(entry.name, root), True
    module.free_parameter_layouts -= set(module.dynamic_parameters)
    module.free_result_layouts -= set(module.dynamic_results)
    for computation in module.host_computations():
        remove_dead_code(computation)
    return True
