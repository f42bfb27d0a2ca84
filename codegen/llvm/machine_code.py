"""LLVM IR to object code.

The result depends only on the arguments, and only llvmlite is imported.
"""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm

HAS_VARIABLES = '"has-variables"'
"""A function's attribute: its stack slots are a loop's state, which belongs in registers."""
WALKS_POINTERS = '"walks-pointers"'
"""A function's attribute: it is worth strength reduction, which takes a sixth of LLVM's time."""

# They find nothing in code that is already hoisted and shared.
_IDLE_PASSES = ("disable-copyprop", "disable-machine-sink", "disable-postra-machine-sink")
_FLOAT_SELECT = re.compile(r"select i1 \S+ (float|double) ")
_options_lock = threading.Lock()


class Processor(NamedTuple):
    triple: str
    name: str
    features: tuple[str, ...]
    lacks: tuple[str, ...]
    """Its name implies features too, which a hypervisor may have hidden."""


BASELINE = Processor(llvm.get_process_triple(), "", (), ())
"""Any processor of this machine's architecture."""


@functools.cache
def _target_machine(processor: Processor, is_optimised: bool) -> Any:
    if processor.triple.split("-")[0] == BASELINE.triple.split("-")[0]:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # Switching one off also switches off those that need it, so these come last.
    switches = [*(f"+{x}" for x in processor.features), *(f"-{x}" for x in processor.lacks)]
    if {"avx512vnni", "avxvnni"} & set(processor.features):
        switches.append("+fast-dpwssd")  # Or LLVM splits it in two, for the sake of latency.
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, ",".join(switches), opt=int(is_optimised), reloc="pic", codemodel="small"
    )


def _parse(text: str, machine: Any) -> Any:
    # A context of its own frees its types and constants with it.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()  # The code generator aborts the process on bad IR; this raises.
    if HAS_VARIABLES in text:
        _promote_variables(module, machine)
    return module


def _promote_variables(module: Any, machine: Any) -> None:
    passes = llvm.create_new_function_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    for function in module.functions:
        if any(HAS_VARIABLES.encode() in each for each in function.attributes):
            passes.run(function, builder)


def suits_quick_selection(text: str) -> bool:
    """LLVM's quick way of choosing instructions selects between floats with a vector instruction.
    It folds a load into that, which then reads 16 bytes where there may be only 4."""
    return not _FLOAT_SELECT.search(text)


@contextlib.contextmanager
def _skipping_passes(text: str, is_optimised: bool = True) -> Iterator[None]:
    """Those that `text` does not need.

    LLVM's options are the whole process's, so they are put back for Numba and its like.
    """
    names = (_IDLE_PASSES + ("disable-lsr",) * (WALKS_POINTERS not in text)) * is_optimised
    with _options_lock:
        try:
            for name in names:
                llvm.set_option("kiln", f"-{name}=true")
            yield
        finally:
            for name in names:
                llvm.set_option("kiln", f"-{name}=false")


def object_code(text: str, is_worth_optimising: bool, processor: Processor) -> bytes:
    is_optimised = is_worth_optimising or not suits_quick_selection(text)
    with _skipping_passes(text, is_optimised):
        machine = _target_machine(processor, is_optimised)
        with _parse(text, machine) as module:
            return bytes(machine.emit_object(module))


def assembly(text: str, processor: Processor) -> str:
    machine = _target_machine(processor, True)
    with _skipping_passes(text), _parse(text, machine) as module:
        return str(machine.emit_assembly(module))


@functools.cache
def host_features(present: bool = True) -> tuple[str, ...]:
    from jax_kiln.support.machine import arm_features

    # On AArch64, LLVM reports none of the features that products use.
    features = arm_features() or llvm.get_host_cpu_features()
    return tuple(sorted(name for name, x in features.items() if x == present))
