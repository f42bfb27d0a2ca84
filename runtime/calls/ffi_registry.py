"""Where FFI handlers are looked for, and the types of their states.

The layer that knows JAX's registries adds to both.
"""

import ctypes
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax_kiln._native import ffi, lib


class Target(NamedTuple):
    stages: Mapping[str, Any]
    """Capsules: "execute", and perhaps "instantiate", "prepare" and "initialize"."""
    is_on_gpu: bool = False
    """Whether it takes a GPU's memory and stream. Any other gets host memory."""
    is_typed: bool = True


finders: list[Callable[[str, bool], Target | None]] = []
"""Each takes a name, and whether the program runs on a GPU."""
caveats_for_gpus: list[str] = []
"""Reasons why a handler that was registered may not be found."""
_type_numbers = itertools.count(1 << 40)  # Far from XLA's, which count from 1.


def address_in(capsule: Any) -> Any:
    """None stands for a null pointer."""

    def python_api(name: str, returns: Any, *types: Any) -> Any:
        return ctypes.PYFUNCTYPE(returns, ctypes.py_object, *types)((name, ctypes.pythonapi))

    if capsule is None:
        return ffi.NULL
    name = python_api("PyCapsule_GetName", ctypes.c_char_p)(capsule)
    get_pointer = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)
    return ffi.cast("void *", get_pointer(capsule, name))


def register_type(type_id: Any, type_info: Any, needs_number: bool) -> None:
    """Both are capsules. A type that is registered with XLA gets its number there."""
    number = ffi.cast("int64_t *", address_in(type_id))
    if needs_number and not number[0]:
        number[0] = next(_type_numbers)
    lib.kiln_ffi_register_type(number, address_in(type_info))
