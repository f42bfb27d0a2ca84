/* Modules, launches and graphs. Kernels go to the PTX emulator, in the Python that loaded this library. */
#include "emulator.h"

#include <elf.h>
#include <fenv.h>

int PyGILState_Ensure(void);
void PyGILState_Release(int);
void *PyImport_ImportModule(const char *);
void *PyObject_CallMethod(void *, const char *, const char *, ...);
void Py_DecRef(void *);
void PyErr_Print(void);

enum { MOST_SHARED = 227 << 10, MOST_NODES = 256 };

/* Its record is never freed, so that a launch can tell that it has been unloaded. */
typedef struct function {
  char *ptx;
  int gpu, parameter_count;
  unsigned shared_limit;
} function;

typedef struct launch {
  function *function;
  unsigned blocks, threads, shared;
  unsigned long long parameters[];
} launch;

/* ptxas keeps the PTX in a section of the cubin, with a zero byte after each line. */
int cuModuleLoadData(function **module, const char *cubin) {
  const Elf64_Ehdr *header = (const Elf64_Ehdr *)cubin;
  const Elf64_Shdr *sections = (const Elf64_Shdr *)(cubin + header->e_shoff);
  if (current < 0) return INVALID_CONTEXT;
  forget_fault(current);
  for (const Elf64_Shdr *s = sections; s < sections + header->e_shnum; s++) {
    if (strcmp(cubin + sections[header->e_shstrndx].sh_offset + s->sh_name, ".nv_debug_ptx_txt")) continue;
    function *f = *module = malloc(sizeof *f);
    *f = (function){calloc(1, s->sh_size + 1), current, 0, 48 << 10};
    for (size_t n = 0; n < s->sh_size; n++) f->ptx[n] = cubin[s->sh_offset + n] ?: '\n';
    for (char *at = f->ptx; (at = strstr(at + 1, ".param .u64 .ptr"));) f->parameter_count++;
    return 0;
  }
  return INVALID_IMAGE;
}

int cuModuleGetFunction(function **f, function *module, const char *name) {
  return *f = module, strstr(module->ptx, name) ? 0 : INVALID_IMAGE;
}

int cuModuleUnload(function *module) { return free(module->ptx), module->ptx = NULL, 0; }

int cuFuncSetAttribute(function *f, int attribute, int bytes) { return f->shared_limit = bytes, bytes > MOST_SHARED; }

static int run(void *argument) {
  const launch *l = argument;
  if (!l->function->ptx) return fputs("A kernel was unloaded before it ran.\n", stderr), LAUNCH_FAILED;
  fenv_t callers; /* It may flush subnormals, which a GPU keeps. */
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  int gil = PyGILState_Ensure();
  void *module = PyImport_ImportModule("tests.gpu.emulator.machine"), *result = NULL;
  if (module)
    result = PyObject_CallMethod(module, "launch_from_driver", "sKiIIIKKK", l->function->ptx, l->parameters,
                                 l->function->parameter_count, l->blocks, l->threads, l->shared, memory,
                                 states, capacity);
  if (!result) PyErr_Print();
  Py_DecRef(result);
  Py_DecRef(module);
  PyGILState_Release(gil);
  fesetenv(&callers);
  COUNT(kernels_run, 1);
  return result ? 0 : LAUNCH_FAILED;
}

typedef struct kernel_node {
  function *function;
  unsigned grid[3], block[3], shared;
  unsigned long long **parameters;
} kernel_node;

static size_t size_of(const function *f) { return sizeof(launch) + f->parameter_count * sizeof(long long); }

/* NULL if the driver would refuse it. */
static launch *new_launch(const kernel_node *k) {
  if (k->grid[1] * k->grid[2] * k->block[1] * k->block[2] != 1 || !k->grid[0] || k->block[0] > 1024) return NULL;
  if (k->shared > k->function->shared_limit || k->function->gpu != current) return NULL;
  launch *l = malloc(size_of(k->function));
  *l = (launch){k->function, k->grid[0], k->block[0], k->shared};
  for (int n = 0; n < k->function->parameter_count; n++) l->parameters[n] = *k->parameters[n];
  return l;
}

static launch *copy_of(const launch *l) { return l ? memcpy(malloc(size_of(l->function)), l, size_of(l->function)) : NULL; }

static int queue(launch *l, stream *s) {
  if (!l || gpu_of(s) != l->function->gpu) return free(l), INVALID_VALUE;
  COUNT(kernels_queued, 1);
  return emulator_enqueue(s, run, free, l);
}

int cuLaunchKernel(function *f, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz,
                   unsigned shared, stream *s, unsigned long long **parameters, void **extra) {
  return queue(new_launch(&(kernel_node){f, {x, y, z}, {tx, ty, tz}, shared, parameters}), s);
}

/* An executable graph is one whose launches are in the order in which they will run. */
typedef struct graph {
  int count;
  launch *launches[MOST_NODES]; /* A node's handle points in here. An empty node has NULL. */
  bool follows[MOST_NODES][MOST_NODES];
} graph;

int cuGraphCreate(graph **g, unsigned flags) { return *g = calloc(1, sizeof **g), 0; }

int cuGraphAddEmptyNode(launch ***node, graph *g, launch ***earlier, size_t count) {
  if (g->count == MOST_NODES) return OUT_OF_MEMORY;
  for (size_t n = 0; n < count; n++) {
    size_t number = earlier[n] - g->launches;
    if (number >= (size_t)g->count || g->follows[g->count][number]) return INVALID_VALUE;
    g->follows[g->count][number] = !ignores("graph edges");
  }
  *node = &g->launches[g->count++];
  return 0;
}

int cuGraphAddKernelNode_v2(launch ***node, graph *g, launch ***earlier, size_t count, const kernel_node *k) {
  return cuGraphAddEmptyNode(node, g, earlier, count) ?: (**node = new_launch(k)) ? 0 : INVALID_VALUE;
}

/* Of the nodes that may run, the last one does. */
int cuGraphInstantiateWithFlags(graph **executable, graph *g, unsigned long long flags) {
  bool has_run[MOST_NODES] = {false};
  cuGraphCreate(executable, 0);
  while ((*executable)->count < g->count) {
    int last = 0, ready = 0;
    for (int n = 0; n < g->count; n++) {
      bool is_ready = !has_run[n];
      for (int k = 0; k < n; k++) is_ready &= has_run[k] || !g->follows[n][k];
      if (is_ready) last = n, ready++;
    }
    if (ready > emulator_counts.most_kernels_side_by_side) emulator_counts.most_kernels_side_by_side = ready;
    has_run[last] = true;
    (*executable)->launches[(*executable)->count++] = copy_of(g->launches[last]);
  }
  return 0;
}

int cuGraphLaunch(graph *g, stream *s) {
  int status = 0;
  COUNT(graphs_launched, 1);
  for (int n = 0; n < g->count && !status; n++)
    if (g->launches[n]) status = queue(copy_of(g->launches[n]), s);
  return status;
}

int cuGraphDestroy(graph *g) {
  for (int n = 0; n < g->count; n++) free(g->launches[n]);
  return free(g), 0;
}

int cuGraphExecDestroy(graph *g) { return cuGraphDestroy(g); }
