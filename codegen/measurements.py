"""Measured times, and estimates between and beyond them."""

import collections
import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jax_kiln import protos
from jax_kiln.protos import Message


class Table:
    """Times at points with any spacing. Near a point, time is taken to be a product of powers of
    the coordinates, fitted to the measurements around it."""

    def __init__(self, rows: Iterable[Sequence[float]]) -> None:
        """A row is some coordinates, and then seconds."""
        logs = np.log2(np.array(list(rows), float))
        self._points, self._times = logs[:, :-1], logs[:, -1]
        self.seconds = functools.lru_cache(4096)(self._seconds)

    def covers(self, *point: float) -> bool:
        return bool((np.log2(point) <= self._points.max(0)).all())

    def _seconds(self, *point: float) -> float:
        """Beyond the table, time grows in proportion to each coordinate."""
        wanted = np.log2(np.maximum(point, 1))
        inside = np.minimum(wanted, self._points.max(0))
        offsets = self._points - inside
        weights = 1 / ((offsets**2).sum(1) + 1e-3) ** 1.5
        weights /= weights.max()
        # The extra rows pull each power towards 1, which settles those that the table does not.
        prior = 1e-3 * np.median(weights) * np.eye(len(point) + 1)[1:]
        system = np.vstack([np.c_[np.ones(len(offsets)), offsets] * weights[:, None], prior])
        fitted = np.linalg.lstsq(system, np.r_[self._times * weights, prior.sum(1)])[0]
        return float(2 ** (fitted[0] + (wanted - inside).sum()))


def peak_flops(calibration: Message) -> float:
    """Of the fastest f32 matrix product, or 0."""
    products = (x for x in calibration.gemms if x.dtype == "f32")
    return float(max((2 * x.batch * x.m * x.n * x.k / x.seconds for x in products), default=0))


class Measurements:
    """A `Calibration`, ready to be asked."""

    def __init__(self, calibration: Message | None = None) -> None:
        calibration = calibration or protos.Calibration()
        gemms, collectives = collections.defaultdict(list), collections.defaultdict(list)
        for x in calibration.gemms:
            gemms[x.dtype].append((x.batch, x.m, x.n, x.k, x.seconds))
        for x in calibration.collectives:
            collectives[x.opcode].append((x.devices, x.bytes, x.seconds))
        self.gemms = {name: Table(rows) for name, rows in gemms.items()}
        self.collectives = {name: Table(rows) for name, rows in collectives.items()}
        self.element_seconds: dict[str, float] = dict(calibration.element_seconds)
        self.is_calibrated = bool(calibration.operations_per_second)
        self._stored: bytes = calibration.SerializeToString(deterministic=True)

    def rates(self, threads: int) -> dict[str, Any]:
        """Those of a target's fields that it has measured, for each of `threads`."""
        calibration = protos.Calibration.FromString(self._stored)
        levels = sorted(
            (x.bytes / threads or math.inf, x.bytes_per_second / threads)
            for x in calibration.memory
        )
        rates = {
            "operations_per_second": calibration.operations_per_second / threads,
            "matrix_flops_per_second": peak_flops(calibration) / threads,
            "bandwidths": levels and (*levels, (math.inf, levels[-1][1])),
            "launch_seconds": calibration.launch_seconds,
            "fork_seconds": calibration.fork_seconds,
        }
        return {name: rate for name, rate in rates.items() if rate}

    def __repr__(self) -> str:
        return f"Measurements({hashlib.sha256(self._stored).hexdigest()})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _read, (self._stored,)


@functools.lru_cache(4)
def _read(stored: bytes) -> Measurements:
    return Measurements(protos.Calibration.FromString(stored))


UNMEASURED = Measurements()
