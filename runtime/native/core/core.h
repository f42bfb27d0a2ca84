/* The C core: what must work without entering Python. It knows no PJRT type and no compiler.

   A function that can fail returns an error, which the caller then owns, or NULL. */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "abi.h"
#include "shared.h"

enum {
  KILN_CANCELLED = 1,
  KILN_INVALID_ARGUMENT = 3,
  KILN_NOT_FOUND = 5,
  KILN_RESOURCE_EXHAUSTED = 8,
  KILN_FAILED_PRECONDITION = 9,
  KILN_UNIMPLEMENTED = 12,
  KILN_INTERNAL = 13,
  KILN_UNAVAILABLE = 14,
};

#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_SEQ_CST)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_SEQ_CST)
#define ADD(variable, amount) __atomic_add_fetch(&(variable), amount, __ATOMIC_SEQ_CST)
#define RETURN_IF_ERROR(expression) \
  do {                              \
    kiln_error *e_ = (expression);  \
    if (e_) return e_;              \
  } while (0)

/* For a library that is loaded when it is needed. Its functions are listed as X(name, parameters). */
#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);

/* Zeroed memory for the core's own small records. Without it nothing can go on, so it never fails. */
void *kiln_record(size_t nbytes);

/* An error and a memory begin with a table of functions, which the layer above defines. */
extern const void *const kiln_error_vtable, *const kiln_memory_vtable;

/* errors and events: event.c */

kiln_error *kiln_error_retain(kiln_error *);

typedef void kiln_callback(kiln_error *, void *argument); /* It owns the error. */

kiln_event *kiln_event_new(void);
kiln_event *kiln_event_done(void);
kiln_event *kiln_event_retain(kiln_event *);
void kiln_event_set(kiln_event *, kiln_error *);
bool kiln_event_is_ready(kiln_event *);
void kiln_event_on_ready(kiln_event *, kiln_callback *, void *argument);
/* Says that the client will hear of the event's error, if it has one. */
void kiln_event_watch(kiln_event *);
void kiln_note_failure(kiln_error *);

/* waiting: signal.c */

typedef struct kiln_signal {
  uint32_t count, sleepers;
  char rest_of_cache_line[56];
} kiln_signal;

typedef struct kiln_patience {
  int64_t since;
} kiln_patience;

int64_t kiln_nanoseconds(void);
void kiln_signal_raise(kiln_signal *);
/* Sleeps while the count is `seen`, for at most `nanoseconds` unless that is 0. */
void kiln_signal_wait(kiln_signal *, uint32_t seen, int64_t nanoseconds);
/* One turn of a waiting loop: at first it only yields, and later it sleeps. */
void kiln_signal_linger(kiln_signal *, uint32_t seen, bool must_poll, kiln_patience *);

/* Ctrl-C and fork: interrupts.c */

typedef struct kiln_watch {
  struct kiln_watch *next, **link;
  int64_t interrupts; /* How many there had been when the work was accepted. */
  int64_t started_at;
  int32_t is_cancelled;
} kiln_watch;

/* Called when long work is accepted and kiln is not listening. It must not block. */
extern void (*kiln_ask_about_interrupts)(void);
void kiln_watch_begin(kiln_watch *);
void kiln_watch_end(kiln_watch *);
void kiln_notice_forks(void);
bool kiln_has_forked(void);

/* other processes: mpi.c, nccl.c */

typedef struct kiln_message {
  kiln_device *peer;
  void *data;
  size_t nbytes;
  bool is_send;
  int request; /* MPI's. */
  void *mark;  /* NCCL's place in its stream. */
} kiln_message;

typedef struct kiln_network {
  kiln_error *(*post)(kiln_device *, kiln_message **, size_t count);
  kiln_error *(*poll)(kiln_device *, kiln_message *, bool *is_done);
  /* Fails every message from now on, here and in the other processes. */
  void (*abandon)(kiln_error *cause);
} kiln_network;

/* clients, devices and their queues: device.c */

enum { KILN_SIZE_CLASSES = 64 * 8, KILN_MOST_LOCAL_DEVICES = 1024 };

/* Freed blocks that are kept for reuse. */
typedef struct {
  pthread_mutex_t lock; /* Also guards the lists of used blocks of the memories that draw on it. */
  struct kiln_block *blocks[KILN_SIZE_CLASSES];
  size_t spare_bytes, used_bytes, peak_used_bytes;
} kiln_spares;

