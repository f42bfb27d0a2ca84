/* A stand-in for libcuda.so.1. Everything is synchronous, and launches go to the PTX emulator.

   Device memory is one large mapping. A second one has a byte of state for each byte of it. */
#define _GNU_SOURCE
#include <elf.h>
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* From the Python that loaded this library. */
int PyGILState_Ensure(void);
void PyGILState_Release(int);
void *PyImport_ImportModule(const char *);
void *PyObject_CallMethod(void *, const char *, const char *, ...);
void Py_DecRef(void *);
void PyErr_Print(void);

enum { OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, LAUNCH_FAILED = 719, MOST_SHARED = 227 << 10, PAGE = 4096 };
enum { UNALLOCATED, UNWRITTEN, WRITTEN };

static const size_t capacity = (size_t)64 << 30;
static char *memory, *states;
static size_t used = PAGE;

typedef struct function {
  char *ptx;
  int parameter_count;
  unsigned shared_limit;
} function;

typedef struct launch {
  struct launch *next;
  function *function;
  unsigned blocks, threads, shared;
  unsigned long long parameters[];
} launch;

typedef struct stream {
  launch *recorded, **end; /* `end` is set while capturing. */
} stream;

static char *map(void) {
  return mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

int cuInit(unsigned flags) {
  if (!memory) memory = map(), states = map();
  return memory == MAP_FAILED || states == MAP_FAILED ? OUT_OF_MEMORY : 0;
}

int cuGetErrorString(int status, const char **text) {
  *text = status == LAUNCH_FAILED ? "the emulator stopped the kernel" : "the emulated driver refused";
  return 0;
}

int cuDeviceGetCount(int *count) { return *count = getenv("EMULATED_GPUS") ? atoi(getenv("EMULATED_GPUS")) : 1, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Emulated GPU"), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = attribute == 75 ? 9 : 0, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &memory, 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuStreamCreate(stream **s, unsigned flags) { return *s = calloc(1, sizeof **s), 0; }
int cuStreamSynchronize(stream *s) { return 0; }

/* Addresses are never reused, and the unallocated page before a block holds its size. */
int cuMemAlloc_v2(char **data, size_t size) {
  if (size > capacity / 8) return OUT_OF_MEMORY;
  size_t start = __atomic_fetch_add(&used, (size + 2 * PAGE - 1) / PAGE * PAGE, __ATOMIC_SEQ_CST);
  if (start + size > capacity) return OUT_OF_MEMORY;
  *data = memory + start;
  ((size_t *)*data)[-1] = size;
  memset(states + start, UNWRITTEN, size);
  return 0;
}

int cuMemFree_v2(char *data) {
  size_t size = ((size_t *)data)[-1];
  return madvise(data, size, MADV_DONTNEED) || madvise(states + (data - memory), size, MADV_DONTNEED);
}

int cuMemHostAlloc(char **data, size_t size, unsigned flags) { return cuMemAlloc_v2(data, size); }
int cuMemFreeHost(char *data) { return cuMemFree_v2(data); }

int cuMemcpyAsync(char *target, const char *source, size_t size, stream *s) {
  memmove(target, source, size);
  if ((size_t)(target - memory) < capacity) memset(states + (target - memory), WRITTEN, size);
  return 0;
}

int cuMemsetD8Async(char *target, unsigned char byte, size_t size, stream *s) {
  memset(target, byte, size);
  return cuMemcpyAsync(target, target, size, s);
}

int cuEventCreate(void **event, unsigned flags) { return *event = malloc(1), 0; }
int cuEventRecord(void *event, stream *s) { return 0; }
int cuEventQuery(void *event) { return 0; }
int cuEventDestroy_v2(void *event) { return free(event), 0; }

/* ptxas keeps the PTX in a section of the cubin, with a zero byte after each line. */
int cuModuleLoadData(function **module, const char *cubin) {
  const Elf64_Ehdr *header = (const Elf64_Ehdr *)cubin;
  const Elf64_Shdr *sections = (const Elf64_Shdr *)(cubin + header->e_shoff);
  for (const Elf64_Shdr *s = sections; s < sections + header->e_shnum; s++) {
    if (strcmp(cubin + sections[header->e_shstrndx].sh_offset + s->sh_name, ".nv_debug_ptx_txt")) continue;
    function *f = *module = calloc(1, sizeof *f);
    f->ptx = calloc(1, s->sh_size + 1);
    f->shared_limit = 48 << 10;
    for (size_t n = 0; n < s->sh_size; n++) f->ptx[n] = cubin[s->sh_offset + n] ?: '\n';
    for (char *at = f->ptx; (at = strstr(at + 1, ".param .u64 .ptr"));) f->parameter_count++;
    return 0;
  }
  return INVALID_IMAGE;
}

int cuModuleGetFunction(function **f, function *module, const char *name) {
  return *f = module, strstr(module->ptx, name) ? 0 : INVALID_IMAGE;
}

int cuModuleUnload(function *module) { return free(module->ptx), free(module), 0; }

int cuFuncSetAttribute(function *f, int attribute, int bytes) { return f->shared_limit = bytes, bytes > MOST_SHARED; }

static int run(const launch *l) {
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
  return result ? 0 : LAUNCH_FAILED;
}

int cuLaunchKernel(function *f, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned ty,
                   unsigned tz, unsigned shared, stream *s, unsigned long long **parameters, void **extra) {
  if (y * z * ty * tz != 1 || !blocks || threads > 1024 || shared > f->shared_limit) return 1;
  launch *l = malloc(sizeof *l + f->parameter_count * sizeof *l->parameters);
  *l = (launch){NULL, f, blocks, threads, shared};
  for (int n = 0; n < f->parameter_count; n++) l->parameters[n] = *parameters[n];
  if (s->end) return *s->end = l, s->end = &l->next, 0;
  int status = run(l);
  free(l);
  return status;
}

/* A graph is the list of its launches, and its executable takes the list over. */
int cuStreamBeginCapture_v2(stream *s, int mode) { return s->recorded = NULL, s->end = &s->recorded, 0; }
int cuStreamEndCapture(stream *s, launch **graph) { return *graph = s->recorded, s->end = NULL, 0; }
int cuGraphInstantiateWithFlags(launch **executable, launch *graph, unsigned long long flags) { return *executable = graph, 0; }
int cuGraphDestroy(launch *graph) { return 0; }

int cuGraphLaunch(launch *l, stream *s) {
  for (; l; l = l->next)
    if (run(l)) return LAUNCH_FAILED;
  return 0;
}

int cuGraphExecDestroy(launch *l) {
  for (launch *next; l; l = next) next = l->next, free(l);
  return 0;
}

int cuPointerGetAttribute(int *kind, int attribute, char *address) {
  return *kind = 2, attribute != 2 || (size_t)(address - memory) >= capacity;
}
