"""Gives a target what is known of this machine: its calibration, its network and a profile."""

import dataclasses
import functools
import math

from jax_kiln import protos
from jax_kiln.codegen.compiler import AnyTarget
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.gpu.target import gpu_target
from jax_kiln.codegen.measurements import Measurements
from jax_kiln.codegen.target import Link
from jax_kiln.protos import Message
from jax_kiln.runtime.tuning.tables import Tables, calibration_for
from jax_kiln.support.errors import InvalidArgument
from jax_kiln.support.options import CPU_LEVELS, Options


def _calibrated(target: AnyTarget, calibration: Message) -> AnyTarget:
    threads, measured = calibration.threads or target.threads, Measurements(calibration)
    return dataclasses.replace(
        target, measured=measured, threads=threads, **measured.rates(threads)
    )


@functools.lru_cache(16)
def _target(name: str, options: Options, calibration: bytes) -> AnyTarget:
    if not name.startswith("sm_") and name not in CPU_LEVELS:
        raise InvalidArgument(f"The target {name!r} is neither in {CPU_LEVELS} nor such as sm_90.")
    target = gpu_target(name) if name.startswith("sm_") else cpu_target(name)
    network = Link(
        options.network_round_trip or target.network.round_trip,
        options.network_speed or target.network.bytes_per_second,
    )
    target = dataclasses.replace(
        target,
        threads=1 if name.startswith("sm_") else options.threads,
        network=network,
        devices_per_host=options.devices_per_host or target.devices_per_host,
    )
    return (
        _calibrated(target, protos.Calibration.FromString(calibration)) if calibration else target
    )


def find_target(name: str, options: Options, tables: Tables | None = None) -> AnyTarget:
    """`name` is such as native, avx512 or sm_90."""
    return _target(name, options, calibration_for(name, options, tables))


def times_by_key(profile: Message) -> dict[str, float]:
    parts: dict[str, dict[str, float]] = {}
    for x in (x for x in profile.instructions if 0 <= x.seconds < math.inf):
        # A transfer's start and done have one key, and it takes both their times.
        parts.setdefault(x.key, {})["done" if "-done" in x.name else "start"] = x.seconds
    return {key: sum(times.values()) for key, times in parts.items()}
