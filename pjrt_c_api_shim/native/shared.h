/* The PJRT structs that Python reads or fills in, in the layouts of PJRT's C API 0.114.
   cffi parses this file too, so it has no macros or includes. */

typedef struct pjrt_text {
  const char *data;
  size_t size;
} pjrt_text;

/* Bytes, with what the caller must call to free them. */
typedef struct pjrt_owned_text {
  pjrt_text text;
  void *owner;
  void (*deleter)(void *);
} pjrt_owned_text;

pjrt_owned_text pjrt_copy_of(pjrt_text);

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
    _Bool bool_value;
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

typedef struct pjrt_dimensions {
  const size_t *items;
  size_t count;
} pjrt_dimensions;

/* Those that the client sees. The program also has a vector of sizes for each that is dynamic. */
typedef struct pjrt_arrays {
  size_t count;
  const char **memory_kinds;
  size_t *memory_kind_sizes;
  pjrt_text **layouts;
  const char **shardings; /* NULL on one device. */
  size_t *sharding_sizes;
  pjrt_dimensions *dynamic;
} pjrt_arrays;

/* It stands for both the loaded and the plain executable. Python fills it in once, so that the
   getters, whose failure would abort the process, only read memory. */
typedef struct pjrt_executable {
  kiln_program *program;
  size_t replicas, partitions;
  kiln_device **local_devices;
  int32_t *logical_ids; /* A replica and a partition for each of those. */
  int32_t is_deleted;
  pjrt_text name, fingerprint, device_assignment, compile_options;
  pjrt_arrays parameters, results;
  int32_t *result_types;
  int64_t *result_dims;
  size_t *result_ranks;
  int32_t is_analysed; /* Whether it has those below, which are filled in on first use. */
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

typedef struct pjrt_topology_compile_args {
  size_t struct_size;
  void *extension_start;
  kiln_client *topology;
  pjrt_program *program;
  pjrt_text options;
  kiln_client *client;
  pjrt_executable *executable;
} pjrt_topology_compile_args;

typedef struct pjrt_load_args {
  size_t struct_size;
  void *extension_start;
  kiln_client *client;
  pjrt_executable *executable;
  pjrt_text options;
  pjrt_executable *loaded;
} pjrt_load_args;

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
  pjrt_owned_text serialized;
} pjrt_serialize_args;

typedef struct pjrt_optimized_program_args {
  size_t struct_size;
  void *extension_start;
  pjrt_executable *executable;
  pjrt_program *program;
} pjrt_optimized_program_args;

/* The key-value store that the processes share. */

typedef kiln_error *pjrt_make_error(int32_t code, const char *message, size_t size);

typedef struct pjrt_get_args {
  size_t struct_size;
  void *extension_start;
  pjrt_text key;
  int32_t timeout_milliseconds;
  pjrt_make_error **make_error;
  void *argument;
  pjrt_text value;
  void (*deleter)(const char *);
} pjrt_get_args;

typedef struct pjrt_put_args {
  size_t struct_size;
  void *extension_start;
  pjrt_text key, value;
  pjrt_make_error **make_error;
  void *argument;
} pjrt_put_args;

typedef struct pjrt_store {
  kiln_error *(*get)(pjrt_get_args *);
  void *get_argument;
  kiln_error *(*put)(pjrt_put_args *);
  void *put_argument;
} pjrt_store;

typedef struct pjrt_join_args {
  kiln_client *client;
  int32_t process, process_count;
  pjrt_store store;
} pjrt_join_args;

pjrt_make_error **pjrt_error_maker(void);

/* JAX's callbacks for `custom_partitioning`. Shapes and shardings are serialized protos. */

typedef struct pjrt_sharded_shape {
  pjrt_text shape;
  _Bool has_sharding;
  pjrt_text sharding;
} pjrt_sharded_shape;

typedef struct pjrt_partition_args {
  int64_t version;
  void *owner;
  void (*deleter)(void *);
  _Bool has_error;
  int32_t code;
  pjrt_text message;
  size_t operand_count;
  pjrt_sharded_shape *operands;
  pjrt_sharded_shape result;
  pjrt_text config, module;
  pjrt_text *operand_shardings;
  pjrt_text result_sharding;
} pjrt_partition_args;

typedef struct pjrt_partitioner {
  int64_t version;
  void *private_data, *destructor;
  void (*partition)(struct pjrt_partitioner *, pjrt_partition_args *);
} pjrt_partitioner;

/* NULL if none was registered for a custom call's target. */
pjrt_partitioner *pjrt_find_partitioner(const char *target);

typedef struct pjrt_profile_args {
  kiln_trace trace;
  pjrt_owned_text space;
} pjrt_profile_args;

/* Returns once the entry points that are now running in Python have left it. */
void pjrt_wait_for_python_calls(void);

/* jaxlib exports to DLPack only from platforms that it knows, and never shows Python a buffer. So
   Python asks, has jaxlib fetch the array's address on the same thread, and then takes the tensor. */
void pjrt_dlpack_ask(void);
/* Gives a DLManagedTensor. Unless it is 0, `stream` is made to wait for the array. */
kiln_error *pjrt_dlpack_take(uint8_t type_code, intptr_t stream, void **tensor);
/* The destructor of a capsule that holds one. */
void pjrt_dlpack_destroy_capsule(void *capsule);

/* While this is on, a view of host memory that this thread asks for is a copy, and need not be aligned. */
void pjrt_copy_views(_Bool);
