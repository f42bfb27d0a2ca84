"""Writes down all that PJRT may ask about an executable, for the C getters to read."""

from collections.abc import Sequence
from typing import Any

from jax_kiln import protos
from jax_kiln._native import ffi
from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.formats.proto_shapes import dynamic_dims, read_shape
from jax_kiln.hlo.shape import Shape
from jax_kiln.protos import Message
from jax_kiln.runtime.loading import metadata
from jax_kiln.runtime.loading.loader import LoadedProgram, devices_of
from jax_kiln.runtime.native_calls import CData, Owner

_PJRT_TYPES = """invalid pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 bf16 c64 c128 f8e5m2
    f8e4m3fn f8e4m3b11fnuz f8e5m2fnuz f8e4m3fnuz s4 u4 token s2 u2 f8e4m3 f8e3m4
    f8e8m0fnu f4e2m1fn s1 u1 f6e2m3fn f6e3m2fn f8e5m3fnu""".split()
_FLOAT_VALUE = 3


def pjrt_type(dtype: DType) -> int:
    return _PJRT_TYPES.index(dtype.name)


def _without_size_vectors(arrays: Sequence[Message]) -> Sequence[Message]:
    return arrays[: len(arrays) - sum([any(x.shape.is_dynamic_dimension) for x in arrays])]


def _dimensions(owner: Owner, dims: Sequence[int]) -> tuple[CData, int]:
    return owner.array("size_t", dims) if dims else ffi.NULL, len(dims)


def _arrays(owner: Owner, arrays: Sequence[Message], shapes: Sequence[Shape]) -> tuple[Any, ...]:
    kinds = [owner.text(array.memory_kind.encode()) for array in arrays]
    texts = (f"{{{','.join(map(str, shape.minor_to_major))}}}" for shape in shapes)
    layouts = [owner.new("pjrt_text", owner.text(text.encode())) for text in texts]
    shardings = [owner.text(array.sharding.SerializeToString()) for array in arrays]
    is_sharded = any(array.HasField("sharding") for array in arrays)
    return (
        len(arrays),
        owner.array("const char *", [text for text, _ in kinds]),
        owner.array("size_t", [size for _, size in kinds]),
        owner.array("pjrt_text *", layouts),
        owner.array("const char *", [text for text, _ in shardings]) if is_sharded else ffi.NULL,
        owner.array("size_t", [size for _, size in shardings]),
        owner.array("pjrt_dimensions", [_dimensions(owner, dynamic_dims(x.shape)) for x in arrays]),
    )


def _memory_stats(proto: Message) -> list[int]:
    stats = metadata.memory_stats(proto)  # PJRT's struct has the proto's fields, in this order.
    return [getattr(stats, field.name) for field in stats.DESCRIPTOR.fields]


def add_analyses(described: CData, owner: Owner, proto: Message) -> None:
    """Fills in the rest of a `pjrt_executable`, which only the compiler knows."""
    costs = [
        {
            "struct_size": ffi.sizeof("pjrt_named_value"),
            "name": owner.text(name.encode()),
            "type": _FLOAT_VALUE,
            "float_value": value,
            "value_size": 1,
        }
        for name, value in sorted(proto.costs.items())
    ]
    described.costs, described.cost_count = owner.array("pjrt_named_value", costs), len(costs)
    described.memory_stats = _memory_stats(proto)
    described.is_analysed = True


def describe(
    loaded: LoadedProgram, proto: Message, device_ids: Sequence[int], compile_options: bytes
) -> CData:
    """Returns a `pjrt_executable`, with all that follows from the signature."""
    inputs, outputs = map(_without_size_vectors, (proto.parameters, proto.results))
    parameters = [read_shape(x.shape) for x in inputs]
    results = [read_shape(x.shape) for x in outputs]
    replicas, partitions = devices_of(proto)
    logical_ids = [number for device in loaded.local for number in divmod(device, partitions)]
    assignment = protos.DeviceAssignmentProto(replica_count=replicas, computation_count=partitions)
    for partition in range(partitions):
        assignment.computation_devices.add(replica_device_ids=device_ids[partition::partitions])
    return loaded.new(
        "pjrt_executable",
        {
            "program": loaded.program,
            "replicas": replicas,
            "partitions": partitions,
            "local_devices": loaded.array("kiln_device *", list(loaded.local.values())),
            "logical_ids": loaded.array("int32_t", logical_ids),
            "name": loaded.text(proto.name.encode()),
            "fingerprint": loaded.text((proto.source_digest + loaded.label).encode()),
            "device_assignment": loaded.text(assignment.SerializeToString()),
            "compile_options": loaded.text(compile_options),
            "parameters": _arrays(loaded, inputs, parameters),
            "results": _arrays(loaded, outputs, results),
            "result_types": loaded.array("int32_t", [pjrt_type(shape.dtype) for shape in results]),
            "result_dims": loaded.array("int64_t", [n for shape in results for n in shape.dims]),
            "result_ranks": loaded.array("size_t", [shape.rank for shape in results]),
        },
    )
