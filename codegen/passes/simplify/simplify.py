"""Algebra, constant folding, common subexpressions and dead code, in one sweep.

Every rule is exact: NaN, infinity and the sign of zero survive it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_kiln.codegen.analysis.splats import splat_source, splat_value
from jax_kiln.hlo.builder import Builder, Rule, remove_dead_code
from jax_kiln.hlo.evaluator import evaluate_instruction
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.literal import DATA_BYTES, MOST_NUMPY_DIMENSIONS
from jax_kiln.hlo.ops import ELEMENTWISE, OPS
from jax_kiln.hlo.ops.movement import Range
from jax_kiln.hlo.ops.reduction import monoid
from jax_kiln.hlo.shape import picked

_LARGEST_FOLDED = 64  # Elements. Compiled code is better at large arrays than the evaluator.
_MOST_SLICED_PIECES = 4

_Part = tuple[Instruction, int, int]
"""An array, and a range of it along one dimension."""

_RULES: dict[str, list[Rule]] = {}


def _rule(*opcodes: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for opcode in opcodes:
            _RULES.setdefault(opcode, []).append(rule)
        return rule

    return register


# A tuple belongs to the one loop, branch or root that it is made for, which later passes change.
_NEVER_MERGED = ("opt-barrier", "fusion", "tuple")
_RESHAPES = ("reshape", "transpose", "slice", "reverse", "dynamic-slice")


@_rule(*ELEMENTWISE, *_RESHAPES, "concatenate", "bitcast-convert")
def fold_constants(b: Builder, x: Instruction) -> Instruction | None:
    """Not transcendentals, whose last bit would differ from the one that compiled code gives."""
    if {each.opcode for each in x.operands} != {"constant"} or OPS[x.opcode].is_transcendental:
        return None
    is_large = x.shape.size > _LARGEST_FOLDED or x.shape.rank > MOST_NUMPY_DIMENSIONS
    # Folding slices of a user's data would put it, piece by piece, into what the store keeps.
    is_large |= any(each.shape.nbytes > DATA_BYTES for each in x.operands)
    if is_large or (x.dtype.is_complex and x.opcode == "divide"):
        return None
    array = evaluate_instruction(x, [each["literal"].array for each in x.operands])
    return b.constant(np.array(array))


@_rule("constant")
def shrink_splat(b: Builder, x: Instruction) -> Instruction | None:
    if x.dims and x["literal"].is_splat:
        return b.broadcast(b.constant(x["literal"].array.reshape(-1)[0]), x.dims, ())
    return None


@_rule(*ELEMENTWISE)
def compute_before_broadcast(b: Builder, x: Instruction) -> Instruction | None:
    """f(broadcast(s), broadcast(t)) -> broadcast(f(s, t)), over just the dimensions that vary."""
    if {each.opcode for each in x.operands} != {"broadcast"} or not x.dims:
        return None
    kept = sorted({dim for each in x.operands for dim in each["dimensions"]})
    if math.prod(dims := picked(x.dims, kept)) >= x.shape.size and kept:
        return None
    smaller = [
        b.broadcast(each.operands[0], dims, map(kept.index, each["dimensions"]))
        for each in x.operands
    ]
    return b.broadcast(b.make(x.opcode, smaller, x.shape, **x.attrs), x.dims, kept)


@_rule(*ELEMENTWISE)
def compute_before_repeating(b: Builder, x: Instruction) -> Instruction | None:
    """f(reshape(broadcast(s))) -> reshape(f(broadcast(s))), for `tile` and `repeat`."""
    if x.operands[0].opcode not in ("reshape", "broadcast"):
        return None
    varying = [each for each in x.operands if not splat_source(each)]
    if not all(
        each.opcode == "reshape" and each.operands[0].opcode == "broadcast" for each in varying
    ):
        return None
    inner = [each.operands[0] for each in varying]
    if len({(each.dims, each["dimensions"]) for each in inner}) != 1:
        return None
    operands = [b.reshape(each, inner[0].dims) for each in x.operands]
    return b.reshape(b.make(x.opcode, operands, x.shape, **x.attrs), x.dims)


@_rule(*_RESHAPES)
def move_splat(b: Builder, x: Instruction) -> Instruction | None:
    """Moving equal elements about changes nothing but the shape."""
    scalar = splat_source(x.operands[0])
    return scalar and b.broadcast(scalar, x.dims, ())


@_rule("reshape", "slice", "dynamic-slice", "concatenate")
@_rule("convert", "bitcast-convert", "copy", "real")
def drop_no_op(b: Builder, x: Instruction) -> Instruction | None:
    return x.operands[0] if x.operands[0].shape == x.shape else None


@_rule("reshape")
def merge_reshapes(b: Builder, x: Instruction) -> Instruction | None:
    (inner,) = x.operands
    return b.reshape(inner.operands[0], x.dims) if inner.opcode == "reshape" else None


@_rule("transpose")
def merge_transposes(b: Builder, x: Instruction) -> Instruction | None:
    """transpose(transpose(x, p), q) -> transpose(x, p[q])."""
    (inner,) = x.operands
    if inner.opcode != "transpose":
        return inner if x["dimensions"] == tuple(range(x.shape.rank)) else None
    return b.transpose(inner.operands[0], picked(inner["dimensions"], x["dimensions"]))


@_rule("transpose")
def transpose_broadcast(b: Builder, x: Instruction) -> Instruction | None:
    (inner,) = x.operands
    if inner.opcode != "broadcast":
        return None
    return b.broadcast(inner.operands[0], x.dims, map(x["dimensions"].index, inner["dimensions"]))


@_rule("broadcast")
def merge_broadcasts(b: Builder, x: Instruction) -> Instruction | None:
    (inner,) = x.operands
    if inner.opcode == "broadcast":
        return b.broadcast(inner.operands[0], x.dims, picked(x["dimensions"], inner["dimensions"]))
    is_in_order = list(x["dimensions"]) == sorted(x["dimensions"])
    if inner.dims and inner.shape.size == x.shape.size and is_in_order:
        return b.reshape(inner, x.dims)
    return None


@_rule("dynamic-slice")
def slice_at_constants(b: Builder, x: Instruction) -> Instruction | None:
    """Of a concatenation only, where the next rule can then find the piece."""
    whole, starts = x.operands[0], [splat_value(each) for each in x.operands[1:]]
    if whole.opcode != "concatenate" or None in starts:
        return None
    places = zip(starts, whole.dims, x.dims, strict=True)
    clamped = [(min(max(start, 0), size - length), length) for start, size, length in places]
    return b.make("slice", [whole], ranges=tuple(Range(n, n + length) for n, length in clamped))


def _pieces_within(whole: Instruction, dim: int, start: int, limit: int) -> list[_Part] | None:
    """What a range of nested concatenations is made of, or None if that is many pieces."""
    parts, pending = list[_Part](), [(whole, start, limit)]
    while pending and len(parts) + len(pending) <= _MOST_SLICED_PIECES:
        x, start, limit = pending.pop()
        if x.opcode != "concatenate" or x["dimension"] != dim:
            parts.append((x, start, limit))
            continue
        end = x.dims[dim]
        for piece in reversed(x.operands):
            first = end - piece.dims[dim]
            if max(start, first) < min(limit, end):
                pending.append((piece, max(start, first) - first, min(limit, end) - first))
            end = first
    return None if pending else parts


@_rule("slice")
def slice_pieces(b: Builder, x: Instruction) -> Instruction | None:
    """slice(concatenate(p, q, r)) -> concatenate(slice(q), slice(r)), if it has nothing of p."""
    (whole,), ranges = x.operands, x["ranges"]
    if whole.opcode != "concatenate" or not x.shape.size:
        return None
    start, limit, step = ranges[dim := whole["dimension"]]
    parts = _pieces_within(whole, dim, start, limit) if step == 1 else None
    if not parts or (len(parts) > 1 and 2 * (limit - start) > whole.dims[dim]):
        return None
    pieces = [
        b.make("slice", [piece], ranges=(*ranges[:dim], Range(first, end), *ranges[dim + 1 :]))
        for piece, first, end in parts
    ]
    return b.concatenate(pieces, dim)


@_rule("reduce")
def reduce_one_element(b: Builder, x: Instruction) -> Instruction | None:
    """The gradient of `keepdims` sums along dimensions of size 1."""
    source, opcode = x.operands[0], monoid(x.called[0])
    if opcode is None or any(source.dims[dim] != 1 for dim in x["dimensions"]):
        return None
    return b.apply(opcode, b.reshape(source, x.dims), x.operands[1])


@_rule("get-tuple-element")
def unpack_tuple(b: Builder, x: Instruction) -> Instruction | None:
    return b.element(x.operands[0], x["index"]) if x.operands[0].opcode == "tuple" else None


@_rule("complex")
def repack_complex(b: Builder, x: Instruction) -> Instruction | None:
    real, imag = x.operands
    is_whole = (real.opcode, imag.opcode) == ("real", "imag") and real.operands == imag.operands
    return real.operands[0] if is_whole and real.operands[0].dtype is x.dtype else None


@_rule("real", "imag")
def unpack_complex(b: Builder, x: Instruction) -> Instruction | None:
    (z,) = x.operands
    return z.operands[x.opcode == "imag"] if z.opcode == "complex" else None


@_rule("select")
def select_known(b: Builder, x: Instruction) -> Instruction | None:
    condition, if_true, if_false = x.operands
    known = True if if_true is if_false else splat_value(condition)
    return None if known is None else if_true if known else if_false


@_rule("add", "multiply")
def drop_identity(b: Builder, x: Instruction) -> Instruction | None:
    """x * 1 and, for integers, x + 0. For floats, -0.0 + 0.0 is not -0.0."""
    if x.dtype.is_complex or (x.opcode == "add" and x.dtype.is_float):
        return None
    for kept, other in (x.operands, x.operands[::-1]):
        if splat_value(other) == (x.opcode == "multiply"):
            return kept
    return None


@_rule("divide")
def divide_by_power_of_two(b: Builder, x: Instruction) -> Instruction | None:
    """Only such a divisor has an exact reciprocal."""
    divisor = splat_value(x.operands[1]) if x.dtype.is_float and x.dtype.bits >= 32 else None
    if divisor and abs(math.frexp(divisor)[0]) == 0.5 and 2.0**-100 < abs(divisor) < 2.0**100:
        return b.apply("multiply", x.operands[0], 1 / divisor)
    return None


@_rule("conditional")
def take_known_branch(b: Builder, x: Instruction) -> Instruction | None:
    """Not past a branch with side effects: that no pass removes one is checked on every compile."""
    selector, last = splat_value(x.operands[0]), len(x.called) - 1
    if selector is None and last > 0:
        return None
    branch = selector if selector in range(last) else last
    if any(each.has_side_effect for n, each in enumerate(x.called) if n != branch):
        return None
    return b.inline(x.called[branch], [x.operands[1 + branch]])


class Simplifier(Builder):
    """Simplifies each instruction as it is appended, so that rules see simplified operands."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[tuple[Any, ...], Instruction] = {}
        self._control_flow: dict[tuple[Any, ...], list[tuple[Instruction, Instruction]]] = {}
        self._structures: dict[Computation, tuple[Any, ...]] = {}

    def append(self, instruction: Instruction) -> Instruction:
        x, opcode = instruction, instruction.opcode
        if opcode == "parameter" or x.after:
            return super().append(x)
        if x.has_side_effect or opcode in _NEVER_MERGED:
            return self._simplified(x)
        if opcode in ("while", "conditional"):
            return self._merged_control_flow(x)
        callees = tuple(map(self._structure, x.called)) if x.called else ()
        key = opcode, x.shape, callees, *x.operands, *x.attrs.values()
        if (known := self._known.get(key)) is None:
            known = self._known[key] = self._simplified(x)
        return known

    def _merged_control_flow(self, x: Instruction) -> Instruction:
        """Bodies can be long, so they are compared only where the arguments are the same."""
        args = (tuple(each.operands) if each.opcode == "tuple" else each for each in x.operands)
        alike = self._control_flow.setdefault((x.opcode, *args, *x.attrs.items()), [])
        for earlier, result in alike:
            if [*map(self._structure, earlier.called)] == [*map(self._structure, x.called)]:
                return result
        alike.append((x, result := self._simplified(x)))
        return result

    def _simplified(self, x: Instruction) -> Instruction:
        for rule in _RULES.get(x.opcode, ()):
            if replacement := rule(self, x):
                return replacement
        return super().append(x)

    def _structure(self, callee: Computation) -> tuple[Any, ...]:
        if callee not in self._structures:
            self._structures[callee] = callee.structure()
        return self._structures[callee]


def simplify_computation(computation: Computation) -> bool:
    b, before = Simplifier(), computation.instructions
    simplified: dict[Instruction, Instruction] = {}
    for each in before:
        each.operands = [simplified[operand] for operand in each.operands]
        if each.after:
            each.after = tuple(simplified[earlier] for earlier in each.after)
        b.source = each.source
        simplified[each] = b.append(each)
    computation.instructions, computation.root = b.instructions, simplified[computation.root]
    remove_dead_code(computation)
    return computation.instructions != before


def simplify(module: Module) -> bool:
    fused = {x.called[0] for x in module.host_instructions() if x.opcode == "fusion"}
    return any([simplify_computation(each) for each in module.computations() if each not in fused])
