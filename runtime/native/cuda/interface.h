/* What this folder offers. The core has it as the table in core/gpu.h, which says what each does. */
#pragma once
#include "../core/core.h"

/* The function for the table's `name` is kiln_cuda_`name`, or for a stream or mark kiln_`name`. */
#define OF_DEVICES(X) \
  X(device_count) X(open) X(enter) X(check) X(spares) X(allocate) X(free) X(memory_limit) X(lend_stream) \
  X(take_scratch) X(return_scratch) X(upload) X(download) X(copy) X(launch) X(time_launch) X(read_back)
#define OF_STREAMS(X) \
  X(stream_of) X(stream_queue) X(stream_copy) X(stream_mark) X(stream_wait) X(stream_wait_for_foreign) \
  X(foreign_stream_wait) X(stream_synchronize) X(stream_next_mark) X(mark_is_behind) X(stream_then)

#define DECLARE_OF_DEVICE(name) __typeof__(*kiln_gpus.name) kiln_cuda_##name;
#define DECLARE_OF_STREAM(name) __typeof__(*kiln_gpus.name) kiln_##name;
OF_DEVICES(DECLARE_OF_DEVICE)
OF_STREAMS(DECLARE_OF_STREAM)

/* The rest is for the layers above the core. */

/* The driver's own handle, for another library. It makes the GPU current. */
kiln_error *kiln_stream_lend(kiln_stream *, void **handle);
kiln_error *kiln_mark_poll(kiln_mark, bool *has_passed);
kiln_error *kiln_mark_await(kiln_mark);
size_t kiln_cuda_pool_bytes(const kiln_device *);
