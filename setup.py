"""Only what the declarative files cannot say: the C library, and that it serves every Python."""

from setuptools import setup

setup(
    cffi_modules=["pjrt_c_api_shim/build_native.py:builder"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
