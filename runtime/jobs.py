"""A blueprint, with all that this machine and its environment add to it."""

import contextlib
import dataclasses
import functools

from jax_kiln.hlo.devices import Devices
from jax_kiln.runtime.blueprints import Blueprint, read_request
from jax_kiln.runtime.tuning.tables import Tables, calibration_for, read_tables
from jax_kiln.support import version
from jax_kiln.support.errors import KilnError
from jax_kiln.support.options import Options
from jax_kiln.support.records import record
from jax_kiln.support.store import key_of


def _has_gpu(architecture: str) -> bool:
    from jax_kiln.runtime.loading import direct, loader

    with contextlib.suppress(KilnError):
        return loader.gpu_architecture(direct.devices(True)[0]) == architecture
    return False


@record
class Job:
    """The compiler reads nothing else, so equal jobs give equal executables."""

    blueprint: Blueprint
    """With the tables that its options name."""
    target: str
    """Such as native, avx512 or sm_90."""
    devices: Devices | None
    options: Options
    tables: Tables
    """The blueprint's, or else the calibration that is stored for this machine."""

    @staticmethod
    def of(blueprint: Blueprint, architecture: str = "", devices_per_host: int = 0) -> "Job":
        """Without an `architecture`, the options name a CPU."""
        devices, options = read_request(blueprint.compile_options)
        if devices_per_host and not options.devices_per_host:
            options = dataclasses.replace(options, devices_per_host=devices_per_host)
        target, named = architecture or options.cpu, read_tables(options, blueprint.tables)
        tables = named._replace(calibration=calibration_for(target, options, named))
        return Job(dataclasses.replace(blueprint, tables=named), target, devices, options, tables)

    @property
    def is_for_gpu(self) -> bool:
        return self.target.startswith("sm_")

    @property
    def is_for_this_processor(self) -> bool:
        """A GPU's host program is, too."""
        return self.target == "native" or self.is_for_gpu

    def is_tuned(self, device_count: int) -> bool:
        """By default, only for a GPU that is present, whose rates the model has never measured.

        Nor for several, since each process would choose for itself and their bits could differ.
        """
        if self.options.autotune != "auto":
            return self.options.autotune != "off"
        return self.is_for_gpu and device_count == 1 and _has_gpu(self.target)

    @functools.cached_property
    def key(self) -> bytes:
        """Of its executable in the store."""
        blueprint, options = self.blueprint, self.options
        tuning = options.autotuning_folder.absolute() if self.is_tuned(1) else None
        tools = version.gpu_tools() if self.is_for_gpu else None
        machine = self.target, self.devices, self.tables, tools
        return key_of(blueprint.digests.program, blueprint.form, machine, options.shaping(), tuning)
