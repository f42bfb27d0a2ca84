/* The CUDA driver. It is loaded when a GPU client is made, so nothing else needs it installed. */
#include "../core/core.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef void *handle;

#define DRIVER_FUNCTIONS(X)                                                                        \
  X(cuInit, unsigned)                                                                              \
  X(cuGetErrorString, int, const char **)                                                          \
  X(cuDeviceGetCount, int *)                                                                       \
  X(cuDeviceGet, int *, int)                                                                       \
  X(cuDeviceGetName, char *, int, int)                                                             \
  X(cuDeviceGetAttribute, int *, int, int)                                                         \
  X(cuDevicePrimaryCtxRetain, handle *, int)                                                       \
  X(cuCtxSetCurrent, handle)                                                                       \
  X(cuStreamCreate, handle *, unsigned)                                                            \
  X(cuStreamSynchronize, handle)                                                                   \
  X(cuMemAlloc_v2, void **, size_t)                                                                \
  X(cuMemFree_v2, void *)                                                                          \
  X(cuMemHostAlloc, void **, size_t, unsigned)                                                     \
  X(cuMemFreeHost, void *)                                                                         \
  X(cuMemcpyAsync, void *, const void *, size_t, handle)                                           \
  X(cuMemsetD8Async, void *, unsigned char, size_t, handle)                                        \
  X(cuEventCreate, handle *, unsigned)                                                             \
  X(cuEventRecord, handle, handle)                                                                 \
  X(cuEventQuery, handle)                                                                          \
  X(cuEventDestroy_v2, handle)                                                                     \
  X(cuModuleLoadData, handle *, const void *)                                                      \
  X(cuModuleGetFunction, handle *, handle, const char *)                                           \
  X(cuModuleUnload, handle)                                                                        \
  X(cuFuncSetAttribute, handle, int, int)                                                          \
  X(cuLaunchKernel, handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,  \
    handle, void **, void **)                                                                      \
  X(cuStreamBeginCapture_v2, handle, int)                                                          \
  X(cuStreamEndCapture, handle, handle *)                                                          \
  X(cuGraphInstantiateWithFlags, handle *, handle, unsigned long long)                             \
  X(cuGraphLaunch, handle, handle)                                                                 \
  X(cuGraphDestroy, handle)                                                                        \
  X(cuGraphExecDestroy, handle)

DRIVER_FUNCTIONS(DECLARE)

enum {
  COMPUTE_CAPABILITY_MAJOR = 75,
  COMPUTE_CAPABILITY_MINOR = 76,
  MAX_DYNAMIC_SHARED_SIZE = 8,
  STREAM_NON_BLOCKING = 1,
  HOST_ALLOC_PORTABLE = 1,
  CAPTURE_RELAXED = 2,
  EVENT_WITHOUT_TIMING = 2,
  NOT_READY = 600,
};

enum { FEWEST_LAUNCHES_FOR_A_GRAPH = 3, GRAPHS_PER_RUN = 8, TRITON_HIDDEN_PARAMETERS = 2 };

struct kiln_gpu {
  int ordinal;
  handle context, compute, transfers, network, recording;
  pthread_mutex_t lock; /* For starting the context, and for the graph caches. */
};

static kiln_error *checked(int status, const char *call) {
  const char *reason = NULL;
  if (status == 0) return NULL;
  cuGetErrorString(status, &reason);
  return kiln_error_new(KILN_INTERNAL, "The CUDA driver's %s failed: %s.", call, reason ? reason : "no reason given");
}

#define DRIVER(function, ...) checked(function(__VA_ARGS__), #function)

kiln_error *kiln_cuda_device_count(int *count) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library)
    return kiln_error_new(KILN_FAILED_PRECONDITION,
                          "kiln_cuda needs NVIDIA's driver, but libcuda.so.1 is not installed.");
