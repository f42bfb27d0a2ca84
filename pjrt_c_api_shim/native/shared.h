/* The PJRT structs that Python reads or fills in, in the layouts of PJRT's C API 0.114.
   cffi parses this file too, so it has no macros or includes. */

typedef struct pjrt_text {
  const char *data;
  size_t size;
} pjrt_text;

typedef struct pjrt_named_value {
  size_t struct_size;
  void *extension_start;
  pjrt_text name;
  int32_t type;
  union {
    const char *string_value;
    int64_t int64_value;
    const int64_t *int64_array_value;
    float float_value;
  };
  size_t value_size;
} pjrt_named_value;

typedef struct pjrt_program {
  size_t struct_size;
  void *extension_start;
  char *code;
  size_t code_size;
  pjrt_text format;
} pjrt_program;

typedef struct pjrt_memory_stats {
  int64_t code, arguments, outputs, aliases, temporaries;
  int64_t host_code, host_arguments, host_outputs, host_aliases, host_temporaries;
  int64_t peak, total;
} pjrt_memory_stats;

typedef struct pjrt_arrays {
  size_t count;
  const char **memory_kinds;
  size_t *memory_kind_sizes;
  pjrt_text **layouts;
} pjrt_arrays;

/* It stands for both the loaded and the plain executable. Python fills it in once, so that the
   getters, whose failure would abort the process, only read memory. */
typedef struct pjrt_executable {
  kiln_program *program;
  kiln_device *device;
  int32_t is_deleted;
  pjrt_text name, fingerprint, device_assignment, compile_options;
  pjrt_arrays parameters, results;
  int32_t *result_types;
  int64_t *result_dims;
  size_t *result_ranks;
  pjrt_named_value *costs;
  size_t cost_count;
  pjrt_memory_stats memory_stats;
} pjrt_executable;

typedef struct pjrt_compile_args {
  size_t struct_size;
  void *extension_start;
  kiln_client *client;
  pjrt_program *program;
  pjrt_text options;
  pjrt_executable *executable;
} pjrt_compile_args;

typedef struct pjrt_deserialize_args {
  size_t struct_size;
  void *extension_start;
  kiln_client *client;
  pjrt_text serialized;
  pjrt_executable *executable;
  pjrt_text options;
} pjrt_deserialize_args;

typedef struct pjrt_serialize_args {
  size_t struct_size;
  void *extension_start;
  pjrt_executable *executable;
  pjrt_text serialized;
  void *owner;
  void (*deleter)(void *);
} pjrt_serialize_args;

typedef struct pjrt_optimized_program_args {
  size_t struct_size;
  void *extension_start;
  pjrt_executable *executable;
  pjrt_program *program;
} pjrt_optimized_program_args;

/* Sets `serialized` to a copy of the bytes, which the caller frees. */
void pjrt_hand_over(pjrt_serialize_args *, const char *data, size_t size);
