/* Executables: running them, and reading what Python wrote about them. */
#include "pjrt.h"

#include <stdlib.h>

#define EXECUTABLE pjrt_executable *executable

pjrt_owned_text pjrt_copy_of(pjrt_text text) {
  char *copy = kiln_record(text.size);
  if (text.size) memcpy(copy, text.data, text.size);
  return (pjrt_owned_text){{copy, text.size}, copy, free};
}

void pjrt_hand_over(pjrt_serialize_args *a, const char *data, size_t size) {
  pjrt_owned_text copy = pjrt_copy_of((pjrt_text){data, size});
  a->serialized = copy.text;
  a->owner = copy.owner;
  a->deleter = copy.deleter;
}

typedef struct execute_options {
  size_t struct_size;
  void *extension_start, *send_callbacks, *recv_callbacks;
  size_t send_count, recv_count;
  int32_t launch_id;
  const int64_t *kept;
  size_t kept_count;
} execute_options;

ENTRY(LoadedExecutable_Execute, EXECUTABLE; execute_options *options; kiln_buffer *const *const *arguments;
      size_t device_count, argument_count; kiln_buffer **const *results; kiln_event **done; kiln_device *device;) {
  pjrt_executable *executable = a->executable;
  kiln_device *device = a->device ? a->device : executable->device;
  if (LOAD(executable->is_deleted)) return kiln_error_new(KILN_INVALID_ARGUMENT, "The executable has been deleted.");
  if (a->device_count != 1)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "The program runs on one device, not %zu.", a->device_count);
  if (device->gpu != executable->device->gpu)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "The program was loaded for %s.", executable->device->name);
  bool has_kept = a->options && HAS(a->options, kept_count);
  return kiln_execute(executable->program, device, a->argument_count ? a->arguments[0] : NULL, a->argument_count,
                      has_kept ? a->options->kept : NULL, has_kept ? a->options->kept_count : 0, a->results[0], a->done);
}

ENTRY(LoadedExecutable_GetExecutable, EXECUTABLE; pjrt_executable *plain;) {
  ADD(a->executable->program->references, 1);
  a->plain = a->executable;
  return NULL;
}

static kiln_error *release(pjrt_executable *executable) {
  if (executable) kiln_program_release(executable->program);
  return NULL;
}

ENTRY(Executable_Destroy, EXECUTABLE;) { return release(a->executable); }

ENTRY(LoadedExecutable_Destroy, EXECUTABLE;) { return release(a->executable); }

ENTRY(LoadedExecutable_Delete, EXECUTABLE;) {
  STORE(a->executable->is_deleted, 1);
  return NULL;
}

static const int32_t first_replica_and_partition[2];

GETTER(LoadedExecutable_IsDeleted, EXECUTABLE, bool, LOAD(a->executable->is_deleted))
GETTER(LoadedExecutable_AddressableDevices, EXECUTABLE, pjrt_list, ((pjrt_list){&a->executable->device, 1}))
GETTER(LoadedExecutable_AddressableDeviceLogicalIds, EXECUTABLE, pjrt_list, ((pjrt_list){first_replica_and_partition, 1}))
GETTER(LoadedExecutable_GetDeviceAssignment, EXECUTABLE, pjrt_owned_text, pjrt_copy_of(a->executable->device_assignment))
GETTER(LoadedExecutable_Fingerprint, EXECUTABLE, pjrt_text, a->executable->fingerprint)
GETTER(Executable_Fingerprint, EXECUTABLE, pjrt_text, a->executable->fingerprint)
GETTER(Executable_Name, EXECUTABLE, pjrt_text, a->executable->name)
GETTER(Executable_GetCompileOptions, EXECUTABLE, pjrt_owned_text, pjrt_copy_of(a->executable->compile_options))
GETTER(Executable_NumReplicas, EXECUTABLE, size_t, 1)
GETTER(Executable_NumPartitions, EXECUTABLE, size_t, 1)
GETTER(Executable_NumOutputs, EXECUTABLE, size_t, a->executable->results.count)
GETTER(Executable_SizeOfGeneratedCodeInBytes, EXECUTABLE, int64_t, a->executable->memory_stats.code)
GETTER(Executable_OutputElementTypes, EXECUTABLE, pjrt_list,
       ((pjrt_list){a->executable->result_types, a->executable->results.count}))

/* Some answers are a count followed by one or two arrays. */
typedef struct counted {
  size_t count;
  const void *items;
} counted;

typedef struct counted_with_sizes {
  size_t count;
  const void *items;
  const size_t *sizes;
} counted_with_sizes;

static counted_with_sizes memory_kinds(const pjrt_arrays *arrays) {
  return (counted_with_sizes){arrays->count, arrays->memory_kinds, arrays->memory_kind_sizes};
}

GETTER(Executable_OutputDimensions, EXECUTABLE, counted_with_sizes,
       ((counted_with_sizes){a->executable->results.count, a->executable->result_dims, a->executable->result_ranks}))
GETTER(Executable_OutputMemoryKinds, EXECUTABLE, counted_with_sizes, memory_kinds(&a->executable->results))
GETTER(Executable_ParameterMemoryKinds, EXECUTABLE, counted_with_sizes, memory_kinds(&a->executable->parameters))
GETTER(Executable_GetCostAnalysis, EXECUTABLE, counted, ((counted){a->executable->cost_count, a->executable->costs}))
GETTER(Layouts_Executable_GetOutputLayouts, EXECUTABLE, counted,
       ((counted){a->executable->results.count, a->executable->results.layouts}))
GETTER(Layouts_Executable_GetParameterLayouts, EXECUTABLE, counted,
       ((counted){a->executable->parameters.count, a->executable->parameters.layouts}))

/* "None" is the answer for one device. Giving it stops jaxlib from asking for the whole program. */
GETTER(Shardings_Executable_ParameterShardings, EXECUTABLE, counted_with_sizes, ((counted_with_sizes){0, NULL, NULL}))
GETTER(Shardings_Executable_OutputShardings, EXECUTABLE, counted_with_sizes, ((counted_with_sizes){0, NULL, NULL}))

ENTRY(Executable_GetCompiledMemoryStats, EXECUTABLE; char figures[];) {
  size_t room = a->struct_size - (size_t)(a->figures - (char *)a), known = sizeof(pjrt_memory_stats);
  memset(a->figures, 0, room);
  memcpy(a->figures, &a->executable->memory_stats, room < known ? room : known);
  return NULL;
}
