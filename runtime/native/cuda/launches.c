/* Loading kernels, and launching them one by one or as graphs. */
#include "driver.h"

#include <stdlib.h>
#include <string.h>

enum { FEWEST_LAUNCHES_FOR_A_GRAPH = 3, GRAPHS_PER_RUN = 4 };
/* Triton follows a map with its sizes and strides, and ends with two pointers to scratch. None is read. */
enum { PARAMETERS_PER_MAP = 5, TRITON_HIDDEN_PARAMETERS = 2 };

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

static kiln_error *encode(const kiln_tensor_map *m, void *address, tensor_map *map) {
  static const uint32_t every_element[2] = {1, 1};
  int type = m->element_bytes == 1 ? MAP_OF_8_BITS : m->element_bytes == 2 ? MAP_OF_16_BITS : MAP_OF_32_BITS;
  return DRIVER(cuTensorMapEncodeTiled, map, type, 2, address, m->dims, &m->row_bytes, m->box, every_element,
                MAP_NOT_INTERLEAVED, (int)m->swizzle, MAP_FETCHES_128_BYTES, MAP_FILLS_WITH_ZEROS);
}

static kiln_error *point_at_parameters(const kiln_launch *l, void **buffers, tensor_map *maps, void **next) {
  static void *nothing;
  for (int n = 0; n < l->map_count; n++) {
    RETURN_IF_ERROR(encode(&l->maps[n], buffers[l->first_binding + l->maps[n].binding], &maps[n]));
    for (int k = 0; k < PARAMETERS_PER_MAP; k++) *next++ = k ? (void *)&nothing : &maps[n];
  }
  for (int n = 0; n < l->size_count; n++) *next++ = &l->sizes[n];
  for (int n = 0; n < l->binding_count; n++) *next++ = &buffers[l->first_binding + n];
  for (int n = 0; n < TRITON_HIDDEN_PARAMETERS; n++) *next++ = &nothing;
  return NULL;
}

/* Declares a kernel_node for a launch, with its parameters on the stack. */
#define DESCRIBE(node, run, l)                                                                        \
  tensor_map maps[(l)->map_count + 1];                                                                \
  void *parameters[PARAMETERS_PER_MAP * (l)->map_count + (l)->size_count + (l)->binding_count +         \
                   TRITON_HIDDEN_PARAMETERS];                                                         \
  RETURN_IF_ERROR(point_at_parameters(l, (run)->buffers, maps, parameters));                          \
  kernel_node node = {.function = (l)->function, .grid = {(l)->blocks, 1, 1}, .block = {(l)->threads, 1, 1}, \
                      .shared_bytes = (l)->shared_bytes, .parameters = parameters}

static handle stream_of(kiln_run *run) { return kiln_stream_of(run->device, KILN_COMPUTE)->handle; }

static kiln_error *launch_each(kiln_run *run, const kiln_launch *launches, int64_t count) {
  for (const kiln_launch *l = launches; l < launches + count; l++) {
    if (!l->blocks) continue;
    DESCRIBE(k, run, l);
    RETURN_IF_ERROR(WITH_ROOM(run->device, cuLaunchKernel, k.function, l->blocks, 1, 1, l->threads, 1, 1,
                              k.shared_bytes, stream_of(run), k.parameters, NULL));
  }
  return NULL;
}

/* A graph has its addresses built in. They mostly come again, as they do in a loop, and in repeated
   calls because freed blocks are reused. When they do not, only the nodes that differ are changed. */
typedef struct graph {
  void **addresses;
  handle draft, executable, *nodes;
} graph;

typedef struct graph_cache {
  graph graphs[GRAPHS_PER_RUN];
  unsigned misses;
} graph_cache;

/* The driver lets a graph that is still running finish. */
static void forget(graph *g) {
  if (g->executable) kiln_driver.cuGraphExecDestroy(g->executable);
  if (g->draft) kiln_driver.cuGraphDestroy(g->draft);
  free(g->addresses);
  free(g->nodes);
  *g = (graph){0};
}