#define LOOK_UP(name, ...)              \
  if (!(name = dlsym(library, #name))) \
    return kiln_error_new(KILN_FAILED_PRECONDITION, "kiln_cuda needs a newer NVIDIA driver, with " #name ".");
  DRIVER_FUNCTIONS(LOOK_UP)
  if (cuInit(0) || cuDeviceGetCount(count) || *count == 0)
    return kiln_error_new(KILN_FAILED_PRECONDITION, "kiln_cuda needs an NVIDIA GPU, but the driver finds none.");
  return NULL;
}

kiln_error *kiln_cuda_open(kiln_device *device) {
  struct kiln_gpu *gpu = device->gpu = kiln_record(sizeof *gpu);
  int major, minor;
  pthread_mutex_init(&gpu->lock, NULL);
  RETURN_IF_ERROR(DRIVER(cuDeviceGet, &gpu->ordinal, device->ordinal));
  RETURN_IF_ERROR(DRIVER(cuDeviceGetName, device->kind, sizeof device->kind, gpu->ordinal));
  RETURN_IF_ERROR(DRIVER(cuDeviceGetAttribute, &major, COMPUTE_CAPABILITY_MAJOR, gpu->ordinal));
  RETURN_IF_ERROR(DRIVER(cuDeviceGetAttribute, &minor, COMPUTE_CAPABILITY_MINOR, gpu->ordinal));
  device->compute_capability = 10 * major + minor;
  return NULL;
}

static kiln_error *start_context(struct kiln_gpu *gpu) {
  handle context;
  RETURN_IF_ERROR(DRIVER(cuDevicePrimaryCtxRetain, &context, gpu->ordinal));
  RETURN_IF_ERROR(DRIVER(cuCtxSetCurrent, context));
  RETURN_IF_ERROR(DRIVER(cuStreamCreate, &gpu->compute, STREAM_NON_BLOCKING));
  RETURN_IF_ERROR(DRIVER(cuStreamCreate, &gpu->transfers, STREAM_NON_BLOCKING));
  RETURN_IF_ERROR(DRIVER(cuStreamCreate, &gpu->recording, STREAM_NON_BLOCKING));
  RETURN_IF_ERROR(DRIVER(cuStreamCreate, &gpu->network, STREAM_NON_BLOCKING));
  STORE(gpu->context, context);
  return NULL;
}

/* A context takes hundreds of megabytes, so a GPU gets one only when it is first used. */
static kiln_error *enter(kiln_device *device) {
  struct kiln_gpu *gpu = device->gpu;
  if (!LOAD(gpu->context)) {
    pthread_mutex_lock(&gpu->lock);
    kiln_error *error = gpu->context ? NULL : start_context(gpu);
    pthread_mutex_unlock(&gpu->lock);
    RETURN_IF_ERROR(error);
  }
  return DRIVER(cuCtxSetCurrent, gpu->context);
}

kiln_error *kiln_cuda_enter(kiln_device *device) { return enter(device); }

kiln_error *kiln_cuda_lend_stream(kiln_device *device, void **stream) {
  *stream = device->gpu->compute;
  return NULL;
}

kiln_error *kiln_cuda_take_scratch(kiln_device *device, size_t nbytes, kiln_storage **storage) {
  return kiln_storage_new(device->memories[KILN_DEVICE_MEMORY], nbytes, storage);
}

void kiln_cuda_return_scratch(kiln_storage *storage) {
  kiln_error_release(kiln_cuda_synchronize(storage->memory->device));
  kiln_storage_release(storage);
}

static bool try_to_enter(kiln_device *device) {
  kiln_error *error = enter(device);
  kiln_error_release(error);
  return !error;
}

void *kiln_cuda_allocate(kiln_memory *memory, size_t nbytes) {
  void *data;
  if (!try_to_enter(memory->device)) return NULL;
  int status = kiln_memory_is_on_gpu(memory) ? cuMemAlloc_v2(&data, nbytes)
                                             : cuMemHostAlloc(&data, nbytes, HOST_ALLOC_PORTABLE);
  return status ? NULL : data;
}

void kiln_cuda_free(kiln_memory *memory, void *data) {
  if (try_to_enter(memory->device)) (kiln_memory_is_on_gpu(memory) ? cuMemFree_v2 : cuMemFreeHost)(data);
}

static kiln_error *copy_on(handle stream, void *target, const void *source, size_t nbytes) {
  RETURN_IF_ERROR(DRIVER(cuMemcpyAsync, target, source, nbytes, stream));
  return DRIVER(cuStreamSynchronize, stream);
}

kiln_error *kiln_cuda_copy(kiln_device *device, void *target, const void *source, size_t nbytes) {
  RETURN_IF_ERROR(enter(device));
  return copy_on(device->gpu->transfers, target, source, nbytes);
}

kiln_error *kiln_cuda_start_copy(kiln_device *device, void *target, const void *source, size_t nbytes) {
  RETURN_IF_ERROR(enter(device));
  return DRIVER(cuMemcpyAsync, target, source, nbytes, device->gpu->transfers);
}

kiln_error *kiln_cuda_finish_copies(kiln_device *device) {
  RETURN_IF_ERROR(enter(device));
  return DRIVER(cuStreamSynchronize, device->gpu->transfers);
}

kiln_error *kiln_cuda_zero(kiln_device *device, void *target, size_t nbytes) {
  RETURN_IF_ERROR(enter(device));
  return DRIVER(cuMemsetD8Async, target, 0, nbytes, device->gpu->compute);
}

kiln_error *kiln_cuda_network_stream(kiln_device *device, void **stream) {
  RETURN_IF_ERROR(enter(device));
  *stream = device->gpu->network;
  return NULL;
}

kiln_error *kiln_cuda_mark(kiln_device *device, void *stream, void **mark) {
  RETURN_IF_ERROR(enter(device));
  RETURN_IF_ERROR(DRIVER(cuEventCreate, mark, EVENT_WITHOUT_TIMING));
  return DRIVER(cuEventRecord, *mark, stream);
}

kiln_error *kiln_cuda_has_passed(kiln_device *device, void *mark, bool *has_passed) {
  RETURN_IF_ERROR(enter(device));
  int status = cuEventQuery(mark);
  *has_passed = status != NOT_READY;
  if (!*has_passed) return NULL;
  cuEventDestroy_v2(mark);
  return checked(status, "cuEventQuery");
}

kiln_error *kiln_cuda_synchronize(kiln_device *device) {
  RETURN_IF_ERROR(enter(device));
  return DRIVER(cuStreamSynchronize, device->gpu->compute);
}

int32_t kiln_cuda_read_back(kiln_context *context, void *host, const void *source, int64_t nbytes) {
  kiln_run *run = (kiln_run *)context;
  kiln_error *error = enter(run->device);
  return kiln_run_fail(run, error ? error : copy_on(run->device->gpu->compute, host, source, (size_t)nbytes));
}

kiln_error *kiln_cuda_load(kiln_device *device, const void *cubin, const char *name, int shared_bytes,
                           void **module, void **function) {
  RETURN_IF_ERROR(enter(device));
  RETURN_IF_ERROR(DRIVER(cuModuleLoadData, module, cubin));
  RETURN_IF_ERROR(DRIVER(cuModuleGetFunction, function, *module, name));
  return DRIVER(cuFuncSetAttribute, *function, MAX_DYNAMIC_SHARED_SIZE, shared_bytes);
}

void kiln_cuda_unload(kiln_device *device, void *module) {
  if (module && try_to_enter(device)) cuModuleUnload(module);
}

static kiln_error *launch_each(const kiln_launch *launches, int64_t count, void **buffers, handle stream) {
  static void *nothing;
  for (const kiln_launch *l = launches; l < launches + count; l++) {
    void *parameters[l->binding_count + TRITON_HIDDEN_PARAMETERS];
    for (int n = 0; n < l->binding_count + TRITON_HIDDEN_PARAMETERS; n++)
      parameters[n] = n < l->binding_count ? &buffers[l->first_binding + n] : &nothing;
    RETURN_IF_ERROR(DRIVER(cuLaunchKernel, l->function, l->blocks, 1, 1, l->threads, 1, 1, l->shared_bytes,
                           stream, parameters, NULL));
  }
  return NULL;
}

/* A graph has its addresses built in. One is recorded when the same addresses come a second time,
   as they do in a loop, and in repeated calls because freed blocks are reused. */
typedef struct graph {
  void **addresses;
  handle executable;
} graph;

typedef struct graph_cache {
  graph graphs[GRAPHS_PER_RUN];
  unsigned misses;
} graph_cache;

static void forget(graph *g) {
  if (g->executable) cuGraphExecDestroy(g->executable);
  free(g->addresses);
  *g = (graph){NULL, NULL};
}

static kiln_error *record(struct kiln_gpu *gpu, const kiln_launch *launches, int64_t count, void **buffers,
                          handle *executable) {
  handle recorded = NULL;
  RETURN_IF_ERROR(DRIVER(cuStreamBeginCapture_v2, gpu->recording, CAPTURE_RELAXED));
  kiln_error *error = launch_each(launches, count, buffers, gpu->recording);
  int status = cuStreamEndCapture(gpu->recording, &recorded);
  if (!error) error = checked(status, "cuStreamEndCapture");
  if (!error) error = DRIVER(cuGraphInstantiateWithFlags, executable, recorded, 0);
  if (recorded) cuGraphDestroy(recorded);
  return error;
}

static kiln_error *launch_as_graph(struct kiln_gpu *gpu, kiln_launch *launches, int64_t count, void **buffers) {
  const kiln_launch *last = &launches[count - 1];
  void **addresses = buffers + launches->first_binding;
  size_t size = (size_t)(last->first_binding + last->binding_count - launches->first_binding) * sizeof(void *);
  graph_cache *cache = launches->graphs ? launches->graphs : (launches->graphs = kiln_record(sizeof *cache));
  for (graph *g = cache->graphs; g < cache->graphs + GRAPHS_PER_RUN; g++) {
    if (!g->addresses || memcmp(g->addresses, addresses, size)) continue;
    if (!g->executable) RETURN_IF_ERROR(record(gpu, launches, count, buffers, &g->executable));
    return DRIVER(cuGraphLaunch, g->executable, gpu->compute);
  }
  graph *oldest = &cache->graphs[cache->misses++ % GRAPHS_PER_RUN];
  forget(oldest);
  oldest->addresses = memcpy(kiln_record(size), addresses, size);
  return launch_each(launches, count, buffers, gpu->compute);
}

int32_t kiln_cuda_launch(kiln_context *context, int64_t first, int64_t count) {
  kiln_run *run = (kiln_run *)context;
  struct kiln_gpu *gpu = run->device->gpu;
  kiln_launch *launches = run->member->launches + first;
  kiln_error *error = enter(run->device);
  if (!error && count < FEWEST_LAUNCHES_FOR_A_GRAPH) {
    error = launch_each(launches, count, run->buffers, gpu->compute);
  } else if (!error) {
    pthread_mutex_lock(&gpu->lock);
    error = launch_as_graph(gpu, launches, count, run->buffers);
    pthread_mutex_unlock(&gpu->lock);
  }
  return kiln_run_fail(run, error);
}

void kiln_cuda_forget_graphs(kiln_device *device, kiln_launch *launch) {
  graph_cache *cache = launch->graphs;
  if (!cache || !try_to_enter(device)) return;
  for (int n = 0; n < GRAPHS_PER_RUN; n++) forget(&cache->graphs[n]);
  free(cache);
}
