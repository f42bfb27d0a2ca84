"""Element types. Each exists once, so compare them with `is`."""

import dataclasses
import functools
from typing import Any

import ml_dtypes
import numpy as np


@dataclasses.dataclass(eq=False, repr=False)
class DType:
    name: str
    kind: str
    bits: int
    xla_number: int
    numpy: np.dtype[Any]

    def __post_init__(self) -> None:
        self.itemsize = self.numpy.itemsize  # Types narrower than a byte still take a whole one.
        self.is_float = self.kind == "float"
        self.is_complex = self.kind == "complex"
        self.is_signed = self.kind == "signed"
        self.is_integer = self.kind in ("signed", "unsigned")
        self.has_atomics = self.is_integer and self.bits >= 32

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @property
    def storage(self) -> "DType":
        """The unsigned integer that fills the same bytes."""
        return integer(8 * self.itemsize, signed=False)

    @functools.cached_property
    def wide(self) -> "DType":
        """The type that arithmetic is done in: itself, unless machines lack it."""
        if self.is_float and self.bits < 32:
            return F32
        if self.is_integer and self.bits < 8:
            return integer(8, self.is_signed)
        return self

    @functools.cached_property
    def part(self) -> "DType":
        """The type of a complex number's real part; any other type is its own."""
        return {64: F32, 128: F64}[self.bits] if self.is_complex else self

    @property
    def is_numpys(self) -> bool:
        """Whether NumPy has it without ml_dtypes."""
        return self.numpy.type.__module__ == "numpy"

    @functools.cached_property
    def finfo(self) -> Any:
        return ml_dtypes.finfo(self.numpy)

    @functools.cached_property
    def has_infinity(self) -> bool:
        return bool(np.isinf(np.array(np.inf).astype(self.numpy)))

    @functools.cached_property
    def has_sign_bit(self) -> bool:
        """For a float."""
        return bool(self.finfo.min < 0)

    @property
    def lowest(self) -> int:
        return -(1 << (self.bits - 1)) if self.is_signed else 0

    @property
    def highest(self) -> int:
        return (1 << (self.bits - self.is_signed)) - 1


BY_NAME: dict[str, DType] = {}


def _define(name: str, kind: str, bits: int, xla_number: int, numpy: Any) -> DType:
    BY_NAME[name] = DType(name, kind, bits, xla_number, np.dtype(numpy))
    return BY_NAME[name]


PRED = _define("pred", "pred", 1, 1, np.bool_)
S2 = _define("s2", "signed", 2, 26, ml_dtypes.int2)
S4 = _define("s4", "signed", 4, 21, ml_dtypes.int4)
S8 = _define("s8", "signed", 8, 2, np.int8)
S16 = _define("s16", "signed", 16, 3, np.int16)
S32 = _define("s32", "signed", 32, 4, np.int32)
S64 = _define("s64", "signed", 64, 5, np.int64)
U2 = _define("u2", "unsigned", 2, 27, ml_dtypes.uint2)
U4 = _define("u4", "unsigned", 4, 22, ml_dtypes.uint4)
U8 = _define("u8", "unsigned", 8, 6, np.uint8)
U16 = _define("u16", "unsigned", 16, 7, np.uint16)
U32 = _define("u32", "unsigned", 32, 8, np.uint32)
U64 = _define("u64", "unsigned", 64, 9, np.uint64)
F4E2M1FN = _define("f4e2m1fn", "float", 4, 32, ml_dtypes.float4_e2m1fn)
F6E2M3FN = _define("f6e2m3fn", "float", 6, 36, ml_dtypes.float6_e2m3fn)
F6E3M2FN = _define("f6e3m2fn", "float", 6, 35, ml_dtypes.float6_e3m2fn)
F8E3M4 = _define("f8e3m4", "float", 8, 29, ml_dtypes.float8_e3m4)
F8E4M3 = _define("f8e4m3", "float", 8, 28, ml_dtypes.float8_e4m3)
F8E4M3FN = _define("f8e4m3fn", "float", 8, 20, ml_dtypes.float8_e4m3fn)
F8E4M3FNUZ = _define("f8e4m3fnuz", "float", 8, 25, ml_dtypes.float8_e4m3fnuz)
F8E4M3B11FNUZ = _define("f8e4m3b11fnuz", "float", 8, 23, ml_dtypes.float8_e4m3b11fnuz)
F8E5M2 = _define("f8e5m2", "float", 8, 19, ml_dtypes.float8_e5m2)
F8E5M2FNUZ = _define("f8e5m2fnuz", "float", 8, 24, ml_dtypes.float8_e5m2fnuz)
F8E8M0FNU = _define("f8e8m0fnu", "float", 8, 33, ml_dtypes.float8_e8m0fnu)
if hasattr(ml_dtypes, "float8_e5m3fnu"):
    _define("f8e5m3fnu", "float", 8, 37, ml_dtypes.float8_e5m3fnu)
F16 = _define("f16", "float", 16, 10, np.float16)
BF16 = _define("bf16", "float", 16, 16, ml_dtypes.bfloat16)
F32 = _define("f32", "float", 32, 11, np.float32)
F64 = _define("f64", "float", 64, 12, np.float64)
C64 = _define("c64", "complex", 64, 15, np.complex64)
C128 = _define("c128", "complex", 128, 18, np.complex128)

BY_NUMPY = {dtype.numpy: dtype for dtype in BY_NAME.values()}

TOKEN = _define("token", "token", 0, 17, "V0")
TUPLE = _define("tuple", "tuple", 0, 13, "V0")

BY_XLA_NUMBER = {dtype.xla_number: dtype for dtype in BY_NAME.values()}

# A position in an array, inside a kernel. It never overflows: each back end picks a width that
# holds its known bounds.
INDEX = DType("index", "index", 64, 0, np.dtype(np.int64))


def integer(bits: int, signed: bool) -> DType:
    return BY_NAME[f"{'s' if signed else 'u'}{bits}"]


def complex_of(part: DType) -> DType:
    return C128 if part is F64 else C64


def _named(name: str) -> DType:
    return BY_NAME[name]
