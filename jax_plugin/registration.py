"""What JAX calls at start-up, in every process. It must be quick, and change no other backend."""

import atexit
import functools
import hashlib
import importlib.util
import os
from pathlib import Path
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jaxlib import xla_client

from jax_kiln import _native, gates
from jax_kiln.support import machine
from jax_kiln.support.errors import FailedPrecondition
from jax_kiln.support.options import Options

VERSION = "0.1.0"
PLATFORMS = ("kiln", "kiln_cuda")

_PRIORITY = -100  # Below the CPU's, so that kiln is the default only when it is asked for.


@functools.cache
def _compiler_digest() -> str:
    """Changes whenever the same program might compile differently: JAX's cache sees only this."""
    digest = hashlib.sha256(machine.processor_identity().encode())
    for package in ("jax_kiln.hlo", "jax_kiln.codegen"):
        for path in sorted(_folder(package).rglob("*.py")):
            digest.update(path.read_bytes())
    for package in ("llvmlite", "triton"):
        if importlib.util.find_spec(package):
            digest.update(
                str(sorted(x.name for x in _folder(package).parent.glob(f"{package}-*"))).encode()
            )
    return digest.hexdigest()[:16]


def _version(target: str) -> str:
    return f"kiln {VERSION} ({target}, {_compiler_digest()})"


def _folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).parent


def _is_selected(platform: str) -> bool:
    return platform in (jax.config.jax_platforms or "").split(",")


def _device_count() -> int:
    if jax.config.jax_num_cpu_devices > 0:
        return int(jax.config.jax_num_cpu_devices)
    _, found, rest = os.environ.get("XLA_FLAGS", "").partition(
        "--xla_force_host_platform_device_count="
    )
    return int(rest.split()[0]) if found else 1


def _client_options(platform: str) -> dict[str, Any]:
    if platform == "kiln_cuda" and not _is_selected(platform):
        raise FailedPrecondition("kiln_cuda starts only when JAX_PLATFORMS names it.")
    if platform == "kiln_cuda" and not importlib.util.find_spec("triton"):
        raise FailedPrecondition("kiln_cuda needs Triton, which comes with kiln's extra [cuda].")
    if not _is_selected(platform) and distributed.global_state.num_processes > 1:
        raise FailedPrecondition("With several processes, kiln starts only when it is selected.")
    options = Options.read()
    return {
        "name": platform,
        "version": _version(options.cpu),
        "num_devices": _device_count(),
        "num_threads": options.num_threads or machine.usable_cores(),
    }


class _ImaginedTopology:
    """What `jax.experimental.topologies` needs. Its devices are those of a client that only
    compiles, since jaxlib's own such client holds the GIL while it waits for the compiler."""

    def __init__(self, platform: str, target: str = "", num_devices: int = 0) -> None:
        target = target or ("sm_90" if platform == "kiln_cuda" else Options.read().cpu)
        options: dict[str, Any] = {"name": platform, "version": _version(target), "target": target}
        if not xla_client.pjrt_plugin_initialized(platform):
            xla_client.initialize_pjrt_plugin(platform)
        options |= {"num_devices": num_devices or _device_count()}
        self._client = xla_client.make_c_api_client(platform, options, None)

    def _make_compile_only_devices(self) -> Any:
        return self._client.devices()


def initialize() -> None:
    for platform in PLATFORMS:
        options = functools.partial(_client_options, platform)
        xla_bridge.register_plugin(
            platform, priority=_PRIORITY, library_path=_native.__file__, options=options
        )
        xla_bridge._topology_factories[platform] = functools.partial(_ImaginedTopology, platform)
        factory = xla_bridge._backend_factories[platform]
        # A client that fails would otherwise break JAX for programs that never asked for it.
        factory.fail_quietly, factory.experimental = not _is_selected(platform), False
    gates.open_all(PLATFORMS)
    atexit.register(_native.lib.kiln_drain_all)
