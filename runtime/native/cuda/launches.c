/* Loading kernels, and launching them one by one or as graphs. */
#include "driver.h"

#include <stdlib.h>
#include <string.h>

enum { FEWEST_LAUNCHES_FOR_A_GRAPH = 3, GRAPHS_PER_RUN = 8, TRITON_HIDDEN_PARAMETERS = 2 };

static bool made_room(kiln_device *device, int status) {
  if (status == OUT_OF_MEMORY) kiln_memory_free_spares(device->memories[KILN_DEVICE_MEMORY]);
  return status == OUT_OF_MEMORY;
}

/* For a call that takes memory of the driver's own, which the pool's spare blocks may be holding. */
#define WITH_ROOM(device, function, ...)                                                        \
  ({                                                                                            \
    int status = kiln_driver.function(__VA_ARGS__);                                             \
    made_room(device, status) ? DRIVER(function, __VA_ARGS__) : kiln_driver_error(status, #function); \
  })

kiln_error *kiln_cuda_load(kiln_device *device, const void *cubin, const char *name, int shared_bytes,
                           void **module, void **function) {
  RETURN_IF_ERROR(kiln_cuda_enter(device));
  RETURN_IF_ERROR(WITH_ROOM(device, cuModuleLoadData, module, cubin));
  RETURN_IF_ERROR(WITH_ROOM(device, cuModuleGetFunction, function, *module, name));
  return DRIVER(cuFuncSetAttribute, *function, MAX_DYNAMIC_SHARED_SIZE, shared_bytes);
}

void kiln_cuda_unload(kiln_device *device, void *module) {
  if (module && kiln_gpu_try_to_enter(device->gpu)) kiln_driver.cuModuleUnload(module);
}

static void point_at_parameters(const kiln_launch *l, void **buffers, void **parameters) {
  static void *nothing;
  for (int n = 0; n < l->binding_count + TRITON_HIDDEN_PARAMETERS; n++)
    parameters[n] = n < l->binding_count ? &buffers[l->first_binding + n] : &nothing;
}

static handle stream_of(kiln_run *run) { return kiln_stream_of(run->device, KILN_COMPUTE)->handle; }

static kiln_error *launch_each(kiln_run *run, const kiln_launch *launches, int64_t count) {
  for (const kiln_launch *l = launches; l < launches + count; l++) {
    void *parameters[l->binding_count + TRITON_HIDDEN_PARAMETERS];
    point_at_parameters(l, run->buffers, parameters);
    if (l->blocks)
      RETURN_IF_ERROR(WITH_ROOM(run->device, cuLaunchKernel, l->function, l->blocks, 1, 1, l->threads, 1, 1,
                                l->shared_bytes, stream_of(run), parameters, NULL));
  }
  return NULL;
}

/* A graph has its addresses built in. One is made when the same addresses come a second time, as
   they do in a loop, and in repeated calls because freed blocks are reused. */
typedef struct graph {
  void **addresses;
  handle executable;
} graph;

typedef struct graph_cache {
  graph graphs[GRAPHS_PER_RUN];
  unsigned misses;
} graph_cache;

/* The driver lets a graph that is still running finish. */
static void forget(graph *g) {
  if (g->executable) kiln_driver.cuGraphExecDestroy(g->executable);
  free(g->addresses);
  *g = (graph){NULL, NULL};
}

static kiln_error *add_node(kiln_run *run, handle draft, const kiln_launch *l, handle *nodes, int64_t number) {
  size_t count = l->after ? (size_t)l->after_count : number > 0;
  handle earlier[count + 1];
  for (size_t n = 0; n < count; n++) earlier[n] = nodes[l->after ? l->after[n] : number - 1];
  const handle *edges = count ? earlier : NULL;
  if (!l->blocks) return DRIVER(cuGraphAddEmptyNode, &nodes[number], draft, edges, count);
  void *parameters[l->binding_count + TRITON_HIDDEN_PARAMETERS];
  point_at_parameters(l, run->buffers, parameters);
  kernel_node node = {.function = l->function, .grid = {l->blocks, 1, 1}, .block = {l->threads, 1, 1},
                      .shared_bytes = l->shared_bytes, .parameters = parameters};
  return DRIVER(cuGraphAddKernelNode_v2, &nodes[number], draft, edges, count, &node);
}

static kiln_error *build(kiln_run *run, const kiln_launch *launches, int64_t count, handle *executable) {
  handle draft, built, nodes[count];
  RETURN_IF_ERROR(DRIVER(cuGraphCreate, &draft, 0));
  kiln_error *error = NULL;
  for (int64_t n = 0; n < count && !error; n++) error = add_node(run, draft, &launches[n], nodes, n);
  if (!error) error = WITH_ROOM(run->device, cuGraphInstantiateWithFlags, &built, draft, 0);
  if (!error) *executable = built;
  kiln_driver.cuGraphDestroy(draft);
  return error;
}

static kiln_error *launch_as_graph(kiln_run *run, kiln_launch *launches, int64_t count) {
  const kiln_launch *last = &launches[count - 1];
  void **addresses = run->buffers + launches->first_binding;
  size_t size = (size_t)(last->first_binding + last->binding_count - launches->first_binding) * sizeof(void *);
  graph_cache *cache = launches->graphs ? launches->graphs : (launches->graphs = kiln_record(sizeof *cache));
  for (graph *g = cache->graphs; g < cache->graphs + GRAPHS_PER_RUN; g++) {
    if (!g->addresses || memcmp(g->addresses, addresses, size)) continue;
    if (!g->executable) RETURN_IF_ERROR(build(run, launches, count, &g->executable));
    return WITH_ROOM(run->device, cuGraphLaunch, g->executable, stream_of(run));
  }
  graph *oldest = &cache->graphs[cache->misses++ % GRAPHS_PER_RUN];
  forget(oldest);
  oldest->addresses = memcpy(kiln_record(size), addresses, size);
  return launch_each(run, launches, count);
}

static kiln_error *launch(kiln_run *run, kiln_launch *launches, int64_t count) {
  kiln_gpu *gpu = run->device->gpu;
  RETURN_IF_ERROR(kiln_gpu_enter(gpu));
  if (count && launches->is_guarded && !run->guard_written.stream)
    RETURN_IF_ERROR(kiln_stream_mark(&gpu->streams[KILN_COMPUTE], &run->guard_written));
  if (count < FEWEST_LAUNCHES_FOR_A_GRAPH) return launch_each(run, launches, count);
  pthread_mutex_lock(&gpu->graph_lock);
  kiln_error *error = launch_as_graph(run, launches, count);
  pthread_mutex_unlock(&gpu->graph_lock);
  return error;
}

int32_t kiln_cuda_launch(kiln_context *context, int64_t first, int64_t count) {
  kiln_run *run = (kiln_run *)context;
  return kiln_run_fail(run, launch(run, run->member->launches + first, count));
}

/* A loop's guard is read beside the body that it guards, so the GPU has work meanwhile. */
static kiln_error *read_back(kiln_run *run, void *host, const void *source, size_t nbytes) {
  kiln_mark written = run->guard_written;
  run->guard_written = (kiln_mark){0};
  if (written.stream) RETURN_IF_ERROR(kiln_mark_await(written));
  kiln_stream *stream = kiln_stream_of(run->device, written.stream ? KILN_DOWNLOADS : KILN_COMPUTE);
  return kiln_stream_copy(stream, host, source, nbytes) ?: kiln_stream_synchronize(stream) ?: kiln_run_check_inputs(run);
}

int32_t kiln_cuda_read_back(kiln_context *context, void *host, const void *source, int64_t nbytes) {
  return kiln_run_fail((kiln_run *)context, read_back((kiln_run *)context, host, source, (size_t)nbytes));
}

void kiln_cuda_forget_graphs(kiln_device *device, kiln_launch *launch) {
  graph_cache *cache = launch->graphs;
  if (!cache || !kiln_gpu_try_to_enter(device->gpu)) return;
  for (int n = 0; n < GRAPHS_PER_RUN; n++) forget(&cache->graphs[n]);
  free(cache);
}
