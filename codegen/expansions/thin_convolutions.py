"""A CPU's convolutions with only a few outputs, such as an image's colours.

As one product they would leave most lanes idle. So each pixel is multiplied by all the taps at
once, and the results are then shifted and added (kn2row).
"""

import functools
import itertools
import math

from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.contraction import DotNumbers
from jax_kiln.hlo.ops.movement import Padding, Range
from jax_kiln.hlo.shape import Shape

_MOST_TAPS = 64
_MOST_GROWTH, _MOST_BYTES = 4, 256 << 20  # Of the products, which are stored. Beside the input.


def _is_thin(x: Instruction, target: VectorTarget) -> bool:
    image, (inputs, _, outputs) = x.operands[0], x["numbers"].orders()
    features, count = image.dims[inputs[1]], x.dims[outputs[1]]
    taps, pixels = math.prod(each.size for each in x["window"]), image.shape.size // features
    is_dense = all(each.stride == each.base_dilation == 1 for each in x["window"])
    is_plain = is_dense and x["feature_groups"] == x["batch_groups"] == 1
    products = pixels * taps * count
    fits = products <= min(_MOST_GROWTH * image.shape.size, _MOST_BYTES // x.dtype.wide.itemsize)
    is_wasteful = 2 * count <= target.lanes_of(x.dtype.wide) and 1 < taps <= _MOST_TAPS
    return is_plain and is_wasteful and fits and pixels * count <= 2 * x.shape.size


def expand(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    if not isinstance(target, VectorTarget) or not x.dtype.is_float or not target.is_tiled(x):
        return None
    if not _is_thin(x, target):
        return None
    (image, kernel), window = x.operands, x["window"]
    (batch, features, *spatial), (count, depth, *taps), result = x["numbers"].orders()
    image = b.transpose(image, (batch, *spatial, features))
    kernel = b.barrier(b.transpose(kernel, (depth, *taps, count)))  # Its rows then fill vectors.
    numbers, wide = DotNumbers((len(window) + 1,), (0,)), x.dtype.wide
    products = b.make(
        "dot", [image, kernel], Shape(wide), numbers=numbers, precision=x["precision"]
    )
    padding = Padding(), *(each.padding for each in window), *[Padding()] * (len(window) + 1)
    padded = b.make("pad", [products, b.full(0, wide)], padding=padding)
    rows, outputs, *sizes = (x.dims[dim] for dim in result)

    def shifted(steps: tuple[int, ...]) -> Instruction:
        places, own = [], []
        for step, size, each in zip(steps, sizes, window, strict=True):
            places.append(Range(start := step * each.window_dilation, start + size))
            own.append(
                Range(tap := each.size - 1 - step if each.window_reversal else step, tap + 1)
            )
        ranges = Range(0, rows), *places, *own, Range(0, outputs)
        return b.reshape(b.make("slice", [padded], ranges=ranges), (rows, *sizes, outputs))

    terms = map(shifted, itertools.product(*(range(each.size) for each in window)))
    total = b.convert(functools.reduce(functools.partial(b.apply, "add"), terms), x.dtype)
    order = result[0], *result[2:], result[1]
    return b.transpose(total, map(order.index, range(x.shape.rank)))
