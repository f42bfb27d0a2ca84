/* What Python fills in or calls. cffi parses this file too, so it has no macros or includes. */

typedef struct kiln_error kiln_error;
typedef struct kiln_client kiln_client;
typedef struct kiln_device kiln_device;
typedef struct kiln_memory kiln_memory;
typedef struct kiln_buffer kiln_buffer;
typedef struct kiln_event kiln_event;

kiln_error *kiln_error_new(int code, const char *format, ...);
void kiln_error_release(kiln_error *);
int kiln_error_code(const kiln_error *);
const char *kiln_error_message(const kiln_error *);

kiln_event *kiln_event_new(void);
/* It takes over the error. */
void kiln_event_set(kiln_event *, kiln_error *);
kiln_error *kiln_event_wait(kiln_event *);
void kiln_event_release(kiln_event *);
/* False if `report` quotes the latest failure of a program, and the client had heard of it. Now it has. */
_Bool kiln_failure_is_news(const char *report);

void kiln_pool_configure(int threads);
int kiln_pool_threads(void);
/* For the GPU clients that are made from now on: the driver's numbers of their devices. None means all. */
kiln_error *kiln_cuda_choose_devices(const int64_t *ids, size_t count);
/* For each GPU: a number of bytes, or else a share of its memory. 0 sets no limit. */
void kiln_cuda_limit_memory(size_t nbytes, double fraction);
/* 12080 for CUDA 12.8. */
int kiln_cuda_driver_version(void);
/* A `device_count` of 0 asks for all the GPUs instead of CPUs. */
kiln_error *kiln_client_new(const char *name, const char *version, int device_count, kiln_client **);
/* A client that only describes devices, for compiling. `target` is a processor or GPU's name. */
kiln_client *kiln_client_imagine(const char *name, const char *version, const char *target, int device_count);
const char *kiln_client_target(const kiln_client *);
/* Lists the other processes' devices too, and numbers all of them in the order of the processes. */
void kiln_client_join(kiln_client *, int process, int process_count, const int *device_counts);
kiln_error *kiln_mpi_connect(kiln_client *, const char *library, int timeout_seconds);
enum { KILN_NCCL_ID_BYTES = 128 };
kiln_error *kiln_nccl_load(const char *library);
kiln_error *kiln_nccl_make_id(char *id);
kiln_error *kiln_nccl_connect(kiln_client *, const char *id);
kiln_error *kiln_nccl_failure(void);
/* Stops all that this process is sending or waiting for. It takes over the error. */
void kiln_nccl_abort(kiln_error *);
int kiln_client_device_count(const kiln_client *);
/* 0 unless there are several processes. */
int kiln_client_devices_per_host(const kiln_client *);
kiln_device *kiln_client_device(kiln_client *, int id);
kiln_memory *kiln_device_memory(kiln_device *, int kind);
int kiln_device_id(const kiln_device *);
int kiln_device_process(const kiln_device *);
_Bool kiln_device_is_local(const kiln_device *);
/* 90 for sm_90, and 0 for a CPU. */
int kiln_device_compute_capability(const kiln_device *);
/* Returns once the devices have done the work that they have now, but for that of the listed threads. */
void kiln_drain_all(const int64_t *ignored_callers, size_t count);
_Bool kiln_all_are_idle(void);
/* From now on no other thread returns from kiln_execute. Returns whether any has ever called it. */
_Bool kiln_halt_other_callers(void);

/* The caller knows that Python's default handler is in place. A new handler undoes it. */
void kiln_listen_for_interrupts(void);
int64_t kiln_interrupt_count(void);
/* For a callback on the main thread that met KeyboardInterrupt, which it cannot raise through C. */
void kiln_defer_interrupt(void);

/* Gives the CPU's queued work a moment to end, so that a child inherits its results. It needs no GIL. */
void kiln_settle_before_fork(void);
/* In the child: tells all who wait for the parent's unfinished work that it will not end here. */
void kiln_recover_after_fork(void);

kiln_error *kiln_make_executable(void *start, size_t nbytes);
/* For tests. From now on each array on a CPU begins (-1) or ends (1) at a page that faults. */
void kiln_guard_arrays(int side);

enum kiln_memory_kind { KILN_DEVICE_MEMORY, KILN_PINNED_HOST, KILN_UNPINNED_HOST, KILN_MEMORY_KINDS };

typedef struct kiln_shape {
  int32_t type; /* The client's own number for the element type. The core only compares it. */
  int32_t itemsize;
  size_t rank;
  const int64_t *dims;
  const int64_t *minor_to_major;
} kiln_shape;

kiln_error *kiln_buffer_from_host(const kiln_shape *, kiln_memory *, const void *data,
                                  const int64_t *byte_strides, kiln_buffer **);
/* It leaves out a dynamic array's padding, and so first waits for its sizes. */
kiln_error *kiln_buffer_to_host(kiln_buffer *, void *data, const int64_t *byte_strides, kiln_event **);
void kiln_buffer_release(kiln_buffer *);

typedef struct kiln_result {
  kiln_shape shape;
  int32_t memory_kind;
  int32_t donor; /* A parameter's number, or -1. */
} kiln_result;

