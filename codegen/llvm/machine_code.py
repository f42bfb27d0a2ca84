"""LLVM IR to object code.

The result depends only on the arguments, and only llvmlite is imported.
"""

import contextlib
import functools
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
def _target_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Switching one off also switches off those that need it, so these come last.
    switches = [*(f"+{x}" for x in processor.features), *(f"-{x}" for x in processor.lacks)]
    if {"avx512vnni", "avxvnni"} & set(processor.features):
        switches.append("+fast-dpwssd")  # Or LLVM splits it in two, for the sake of latency.
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, ",".join(switches), opt=1, reloc="pic", codemodel="small"
    )


def _parse(text: str, processor: Processor) -> Any:
    # A context of its own frees its types and constants with it.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple = processor.triple
    module.data_layout = str(_target_machine(processor).target_data)
    module.verify()  # The code generator aborts the process on bad IR; this raises.
    if HAS_VARIABLES in text:
        _promote_variables(module, _target_machine(processor))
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


@contextlib.contextmanager
def _options_for(text: str) -> Iterator[None]:
    """LLVM's options are the whole process's, so they are put back for Numba and its like."""
    skipped = _IDLE_PASSES if WALKS_POINTERS in text else (*_IDLE_PASSES, "disable-lsr")
    with _options_lock:
        for name in skipped:
            llvm.set_option("kiln", f"-{name}")
        try:
            yield
        finally:
            for name in skipped:
                llvm.set_option("kiln", f"-{name}=false")


def object_code(text: str, processor: Processor) -> bytes:
    with _parse(text, processor) as module, _options_for(text):
        return bytes(_target_machine(processor).emit_object(module))


def assembly(text: str, processor: Processor) -> str:
    with _parse(text, processor) as module, _options_for(text):
        return str(_target_machine(processor).emit_assembly(module))