struct kiln_memory {
  const void *vtable;
  struct kiln_user_data *user_data;
  kiln_device *device;
  int id, kind;
  char name[64];
  int64_t bytes_in_use, peak_bytes_in_use, allocations;
  kiln_spares gpu_spares;
  struct kiln_block *used_blocks;
};

typedef struct kiln_job {
  struct kiln_job *next;
  void (*run)(struct kiln_job *);
} kiln_job;

struct kiln_device {
  kiln_client *client;
  int id, process;
  int ordinal;     /* Its number within its process. */
  int hardware_id; /* For a GPU, the driver's number. */
  char name[64], kind[128];
  kiln_memory *memories[KILN_MEMORY_KINDS];
  struct kiln_gpu *gpu;
  int compute_capability;

  pthread_mutex_t lock;
  pthread_cond_t has_work, has_room;
  kiln_job *first, *last;
  int pending;
  bool has_thread;
};

struct kiln_client {
  char *name, *version, *target;
  int process;
  kiln_device **devices, **local_devices;
  kiln_memory **memories; /* Of the local devices. */
  size_t device_count, local_count, memory_count;
  const kiln_network *network;
  int32_t is_closed;
  kiln_client *next;
};

extern const char *const kiln_memory_kind_names[KILN_MEMORY_KINDS];

/* The devices' threads end once their queues are empty. */
void kiln_client_close(kiln_client *);
bool kiln_start_thread(void *(*body)(void *), void *argument, const char *name);
/* False if the system has no thread to give. */
bool kiln_device_enqueue(kiln_device *, kiln_job *);
/* Holds back a caller that is far ahead of the device, so that pending results stay few. */
void kiln_device_wait_for_room(kiln_device *);
void kiln_device_job_finished(kiln_device *);

/* memory: storage.c */

typedef struct kiln_storage {
  int32_t references;
  int32_t readers; /* Work that was accepted and has yet to finish reading. */
  int32_t views;   /* Outsiders that hold its address. */
  char *data;
  size_t nbytes;
  kiln_memory *memory;
  struct kiln_block *block;
  void *guarded;
  struct kiln_storage *owner; /* Set if the memory was taken over from an earlier array. */
  void (*give_back)(void *data, void *argument); /* Set if the memory is borrowed. */
  void *give_back_argument;
} kiln_storage;

bool kiln_memory_is_on_gpu(const kiln_memory *);
kiln_error *kiln_storage_new(kiln_memory *, size_t nbytes, kiln_storage **);
/* So that an error can name it, if memory runs out. */
void kiln_storage_describe(kiln_storage *, const kiln_shape *);
kiln_storage *kiln_storage_borrow(kiln_memory *, void *data, size_t nbytes,
                                  void (*give_back)(void *, void *), void *argument);
/* The same memory for a new array, whose readers are counted apart from the old one's. */
kiln_storage *kiln_storage_take_over(kiln_storage *);
kiln_storage *kiln_storage_retain(kiln_storage *);
void kiln_storage_release(kiln_storage *);
kiln_error *kiln_copy_bytes(kiln_device *, void *target, const void *source, size_t nbytes);

/* arrays: buffer.c */

struct kiln_buffer {
  int32_t references;
  kiln_storage *storage; /* NULL once deleted or donated. Guarded by kiln_buffer_lock. */
  kiln_storage *viewed;
  int32_t views;
  kiln_memory *memory;
  kiln_event *ready;
  kiln_shape shape;
  int64_t numbers[]; /* The shape's dimensions and layout. */
};

/* One lock for all buffers, so that work on several of them is accepted in one order everywhere. */
extern pthread_mutex_t kiln_buffer_lock;

