"""Translates sorts and FFTs along an axis that the tile holds whole.

Triton moves elements between threads when a tensor is reshaped and permuted, through shared memory
where it must. So a row stays on the chip from its first stage to its last.
"""

import math
from collections.abc import Callable, Sequence

from jax_kiln.codegen.gpu.primitives import constant, type_name
from jax_kiln.codegen.gpu.tiles import TileEmitter
from jax_kiln.codegen.kernel.substitution import builder_of
from jax_kiln.codegen.kernel.values import Argsort, Combiner, Fourier, Load
from jax_kiln.codegen.loops.ir import Block
from jax_kiln.hlo.dtypes import U32, U64
from jax_kiln.hlo.ops.fourier import butterfly, radices_of, rotated
from jax_kiln.hlo.scalar import Value

Call = Callable[[Combiner, Sequence[str]], list[str]]


class _Rows:
    """A tile as a matrix, each of whose rows runs along `block`."""

    def __init__(self, e: TileEmitter, free: int, block: Block) -> None:
        self.e, self.shape, self.length = e, e.shape(free), block.size
        self.order = [*(n for n in range(e.rank) if n != block.dimension), block.dimension]
        self.count = math.prod(self.shape) // block.size

    def _permuted(self, tile: str, order: list[int]) -> str:
        return tile if order == sorted(order) else f"tl.permute({tile}, {order})"

    def from_tile(self, tile: str) -> str:
        turned = self._permuted(self.e.broadcast(tile, self.shape), self.order)
        return self.e.assign(f"tl.reshape({turned}, [{self.count}, {self.length}])")

    def to_tile(self, matrix: str) -> str:
        turned = f"tl.reshape({matrix}, {[self.shape[n] for n in self.order]})"
        return self.e.assign(self._permuted(turned, [*map(self.order.index, range(self.e.rank))]))


def argsort(e: TileEmitter, sort: Argsort, block: Block) -> list[str]:
    """A bitonic network, which is stable because each key has its position in its low bits.

    It is written as loops, since `tl.sort` unrolls and then takes ten seconds to compile.
    """
    (key,), bits = sort.args, block.size.bit_length() - 1
    assert sort.less is None and key.dtype.bits + bits <= 64
    dtype, rows = U32 if key.dtype.bits + bits <= 32 else U64, _Rows(e, sort.free, block)
    name, position = e.value(key), f"{e.value(block.axis)}.to({type_name(dtype)})"
    for is_valid in e.validity(block.axis.free):
        name = f"tl.where({is_valid}, {name}, {constant(key.dtype.highest, key.dtype)})"
    matrix = rows.from_tile(f"{name}.to({type_name(dtype)}) << {bits} | {position}")
    # With more dimensions, Triton gives one warp all of a row, and ptxas never finishes.
    keys = e.assign(f"tl.reshape({matrix}, [{rows.count * block.size}])")
    place = e.assign(f"tl.arange(0, {rows.count * block.size})")
    with e.loop(1, bits + 1) as level, e.loop(0, level) as step:
        bit = e.assign(f"({level} - 1 - {step}).to(tl.int32)")
        other = e.assign(f"tl.gather({keys}, {place} ^ (1 << {bit}), 0)")
        direction = f"(({place} & {block.size - 1}) >> {level})"
        is_high = e.assign(f"(({place} >> {bit}) ^ {direction}) & 1 != 0")
        e.scope.lines.append(f"{keys} = tl.where(({keys} < {other}) == {is_high}, {other}, {keys})")
    return [rows.to_tile(f"({keys} & {block.size - 1}).to(tl.int32)")]


def _split(e: TileEmitter, tensor: str, radix: int) -> list[str]:
    """The slices along its last dimensions, which all have the size 2."""
    if radix == 1:
        return [tensor]
    halves = e.assign(f"tl.split({tensor})")
    even, odd = (_split(e, e.assign(f"{halves}[{n}]"), radix // 2) for n in (0, 1))
    return [each for pair in zip(even, odd, strict=True) for each in pair]


def _joined(tensors: Sequence[str]) -> str:
    if len(tensors) == 1:
        return tensors[0]
    return f"tl.join({_joined(tensors[::2])}, {_joined(tensors[1::2])})"


def _butterfly(like: Value, radix: int, factors: int) -> Combiner:
    """It takes real parts and imaginary parts: of the points, then of their twiddle factors."""
    b = builder_of(like)

    def transform(formals: list[Value]) -> list[Value]:
        numbers = list(map(b.complex, formals[::2], formals[1::2]))
        points, twiddles = numbers[:radix], numbers[radix:]
        points[1 : 1 + factors] = map(rotated, points[1:], twiddles)
        return [part for z in butterfly(points) for part in z.args]

    return b.combiner([like.dtype] * 2 * (radix + factors), transform)


def fourier(e: TileEmitter, fft: Fourier, block: Block, call: Call) -> list[str]:
    """Stockham's stages, for a length that is a power of two."""
    *parts, roots = fft.args
    assert isinstance(roots, Load) and block.size == block.axis.extent
    rows, span = _Rows(e, fft.free, block), 1
    planes = [rows.from_tile(e.value(part)) for part in parts]
    for radix in radices_of(block.size) or ():
        width, twos = block.size // radix, [2] * (radix.bit_length() - 1)
        groups, points = width // span, []
        for plane in planes:
            turned = f"tl.permute(tl.reshape({plane}, {[rows.count, radix, width]}), [0, 2, 1])"
            apart = e.assign(f"tl.reshape({turned}, {[rows.count, width, *twos]})")
            points.append(_split(e, apart, radix))
        args = [part for z in zip(*points, strict=True) for part in z]
        factors = radix - 1 if span > 1 else 0
        turn = e.assign(f"tl.arange(0, {width})[None, :] % {span} * {2 * groups}")
        for q in range(1, 1 + factors):
            args += (e.assign(f"tl.load(p{roots.buffer} + {turn} * {q} + {n})") for n in (0, 1))
        results = call(_butterfly(parts[0], radix, factors), args)
        for n in (0, 1):
            mixed = f"tl.reshape({_joined(results[n::2])}, {[rows.count, groups, span, radix]})"
            whole = [rows.count, block.size]
            planes[n] = e.assign(f"tl.reshape(tl.permute({mixed}, [0, 1, 3, 2]), {whole})")
        span *= radix
    return list(map(rows.to_tile, planes))
