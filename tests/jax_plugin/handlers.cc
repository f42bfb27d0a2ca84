// The FFI handlers that test_ffi.py calls.
#include <cstring>
#include <thread>

#include "xla/ffi/api/ffi.h"
using namespace xla::ffi;

static Error Scale(ScratchAllocator scratch, float by, std::string_view note,
                   Span<const int32_t> offsets, Buffer<F32> x, ResultBuffer<F32> y) {
  if (by < 0) return Error::InvalidArgument(std::string(note));
  float *scaled = static_cast<float *>(*scratch.Allocate(x.size_bytes()));
  for (size_t n = 0; n < x.element_count(); n++) scaled[n] = by * x.typed_data()[n];
  for (size_t n = 0; n < x.element_count(); n++) y->typed_data()[n] = scaled[n] + offsets[n];
  return Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(scale, Scale,
    Ffi::Bind().Ctx<ScratchAllocator>().Attr<float>("by").Attr<std::string_view>("note")
        .Attr<Span<const int32_t>>("offsets").Arg<Buffer<F32>>().Ret<Buffer<F32>>());

static Error CopyBytes(int32_t count, AnyBuffer x, Result<AnyBuffer> y) {
  std::memcpy(y->untyped_data(), x.untyped_data(), count);
  return Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(copy_bytes, CopyBytes,
    Ffi::Bind().Attr<int32_t>("count").Arg<AnyBuffer>().Ret<AnyBuffer>());

// Each task waits for all the others, so they must have a thread each.
static Error Meet(ThreadPool pool, ResultBuffer<S32> y) {
  std::atomic<int> arrived = 0, left = 0;
  int count = *y->typed_data() = pool.num_threads();
  for (int n = 0; n < count; n++)
    pool.Schedule([&, count] {
      for (arrived++; arrived < count;) std::this_thread::yield();
      left++;
    });
  while (left < count) std::this_thread::yield();
  return Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(meet, Meet, Ffi::Bind().Ctx<ThreadPool>().Ret<Buffer<S32>>());

std::atomic<int> counters;
struct Counter {
  static inline TypeId id = {};
  explicit Counter(int32_t next) : next(next) { counters++; }
  ~Counter() { counters--; }
  int32_t next;
};
TypeId *counter_id = &Counter::id;
TypeInfo counter_info = MakeTypeInfo<Counter>();
using NewCounter = ErrorOr<std::unique_ptr<Counter>>;

static NewCounter Start(int32_t first) {
  if (first < 0) return Unexpected(Error::InvalidArgument("a negative start"));
  return std::make_unique<Counter>(first);
}
static NewCounter Prepare(Counter *lasting) { return std::make_unique<Counter>(lasting->next++); }
static Error Count(Counter *prepared, ResultBuffer<S32> y) {
  *y->typed_data() = prepared->next;
  return Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(start, Start, Ffi::BindInstantiate().Attr<int32_t>("first"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(prepare, Prepare, Ffi::BindPrepare().Ctx<State<Counter>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(count, Count, Ffi::Bind().Ctx<Prepared<Counter>>().Ret<Buffer<S32>>());

// The table's version and size, and the header's.
extern "C" XLA_FFI_Error *versions(XLA_FFI_CallFrame *frame) {
  if (frame->extension_start) return nullptr;
  int32_t found[] = {frame->api->api_version.minor_version, int32_t(frame->api->struct_size),
                     XLA_FFI_API_MINOR, XLA_FFI_Api_STRUCT_SIZE};
  std::memcpy(static_cast<XLA_FFI_Buffer *>(frame->rets.rets[0])->data, found, sizeof found);
  return nullptr;
}

#if XLA_FFI_API_MINOR >= 6
static Error Locate(LogicalDeviceInfo device, ResultBuffer<S32> y) {
  *y->typed_data() = 10 * device.partition_count + device.partition_id;
  return Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(locate, Locate, Ffi::Bind().Ctx<LogicalDeviceInfo>().Ret<Buffer<S32>>());
#endif