size_t kiln_shape_nbytes(const kiln_shape *);
bool kiln_shapes_match(const kiln_shape *, const kiln_shape *);
void kiln_shape_strides(const kiln_shape *, int64_t *byte_strides);
/* It takes over the references to `storage` and `ready`. A NULL layout means row-major. */
kiln_buffer *kiln_buffer_new(const kiln_shape *, kiln_memory *, kiln_storage *, kiln_event *ready);
void kiln_buffer_delete(kiln_buffer *);
kiln_error *kiln_error_deleted(void);
/* Gives a reference to its storage, and counts the caller among the readers. */
kiln_error *kiln_buffer_begin_reading(kiln_buffer *, kiln_storage **);
kiln_error *kiln_buffer_add_view(kiln_buffer *);
kiln_error *kiln_buffer_drop_view(kiln_buffer *);
kiln_error *kiln_buffer_address(kiln_buffer *, void **);
kiln_error *kiln_buffer_copy(kiln_buffer *, kiln_memory *, kiln_buffer **);
/* The same bytes as another shape. The old buffer is donated. */
kiln_error *kiln_buffer_bitcast(kiln_buffer *, const kiln_shape *, kiln_buffer **);
/* To and from another process: remote_copy.c */
kiln_error *kiln_buffer_send(kiln_buffer *, kiln_device *peer, kiln_event **done);
kiln_error *kiln_buffer_receive(const kiln_shape *, kiln_memory *, kiln_device *peer, kiln_buffer **);

/* running programs: execute.c, exchange.c, thread_pool.c, ffi.c */

/* What the members of one call share, if they exchange anything. Each has one reference. */
typedef struct kiln_team kiln_team;

typedef struct kiln_run {
  kiln_context context; /* First, so that the runtime can get from one to the other. */
  kiln_program *program;
  const kiln_member *member;
  kiln_device *device;
  kiln_team *team;
  const kiln_channel *channels;
  size_t channel_count;
  void **buffers;
  kiln_error *error;
  int64_t id;
  uint64_t callers_float_mode;
  bool is_traced;
  kiln_tally *tallies;
} kiln_run;

/* Calls the entry point, and traces it if anyone is profiling: trace.c */
int32_t kiln_run_program(kiln_run *);
int32_t kiln_run_fail(kiln_run *, kiln_error *);
/* Waits until the GPU has done all that the run has given it, so that the host may look at the results. */
kiln_error *kiln_run_catch_up(kiln_run *);

kiln_team *kiln_team_new(const kiln_program *);
/* Drops a member's reference. An error fails the others' exchanges; it then returns once they
   have stopped using the member's memory. The member is NULL if it never ran. */
void kiln_team_leave(kiln_team *, const kiln_member *, kiln_error *);
int32_t kiln_exchange_start(kiln_context *, int64_t number, void **args);
int32_t kiln_exchange_await(kiln_context *, int64_t number, void **args);

/* Both return the mode that was set before. */
uint64_t kiln_flush_subnormals(void);
uint64_t kiln_keep_subnormals(void);
void kiln_restore_float_mode(uint64_t);
int kiln_pool_threads(void);
void kiln_parallel_for(kiln_context *, kiln_kernel *, void **args, int64_t tasks);

void kiln_ffi_destroy_state(ffi_state *);
int32_t kiln_custom_call_run(kiln_context *, int64_t number, void **args);

/* the CUDA driver: cuda.c */

kiln_error *kiln_cuda_device_count(int *);
kiln_error *kiln_cuda_open(kiln_device *);
kiln_error *kiln_cuda_enter(kiln_device *);
/* For an FFI handler: the stream that programs run on, and memory for what it queues there. */
kiln_error *kiln_cuda_lend_stream(kiln_device *, void **stream);
kiln_error *kiln_cuda_take_scratch(kiln_device *, size_t nbytes, kiln_storage **);
void kiln_cuda_return_scratch(kiln_storage *);
void *kiln_cuda_allocate(kiln_memory *, size_t nbytes);
void kiln_cuda_free(kiln_memory *, void *);
kiln_error *kiln_cuda_copy(kiln_device *, void *target, const void *source, size_t nbytes);
kiln_error *kiln_cuda_start_copy(kiln_device *, void *target, const void *source, size_t nbytes);
kiln_error *kiln_cuda_finish_copies(kiln_device *);
kiln_error *kiln_cuda_zero(kiln_device *, void *target, size_t nbytes);
kiln_error *kiln_cuda_network_stream(kiln_device *, void **stream);
kiln_error *kiln_cuda_mark(kiln_device *, void *stream, void **mark);
/* It frees the mark once the stream has passed it. */
kiln_error *kiln_cuda_has_passed(kiln_device *, void *mark, bool *);
kiln_error *kiln_cuda_synchronize(kiln_device *);
int32_t kiln_cuda_launch(kiln_context *, int64_t first, int64_t count);
int32_t kiln_cuda_read_back(kiln_context *, void *host, const void *device, int64_t nbytes);
