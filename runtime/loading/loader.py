"""Makes an executable ready to run. A fresh compile and a stored file both come through here."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_kiln._native import ffi, lib
from jax_kiln.codegen.binary import ENTRY_POINT, Binary
from jax_kiln.hlo.devices import Devices
from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.formats.proto_shapes import read_shape
from jax_kiln.protos import Message
from jax_kiln.runtime.loading import linker
from jax_kiln.runtime.loading.collectives import Collective
from jax_kiln.runtime.loading.transfers import plan_transfers
from jax_kiln.runtime.native_calls import CData, Owner, raise_if_error
from jax_kiln.support import ptxas
from jax_kiln.support.errors import FailedPrecondition, InvalidArgument, Unimplemented

MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")

_ALIGNMENT = 64
_LONGEST_INLINE_SECONDS = lib.KILN_BRIEF_NANOSECONDS * 1e-9
_LONGEST_UNWATCHED_SECONDS = 0.01

_loaded: dict[int, "LoadedProgram"] = {}


def devices_of(executable: Message) -> Devices:
    return Devices(executable.replicas or 1, executable.partitions or 1)


def find_device(client: CData, device_id: int) -> CData:
    if not 0 <= device_id < lib.kiln_client_device_count(client):
        raise InvalidArgument(f"The program is for device {device_id}, which does not exist.")
    return lib.kiln_client_device(client, device_id)


def gpu_architecture(device: CData) -> str:
    capability = lib.kiln_device_compute_capability(device)
    return f"sm_{capability}" if capability else ""


def _check_device(executable: Message, device: CData) -> None:
    wanted, present = executable.gpu_architecture, gpu_architecture(device)
    if wanted != present:
        raise FailedPrecondition(
            f"The executable is for {wanted or 'a CPU'}, but this device is {present or 'a CPU'}."
        )


def _check_processor(executable: Message) -> None:
    from jax_kiln.codegen.llvm.machine_code import BASELINE, host_features

    if executable.triple.split("-")[0] != BASELINE.triple.split("-")[0]:
        raise FailedPrecondition(
            f"The executable is for {executable.triple}, not {BASELINE.triple}."
        )
    if missing := set(executable.cpu_features) - set(host_features()):
        raise FailedPrecondition(
            "The executable needs CPU features that this machine lacks: "
            f"{', '.join(sorted(missing))}."
        )


def _check_driver(cubin: bytes) -> None:
    """A driver loads the cubins of every CUDA with its own major version, or an older one."""
    major, rest = divmod(lib.kiln_cuda_driver_version(), 1000)
    version = ptxas.version_in(cubin)
    if version and int(version.split(".")[0]) > major:
        raise FailedPrecondition(
            f"The kernels were assembled for CUDA {version}, but NVIDIA's driver supports only "
            f"{major}.{rest // 10}. Update the driver, or install a Triton for CUDA {major}."
        )


def _memory_number(kind: str) -> int:
    if kind not in MEMORY_KINDS:
        raise Unimplemented(f"kiln has no {kind!r} memory, only {', '.join(MEMORY_KINDS)}.")
    return MEMORY_KINDS.index(kind)


class LoadedProgram(Owner):
    """Owns a `kiln_program` and all that it points to, until the C core has no more use for it."""

    def __init__(
        self,
        binary: Binary,
        devices: Sequence[CData],
        type_number: Callable[[DType], int],
        has_code: bool = True,
    ) -> None:
        """Unless it `has_code`, calls of it wait until `program.compiled` is set."""
        super().__init__()
        executable = binary.proto
        collect_unused()
        self.devices = list(devices)
        self.local = {n: x for n, x in enumerate(devices) if lib.kiln_device_is_local(x)}
        """By their numbers in the program. If there are none, it is only described."""
        for device in self.local.values():
            _check_device(executable, device)
        if self.local and not binary.is_for_this_processor:
            _check_processor(executable)
        self.program = program = self.new("kiln_program", {"references": 1})
        self._code: linker.Linked | None = None
        self._gpu_modules: list[tuple[CData, CData]] = []
        self._launch_count = 0
        self.label = ""
        """What tells it from another load of the executable, if it has Python functions."""
        self.tallies = np.zeros(0, np.int64)
        """Empty until a profiler wants them."""
        _loaded[_key(program)] = self
        try:
            self._describe(executable, type_number)
            if self.local:
                self._add_members(executable)
            if has_code:
                self.set_code(binary)
            else:
                program.compiled = lib.kiln_event_new()
        except BaseException:
            lib.kiln_program_release(program)
            raise

    def _describe(self, executable: Message, type_number: Callable[[DType], int]) -> None:
        def c_shape(array: Message) -> tuple[Any, ...]:
            shape = read_shape(array.shape)
            dims = self.array("int64_t", shape.dims)
            layout = self.array("int64_t", shape.minor_to_major)
            return type_number(shape.dtype), shape.dtype.itemsize, shape.rank, dims, layout

        program = self.program
        program.parameter_count = len(executable.parameters)
        program.result_count = len(executable.results)
        program.parameters = self.array("kiln_shape", list(map(c_shape, executable.parameters)))
        results = [
            (c_shape(x), _memory_number(x.memory_kind), x.donor if x.HasField("donor") else -1)
            for x in executable.results
        ]
        program.results = self.array("kiln_result", results)
        program.device_count = len(self.devices)
        program.partition_count = devices_of(executable).partitions
        program.devices = self.array("kiln_device *", self.devices)

    def set_code(self, binary: Binary) -> None:
        program, executable = self.program, binary.proto
        program.binding_count = len(executable.bindings)
        bindings = [(x.space, x.number, x.offset) for x in executable.bindings]
        program.bindings = self.array("kiln_binding", bindings)
        program.arena_bytes = executable.arena_bytes
        program.scratch_bytes = executable.scratch_bytes_per_thread
        program.host_arena_bytes = executable.host_arena_bytes
        may_wait = len(self.devices) > 1 and len(executable.exchanges) > 0
        seconds = executable.estimated_seconds * len(self.local)
        program.runs_inline = seconds <= _LONGEST_INLINE_SECONDS and not may_wait
        program.is_interruptible = may_wait or seconds > _LONGEST_UNWATCHED_SECONDS
        if self.local:
            self._set_constants(binary)
            self._link(executable)

    def _add_members(self, executable: Message) -> None:
        program = self.program
        processes = list(map(lib.kiln_device_process, self.devices))
        has_nccl = bool(executable.gpu_architecture)
        transfers, parts = plan_transfers(executable.exchanges, processes, [*self.local], has_nccl)
        described = [(*x[:-1], self._collective(x.collective)) for x in transfers]
        program.transfers = self.array("kiln_transfer", described)
        members = [
            {
                "device": device,
                "number": number,
                "launches": self._gpu_launches(executable, device, part.skipped_launches),
                "transfers": self.array("int32_t", part.transfers),
                "first_transfers": self.array("int32_t", part.first_transfers),
            }
            for (number, device), part in zip(self.local.items(), parts, strict=True)
        ]
        program.members = self.array("kiln_member", members)
        program.transfer_count, program.member_count = len(transfers), len(members)
        self._launch_count = len(executable.gpu_launches)

    def _collective(self, collective: Collective | None) -> CData:
        if not collective:
            return ffi.NULL
        ids = [lib.kiln_device_id(self.devices[number]) for number in collective.members]
        return self.new("kiln_collective", (*collective[:-1], len(ids), self.array("int32_t", ids)))

    def _set_constants(self, binary: Binary) -> None:
        pool, count = (
            np.frombuffer(binary.proto.constants, np.uint8),
            1 + len(binary.large_constants),
        )
        for member in self.program.members[0 : self.program.member_count]:
            member.constants = self.array("kiln_constants", [{}] * count)
        self.program.constants_count = count
        for number, data in enumerate([pool, *binary.large_constants]):
            lends = number > 0 and data.ctypes.data % _ALIGNMENT == 0
            place = ffi.from_buffer(self.keep(data) if lends else data), len(data)
            if len(data):
                raise_if_error(lib.kiln_program_set_constants(self.program, number, *place, lends))

    def _link(self, executable: Message) -> None:
        program = self.program
        if executable.custom_calls:
            from jax_kiln.runtime.calls import custom_calls

            self.label = custom_calls.prepare_all(self, program, executable)
        # An estimate misses loops of unknown length and LAPACK, so there the last run decides.
        is_simple = len(self.devices) == 1 and not executable.gpu_architecture
        program.is_timed = is_simple and not program.runs_inline and not program.has_effects
        self._code = linker.Linked(executable.objects, ENTRY_POINT)
        program.entry_point = ffi.cast("void *", self._code.address)

    def _gpu_launches(self, executable: Message, device: CData, skipped: set[int]) -> CData:
        functions = [self._load_gpu_kernel(kernel, device) for kernel in executable.gpu_kernels]
        given, launches = list(map(self._fixed_arguments, executable.gpu_kernels)), []
        for x in executable.gpu_launches:
            kernel = executable.gpu_kernels[x.kernel]
            sizes = x.blocks * (x.first_binding not in skipped), kernel.threads, kernel.shared_bytes
            bindings = x.first_binding, x.binding_count, x.is_guarded
            edges = len(x.after), self.array("int32_t", x.after) if x.has_edges else ffi.NULL
            launches.append((functions[x.kernel], *sizes, *bindings, *edges, *given[x.kernel]))
        return self.array("kiln_launch", launches)

    def _fixed_arguments(self, kernel: Message) -> tuple[int, CData, int, CData]:
        maps = [
            (x.binding, x.element_bytes, x.swizzle, list(x.dims), x.row_bytes, list(x.box))
            for x in kernel.tensor_maps
        ]
        sizes = len(kernel.sizes), self.array("int32_t", list(kernel.sizes))
        return len(maps), self.array("kiln_tensor_map", maps), *sizes

    def _load_gpu_kernel(self, kernel: Message, device: CData) -> CData:
        _check_driver(kernel.cubin)
        module, function = ffi.new("void **"), ffi.new("void **")
        self._gpu_modules.append((device, module))
        description = kernel.cubin, kernel.name.encode(), kernel.shared_bytes
        raise_if_error(lib.kiln_cuda_load(device, *description, module, function))
        return function[0]

    def unload(self) -> None:
        for member in (self.program.members[n] for n in range(self.program.member_count)):
            for number in range(self._launch_count):
                lib.kiln_cuda_forget_graphs(member.device, member.launches + number)
        for device, module in self._gpu_modules:
            lib.kiln_cuda_unload(device, module[0])
        if self._code:
            self._code.close()
        self._kept.clear()


def _key(program: CData) -> int:
    return int(ffi.cast("uintptr_t", program))


def loaded_program(program: CData) -> LoadedProgram:
    return _loaded[_key(program)]


def collect_unused() -> None:
    program = lib.kiln_collect_programs()
    while program != ffi.NULL:
        unused, program = _loaded.pop(_key(program)), program.next_unused
        unused.unload()
