"""Recognises a nest that is a matrix product with an epilogue."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.hlo.scalar import Index, Value


class Product(NamedTuple):
    result: Value
    """The dot, as the epilogue uses it."""
    a: Value
    b: Value
    batch: Index
    m: Index
    """The grid's axes that only `a` depends on."""
    n: Index
    k: Index

    def swapped(self) -> "Product":
        return self._replace(a=self.b, b=self.a, m=self.n, n=self.m)


def find_product(nest: Nest, values: Sequence[Value]) -> Product | None:
    """None also when a factor turned out to be a broadcast, which leaves nothing to tile."""
    results = [
        x for x in values if x.op == "result" and x.args[0].op == "dot" and x.args[0].attr.tiled
    ]
    if len(results) != 1:
        return None
    (dot,) = results[0].args
    a, b = dot.args
    grid = [axis for axis in nest.grid if axis.free & dot.free]
    m = tuple(axis for axis in grid if not axis.free & b.free)
    n = tuple(axis for axis in grid if not axis.free & a.free)
    batch = tuple(axis for axis in nest.grid if axis not in m + n)
    return Product(results[0], a, b, batch, m, n, dot.attr.axes) if m and n else None
