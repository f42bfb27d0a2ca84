"""Takes a statistic out of the products that are linear in it, so that one pass finds them all.

In the queries' gradient, each weight is `base + u * slope`, where `u` comes from a sum over the
same row. Two products, of `base` and of `slope`, cost a GPU less than making the scores twice. Only
weights that are rounded to bf16 anyway are rewritten, since their errors are as large already.
"""

from jax_kiln.codegen.families.attention import pattern
from jax_kiln.codegen.families.attention.pattern import Attention, Total, down_to_results
from jax_kiln.codegen.families.attention.softmax import find_softmax
from jax_kiln.codegen.families.tensor_product import as_stored
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.substitution import builder_of, rebuilt, substitute_nest
from jax_kiln.codegen.kernel.values import Convert, Dot, Primitive, Select, mask_of, volume
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.dtypes import BF16
from jax_kiln.hlo.scalar import Value

_WIDEST_HEAD = 128  # Both products' sums must fit in registers.

Line = tuple[Value, Value]
"""A base and a slope."""


def _line(x: Value, lines: dict[Value, Line]) -> Line | None:
    """From those of the arguments that depend on `u`."""
    varies = [arg in lines for arg in x.args]
    match x:
        case Primitive(opcode="add" | "sub" | "neg"):
            shared = 0
        case Convert() if x.dtype.is_float:
            shared = 0
        case Select() if not varies[0]:
            shared = 1
        case Primitive(opcode="mul" | "div") if varies == [True, False]:
            shared = 2
        case Primitive(opcode="mul") if varies == [False, True]:
            shared = 2
        case _:
            return None
    pairs = [lines.get(y) or (y, y if n < shared else y.like(0)) for n, y in enumerate(x.args)]
    base, slope = (rebuilt(x, list(args)) for args in zip(*pairs, strict=True))
    return base, slope


def _without_statistics(a: Attention, total: Total) -> Value | None:
    assert total.factor and isinstance(total.fold, Dot)
    values, late = down_to_results([total.summand]), {x.result for x in a.totals}
    for x in values:
        if not late.isdisjoint(x.args):
            late.add(x)
    square = [x for x in values if x in late and x.free & mask_of(a.positions)]
    of_row = {y for x in square for y in x.args if y in late and y not in square}
    if len(of_row) != 1 or not (u := of_row.pop()).dtype.is_float:
        return None
    lines = {u: (u.like(0), u.like(1))}
    for x in square:
        if not (line := _line(x, lines)):
            return None
        lines[x] = line
    b, precision = builder_of(u), total.fold.precision
    base, slope = (
        b.sum_of_products(x, total.factor, a.positions, precision) for x in lines[total.summand]
    )
    return base + u.to(base.dtype) * slope


def match(nest: Nest, target: Target) -> Attention | None:
    a = pattern.match(nest, target)
    if not a or not isinstance(target, TileTarget) or find_softmax(a):
        return a
    late = [x for x in a.totals if x.stage]
    if len(late) != 1 or not (factor := late[0].factor) or volume(late[0].features) > _WIDEST_HEAD:
        return a
    is_narrow = as_stored(late[0].summand, factor)[0].dtype is BF16
    if not is_narrow or not (early := _without_statistics(a, late[0])):
        return a
    return pattern.match(substitute_nest(a.nest, {late[0].result: early}), target) or a
