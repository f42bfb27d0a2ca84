// The FFI handlers that test_as_cuda.py calls.
#include <cstring>

#include "cuda.h"
#include "xla/ffi/api/ffi.h"
using namespace xla::ffi;

// It returns, and so frees its scratch, before any of its copies has run.
static Error SwapHalves(CUstream stream, ScratchAllocator scratch, AnyBuffer x, Result<AnyBuffer> y) {
  size_t half = x.size_bytes() / 2;
  auto from = CUdeviceptr(x.untyped_data()), to = CUdeviceptr(y->untyped_data());
  auto spare = CUdeviceptr(*scratch.Allocate(2 * half, 1024));
  CUmemorytype kind;
  for (CUdeviceptr each : {from, to, spare})
    if (cuPointerGetAttribute(&kind, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, each) || kind != CU_MEMORYTYPE_DEVICE)
      return Error::InvalidArgument("not a GPU's memory");
  if (spare % 1024 || cuMemcpyAsync(spare, from, 2 * half, stream) || cuMemcpyAsync(to, spare + half, half, stream) ||
      cuMemcpyAsync(to + half, spare, half, stream))
    return Error::Internal("a copy failed");
  return Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(swap_halves, SwapHalves,
    Ffi::Bind().Ctx<PlatformStream<CUstream>>().Ctx<ScratchAllocator>().Arg<AnyBuffer>().Ret<AnyBuffer>());

static Error CopyOnHost(AnyBuffer x, Result<AnyBuffer> y) {
  std::memcpy(y->untyped_data(), x.untyped_data(), x.size_bytes());
  return Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(copy_on_host, CopyOnHost, Ffi::Bind().Arg<AnyBuffer>().Ret<AnyBuffer>());

struct Filler {
  static inline TypeId id = {};
  int32_t byte;
};
TypeId *filler_id = &Filler::id;
TypeInfo filler_info = MakeTypeInfo<Filler>();

static ErrorOr<std::unique_ptr<Filler>> Start() { return std::make_unique<Filler>(Filler{1}); }
static Error Fill(CUstream stream, Filler *state, Result<AnyBuffer> y) {
  cuMemsetD8Async(CUdeviceptr(y->untyped_data()), state->byte++, y->size_bytes(), stream);
  return Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(start, Start, Ffi::BindInstantiate());
XLA_FFI_DEFINE_HANDLER_SYMBOL(fill, Fill,
    Ffi::Bind().Ctx<PlatformStream<CUstream>>().Ctx<State<Filler>>().Ret<AnyBuffer>());
