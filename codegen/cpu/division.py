"""Quotients and remainders of vectors of integers, which vector units have no instruction for."""

from collections.abc import Sequence

from jax_kiln.codegen.kernel.values import Constant, Primitive
from jax_kiln.codegen.llvm.writer import Function, literal, scalar_type, vector
from jax_kiln.hlo.dtypes import DType

_LOW_HALF = (1 << 32) - 1


def _by_doubles(f: Function, dtype: DType, args: Sequence[str], width: int) -> str:
    """A double holds a 32-bit quotient exactly enough."""
    integers, doubles = vector(scalar_type(dtype), width), vector("double", width)
    sign = "su"[not dtype.is_signed]
    x, y = (f.emit(f"{sign}itofp {integers} {arg} to {doubles}") for arg in args)
    return f.emit(f"fpto{sign}i {doubles} {f.emit(f'fdiv {doubles} {x}, {y}')} to {integers}")


def _by_reciprocal(f: Function, dtype: DType, x: str, divisor: int, width: int) -> str:
    """Granlund and Montgomery's method, with the upper half of the product from four small ones."""

    def apply(instruction: str, a: str, b: str | int) -> str:
        b = literal(b, "i64", width) if isinstance(b, int) else b
        return f.emit(f"{instruction} {vector('i64', width)} {a}, {b}")

    def negated_where(sign: str | int, a: str) -> str:
        return apply("sub", apply("xor", a, sign), sign) if dtype.is_signed else a

    sign, bits = apply("ashr", x, 63), abs(divisor).bit_length()
    size, magic = negated_where(sign, x), ((1 << bits) - abs(divisor) << 64) // abs(divisor) + 1
    low, high = apply("and", size, _LOW_HALF), apply("lshr", size, 32)
    carry = apply("lshr", apply("mul", low, magic & _LOW_HALF), 32)
    first = apply("add", apply("mul", high, magic & _LOW_HALF), carry)
    second = apply("add", apply("mul", low, magic >> 32), apply("and", first, _LOW_HALF))
    carries = apply("add", apply("lshr", first, 32), apply("lshr", second, 32))
    upper = apply("add", apply("mul", high, magic >> 32), carries)
    middle = apply("add", apply("lshr", apply("sub", size, upper), 1), upper)
    return negated_where(apply("xor", sign, -(divisor < 0)), apply("lshr", middle, bits - 1))


def divide(f: Function, value: Primitive, args: Sequence[str], width: int) -> str | None:
    """None where LLVM does as well by itself, as it does for 64 bits without AVX-512."""
    divisor, dtype = value.args[1], value.dtype
    if dtype.bits <= 32 and args[1][0] == "%":
        quotient = _by_doubles(f, dtype, args, width)
    elif dtype.bits == 64 and isinstance(divisor, Constant) and value.builder.has_scale:
        if abs(number := int(divisor.literal)).bit_count() < 2:
            return None
        quotient = _by_reciprocal(f, dtype, args[0], number, width)
    else:
        return None
    if value.opcode == "div":
        return quotient
    integers = vector(scalar_type(dtype), width)
    return f.emit(f"sub {integers} {args[0]}, {f.emit(f'mul {integers} {quotient}, {args[1]}')}")
