"""The function table, seen as any C client sees it."""

import ctypes
import re
from pathlib import Path

from jax_kiln import _native

HEADER = (Path(__file__).parents[2] / "pjrt_c_api_shim/native/slots.h").read_text()
SLOTS = re.findall(r"X\((\w+)\)", HEADER.partition("#define PJRT_LAYOUTS_SLOTS")[0])
WORDS_BEFORE_SLOTS = 5
UNIMPLEMENTED = 12

library = ctypes.CDLL(_native.__file__)
library.GetPjrtApi.restype = ctypes.POINTER(ctypes.c_size_t)
table = library.GetPjrtApi()


def call(name, *fields):
    args = (ctypes.c_size_t * 16)(16 * 8, 0, *fields)
    function = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(
        table[WORDS_BEFORE_SLOTS + SLOTS.index(name)]
    )
    return function(args), list(args[2:])


def test_every_slot_is_filled():
    assert table[0] == 8 * (WORDS_BEFORE_SLOTS + len(SLOTS)) and len(SLOTS) == 138
    assert all(table[WORDS_BEFORE_SLOTS + n] for n in range(len(SLOTS)))


def test_what_is_not_built_says_so_by_name():
    error, _ = call("Client_DmaMap")
    _, (_, code, *_) = call("Error_GetCode", error)
    _, (_, message, size, *_) = call("Error_Message", error)
    assert (code, ctypes.string_at(message, size)) == (
        UNIMPLEMENTED,
        b"kiln does not implement PJRT_Client_DmaMap.",
    )
    call("Error_Destroy", error)


def test_an_event_calls_back_when_it_is_set():
    seen = []
    callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)(
        lambda *args: seen.append(args)
    )
    _, (event, *_) = call("Event_Create")
    call("Event_OnReady", event, ctypes.cast(callback, ctypes.c_void_p).value, 42)
    assert (seen, call("Event_IsReady", event)[1][1]) == ([], 0)
    call("Event_Set", event)
    assert (seen, call("Event_IsReady", event)[1][1]) == ([(0, 42)], 1)
    call("Event_Destroy", event)
