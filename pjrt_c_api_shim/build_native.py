"""Describes `jax_kiln._native` to cffi: the C core and the PJRT entry points, as one library."""

import os
import shlex
from pathlib import Path

from cffi import FFI

_RUNTIME, _SHIM = Path("runtime/native"), Path("pjrt_c_api_shim/native")
_FILES = sorted([*_RUNTIME.glob("*/*"), *_SHIM.iterdir()])

builder = FFI()
for _folder in (_RUNTIME / "core", _SHIM):
    builder.cdef((_folder / "shared.h").read_text())
builder.cdef("""
    extern "Python" {
        kiln_error *python_compile(pjrt_compile_args *);
        kiln_error *python_compile_for_topology(pjrt_topology_compile_args *);
        kiln_error *python_write_profile(pjrt_profile_args *);
        kiln_error *python_analyse(pjrt_executable *);
        kiln_error *python_load(pjrt_load_args *);
        kiln_error *python_join_processes(pjrt_join_args *);
        kiln_error *python_deserialize(pjrt_deserialize_args *);
        kiln_error *python_serialize(pjrt_serialize_args *);
        kiln_error *python_optimized_program(pjrt_optimized_program_args *);
        kiln_error *python_host_callback(ffi_call_frame *);
    }
""")
builder.set_source(
    "jax_kiln._native",
    '#include "python.c"',
    sources=[str(file) for file in _FILES if file.suffix == ".c" and file.name != "python.c"],
    depends=list(map(str, _FILES)),
    include_dirs=[str(_SHIM)],
    libraries=["dl", "pthread"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    extra_compile_args=[
        "-std=gnu11",
        "-O2",
        "-fvisibility=hidden",
        "-Wall",
        "-Wextra",
        *shlex.split(os.environ.get("KILN_CFLAGS", "")),
    ],
)
