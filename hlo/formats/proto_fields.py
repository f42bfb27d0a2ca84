"""How shapes, literals and each op's attributes are stored in XLA's protos, in both directions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_kiln.hlo.formats import wire
from jax_kiln.hlo.formats.op_sharding import iota_devices
from jax_kiln.hlo.formats.proto_shapes import read_shape, write_shape
from jax_kiln.hlo.literal import Literal, from_physical
from jax_kiln.hlo.ops.contraction import ConvolutionNumbers, DotNumbers
from jax_kiln.hlo.ops.indexing import GatherNumbers
from jax_kiln.hlo.ops.movement import Padding, Range
from jax_kiln.hlo.ops.window import Window
from jax_kiln.hlo.sharding import Groups
from jax_kiln.protos import Message
from jax_kiln.support.errors import InvalidArgument, Unimplemented

OWN_OP_PREFIX = "kiln."
"""An op that XLA lacks is stored as a custom call with this prefix, so that XLA's tools read it."""


def read_literal(proto: Message) -> Literal:
    shape = read_shape(proto.shape)
    if not shape.is_array:
        raise Unimplemented(f"kiln cannot compile a constant of shape {shape}.")
    if any(proto.shape.is_dynamic_dimension):
        raise Unimplemented("kiln cannot compile a constant with a dynamic size.")
    stored, dtype = getattr(proto, f"{shape.dtype}s"), shape.dtype
    if isinstance(stored, bytes):
        flat = np.frombuffer(stored, dtype.numpy)
    else:
        flat = np.array(stored, dtype.part.numpy).view(dtype.numpy)
    if flat.size != shape.size:
        raise InvalidArgument(f"A constant of shape {shape} holds {flat.size} elements.")
    return Literal(from_physical(flat, shape))


def write_literal(literal: Literal, proto: Message) -> None:
    write_shape(literal.shape, proto.shape)
    chunks, field = list(wire.chunks(literal.array)), wire.LITERAL_FIELDS[f"{literal.shape.dtype}s"]
    proto.MergeFromString(b"".join([wire.header(field, sum(map(len, chunks))), *chunks]))


Conversion = Callable[[Any], Any]


class Field(NamedTuple):
    """One attribute's place in an HloInstructionProto."""

    read: Callable[[Message], Any]
    write: Callable[[Any, Message], object]


def _get(proto: Message, path: str) -> Any:
    for name in path.split("."):
        proto = getattr(proto, name)
    return proto


def _read(proto: Message, path: str) -> Any:
    value = _get(proto, path)
    return value if isinstance(value, int | str | bytes) else tuple(value)


def _write(value: Any, proto: Message, path: str) -> None:
    if isinstance(value, tuple):
        _get(proto, path).extend(value)
    else:
        parent, _, name = path.rpartition(".")
        setattr(_get(proto, parent) if parent else proto, name, value)


def _at(path: str, read: Conversion = lambda x: x, write: Conversion = lambda x: x) -> Field:
    def store(value: Any, proto: Message) -> None:
        _write(write(value), proto, path)

    return Field(lambda proto: read(_read(proto, path)), store)


def _enum(path: str, names: Sequence[str]) -> Field:
    return _at(path, names.__getitem__, names.index)


def _record(path: str, kind: Any, names: Sequence[str] = ()) -> Field:
    paths = [f"{path}.{name}" for name in names or kind._fields]

    def write(record: Any, proto: Message) -> None:
        _get(proto, path).SetInParent()
        for value, each in zip(record, paths, strict=True):
            _write(value, proto, each)

    return Field(lambda proto: kind(*(_read(proto, each) for each in paths)), write)


def _records(path: str, kind: Any) -> Field:
    def write(records: Any, proto: Message) -> None:
        if "." in path:
            _get(proto, path.partition(".")[0]).SetInParent()
        for record in records:
            _get(proto, path).add(**record._asdict())

    def read(proto: Message) -> tuple[Any, ...]:
        records = _get(proto, path)
        return tuple(kind(*(getattr(each, name) for name in kind._fields)) for each in records)

    return Field(read, write)


_PRECISIONS = ("default", "high", "highest")
_PRECISION = _at(
    "precision_config.operand_precision",
    lambda levels: _PRECISIONS[max(levels, default=0)],
    lambda name: (0 if name == "bf16" else _PRECISIONS.index(name),) * 2,
)


def _is_total_order(proto: Message) -> bool:
    """XLA has two fields for it, and a newer one fills in only the second."""
    return bool(proto.comparison_type == "TOTALORDER" or proto.comparison_order == "TOTAL")


def _write_total_order(is_total: bool, proto: Message) -> None:
    proto.comparison_type, proto.comparison_order = "TOTALORDER" * is_total, "TOTAL" * is_total


_TRANSPOSE = "triangular_solve_options.transpose_a"
_DIMENSIONS = {"dimensions": _at("dimensions")}
_DIMENSION = {"dimension": _at("dimensions", lambda dims: dims[0], lambda dim: (dim,))}
_WINDOW = {"window": _records("window.dimensions", Window)}
_SCATTER_NUMBERS = """update_window_dims inserted_window_dims scatter_dims_to_operand_dims
    index_vector_dim input_batching_dims scatter_indices_batching_dims""".split()


