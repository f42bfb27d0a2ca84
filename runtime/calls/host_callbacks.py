"""Python functions that running programs call. They are FFI handlers like any other."""

import itertools
import secrets
import traceback
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jax_kiln._native import ffi
from jax_kiln.hlo.shape import Shape
from jax_kiln.runtime.calls import checks, feeds
from jax_kiln.runtime.native_calls import CData, error_for, new_error
from jax_kiln.support.errors import Code, KilnError, NotFound

_BUFFER_CALLBACK = "xla_buffer_python_cpu_callback"
PYTHON_TARGETS = (
    _BUFFER_CALLBACK,
    "xla_ffi_python_cpu_callback",
    "xla_ffi_partitioned_python_cpu_callback",
)
TARGETS = (*PYTHON_TARGETS, *feeds.HANDLERS, *checks.OBSERVERS)
KEY_ATTRIBUTE = "index"

Callback = Callable[..., Sequence[Any]]

# PJRT has no way to carry a function, so the program carries a key. Keys differ between processes,
# so a program from a cache cannot call the wrong function.
_callbacks: weakref.WeakValueDictionary[int, Callback] = weakref.WeakValueDictionary()
_keys = itertools.count(secrets.randbits(62))


def register(callback: Callback) -> int:
    """The caller keeps it alive until the program is loaded."""
    key = next(_keys)
    _callbacks[key] = callback
    return key


def bind(
    target: str, attributes: dict[str, Any], operands: list[Shape], results: list[Shape]
) -> Callable[[CData], object]:
    if target in checks.OBSERVERS:
        observe = checks.OBSERVERS[target](attributes)
        return lambda frame: observe(_operands(frame, operands))
    if feed := feeds.HANDLERS.get(target):
        return lambda frame: _call(partial(feed, frame, results), operands, results, frame)
    callback = _callbacks.get(int(attributes.get(KEY_ATTRIBUTE, -1)))
    if callback is None:
        raise NotFound("The program calls a Python function that does not exist in this process.")
    call = _lend if target == _BUFFER_CALLBACK else _call
    return partial(call, callback, operands, results)


def _view(buffer: CData, shape: Shape) -> Any:
    if not shape.nbytes:
        return np.empty(shape.dims, shape.dtype.numpy) if shape.is_array else None
    strides = [stride * shape.dtype.itemsize for stride in shape.strides]
    memory = ffi.buffer(buffer.data, shape.nbytes)
    return np.ndarray(shape.dims, shape.dtype.numpy, memory, 0, strides)


def _operands(frame: CData, shapes: list[Shape]) -> list[Any]:
    return [_view(frame.operands.buffers[n], shape) for n, shape in enumerate(shapes)]


def _call(callback: Callback, operands: list[Shape], results: list[Shape], frame: CData) -> None:
    # Copies, because the function may keep them after the program has reused the memory.
    views = _operands(frame, operands)
    answers = callback(*(None if view is None else view.copy() for view in views))
    for n, (shape, answer) in enumerate(zip(results, answers, strict=True)):
        if shape.nbytes:
            _view(frame.results.buffers[n], shape)[...] = answer


def _lend(callback: Callback, operands: list[Shape], results: list[Shape], frame: CData) -> None:
    """The function writes the results itself, and may not keep the memory."""
    inputs = _operands(frame, operands)
    for view in inputs:
        view.flags.writeable = False
    outputs = (_view(frame.results.buffers[n], shape) for n, shape in enumerate(results))
    callback(frame.context.device, *inputs, *outputs)


@ffi.def_extern(onerror=error_for)  # type: ignore[untyped-decorator]
def python_host_callback(frame: CData) -> CData:
    try:
        ffi.from_handle(frame.context.call.state.object)(frame)
    except KilnError as error:
        return new_error(error.code, str(error))
    except Exception:
        return new_error(Code.INTERNAL, f"A host callback failed:\n{traceback.format_exc()}")
    return ffi.NULL
