/* A stand-in for libcuda.so.1: devices, contexts and memory.

   All memory is one large mapping. A second one has a byte of state for each byte of it. */
#include "emulator.h"

#include <sys/mman.h>

enum { UNALLOCATED, UNWRITTEN, WRITTEN };
enum { PAGE = 4096 };

const size_t capacity = (size_t)64 << 30;
char *memory, *states;
_Thread_local int current = -1;
struct counts emulator_counts;

static char *owners; /* Of each page. */
static size_t used = PAGE, taken[MOST_GPUS + 1];
static bool contexts[MOST_GPUS], has_access[MOST_GPUS][MOST_GPUS];

long setting(const char *variable, long otherwise) { return getenv(variable) ? atol(getenv(variable)) : otherwise; }

bool ignores(const char *what) { return !strcmp(getenv("EMULATOR_IGNORES") ?: "", what); }

static char *map(size_t size) {
  return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

int cuInit(unsigned flags) {
  if (!memory) memory = map(capacity), states = map(capacity), owners = map(capacity / PAGE);
  return memory == MAP_FAILED || states == MAP_FAILED ? OUT_OF_MEMORY : setting("EMULATED_INIT_STATUS", 0);
}

int cuDriverGetVersion(int *version) { return *version = setting("EMULATED_DRIVER_VERSION", 99000), 0; }
int cuGetErrorName(int status, const char **name) { return *name = "EMULATED_ERROR", 0; }

int cuGetErrorString(int status, const char **text) {
  *text = status == LAUNCH_FAILED     ? "the emulator stopped the kernel"
          : status == ILLEGAL_ADDRESS ? "a copy went outside the driver's allocations"
                                      : "the emulated driver refused";
  return 0;
}

int cuDeviceGetCount(int *count) { return *count = setting("EMULATED_GPUS", 1), 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, ordinal >= setting("EMULATED_GPUS", 1); }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Emulated GPU"), 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { return *size = setting("EMULATED_GPU_BYTES", capacity / 2), 0; }
int cuDeviceCanAccessPeer(int *can, int device, int peer) { return *can = device != peer, 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  return *value = attribute == 75 ? 9 : attribute == 16 ? 132 : 0, 0;
}

int cuDevicePrimaryCtxRetain(bool **context, int device) {
  *(*context = &contexts[device]) = true;
  return setting("EMULATED_CONTEXT_STATUS", 0);
}

bool emulator_has_context(int device) { return contexts[device]; }
int cuCtxSetCurrent(bool *context) { return current = context ? context - contexts : -1, 0; }
int cuCtxEnablePeerAccess(bool *peer, unsigned flags) { return has_access[current][peer - contexts] = true, 0; }

int cuMemGetInfo_v2(size_t *free, size_t *total) {
  if (current < 0) return INVALID_CONTEXT;
  cuDeviceTotalMem_v2(total, current);
  *free = *total - __atomic_load_n(&taken[current], __ATOMIC_SEQ_CST);
  return 0;
}

int owner_of(const void *address) {
  size_t offset = (const char *)address - memory;
  return offset < capacity ? owners[offset / PAGE] : PAGEABLE;
}

/* Addresses are never reused, and the unallocated page before a block holds its size. */
static int allocate(char **data, size_t size, int owner) {
  size_t free, total, pages = (size + PAGE - 1) / PAGE;
  if (cuMemGetInfo_v2(&free, &total)) return INVALID_CONTEXT;
  if (size > capacity / 8 || (owner != PINNED && size > free)) return OUT_OF_MEMORY;
  size_t start = __atomic_fetch_add(&used, (pages + 1) * PAGE, __ATOMIC_SEQ_CST);
  if (start + size > capacity) return OUT_OF_MEMORY;
  __atomic_add_fetch(&taken[owner], size, __ATOMIC_SEQ_CST);
  *data = memory + start;
  ((size_t *)*data)[-1] = size;
  memset(states + start, UNWRITTEN, size);
  memset(owners + start / PAGE, owner, pages);
  return 0;
}

int cuMemAlloc_v2(char **data, size_t size) { return allocate(data, size, current); }
int cuMemHostAlloc(char **data, size_t size, unsigned flags) { return allocate(data, size, PINNED); }

/* It waits for nothing, so queued work that needs the memory faults. */
int cuMemFree_v2(char *data) {
  size_t size = ((size_t *)data)[-1];
  __atomic_sub_fetch(&taken[owner_of(data)], size, __ATOMIC_SEQ_CST);
  return madvise(data, size, MADV_DONTNEED) || madvise(states + (data - memory), size, MADV_DONTNEED);
}

int cuMemFreeHost(char *data) { return cuMemFree_v2(data); }

int cuPointerGetAttribute(int *kind, int attribute, char *address) {
  return *kind = owner_of(address) == PINNED ? 1 : 2, attribute != 2 || owner_of(address) == PAGEABLE;
}

static bool is_allocated(const char *address, size_t size) {
  return owner_of(address) == PAGEABLE || !memchr(states + (address - memory), UNALLOCATED, size);
}

int emulator_copy_now(void *target, const void *source, size_t size) {
  if (!is_allocated(target, size) || !is_allocated(source, size)) return ILLEGAL_ADDRESS;
  memmove(target, source, size);
  if (owner_of(target) != PAGEABLE) memset(states + ((char *)target - memory), WRITTEN, size);
  return 0;
}

typedef struct copy {
  void *target;
  const void *source;
  size_t size;
  char staged[];
} copy;

static int run_copy(void *c) { return emulator_copy_now(((copy *)c)->target, ((copy *)c)->source, ((copy *)c)->size); }

/* Without a source, the caller fills in `staged`. */
static copy *new_copy(void *target, const void *source, size_t size) {
  copy *c = malloc(sizeof *c + (source ? 0 : size));
  *c = (copy){target, source ?: c->staged, size};
  return c;
}

/* As NVIDIA documents it: pageable memory is read or written before the call returns, and so is a
   copy from host to host. Any other copy is only queued. */
int cuMemcpyAsync(char *target, const char *source, size_t size, stream *s) {
  int from = owner_of(source), to = owner_of(target);
  COUNT(pageable_copies, from == PAGEABLE || to == PAGEABLE);
  if (from < PINNED && to < PINNED && from != to)
    COUNT(copies_without_peer_access, !has_access[from][to] || !has_access[to][from]);
  copy *c = new_copy(target, from == PAGEABLE ? NULL : source, size);
  if (from == PAGEABLE) memcpy(c->staged, source, size);
  bool waits = to == PAGEABLE || (to == PINNED && from >= PINNED);
  return emulator_enqueue(s, run_copy, free, c) ?: waits ? cuStreamSynchronize(s) : 0;
}

int cuMemsetD8Async(char *target, unsigned char byte, size_t size, stream *s) {
  copy *c = new_copy(target, NULL, size);
  memset(c->staged, byte, size);
  return emulator_enqueue(s, run_copy, free, c);
}