static kiln_error *add_node(kiln_run *run, graph *g, const kiln_launch *l, int64_t number) {
  size_t count = l->after ? (size_t)l->after_count : number > 0;
  handle earlier[count + 1];
  for (size_t n = 0; n < count; n++) earlier[n] = g->nodes[l->after ? l->after[n] : number - 1];
  const handle *edges = count ? earlier : NULL;
  if (!l->blocks) return DRIVER(cuGraphAddEmptyNode, &g->nodes[number], g->draft, edges, count);
  DESCRIBE(node, run, l);
  return DRIVER(cuGraphAddKernelNode_v2, &g->nodes[number], g->draft, edges, count, &node);
}

static kiln_error *build(kiln_run *run, graph *g, const kiln_launch *launches, int64_t count) {
  handle made;
  g->nodes = kiln_record((size_t)count * sizeof(handle));
  RETURN_IF_ERROR(DRIVER(cuGraphCreate, &made, 0));
  g->draft = made;
  for (int64_t n = 0; n < count; n++) RETURN_IF_ERROR(add_node(run, g, &launches[n], n));
  RETURN_IF_ERROR(WITH_ROOM(run->device, cuGraphInstantiateWithFlags, &made, g->draft, 0));
  g->executable = made;
  return NULL;
}

/* Launches of the graph that are queued already keep their addresses. */
static kiln_error *update(kiln_run *run, graph *g, const kiln_launch *launches, int64_t count) {
  for (const kiln_launch *l = launches; l < launches + count; l++) {
    void **old = g->addresses + (l->first_binding - launches->first_binding);
    if (!l->blocks || !memcmp(old, run->buffers + l->first_binding, (size_t)l->binding_count * sizeof *old)) continue;
    DESCRIBE(node, run, l);
    RETURN_IF_ERROR(DRIVER(cuGraphExecKernelNodeSetParams_v2, g->executable, g->nodes[l - launches], &node));
  }
  return NULL;
}

static kiln_error *launch_as_graph(kiln_run *run, kiln_launch *launches, int64_t count) {
  const kiln_launch *last = &launches[count - 1];
  void **addresses = run->buffers + launches->first_binding;
  size_t size = (size_t)(last->first_binding + last->binding_count - launches->first_binding) * sizeof(void *);
  graph_cache *cache = launches->graphs;
  if (!cache) { /* Many programs run only once. */
    launches->graphs = kiln_record(sizeof *cache);
    return launch_each(run, launches, count);
  }
  graph *g = cache->graphs, *end = g + GRAPHS_PER_RUN;
  while (g < end && (!g->addresses || memcmp(g->addresses, addresses, size))) g++;
  if (g == end) {
    g = &cache->graphs[cache->misses++ % GRAPHS_PER_RUN];
    kiln_error *error = (g->executable ? update : build)(run, g, launches, count);
    if (error) return forget(g), error;
    g->addresses = memcpy(g->addresses ?: kiln_record(size), addresses, size);
  }
  return WITH_ROOM(run->device, cuGraphLaunch, g->executable, stream_of(run));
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

static kiln_error *time_between(kiln_run *run, int64_t number, handle *events, int64_t *nanoseconds) {
  float milliseconds;
  for (int n = 0; n < 2; n++) RETURN_IF_ERROR(DRIVER(cuEventCreate, &events[n], 0));
  RETURN_IF_ERROR(DRIVER(cuEventRecord, events[0], stream_of(run)));
  RETURN_IF_ERROR(launch(run, run->member->launches + number, 1));
  RETURN_IF_ERROR(DRIVER(cuEventRecord, events[1], stream_of(run)));
  RETURN_IF_ERROR(kiln_run_catch_up(run));
  RETURN_IF_ERROR(DRIVER(cuEventElapsedTime, &milliseconds, events[0], events[1]));
  *nanoseconds = (int64_t)(milliseconds * 1e6);
  return NULL;
}

kiln_error *kiln_cuda_time_launch(kiln_run *run, int64_t number, int64_t *nanoseconds) {
  handle events[2] = {NULL, NULL};
  kiln_error *error = kiln_gpu_enter(run->device->gpu) ?: time_between(run, number, events, nanoseconds);
  for (int n = 0; n < 2 && events[n]; n++) kiln_driver.cuEventDestroy_v2(events[n]);
  return error;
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
