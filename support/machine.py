"""All that kiln's Python asks of Linux in particular: about the processor, and this process."""

import contextlib
import functools
import math
import os
from pathlib import Path

C_LIBRARY = "libm.so.6"
"""It has the maths functions, and brings libc's too."""
OPEN_FILES = Path("/proc/self/fd")

NEOVERSE_CACHE_BYTES = {1: 64 << 10, 2: 1 << 20, 3: 32 << 20}

_IS_ARM = os.uname().machine == "aarch64"
_USUAL_CACHE_BYTES = NEOVERSE_CACHE_BYTES if _IS_ARM else {1: 32 << 10, 2: 512 << 10, 3: 8 << 20}
_HWCAP, _HWCAP2 = 16, 26
# By LLVM's name: the entry of the auxiliary vector, and the bit in it.
_ARM_FEATURES = {
    "fp-armv8": (_HWCAP, 0),
    "neon": (_HWCAP, 1),
    "fullfp16": (_HWCAP, 10),
    "dotprod": (_HWCAP, 20),
    "i8mm": (_HWCAP2, 13),
    "bf16": (_HWCAP2, 14),
}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _quota(folder: Path) -> float:
    """The cores that one cgroup folder allows, under either version of cgroups."""
    words = _read(folder / "cpu.max").split() or [
        _read(folder / "cpu.cfs_quota_us"),
        _read(folder / "cpu.cfs_period_us"),
    ]
    if len(words) == 2 and all(word.isdecimal() for word in words):
        return int(words[0]) / int(words[1])
    return math.inf


@functools.cache
def _tightest_quota(root: Path) -> float:
    cores = math.inf
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            # The kernel may list version 1's controllers in another order than their folder does.
            for name in {controllers, "cpu", "cpu,cpuacct"} if controllers else {""}:
                mount = root / "sys/fs/cgroup" / name
                cores = min(cores, *(_quota(mount / each) for each in (group, *group.parents)))
    return cores


def _asked_for() -> float:
    """The limit in the first of XLA's two variables that holds a number."""
    for name in ("PJRT_NPROC", "NPROC"):
        with contextlib.suppress(KeyError, ValueError):
            return int(os.environ[name])
    return math.inf


def usable_cores(root: Path = Path("/")) -> int:
    """The least of the affinity mask, the quotas on our cgroup or above it, and `NPROC`."""
    limits = len(os.sched_getaffinity(0)), _tightest_quota(root), _asked_for()
    return max(1, math.ceil(min(limits)))


@functools.cache
def cache_bytes(level: int) -> int:
    """The size of one core's data cache at `level`."""
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(folder / "size").removesuffix("K")
        is_data = _read(folder / "type") != "Instruction"
        if _read(folder / "level") == str(level) and is_data and size.isdecimal():
            return int(size) * 1024
    return _USUAL_CACHE_BYTES[level]


def arm_features() -> dict[str, bool]:
    """Whether this process may use each feature that kiln knows. Empty on other processors."""
    if not _IS_ARM:
        return {}
    import ctypes

    entry = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return {name: bool(entry(key) >> bit & 1) for name, (key, bit) in _ARM_FEATURES.items()}


def threads_per_core(root: Path = Path("/")) -> int:
    """How many hardware threads share the first core, and so its caches."""
    mask = _read(root / "sys/devices/system/cpu/cpu0/topology/thread_siblings")
    return max(int(mask.replace(",", "") or "0", 16).bit_count(), 1)


@functools.cache
def processor_identity() -> str:
    """The model and feature flags: equal on two machines that can share generated code."""
    # Under an emulator, the file may describe the machine that runs it.
    lines = [name for name, is_present in arm_features().items() if is_present]
    with open("/proc/cpuinfo") as file:
        for line in file:
            if not line.strip():
                break
            if line.startswith(("model", "cpu family", "flags", "Features", "CPU part")):
                lines.append(line)
    return "".join(lines)


def memory_map() -> str:
    """A line for each mapping of this process. That of a file ends with its path."""
    return Path("/proc/self/maps").read_text()


def file_in_memory(name: str) -> Path:
    """A new empty file, which only this process has and which ends with it."""
    import ctypes  # Conda's Pythons are built without `os.memfd_create`.

    close_on_exec = 1
    return OPEN_FILES / str(ctypes.CDLL(None).memfd_create(name.encode(), close_on_exec))


def host_identity() -> str:
    """Equal in processes that share a loopback. Two machines or containers may have one name."""
    network = Path("/proc/self/ns/net")
    namespace = network.readlink() if network.is_symlink() else ""
    return f"{os.uname().nodename} {_read(Path('/proc/sys/kernel/random/boot_id'))} {namespace}"


def is_runnable(native_id: int) -> bool:
    """Whether this process's thread is running, or only waiting for a core."""
    return "\nState:\tR" in _read(Path(f"/proc/self/task/{native_id}/status"))
