"""DLPack between a GPU's arrays and a library that has streams of its own."""

import pytest

from tests.gpu.emulation import emulated_output

EXCHANGE = """
import ctypes, gc, jax, jax.numpy as jnp, numpy as np
from ctypes import c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_void_p, byref, POINTER
from numpy.testing import assert_array_equal
from tests.gpu.scenarios import X, compiled, driver, on_hold

class Tensor(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("device", c_int32 * 2), ("rank", c_int32), ("code", c_uint8),
                ("bits", c_uint8), ("lanes", c_uint16), ("dims", POINTER(c_int64)),
                ("strides", POINTER(c_int64)), ("offset", c_size_t), ("owner", c_void_p),
                ("deleter", ctypes.CFUNCTYPE(None, c_void_p))]
python = ctypes.pythonapi
python.PyCapsule_GetPointer.restype, python.PyCapsule_New.restype = c_void_p, ctypes.py_object
def tensor_in(capsule):
    return Tensor.from_address(python.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor"))
def copy(target, source):
    assert driver.cuMemcpyAsync(c_void_p(target), c_void_p(source), c_size_t(X.nbytes), stream) == 0

step, donating = (compiled(lambda x: x + 1, X, donate_argnums=n) for n in ((), 0))
step(X).block_until_ready()
stream, theirs, event = c_void_p(), c_void_p(), c_void_p()
driver.cuStreamCreate(byref(stream), 1)
driver.cuEventCreate(byref(event), 2)
driver.cuMemAlloc_v2(byref(theirs), c_size_t(X.nbytes))
returned = []

class Theirs:
    tensor = Tensor(theirs, (2, 0), 1, 0, 32, 1, (c_int64 * 1)(X.size))
    tensor.deleter = type(tensor.deleter)(returned.append)
    def __dlpack_device__(self):
        return 2, 0
    def __dlpack__(self, stream, **_):
        driver.cuEventRecord(event, globals()["stream"])
        driver.cuStreamWaitEvent(c_void_p(stream), event, 0)
        return python.PyCapsule_New(byref(self.tensor), b"dltensor", None)

with on_hold(kernels=2):
    ours = step(X)
    capsule = ours.__dlpack__(stream=stream.value)
    assert tensor_in(capsule).data == ours.unsafe_buffer_pointer()
    copy(theirs.value, tensor_in(capsule).data)
    imported = jnp.from_dlpack(Theirs())
    assert imported.unsafe_buffer_pointer() == theirs.value and imported.device == ours.device
    result = step(imported)
    del imported
    gc.collect()
    assert not returned
assert_array_equal(result, X + 2)
step(X).block_until_ready()
assert len(returned) == 1

assert ours.__dlpack_device__() == (2, 0)
assert donating(ours).unsafe_buffer_pointer() != tensor_in(capsule).data
for dtype in ("bfloat16", "bool", "complex64", "uint8", "float8_e4m3fn"):
    x = jax.device_put(np.arange(6).reshape(2, 3).astype(dtype))
    again = jnp.from_dlpack(x)
    assert again.unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    assert_array_equal(again, x, strict=True)

def in_use():
    gc.collect()
    step(X).block_until_ready()
    jax.live_arrays()
    return jax.devices()[0].memory_stats()["bytes_in_use"]
before = in_use()
del capsule
assert in_use() == before - X.nbytes
"""


@pytest.mark.parametrize("platform", ["kiln_cuda", "kiln_as_cuda"])
def test_memory_is_shared_both_ways_in_stream_order(platform):
    emulated_output("-c", EXCHANGE, JAX_PLATFORMS=platform)