enum kiln_space { KILN_PARAMETER, KILN_RESULT, KILN_CONSTANTS, KILN_ARENA, KILN_HOST_ARENA, KILN_DEVICE_NUMBER };

typedef struct kiln_binding {
  int32_t space;
  int32_t number;
  int64_t offset;
} kiln_binding;

/* XLA's FFI, version 0.6. The layouts are XLA's. */

typedef struct ffi_buffer {
  size_t struct_size;
  void *extension_start;
  int32_t dtype;
  void *data;
  int64_t rank;
  int64_t *dims;
} ffi_buffer;

typedef struct ffi_buffers {
  size_t struct_size;
  void *extension_start;
  int64_t size;
  int32_t *types;
  ffi_buffer **buffers;
} ffi_buffers;

typedef struct ffi_bytes {
  const char *data;
  size_t size;
} ffi_bytes;

typedef struct ffi_scalar {
  int32_t dtype;
  void *value;
} ffi_scalar;

typedef struct ffi_array {
  int32_t dtype;
  size_t size;
  void *data;
} ffi_array;

typedef struct ffi_attributes {
  size_t struct_size;
  void *extension_start;
  int64_t size;
  int32_t *types;
  ffi_bytes **names;
  void **values;
} ffi_attributes;

enum ffi_stage { FFI_INSTANTIATE, FFI_PREPARE, FFI_INITIALIZE, FFI_EXECUTE };

/* What a handler's stage left for later ones. */
typedef struct ffi_state {
  void *object;
  int64_t type;
  void (*destroy)(void *);
} ffi_state;

/* OpenBLAS's setting. It has buffers for 128 callers, and up to 64 of those are its own threads. */
typedef struct kiln_blas {
  int (*get_threads)(void);
  void (*set_threads)(int);
} kiln_blas;
enum { KILN_MOST_BLAS_TASKS = 48 };

typedef struct kiln_custom_call {
  void *handlers[4]; /* By stage. Only the last is needed. */
  ffi_state state;   /* Of the first stage. For kiln's own handlers, the object is their argument. */
  ffi_attributes *attributes;
  int64_t operand_count;
  int64_t result_count;
  const ffi_buffer *buffers; /* Operands, then results, without their data. */
  const size_t *nbytes;
  const int8_t *packed_bits; /* If any is not 0: the width of elements that the handler takes packed. */
  _Bool is_on_gpu;           /* The handler takes the GPU's memory, and queues its work on the stream. */
  const kiln_blas *blas;     /* Set for a call of LAPACK. */
  int64_t tasks;             /* For that: how many share each buffer's first dimension. 0 leaves it to OpenBLAS. */
} kiln_custom_call;

typedef struct ffi_context {
  kiln_custom_call *call;
  int32_t device;
  int64_t run_id;
  void *run;
  struct ffi_scratch *scratch; /* What the handler has taken of a GPU's memory. */
  ffi_state states[4]; /* Of the stages that each call goes through. */
} ffi_context;

typedef struct ffi_call_frame {
  size_t struct_size;
  void *extension_start;
  const void *api;
  ffi_context *context;
  int32_t stage;
  ffi_buffers operands;
  ffi_buffers results;
  ffi_attributes attributes;
  void *future;
} ffi_call_frame;

/* Takes an XLA_FFI_TypeId, which may get its number later, and an XLA_FFI_TypeInfo. */
void kiln_ffi_register_type(const int64_t *id, const void *info);
kiln_error *kiln_ffi_instantiate(kiln_custom_call *);
/* The handler that gives the `rng` op a state that no other draw has had. */
kiln_error *kiln_ffi_rng_state(ffi_call_frame *);
/* The handlers for a send to the host and a recv from it. The call's state is the channel's id. */
kiln_error *kiln_ffi_send(ffi_call_frame *);
kiln_error *kiln_ffi_receive(ffi_call_frame *);
/* For a handler that waits: whether Ctrl-C has stopped its program. */
_Bool kiln_ffi_is_cancelled(const ffi_call_frame *);

/* A matrix that a kernel has the tensor memory accelerator load tiles of. Columns come first. */
typedef struct kiln_tensor_map {
  int32_t binding; /* Among those of its launch. */
  uint32_t element_bytes, swizzle;
  uint64_t dims[2], row_bytes;
  uint32_t box[2];
} kiln_tensor_map;

typedef struct kiln_launch {
  void *function;
  uint32_t blocks; /* 0 to skip it. */
  uint32_t threads;
  uint32_t shared_bytes;
  int32_t first_binding;
  int32_t binding_count;
  _Bool is_guarded;
  int32_t after_count;
  const int32_t *after; /* Launches of its run that it must follow. NULL stands for the one before it. */
  int32_t map_count;
  const kiln_tensor_map *maps;
  int32_t size_count;
  int32_t *sizes;
  void *graphs; /* The core's cache for the run of launches that starts here. */
} kiln_launch;

kiln_error *kiln_cuda_load(kiln_device *, const void *cubin, const char *name, int shared_bytes,
                           void **module, void **function);
