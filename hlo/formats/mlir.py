"""MLIR's types, constants, locations and attribute dictionaries as Python values."""

import re
import threading
from typing import Any

import numpy as np
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

from jax_kiln.hlo import dtypes
from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.ir import Source
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.shape import Shape, tuple_shape
from jax_kiln.support.errors import InvalidArgument, Unimplemented

_EXPAND_CHLO = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
_USES_PER_CONTEXT = 64
_per_thread = threading.local()


def context() -> Any:
    """A context takes milliseconds to make but never frees its constants, so it is kept a while."""
    if getattr(_per_thread, "uses_left", 0) <= 0:
        registry = ir.DialectRegistry()
        _jax_mlir_ext.register_dialects(registry)
        fresh = ir.Context()
        fresh.enable_multithreading(False)
        fresh.append_dialect_registry(registry)
        for dialect in (sdy, chlo, stablehlo):
            dialect.register_dialect(fresh)
        mhlo.register_mhlo_dialect(fresh)
        _per_thread.context, _per_thread.uses_left = fresh, _USES_PER_CONTEXT
    _per_thread.uses_left -= 1
    return _per_thread.context


def is_bytecode(code: bytes) -> bool:
    return code.startswith(b"ML\xefR")


def parse_module(code: bytes) -> Any:
    current = context()
    if len(code) > 1 << 20:
        _per_thread.uses_left = 0
    try:
        if is_bytecode(code):
            return stablehlo.deserialize_portable_artifact(current, code)
        module = ir.Module.parse(code.decode("utf-8-sig"), current)
        if b"chlo." in code:  # jaxlib expands these before it serialises, but not before it prints.
            stablehlo.register_stablehlo_passes()
            passmanager.PassManager.parse(_EXPAND_CHLO, current).run(module.operation)
        return module
    except (ir.MLIRError, ValueError) as error:
        raise InvalidArgument(f"The program is not valid StableHLO: {error}") from None


def _dtype(name: str) -> DType:
    aliases = {"i1": "pred", "complex<f32>": "c64", "complex<f64>": "c128"}
    ours = aliases.get(name) or re.sub("^s?i", "s", name).replace("ui", "u").lower()
    if ours not in dtypes.BY_NAME:
        raise Unimplemented(f"the element type {name}")
    return dtypes.BY_NAME[ours]


def shape_of(mlir_type: Any) -> Shape:
    if isinstance(mlir_type, ir.TupleType):
        return tuple_shape(shape_of(mlir_type.get_type(n)) for n in range(mlir_type.num_types))
    name = str(mlir_type)
    if name == "!stablehlo.token":
        return Shape(dtypes.TOKEN)
    if name.startswith("!stablehlo.future<"):  # kiln decides itself what overlaps with what.
        name = name.partition("<")[2].removesuffix(">")
    match = re.fullmatch(r"tensor<((?:\d+x)*)([^?*,]+)>", name)
    if not match:
        raise Unimplemented(f"the {'dynamic shape' if '?' in name else 'type'} {name}")
    return Shape(_dtype(match[2]), tuple(map(int, match[1].split("x")[:-1])))


def elements(attribute: Any) -> Array:
    """A dense constant's elements in order. A splat has just one."""
    dtype = shape_of(attribute.type).dtype
    if dtype.wide is dtype and (dtype.is_float or dtype.is_integer):
        array = np.asarray(attribute)
        return np.array(array.flat[:1] if attribute.is_splat else array, dtype.numpy).reshape(-1)
    return printed_elements(str(attribute), shape_of(attribute.type))


def printed_elements(text: str, shape: Shape) -> Array:
    """The same, from text.

    The bindings give only C's types as arrays, but print all types exactly.
    """
    dtype, body = shape.dtype, text.partition("dense<")[2].partition(">")[0]
    if body.startswith('"0x'):
        data = np.frombuffer(bytes.fromhex(body[3:-1]), np.uint8)
        is_packed = dtype is dtypes.PRED and len(data) < shape.size
        data = np.unpackbits(data, count=shape.size, bitorder="little") if is_packed else data
        return data != 0 if dtype is dtypes.PRED else data.view(dtype.numpy)
    numbers = [_number(word, dtype.part) for word in re.findall(r"[^\s\[\](),]+", body)]
    return np.array(numbers, dtype.part.numpy).view(dtype.numpy)


def _number(word: str, dtype: DType) -> Any:
    if word.startswith("0x"):
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype.numpy)
    return word == "true" if dtype is dtypes.PRED else float(word) if dtype.is_float else int(word)


def source_of(location: Any) -> Source:
    """JAX writes the op's name around a call stack, with the user's innermost frame first."""
    op_name = ""
    while not isinstance(location, ir.FileLineColLoc):
        if isinstance(location, ir.NameLoc):
            op_name, location = op_name or location.name_str, location.child_loc
        elif isinstance(location, ir.CallSiteLoc):
            location = location.callee
        elif isinstance(location, ir.FusedLoc) and location.locations:
            location = location.locations[0]
        else:
            return Source(op_name)
    return Source(op_name, location.filename, location.start_line)


def parse_dictionary(text: str) -> dict[str, Any]:
    """An FFI call's attributes, as NumPy scalars and arrays, bytes, and dictionaries of those."""
    try:
        parsed = _python_value(ir.Attribute.parse(text or "{}", context()))
    except ir.MLIRError as error:
        raise InvalidArgument(f"A custom call's attributes do not parse: {error}") from None
    return dict(parsed)


def _python_value(attribute: Any) -> Any:
    if isinstance(attribute, ir.DictAttr):
        return {each.name: _python_value(each.attr) for each in attribute}
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes
    if isinstance(attribute, ir.BoolAttr):
        return np.bool_(attribute.value)
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr):
        return np.array(attribute.value).astype(_dtype(str(attribute.type)).numpy)[()]
    if isinstance(attribute, ir.DenseElementsAttr):
        return np.resize(elements(attribute), shape_of(attribute.type).size)
    if match := re.match(r"array<(\w+)", str(attribute)):
        return np.array(list(attribute), _dtype(match[1]).numpy)
    raise Unimplemented(f"kiln cannot pass the attribute {attribute} to an FFI handler.")
