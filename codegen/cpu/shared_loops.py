"""Emits the tasks that share a loop's trips. Each runs the body as a host program of its own.

A task has its own context, table of buffers, counters and temporaries, and runs all of a kernel's
tasks itself.
"""

from jax_kiln.codegen.host.entry_point import CONTEXT, check_cancelled, context_field
from jax_kiln.codegen.host.steps import Sharing
from jax_kiln.codegen.llvm.writer import RARELY, Function, Unit


def in_turn(unit: Unit) -> str:
    """A function that stands in for the context's `parallel_for`, on one thread."""

    def write(f: Function) -> None:
        scratch = context_field(f, "scratch")
        with f.loop(0, "%tasks") as loop:
            f.do(f"call void %kernel(ptr %args, i64 {loop.counter}, ptr {scratch})")
        f.do("ret void")

    return unit.helper("in_turn", "void", "ptr %context, ptr %kernel, ptr %args, i64 %tasks", write)


def _own_context(f: Function, sharing: Sharing) -> str:
    own = f.stack_slot(8 * len(CONTEXT))
    fields = {
        "cancelled": context_field(f, "cancelled"),
        "scratch": f.advance("%scratch", "i8", sharing.nbytes),
        "parallel_for": in_turn(f.unit),
    }
    for n, name in enumerate(CONTEXT):
        f.do(f"store ptr {fields.get(name, 'null')}, ptr {f.advance(own, 'ptr', n)}")
    return own


def _own_buffers(f: Function, sharing: Sharing) -> str:
    """It has only the body's bindings, but is indexed as the whole table is."""
    with f.loop(0, len(sharing.bindings)) as each:
        pointer = f.emit(f"load ptr, ptr {f.advance('%args', 'ptr', each.counter)}")
        f.do(f"store ptr {pointer}, ptr {f.advance('%scratch', 'ptr', each.counter)}")
    buffers = f.advance("%scratch", "ptr", -sharing.bindings.start)
    for binding, offset in sharing.private.items():
        place = f.advance("%scratch", "i8", offset)
        f.do(f"store ptr {place}, ptr {f.advance(buffers, 'ptr', binding)}")
    return buffers


def _task(unit: Unit, body: str, trips: int, sharing: Sharing) -> str:
    f = unit.function(name := f"{body}_task", "void", "ptr %args, i64 %task, ptr %scratch")
    f.do("%context = load ptr, ptr %args")
    args = f"ptr {_own_context(f, sharing)}, ptr {_own_buffers(f, sharing)}"
    first, end = (
        f.emit(f"udiv i64 {f.emit(f'mul i64 {number}, {trips}')}, {sharing.tasks}")
        for number in ("%task", f.emit("add i64 %task, 1"))
    )
    for counter in sharing.counters:
        moved = f.emit(f"mul i32 {f.emit(f'trunc i64 {first} to i32')}, {counter.step}")
        place = f.advance("%scratch", "i8", counter.offset)
        f.do(f"store i32 {f.emit(f'add i32 {moved}, {counter.start}')}, ptr {place}")
    with f.loop(first, end):
        flag = f.emit(f"load atomic i32, ptr {context_field(f, 'cancelled')} monotonic, align 4")
        with f.when(f.emit(f"icmp ne i32 {flag}, 0"), RARELY):
            f.do("ret void")
            f.start_block(f.label("never"))
        f.emit(f"call i32 @{body}({args})")  # It fails only if it is cancelled.
    f.do("ret void")
    return name


def emit_shared_loop(f: Function, body: str, trips: int, sharing: Sharing) -> None:
    """`body` names the function for one trip."""
    task = _task(f.unit, body, trips, sharing)
    args = f.advance("%buffers", "ptr", sharing.bindings.start)
    f.do(f"store ptr %context, ptr {args}")
    callee = context_field(f, "parallel_for")
    f.do(f"call void {callee}(ptr %context, ptr @{task}, ptr {args}, i64 {sharing.tasks})")
    check_cancelled(f)
    for counter in sharing.counters:
        home = f.emit(f"load ptr, ptr {f.advance('%buffers', 'ptr', counter.binding)}")
        f.do(f"store i32 {counter.start + trips * counter.step}, ptr {home}")
