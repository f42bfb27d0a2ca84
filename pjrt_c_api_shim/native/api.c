/* The function table. Every slot starts as a weak stub, which a real entry point replaces at link time. */
#include "pjrt.h"

#include "slots.h"

#define STUB(name)                                                                      \
  __attribute__((weak)) kiln_error *pjrt_##name(void *args) {                           \
    (void)args;                                                                         \
    return kiln_error_new(KILN_UNIMPLEMENTED, "kiln does not implement PJRT_" #name "."); \
  }
PJRT_SLOTS(STUB)
PJRT_LAYOUTS_SLOTS(STUB)
PJRT_SHARDINGS_SLOTS(STUB)
PJRT_PARTITIONER_SLOTS(STUB)
PJRT_MEMORY_DESCRIPTIONS_SLOTS(STUB)
PJRT_STREAM_SLOTS(STUB)
PJRT_TRANSFERS_SLOTS(STUB)

kiln_error *pjrt_check(const char *name, const void *args, size_t size) {
  const struct { size_t struct_size; void *extension_start, *subject; } *a = args;
  /* A caller's size leaves out the padding after its last field. */
  if (!a || a->struct_size + sizeof(void *) <= size)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "The struct_size for PJRT_%s is too small.", name);
  if (size < sizeof *a || a->subject) return NULL;
  const char *verb = strrchr(name, '_') ?: name;
  bool needs_none = !strcmp(verb, "_Destroy") || !strcmp(verb, "_Create") || !strncmp(name, "Plugin_", 7);
  return needs_none ? NULL : kiln_error_new(KILN_INVALID_ARGUMENT, "PJRT_%s was given a null pointer.", name);
}

typedef kiln_error *slot(void *);
#define ADDRESS(name) pjrt_##name,
#define ONE_MORE(name) +1

enum { PROFILER = 1, PARTITIONER = 2, STREAM = 3, LAYOUTS = 4, MEMORY_DESCRIPTIONS = 6, TRANSFERS = 12, SHARDINGS = 19 };

#define EXTENSION(name, type, next, slots)                                                   \
  static const struct { size_t struct_size; int32_t kind; const void *following;             \
                        slot *functions[0 slots(ONE_MORE)]; }                                \
      name = {sizeof name, type, next, {slots(ADDRESS)}}

extern const struct pjrt_profiler_api pjrt_profiler_api;

static const struct {
  size_t struct_size;
  int32_t kind;
  const void *following, *api;
  int64_t trace_context;
} profiler = {sizeof profiler, PROFILER, NULL, &pjrt_profiler_api, 0};

EXTENSION(partitioner, PARTITIONER, &profiler, PJRT_PARTITIONER_SLOTS);
EXTENSION(memory_descriptions, MEMORY_DESCRIPTIONS, &partitioner, PJRT_MEMORY_DESCRIPTIONS_SLOTS);
EXTENSION(stream, STREAM, &memory_descriptions, PJRT_STREAM_SLOTS);
EXTENSION(transfers, TRANSFERS, &stream, PJRT_TRANSFERS_SLOTS);
EXTENSION(shardings, SHARDINGS, &transfers, PJRT_SHARDINGS_SLOTS);
EXTENSION(layouts, LAYOUTS, &shardings, PJRT_LAYOUTS_SLOTS);

static const struct {
  size_t struct_size;
  const void *extension_start;
  struct { size_t struct_size; void *extension_start; int major, minor; } version;
  slot *functions[0 PJRT_SLOTS(ONE_MORE)];
} api = {sizeof api, &layouts, {sizeof api.version, NULL, 0, 114}, {PJRT_SLOTS(ADDRESS)}};

__attribute__((visibility("default"))) const void *GetPjrtApi(void) { return &api; }
