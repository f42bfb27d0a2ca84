"""Executables in the store. Finding one imports none of the compiler.

An entry has no source lines, since today's may be other ones, and none of the user's data: each
such constant is a hole, which is filled from the program that asks.
"""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from jax_kiln import protos
from jax_kiln.codegen.binary import Binary
from jax_kiln.codegen.extensions import costs
from jax_kiln.hlo.literal import DATA_BYTES, Array, Literal
from jax_kiln.protos import Message
from jax_kiln.runtime.jobs import Job
from jax_kiln.support.store import store_for

_LONGEST_ATTRIBUTES = 4 * DATA_BYTES  # As text. Longer ones may hold an array.


def uses_store(job: Job) -> bool:
    """These options are for what happens while compiling, or write source lines into the code."""
    return not (job.options.dump or job.options.check or job.options.profile)


def _has_declared_costs(executable: Message) -> bool:
    return any(call.target in costs for call in executable.custom_calls)


def _contents(path: str) -> bytes:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return b""


def find(job: Job) -> Binary | None:
    if not uses_store(job) or not (found := store_for(job.options).find(job.key)):
        return None
    entry = protos.StoredProgram.FromString(found)
    executable, large_constants = entry.executable, list[Array]()
    is_retuned = any(_contents(path) != result for path, result in entry.tuning.items())
    if is_retuned or _has_declared_costs(executable):
        return None
    pool = bytearray(executable.constants)
    for each in entry.constants:
        is_hole = each.HasField("sha256")
        data = (
            job.blueprint.digests.data[each.sha256] if is_hole else np.frombuffer(each.table, "u1")
        )
        if each.HasField("offset"):
            pool[each.offset : each.offset + len(data)] = data.data
        else:
            large_constants.append(data)
    executable.constants = bytes(pool)
    return Binary(executable, large_constants, job.is_for_this_processor)


def _add_constants(
    entry: Message, job: Job, binary: Binary, pooled: Mapping[Literal, int], has_data: bool
) -> bool:
    """Returns whether all of the user's data could be left out."""
    digests, pool = job.blueprint.digests, bytearray(binary.proto.constants)
    constants: list[tuple[Array, int | None]] = [(each, None) for each in binary.large_constants]
    if has_data:
        constants += [
            (x.bytes, offset) for x, offset in pooled.items() if len(x.bytes) > DATA_BYTES
        ]
    for data, offset in constants:
        if not has_data:  # The compiler made it, as it does an FFT's roots.
            entry.constants.add(table=bytes(data))
        elif (digest := digests.of_constant(data)) in digests.data:
            entry.constants.add(sha256=digest, offset=offset)
        else:
            return False
        if offset is not None:
            pool[offset : offset + len(data)] = bytes(len(data))
    entry.executable.constants = bytes(pool)
    return True


def keep(
    job: Job, binary: Binary, pooled: Mapping[Literal, int], has_data: bool, tuning: Iterable[Path]
) -> None:
    """`pooled` has the places of the small constants, and `has_data` says whether the program came
    with any constant above `DATA_BYTES`. `tuning` has the autotuner's results that it asked for."""
    calls = binary.proto.custom_calls
    has_arrays = any(len(call.attributes) > _LONGEST_ATTRIBUTES for call in calls)
    if not uses_store(job) or has_arrays or _has_declared_costs(binary.proto):
        return
    results = {str(path): _contents(str(path)) for path in tuning}
    entry = protos.StoredProgram(executable=binary.proto, tuning=results)
    for call in entry.executable.custom_calls:
        call.ClearField("origin")
    if _add_constants(entry, job, binary, pooled, has_data):
        value = entry.SerializeToString(deterministic=True)
        store_for(job.options).keep(job.key, value, f"program {binary.proto.name}")
