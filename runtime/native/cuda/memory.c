/* What a GPU's pool may take from the driver. */
#include "driver.h"

/* The driver needs memory for code, graphs and spilled registers, and so do NCCL and FFI handlers. */
enum { MOST_HEADROOM = 512 << 20, HEADROOM_SHARE = 16 };

static size_t limit_bytes;
static double limit_fraction;

void kiln_cuda_limit_memory(size_t nbytes, double fraction) { limit_bytes = nbytes, limit_fraction = fraction; }

size_t kiln_gpu_choose_headroom(size_t free_bytes) {
  return free_bytes / HEADROOM_SHARE < MOST_HEADROOM ? free_bytes / HEADROOM_SHARE : MOST_HEADROOM;
}

size_t kiln_cuda_memory_limit(const kiln_device *device) {
  size_t total = device->gpu->total_bytes;
  if (limit_bytes) return limit_bytes < total ? limit_bytes : total;
  return limit_fraction > 0 && limit_fraction < 1 ? (size_t)(limit_fraction * (double)total) : total;
}

size_t kiln_cuda_pool_bytes(const kiln_device *device) { return LOAD(device->gpu->pool_bytes); }

kiln_spares *kiln_cuda_spares(kiln_memory *memory) { return &memory->device->gpu->spares[memory->kind]; }

void *kiln_cuda_allocate(kiln_memory *memory, size_t nbytes) {
  kiln_gpu *gpu = memory->device->gpu;
  size_t free_bytes, total_bytes;
  void *data;
  if (!kiln_gpu_try_to_enter(gpu)) return NULL;
  if (!kiln_memory_is_on_gpu(memory)) return kiln_driver.cuMemHostAlloc(&data, nbytes, HOST_ALLOC_PORTABLE) ? NULL : data;
  if (LOAD(gpu->pool_bytes) + nbytes > kiln_cuda_memory_limit(memory->device)) return NULL;
  if (kiln_driver.cuMemGetInfo_v2(&free_bytes, &total_bytes) || nbytes + gpu->headroom > free_bytes) return NULL;
  if (kiln_driver.cuMemAlloc_v2(&data, nbytes)) return NULL;
  ADD(gpu->pool_bytes, nbytes);
  return data;
}

void kiln_cuda_free(kiln_memory *memory, void *data, size_t nbytes) {
  kiln_gpu *gpu = memory->device->gpu;
  if (kiln_memory_is_on_gpu(memory)) ADD(gpu->pool_bytes, -nbytes);
  if (kiln_gpu_try_to_enter(gpu)) (kiln_memory_is_on_gpu(memory) ? kiln_driver.cuMemFree_v2 : kiln_driver.cuMemFreeHost)(data);
}

kiln_error *kiln_cuda_lend_stream(kiln_device *device, void **stream) {
  return kiln_stream_lend(kiln_stream_of(device, KILN_COMPUTE), stream);
}

kiln_error *kiln_cuda_take_scratch(kiln_device *device, size_t nbytes, kiln_storage **storage) {
  return kiln_storage_for_program(device->memories[KILN_DEVICE_MEMORY], nbytes, storage);
}

void kiln_cuda_return_scratch(kiln_storage *storage) { kiln_storage_release_in_order(storage); }
