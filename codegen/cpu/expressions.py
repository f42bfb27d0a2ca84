"""Emits values, each in the outermost loop that it can live in."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax_kiln.codegen.cost.vectors import longest_table
from jax_kiln.codegen.cpu.arithmetic import emit_operation
from jax_kiln.codegen.cpu.memory import Lanes, Memory, Register
from jax_kiln.codegen.kernel.builder import ValueBuilder
from jax_kiln.codegen.kernel.substitution import builder_of
from jax_kiln.codegen.kernel.values import (
    Affine,
    Cap,
    Combiner,
    Constant,
    Convert,
    Library,
    Load,
    Primitive,
    Quotient,
    Rarely,
    Remainder,
    Result,
    Select,
    ToIndex,
    Within,
    only,
    terms,
)
from jax_kiln.codegen.llvm.writer import Function, Scope, literal, scalar_type, vector
from jax_kiln.hlo.dtypes import F32, F64, INDEX, DType
from jax_kiln.hlo.ir import post_order
from jax_kiln.hlo.maths.trigonometric import cos, sin, tan
from jax_kiln.hlo.scalar import Value

_STRAY_SHARE = 200  # One stray load can take as long as this many others.
_PERIODIC = {each.__name__: each for each in (sin, cos, tan)}


def _before_wrapping(index: Value) -> Value | None:
    """For an index that was counted from the end if negative, and then clamped: what was given."""
    match index:
        case ToIndex(
            args=(Primitive(opcode="min", args=(Primitive(opcode="max", args=(x, _)), _)),), first=0
        ):
            match x:
                case Select(
                    args=(
                        Primitive(opcode="lt", args=(given, Constant(literal=0))),
                        Primitive(opcode="add", args=(again, Constant())),
                        same,
                    )
                ):
                    return given if given is again is same else None
    return None


class ExpressionEmitter:
    """An index becomes `Lanes`, a fold a list of registers, and any other value a `Register`."""

    def __init__(self, memory: Memory, sizes: Mapping[int, int]) -> None:
        """`sizes` are the buffers', in elements."""
        self.f, self.memory, self.sizes = memory.f, memory, sizes
        self.tables: dict[int, DType] = {}
        """The buffers that may be looked up in registers, with their types."""
        self.buffers: dict[int, str] = {}

    def buffer(self, number: int) -> str:
        if number not in self.buffers:
            with self.f.within(self.f.entry):
                slot = self.f.advance("%args", "ptr", number)
                self.buffers[number] = self.f.emit(f"load ptr, ptr {slot}")
        return self.buffers[number]

    def bind(self, axis: Value, lanes: Lanes) -> None:
        self.f.scope.bind(axis, lanes)

    def value(self, root: Value) -> Any:
        return self.f.scope.evaluate(root, self.needs, self._compute_in)

    def _compute_in(self, value: Value, home: Scope) -> Any:
        here, self.f.scope = self.f.scope, home
        result = self.compute(value)
        self.f.scope = here
        return result

    def needs(self, value: Value) -> Sequence[Value]:
        """What must be emitted before `compute` is called."""
        if isinstance(value, Rarely):
            return (value.args[0], *value.args[1].args, value.args[2])
        if self.f.has_variables and (given := _before_wrapping(value)):
            return (given,)
        return value.args

    def spread(self, value: Value, width: int) -> str:
        """The name of `value` with `width` lanes."""
        f = self.f
        here, home = f.scope, f.scope.home(value.free)
        name, own_width = home.values.get(value) or self.value(value)
        if own_width != width:
            f.scope = home
            name = f.splat(name, scalar_type(value.dtype), width)
            f.scope = here
        return str(name)

    def compute(self, value: Value) -> Any:
        if isinstance(value, Constant):
            return Register(literal(value.literal, scalar_type(value.dtype)))
        if isinstance(value, Affine):
            return self._sum(value)
        args = [self.f.scope.home(x.free).values[x] for x in self.needs(value)]
        if isinstance(value, Result):
            return args[0][value.position]
        if isinstance(value, Load):
            return self._load(value, *args)
        if isinstance(value, ToIndex):
            return self._to_index(value, args[0])
        if value.args[0].dtype is INDEX:
            return self._from_index(value, args[0])
        width = max([arg.width for arg in args])
        names = [self.spread(x, width) for x in self.needs(value)]
        return Register(self._primitive(value, names, width), width)

    def _table_for(self, load: Load, width: int) -> tuple[Value, int] | None:
        """The start and length of what a gather can reach, if registers hold that: one row of its
        buffer, or else all of it."""
        size, b = self.sizes[load.buffer], builder_of(load)
        if self.tables.get(load.buffer) is not load.dtype:
            return None
        coefficients, constant = terms(load.offset)
        start = b.affine(
            {x: n for x, n in coefficients.items() if self.value(x).width == 1}, constant
        )
        within = load.offset - start
        is_inside = min(start.low, within.low) >= 0 and start.high + within.high < size
        start, length = (start, within.high + 1) if is_inside else (b.index(0), size)
        return (start, length) if length <= longest_table(load.dtype, width) else None

    def _load(self, load: Load, index: Lanes, mask: Register | None = None) -> Register:
        buffer, size = self.buffer(load.buffer), self.sizes[load.buffer]
        if index.offsets and not mask and (table := self._table_for(load, index.width)):
            start, length = table
            first = self.f.advance(buffer, scalar_type(load.dtype), self.value(start).base)
            return self.memory.look_up(first, load.dtype, length, self.value(load.offset - start))
        reach = max(-load.offset.low, load.offset.high - size)
        strays = reach * _STRAY_SHARE > load.offset.high - load.offset.low
        return self.memory.load(buffer, load.dtype, index, mask, strays)

    def _primitive(self, value: Value, names: Sequence[str], width: int) -> str:
        f = self.f
        if not isinstance(value, Rarely):
            return emit_operation(f, value, names, width)
        condition, *args, usual = names
        type_name = vector(scalar_type(value.dtype), width)

        def mixed() -> list[str]:
            rare = self._rare(value.args[1], args, width)
            return [f.select(condition, type_name, rare, usual, width)]

        return f.replace_when(f.any_lane(condition, width), type_name, [usual], mixed)[0]

    def _rare(self, call: Value, args: Sequence[str], width: int) -> str:
        """An angle that is too large to reduce in f32 seldom is in f64, which also has vectors."""
        assert isinstance(call, Library)
        function = _PERIODIC.get(call.function)
        if not function or call.dtype is not F32:
            return emit_operation(self.f, call, args, width)
        type_name = vector("float", width)

        def write(g: Function) -> None:
            steps = ValueBuilder().combiner([F32], lambda x: [function(x[0].to(F64)).to(F32)])
            (result,) = ExpressionEmitter(Memory(g), {}).combine(steps, ["%x"], width)
            g.do(f"ret {type_name} {result}")

        name = f"wide_{call.function}_x{width}"
        helper = self.f.unit.helper(name, type_name, f"{type_name} %x", write)
        return self.f.emit(f"call {type_name} {helper}({type_name} {args[0]})")

    def combine(self, combiner: Combiner, args: Sequence[str], width: int) -> list[str]:
        names = dict(zip(combiner.formals, args, strict=True))
        values = post_order(combiner.results, lambda x: () if x in names else x.args)
        guarded = {value.args[1] for value in only(Rarely, values)}
        for value in values:
            if isinstance(value, Constant):
                names[value] = literal(value.literal, scalar_type(value.dtype), width)
            elif value not in names and value not in guarded:
                needed = ExpressionEmitter.needs(self, value)
                names[value] = self._primitive(value, [names[x] for x in needed], width)
        return [names[result] for result in combiner.results]

    # Indices

    def _sum(self, value: Affine) -> Lanes:
        """Terms are added from the outermost loop inwards, each in the loop that it belongs to."""
        f, coefficients, constant = self.f, value.coefficients, value.constant
        here, index_type = f.scope, self.memory.index_type
        scopes = [here]
        while scopes[-1].parent:
            scopes.append(scopes[-1].parent)
        base, width, stride, offsets = "0", 1, 0, None
        pairs = list(zip(value.args, coefficients, strict=True))
        pairs.sort(key=lambda pair: -scopes.index(here.home(pair[0].free)))
        for term, factor in pairs:
            f.scope = here.home(term.free)
            lanes = f.scope.values[term]
            width, stride = max(width, lanes.width), stride + lanes.stride * factor
            if lanes.base[0] != "%":
                constant += int(lanes.base) * factor
            else:
                scaled = lanes.base
                if factor != 1:
                    scaled = f.pure(f"mul nsw i64 {scaled}, {factor}")
                base = scaled if base == "0" else f.pure(f"add nsw i64 {base}, {scaled}")
            if lanes.offsets:
                type_name, scaled = vector(index_type, width), lanes.offsets
                if factor != 1:
                    factors = literal(factor, index_type, width)
                    scaled = f.pure(f"mul {type_name} {scaled}, {factors}")
                offsets = f.pure(f"add {type_name} {offsets}, {scaled}") if offsets else scaled
        f.scope = here
        if constant:
            base = str(constant) if base == "0" else f.pure(f"add nsw i64 {base}, {constant}")
        return Lanes(base, width, stride, offsets)

    def _resized(self, name: str, before: str, after: str, width: int, extend: str = "sext") -> str:
        if before == after:
            return name
        instruction = extend if int(after[1:]) > int(before[1:]) else "trunc"
        before, after = vector(before, width), vector(after, width)
        return self.f.emit(f"{instruction} {before} {name} to {after}")

    def _wrapped(self, index: ToIndex, given: Value, name: str, width: int) -> str:
        """Most indices are in range, so in a scalar loop a branch skips the arithmetic."""
        f, scalar, steps = self.f, scalar_type(given.dtype), Combiner((given,), index.args)
        if width > 1:
            return self.combine(steps, [name], width)[0]
        is_stray = f.emit(f"icmp ugt {scalar} {name}, {index.last}")
        return f.replace_when(
            is_stray, scalar, [name], lambda: self.combine(steps, [name], 1), is_rare=True
        )[0]

    def _to_index(self, value: ToIndex, integer: Register) -> Lanes:
        (name, width), (given,) = integer, self.needs(value)
        if given is not value.args[0]:
            name = self._wrapped(value, given, name, width)
        scalar = "i64" if width == 1 else self.memory.index_type
        name = self._resized(name, scalar_type(value.args[0].dtype), scalar, width, "zext")
        return Lanes(name) if width == 1 else Lanes("0", width, 0, name)

    def _from_index(self, value: Value, index: Lanes) -> Lanes | Register:
        f, width = self.f, index.width
        scalar = "i64" if width == 1 else self.memory.index_type
        name = index.base if width == 1 else self.memory.as_vector(index)
        type_name = vector(scalar, width)
        match value:
            case Convert():
                return Register(self._resized(name, scalar, scalar_type(value.dtype), width), width)
            case Within(size=size):
                test = f.emit(f"icmp ult {type_name} {name}, {literal(size, scalar, width)}")
                return Register(test, width)
            case Cap(limit=limit):
                args = f"{type_name} {name}", f"{type_name} {literal(limit, scalar, width)}"
                name = f.intrinsic(type_name, "smin", [type_name], *args)
            case Quotient(divisor=divisor) | Remainder(divisor=divisor):
                instruction = "udiv" if isinstance(value, Quotient) else "urem"
                name = f.emit(
                    f"{instruction} {type_name} {name}, {literal(divisor, scalar, width)}"
                )
        return Lanes(name) if width == 1 else Lanes("0", width, 0, name)
