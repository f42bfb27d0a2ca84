"""The LLVM instructions for each primitive, on scalars or vectors."""

from collections.abc import Sequence

from jax_kiln.codegen.cpu import avx512, division
from jax_kiln.codegen.kernel.values import (
    Bitcast,
    Constant,
    Convert,
    Library,
    Primitive,
    Select,
)
from jax_kiln.codegen.llvm.writer import Function, literal, scalar_type, vector
from jax_kiln.hlo.dtypes import F16, F32, DType
from jax_kiln.hlo.scalar import Value

# For floats, signed integers, and unsigned integers or booleans.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    "min": ("minimum", "smin", "umin"),
    "max": ("maximum", "smax", "umax"),
    "abs": ("fabs", "abs", ""),
    "fma": ("fma", "", ""),
    "sqrt": ("sqrt", "", ""),
    "floor": ("floor", "", ""),
    "ceil": ("ceil", "", ""),
    "round": ("roundeven", "", ""),
    "popcnt": ("", "ctpop", "ctpop"),
    "clz": ("", "ctlz", "ctlz"),
}


def _kind(dtype: DType) -> int:
    return 0 if dtype.is_float else 1 if dtype.is_signed else 2


def emit_operation(f: Function, value: Value, args: Sequence[str], width: int) -> str:
    """`args` all have `width` lanes."""
    dtype = value.args[-1].dtype
    scalar = scalar_type(dtype)
    match value:
        case Primitive():
            return _primitive(f, value, args, width)
        case Select():
            return f.select(args[0], vector(scalar, width), args[1], args[2], width)
        case Bitcast():
            after = vector(scalar_type(value.dtype), width)
            return f.emit(f"bitcast {vector(scalar, width)} {args[0]} to {after}")
        case Convert():
            return _convert(f, args[0], dtype, value.dtype, width)
    assert isinstance(value, Library), value
    return _call_library(f, value.function + "f" * (dtype is F32), scalar, args, width)


def _primitive(f: Function, value: Primitive, args: Sequence[str], width: int) -> str:
    op, dtype = value.opcode, value.args[-1].dtype
    scalar = scalar_type(dtype)
    type_name = vector(scalar, width)
    is_division = op in ("div", "rem") and not dtype.is_float and width > 1
    if is_division and (divided := division.divide(f, value, args, width)):
        return divided
    if op in _INSTRUCTIONS:
        return f.emit(f"{_INSTRUCTIONS[op][_kind(dtype)]} {type_name} {args[0]}, {args[1]}")
    is_extreme = op in ("min", "max") and dtype.is_float
    if is_extreme and (quick := _against_constant(f, value, args, width)):
        return quick
    if is_extreme and value.builder.has_scale:
        return avx512.extreme(f, op, dtype, args, width)
    if op == "scale":
        return avx512.scale(f, dtype, args, width)
    if op in _INTRINSICS:
        name = _INTRINSICS[op][_kind(dtype)]
        flags = ["i1 false"] if name in ("abs", "ctlz") else []
        typed = [f"{type_name} {arg}" for arg in args]
        return f.intrinsic(type_name, name, [type_name], *typed, *flags) if name else args[0]
    if op == "neg":
        negate = f"fneg {type_name}" if dtype.is_float else f"sub {type_name} zeroinitializer,"
        return f.emit(f"{negate} {args[0]}")
    assert op == "not", op
    return f.emit(f"xor {type_name} {args[0]}, {literal(-1, scalar, width)}")


def _against_constant(f: Function, value: Primitive, args: Sequence[str], width: int) -> str | None:
    """IEEE's minimum and maximum take several instructions; against a number, one compare."""
    constant = value.args[1]
    if not isinstance(constant, Constant) or constant.literal != constant.literal:
        return None
    is_max, type_name = value.opcode == "max", vector(scalar_type(value.dtype), width)
    wins_ties = constant.literal == 0 and is_max != str(constant.literal).startswith("-")
    relation = ("ol" if is_max else "og") + ("e" if wins_ties else "t")
    loses = f.emit(f"fcmp {relation} {type_name} {args[0]}, {args[1]}")
    return f.select(loses, type_name, args[1], args[0], width)


def _convert(f: Function, name: str, source: DType, dtype: DType, width: int) -> str:
    before, after = vector(scalar_type(source), width), vector(scalar_type(dtype), width)
    half = vector("half", width)
    if source is F16:
        return f.emit(f"fpext {half} {f.emit(f'bitcast {before} {name} to {half}')} to {after}")
    if dtype is F16:
        return f.emit(f"bitcast {half} {f.emit(f'fptrunc {before} {name} to {half}')} to {after}")
    if before == after:
        return name
    if source.is_float and dtype.is_float:
        instruction = "fpext" if dtype.bits > source.bits else "fptrunc"
    elif source.is_float:
        instruction = "fptosi" if dtype.is_signed else "fptoui"
    elif dtype.is_float:
        instruction = "sitofp" if source.is_signed else "uitofp"
    elif dtype.bits < source.bits:
        instruction = "trunc"
    else:
        instruction = "sext" if source.is_signed else "zext"
    return f.emit(f"{instruction} {before} {name} to {after}")


def _call_library(f: Function, function: str, scalar: str, args: Sequence[str], width: int) -> str:
    if width == 1:
        return f.call(scalar, function, *(f"{scalar} {arg}" for arg in args))
    type_name = vector(scalar, width)

    def lane_by_lane(g: Function) -> None:
        with g.loop(0, width, carried=[(type_name, "poison")]) as lanes:
            lane = f"i64 {lanes.counter}"
            one = [g.emit(f"extractelement {type_name} %x{n}, {lane}") for n in range(len(args))]
            result = _call_library(g, function, scalar, one, 1)
            insert = f"insertelement {type_name} {lanes.carried[0]}, {scalar} {result}, {lane}"
            lanes.following = [g.emit(insert)]
        g.do(f"ret {type_name} {lanes.following[0]}")

    parameters = ", ".join(f"{type_name} %x{n}" for n in range(len(args)))
    helper = f.unit.helper(f"{function}_x{width}", type_name, parameters, lane_by_lane)
    return f.emit(f"call {type_name} {helper}({', '.join(f'{type_name} {arg}' for arg in args)})")