def _write_conjugate(conjugate: bool, proto: Message) -> None:
    proto.triangular_solve_options.transpose_a += conjugate


def _read_groups(proto: Message) -> Groups:
    """No groups at all stands for one group of every device."""
    if proto.HasField("mesh_axes_replica_group_list"):
        raise Unimplemented(f"kiln cannot read the groups of {proto.name}: they are mesh axes.")
    if proto.HasField("iota_collective_device_list"):
        iota = proto.iota_collective_device_list
        return tuple(map(tuple, iota_devices(iota).reshape(iota.num_replica_groups, -1).tolist()))
    listed = proto.replica_groups or proto.collective_device_list.replica_groups
    return tuple(tuple(group.replica_ids) for group in listed)


def _write_groups(groups: Groups, proto: Message) -> None:
    for group in groups:
        proto.collective_device_list.replica_groups.add(replica_ids=group)


def _write_pairs(pairs: Groups, proto: Message) -> None:
    for source, target in pairs:
        proto.source_target_pairs.add(source=source, target=target)


_GROUPS = {"groups": Field(_read_groups, _write_groups)}
_PAIRS = Field(lambda p: tuple((x.source, x.target) for x in p.source_target_pairs), _write_pairs)

FIELDS: dict[str, dict[str, Field]] = {
    "all-gather": _GROUPS | _DIMENSION,
    "all-reduce": _GROUPS,
    "all-to-all": _GROUPS | _DIMENSION,
    "broadcast": _DIMENSIONS,
    "cholesky": {"lower": _at("cholesky_options.lower")},
    "collective-broadcast": _GROUPS,
    "collective-permute": {"pairs": _PAIRS},
    "compare": {
        "direction": _at("comparison_direction"),
        "total_order": Field(_is_total_order, _write_total_order),
    },
    "concatenate": _DIMENSION,
    "constant": {
        "literal": Field(
            lambda proto: read_literal(proto.literal),
            lambda x, proto: write_literal(x, proto.literal),
        )
    },
    "convolution": {
        "numbers": _record("convolution_dimension_numbers", ConvolutionNumbers),
        **_WINDOW,
        "feature_groups": _at("feature_group_count", lambda count: count or 1),
        "batch_groups": _at("batch_group_count", lambda count: count or 1),
        "precision": _PRECISION,
    },
    "dot": {"numbers": _record("dot_dimension_numbers", DotNumbers), "precision": _PRECISION},
    "dynamic-slice": {"sizes": _at("dynamic_slice_sizes")},
    "fft": {
        "kind": _enum("fft_type", ("FFT", "IFFT", "RFFT", "IRFFT")),
        "lengths": _at("fft_length"),
    },
    "fusion": {"kind": _at("fusion_kind")},
    "gather": {
        "numbers": _record("gather_dimension_numbers", GatherNumbers),
        "sizes": _at("gather_slice_sizes"),
    },
    "get-dimension-size": _DIMENSION,
    "get-tuple-element": {"index": _at("tuple_index")},
    "iota": _DIMENSION,
    "pad": {"padding": _records("padding_config.dimensions", Padding)},
    "parameter": {"number": _at("parameter_number")},
    "ragged-all-to-all": _GROUPS,
    "reduce": _DIMENSIONS,
    "reduce-precision": {
        "exponent_bits": _at("exponent_bits"),
        "mantissa_bits": _at("mantissa_bits"),
    },
    "reduce-scatter": _GROUPS | _DIMENSION,
    "reduce-window": _WINDOW,
    "reverse": _DIMENSIONS,
    "rng-bit-generator": {"algorithm": _enum("rng_algorithm", ("DEFAULT", "THREE_FRY", "PHILOX"))},
    "scatter": {
        "numbers": _record("scatter_dimension_numbers", GatherNumbers, _SCATTER_NUMBERS),
        "unique": _at("unique_indices"),
    },
    "select-and-scatter": _WINDOW,
    "set-dimension-size": _DIMENSION,
    "slice": {"ranges": _records("slice_dimensions", Range)},
    "sort": _DIMENSION,
    "topk": {"k": _at("k"), "largest": _at("largest")},
    "transpose": _DIMENSIONS,
    "triangular-solve": {
        "left_side": _at("triangular_solve_options.left_side"),
        "lower": _at("triangular_solve_options.lower"),
        "unit_diagonal": _at("triangular_solve_options.unit_diagonal"),
        # One enum holds both: 1 is neither, 2 a transpose, and 3 a conjugate transpose.
        "transpose": _at(_TRANSPOSE, lambda n: n > 1, lambda yes: 1 + yes),
        "conjugate": Field(lambda proto: _read(proto, _TRANSPOSE) == 3, _write_conjugate),
    },
}

OWN_OPS = frozenset(
    """allocate argsort copy-to-memory copy-to-memory-done copy-to-memory-start cumulative digamma
    eliminate exp2 fft-rows fft-stage fma fold-runs layout-constraint lgamma log2 manual map-columns
    merge-runs radix-pass grid load store
    bucket-rows merge-pairs scatter-by-owner sort-keys sort-rows""".split()
)
