/* Executables: running them, and reading what Python wrote about them. */
#include "pjrt.h"

#include <stdlib.h>

#define EXECUTABLE pjrt_executable *executable

pjrt_owned_text pjrt_copy_of(pjrt_text text) {
  char *copy = kiln_record(text.size);
  if (text.size) memcpy(copy, text.data, text.size);
  return (pjrt_owned_text){{copy, text.size}, copy, free};
}

typedef struct execute_options {
  size_t struct_size;
  void *extension_start;
  pjrt_callback **sends, **receives;
  size_t send_count, recv_count;
  int32_t launch_id;
  const int64_t *kept;
  size_t kept_count;
} execute_options;

ENTRY(LoadedExecutable_Execute, EXECUTABLE; execute_options *options; kiln_buffer *const *const *arguments;
      size_t device_count, argument_count; kiln_buffer **const *results; kiln_event **done; kiln_device *device;) {
  kiln_program *program = a->executable->program;
  size_t count = program->member_count;
  if (LOAD(a->executable->is_deleted)) return kiln_error_new(KILN_INVALID_ARGUMENT, "The executable has been deleted.");
  if (a->device_count != count || (a->device && program->device_count > 1))
    return kiln_error_new(KILN_INVALID_ARGUMENT, "The program runs on %zu of this process's devices, not %zu.", count,
                          a->device_count);
  if (a->device && (!count || !kiln_device_is_local(a->device) || a->device->gpu != program->devices[0]->gpu))
    return kiln_error_new(KILN_INVALID_ARGUMENT, "The program was loaded for %s.", program->devices[0]->name);

  bool is_dynamic = program->parameter_count != a->executable->parameters.count ||
                    program->result_count != a->executable->results.count;
  for (size_t n = 0; n < count; n++) {
    REQUIRE(a->results && (a->results[n] || !program->result_count), "list of results");
    REQUIRE(!a->argument_count || (a->arguments && a->arguments[n]), "list of arguments");
    for (size_t i = 0; i < a->argument_count; i++) {
      REQUIRE(a->arguments[n][i], "buffer of an argument");
      is_dynamic |= a->arguments[n][i]->sizes != NULL;
    }
  }

  execute_options options = {0};
  if (a->options && HAS(a->options, kept_count)) options = *a->options;
  REQUIRE((options.sends || !options.send_count) && (options.receives || !options.recv_count), "list of callbacks");
  REQUIRE(options.kept || !options.kept_count, "list of arguments not to donate");
  size_t channel_count = options.send_count + options.recv_count;
  kiln_invocation calls[count + 1];
  kiln_channel channels[count + 1][channel_count + 1];
  for (size_t n = 0; n < count; n++) {
    for (size_t c = 0; c < options.send_count; c++) channels[n][c] = pjrt_channel(options.sends[n][c], true);
    for (size_t c = 0; c < options.recv_count; c++)
      channels[n][options.send_count + c] = pjrt_channel(options.receives[n][c], false);
    calls[n] = (kiln_invocation){a->device ? a->device : program->members[n].device,
                                 a->argument_count ? a->arguments[n] : NULL,
                                 a->results[n],
                                 a->done ? &a->done[n] : NULL,
                                 channels[n],
                                 channel_count};
  }
  kiln_error *error = NULL;
  if (count && is_dynamic) error = pjrt_execute_dynamic(a->executable, calls, a->argument_count, options.kept, options.kept_count);
  else if (count) error = kiln_execute(program, calls, a->argument_count, options.kept, options.kept_count);
  pjrt_raise_deferred_interrupt();
  return error;
}

ENTRY(LoadedExecutable_GetExecutable, EXECUTABLE; pjrt_executable *plain;) {
  kiln_program_retain(a->executable->program);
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

#define FOR_EACH_MEMBER(items) ((pjrt_list){a->executable->items, a->executable->program->member_count})

GETTER(LoadedExecutable_IsDeleted, EXECUTABLE, bool, LOAD(a->executable->is_deleted))
GETTER(LoadedExecutable_AddressableDevices, EXECUTABLE, pjrt_list, FOR_EACH_MEMBER(local_devices))
GETTER(LoadedExecutable_AddressableDeviceLogicalIds, EXECUTABLE, pjrt_list, FOR_EACH_MEMBER(logical_ids))
GETTER(LoadedExecutable_GetDeviceAssignment, EXECUTABLE, pjrt_owned_text,
       pjrt_copy_of(a->executable->device_assignment))
GETTER(LoadedExecutable_Fingerprint, EXECUTABLE, pjrt_text, a->executable->fingerprint)
GETTER(Executable_Fingerprint, EXECUTABLE, pjrt_text, a->executable->fingerprint)
GETTER(Executable_Name, EXECUTABLE, pjrt_text, a->executable->name)
GETTER(Executable_GetCompileOptions, EXECUTABLE, pjrt_owned_text, pjrt_copy_of(a->executable->compile_options))
GETTER(Executable_NumReplicas, EXECUTABLE, size_t, a->executable->replicas)
GETTER(Executable_NumPartitions, EXECUTABLE, size_t, a->executable->partitions)
GETTER(Executable_NumOutputs, EXECUTABLE, size_t, a->executable->results.count)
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
GETTER(Layouts_Executable_GetOutputLayouts, EXECUTABLE, counted,
       ((counted){a->executable->results.count, a->executable->results.layouts}))
GETTER(Layouts_Executable_GetParameterLayouts, EXECUTABLE, counted,
       ((counted){a->executable->parameters.count, a->executable->parameters.layouts}))

/* "None" is the answer for one device. Giving it stops jaxlib from asking for the whole program. */
static counted_with_sizes shardings(const pjrt_arrays *arrays) {
  return (counted_with_sizes){arrays->shardings ? arrays->count : 0, arrays->shardings, arrays->sharding_sizes};
}

GETTER(Shardings_Executable_ParameterShardings, EXECUTABLE, counted_with_sizes, shardings(&a->executable->parameters))
GETTER(Shardings_Executable_OutputShardings, EXECUTABLE, counted_with_sizes, shardings(&a->executable->results))

/* Few ask for these, and they may have to wait for a worker's code, which takes the GIL to load. */
static kiln_error *analyse(pjrt_executable *executable) {
  return LOAD(executable->is_analysed) ? NULL : pjrt_analyse(executable);
}

ENTRY(Executable_SizeOfGeneratedCodeInBytes, EXECUTABLE; int64_t size;) {
  RETURN_IF_ERROR(analyse(a->executable));
  a->size = a->executable->memory_stats.code;
  return NULL;
}

ENTRY(Executable_GetCostAnalysis, EXECUTABLE; counted costs;) {
  RETURN_IF_ERROR(analyse(a->executable));
  a->costs = (counted){a->executable->cost_count, a->executable->costs};
  return NULL;
}

ENTRY(Executable_GetCompiledMemoryStats, EXECUTABLE; char figures[];) {
  RETURN_IF_ERROR(analyse(a->executable));
  size_t room = a->struct_size - (size_t)(a->figures - (char *)a), known = sizeof(pjrt_memory_stats);
  memset(a->figures, 0, room);
  memcpy(a->figures, &a->executable->memory_stats, room < known ? room : known);
  return NULL;
}