void kiln_cuda_unload(kiln_device *, void *module);
void kiln_cuda_forget_graphs(kiln_device *, kiln_launch *);

enum kiln_collective_kind { KILN_ALL_GATHER, KILN_ALL_REDUCE, KILN_REDUCE_SCATTER };

/* A whole exchange of one group, which NCCL does in its own way. The numbers are NCCL's. */
typedef struct kiln_collective {
  int32_t kind, type, reducer;
  int32_t target; /* Which of the exchange's arguments gets the result. */
  size_t count;
  size_t member_count;
  const int32_t *members; /* Device ids. */
} kiln_collective;

/* One contiguous piece of an exchange. */
typedef struct kiln_transfer {
  int32_t sender, receiver; /* Device numbers. A sender of -1 sends zeros. */
  int32_t lent_binding;     /* If not 0, the receiver's argument to point at the source, with no copy. */
  int64_t source_offset, target_offset, nbytes;
  const kiln_collective *collective; /* If set, this is the sender's share in that instead. */
} kiln_transfer;

typedef struct kiln_constants {
  char *data;
  void *storage; /* NULL if they are borrowed. */
} kiln_constants;

/* A device of this process that runs the program. */
typedef struct kiln_member {
  kiln_device *device;
  int32_t number;
  kiln_constants *constants;
  kiln_launch *launches;
  const int32_t *transfers;       /* Those that it takes part in. */
  const int32_t *first_transfers; /* Where each exchange's begin in that list, and where it ends. */
} kiln_member;

/* How often a step ran, and how long it took on those of its runs that were timed. */
typedef struct kiln_tally {
  int64_t runs, timed, nanoseconds;
} kiln_tally;

enum { KILN_BRIEF_NANOSECONDS = 100000 }; /* Handing a program to another thread and back takes about this. */

/* Python owns a program's memory. Once nothing refers to it, it waits to be collected, because the
   last reference may go on a thread that must not enter Python. */
typedef struct kiln_trials kiln_trials;

typedef struct kiln_program {
  int32_t references;
  struct kiln_program *next_unused;
  kiln_event *compiled; /* If set, only its signature and devices may be read until this is ready. */
  void *entry_point;
  int32_t runs_inline, is_interruptible;
  int32_t is_timed, was_brief;     /* If it is timed, it runs inline after a brief run. */
  int32_t has_effects, calls_back; /* Whether it has any handler but LAPACK's, and any Python callback. */
  size_t parameter_count;
  const kiln_shape *parameters;
  size_t result_count;
  const kiln_result *results;
  size_t binding_count;
  const kiln_binding *bindings;
  size_t constants_count;
  size_t arena_bytes;
  size_t host_arena_bytes;
  size_t scratch_bytes;
  size_t custom_call_count;
  kiln_custom_call *custom_calls;
  size_t device_count, partition_count;
  kiln_device **devices;
  size_t member_count;
  kiln_member *members;
  size_t transfer_count;
  const kiln_transfer *transfers;
  /* If set: one for each binding, and then one for whole runs, which counts as `timed` those whose steps it has. */
  kiln_tally *tallies;
  kiln_trials *trials; /* The core's own. */
  int32_t trials_are_taken;
} kiln_program;

/* The caller's end of a send or recv. */
typedef struct kiln_channel {
  int64_t id;
  _Bool is_send;
  kiln_error *(*transfer)(const struct kiln_channel *, void *data, size_t nbytes);
  void *callback, *argument;
} kiln_channel;

/* One member's share of a call. */
typedef struct kiln_invocation {
  kiln_device *device;
  kiln_buffer *const *arguments;
  kiln_buffer **results;
  kiln_event **done; /* It may be NULL. */
  const kiln_channel *channels;
  size_t channel_count;
} kiln_invocation;

/* Members on CPUs share one copy, or with `lends` need none: `data` then outlives the program. */
kiln_error *kiln_program_set_constants(kiln_program *, size_t number, const void *data, size_t nbytes, _Bool lends);
/* It takes an invocation for each member. `kept` lists parameters that may not be donated this time.
   After an error there are no results. */
kiln_error *kiln_execute(kiln_program *, const kiln_invocation *, size_t argument_count, const int64_t *kept,
                         size_t kept_count);
void kiln_program_retain(kiln_program *);
void kiln_program_release(kiln_program *);
/* A list through `next_unused`. The caller may free them. */
kiln_program *kiln_collect_programs(void);

enum kiln_span_kind { KILN_WORK, KILN_WAITING, KILN_WHOLE_PROGRAM };

typedef struct kiln_span {
  kiln_program *program;
  int32_t device, kind;
  int64_t binding, run, start, end; /* In nanoseconds of the monotonic clock. */
} kiln_span;

/* It keeps its programs alive. */
typedef struct kiln_trace {
  kiln_span *spans;
  size_t count, dropped;
  kiln_program *last_program; /* That ran to its end, even if its spans were dropped. */
} kiln_trace;

void kiln_trace_start(void);
void kiln_trace_stop(void);
kiln_trace kiln_trace_take(void);
void kiln_trace_free(kiln_trace);
