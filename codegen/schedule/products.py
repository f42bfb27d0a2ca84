"""Recognises a nest that is a matrix product with an epilogue."""

from typing import NamedTuple

from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.values import Dot, Fold, Result, only, reachable
from jax_kiln.hlo.scalar import Index, Value


class Product(NamedTuple):
    nest: Nest
    result: Value
    """The dot, as the epilogue uses it."""
    a: Value
    b: Value
    batch: Index
    m: Index
    """The grid's axes that only `a` depends on."""
    n: Index
    k: Index
    precision: str

    def swapped(self) -> "Product":
        return self._replace(a=self.b, b=self.a, m=self.n, n=self.m)


def find_product(nest: Nest) -> Product | None:
    """None also when it is inside a reduction, or a factor has turned out to be a broadcast."""
    results = only(Result, nest.values)
    tiled = [(x, x.fold) for x in results if isinstance(x.fold, Dot) and x.fold.precision]
    if len(tiled) != 1:
        return None
    ((result, dot),) = tiled
    if any(dot in reachable(other.args) for other in only(Fold, nest.values)):
        return None
    a, b = dot.args
    grid = [axis for axis in nest.grid if axis.free & dot.free]
    m = tuple(axis for axis in grid if not axis.free & b.free)
    n = tuple(axis for axis in grid if not axis.free & a.free)
    batch = tuple(axis for axis in nest.grid if axis not in m + n)
    return Product(nest, result, a, b, batch, m, n, dot.axes, dot.precision) if m and n else None
