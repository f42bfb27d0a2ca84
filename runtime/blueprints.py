"""All that an executable is compiled from. It is stored, so that a later kiln can start over."""

import functools
from typing import NamedTuple

from google.protobuf.message import DecodeError

from jax_kiln import protos
from jax_kiln.hlo.devices import Devices
from jax_kiln.hlo.formats.bytecode import Code
from jax_kiln.hlo.formats.digests import Digests
from jax_kiln.protos import Message
from jax_kiln.runtime.tuning.tables import Tables
from jax_kiln.support.errors import InvalidArgument
from jax_kiln.support.options import Options
from jax_kiln.support.records import record


class Request(NamedTuple):
    """What kiln needs from XLA's compile options."""

    devices: Devices | None
    """None leaves it to the program."""
    options: Options


@functools.lru_cache(256)
def _parsed(compile_options: bytes) -> tuple[Devices | None, tuple[int, ...], dict[str, object]]:
    try:
        proto = protos.CompileOptionsProto.FromString(compile_options)
    except DecodeError:
        raise InvalidArgument("The compile options are not a CompileOptionsProto.") from None
    wanted = proto.executable_build_options
    devices = Devices(max(wanted.num_replicas, 1), max(wanted.num_partitions, 1))
    columns = [each.replica_device_ids for each in wanted.device_assignment.computation_devices]
    assigned = [n for row in zip(*columns, strict=False) for n in row]
    if not assigned and devices == Devices() and wanted.device_ordinal > 0:
        assigned = [wanted.device_ordinal]
    overrides = {
        name: getattr(x, x.WhichOneof("value") or "string_field")
        for name, x in proto.env_option_overrides.items()
    }
    overrides = {field.name: x for field, x in wanted.debug_options.ListFields()} | overrides
    return devices if wanted.num_partitions else None, tuple(assigned), overrides


def device_ids(compile_options: bytes) -> tuple[int, ...]:
    """Replica by replica. It may be empty."""
    return _parsed(compile_options)[1]


def read_request(compile_options: bytes) -> Request:
    devices, _, overrides = _parsed(compile_options)
    return Request(devices, Options.read(overrides))


@record
class Blueprint:
    code: Code
    form: str
    compile_options: bytes = b""
    tables: Tables | None = None
    """Once it has been compiled: what the files that its options name held then."""

    @staticmethod
    def of(stored: Message) -> "Blueprint":
        tables = Tables(
            *(getattr(stored, x) if stored.HasField(x) else None for x in Tables._fields)
        )
        return Blueprint(stored.source, stored.source_format, stored.compile_options, tables)

    @functools.cached_property
    def digests(self) -> Digests:
        return Digests(self.code)

    def store_in(self, executable: Message) -> None:
        from jax_kiln.hlo.formats.reading import lasting_form

        executable.source, executable.source_format = lasting_form(bytes(self.code), self.form)
        executable.compile_options = self.compile_options
        for name, table in (self.tables or Tables())._asdict().items():
            if table is not None:
                setattr(executable, name, table)
