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

#include "../platform/platform.h"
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

/* Sequentially consistent, so what is right on x86-64 is right under AArch64's weaker order too. Plain
   data must be written before the atomic that announces it, and read after the one that finds it. */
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

static inline void kiln_raise_to(uint64_t *variable, uint64_t value) {
  uint64_t old = LOAD(*variable);
  while (old < value && !__atomic_compare_exchange_n(variable, &old, value, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {}
}

static inline bool kiln_is_listed(int64_t number, const int64_t *list, size_t count) {
  for (size_t n = 0; n < count; n++)
    if (list[n] == number) return true;
  return false;
}

typedef struct kiln_gpu kiln_gpu;
typedef struct kiln_stream kiln_stream;

/* A place in a GPU's stream. Without a stream, it is none. */
typedef struct kiln_mark {
  kiln_stream *stream;
  uint64_t number;
} kiln_mark;

/* Zeroed memory for the core's own small records. Without it nothing can go on, so it never fails. */
void *kiln_record(size_t nbytes);

/* An error and a memory begin with a table of functions, which the layer above defines. */
extern const void *const kiln_error_vtable, *const kiln_memory_vtable;

/* errors and events: event.c */

kiln_error *kiln_error_retain(kiln_error *);

typedef void kiln_callback(kiln_error *, void *argument); /* It owns the error. */

kiln_event *kiln_event_done(void);
kiln_event *kiln_event_retain(kiln_event *);
bool kiln_event_is_ready(kiln_event *);
void kiln_event_on_ready(kiln_event *, kiln_callback *, void *argument);
/* Says that the event's work is queued on a GPU, and ends at this mark. */
void kiln_event_announce(kiln_event *, kiln_mark);
bool kiln_event_is_announced(kiln_event *);
/* Waits until it is announced or ready. It gives no mark if it is ready, and then its error. */
kiln_error *kiln_event_wait_for_mark(kiln_event *, kiln_mark *);
/* Makes a stream wait for it. An error that comes later is the caller's to collect. */
kiln_error *kiln_event_put_before(kiln_event *, kiln_stream *);
/* Says that the client will hear of the event's error, if it has one. */
void kiln_event_watch(kiln_event *);
void kiln_note_failure(kiln_error *);
void kiln_fail_parents_events(void);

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

/* Ctrl-C: interrupts.c */

typedef struct kiln_watch {
  struct kiln_watch *next, **link;
  int64_t interrupts; /* How many there had been when the work was accepted. */
  int64_t started_at;
  int32_t is_cancelled;
  const struct kiln_network *network; /* If set, the work waits on a GPU, where only abandoning this ends it. */
} kiln_watch;

/* Called when long work is accepted and kiln is not listening. It must not block. */
extern void (*kiln_ask_about_interrupts)(void);
void kiln_watch_begin(kiln_watch *);
void kiln_watch_end(kiln_watch *);
bool kiln_interrupt_is_deferred(void);
/* Whether it was, and from now on it is not. */
bool kiln_take_deferred_interrupt(void);

/* fork: forks.c */

/* How many forks lie between this process and the one that made the first client. */
extern int32_t kiln_generation;

void kiln_notice_forks(void);
/* For what needs a GPU or another process. */
kiln_error *kiln_check_not_forked(void);
bool kiln_is_parents_gpu(const kiln_device *);

typedef enum { KILN_BEFORE_FORK, KILN_IN_PARENT, KILN_IN_CHILD } kiln_fork_stage;
/* Takes it before, and gives it back after, so that the child finds what it guards in order. */
void kiln_hold_over_fork(pthread_mutex_t *, kiln_fork_stage);
/* Each part that has locks or threads is told of each stage. */
typedef void kiln_at_fork(kiln_fork_stage);
kiln_at_fork kiln_interrupts_at_fork, kiln_dispatch_at_fork, kiln_clients_at_fork, kiln_storage_at_fork,
    kiln_trace_at_fork, kiln_programs_at_fork, kiln_events_at_fork, kiln_pool_at_fork, kiln_handler_tasks_at_fork,
    kiln_blas_at_fork;

/* exit: exits.c */

/* The system's number for it. */
int64_t kiln_this_thread(void);
void kiln_halt_if_exiting(void);

/* other processes: mpi.c, nccl.c */

typedef struct kiln_message {
  kiln_device *peer;
  void *data;
  size_t nbytes;
  bool is_send;
  int request;    /* MPI's. */
  kiln_mark mark; /* Where NCCL's work on it ends. */
} kiln_message;

typedef struct kiln_network {
  kiln_error *(*post)(kiln_device *, kiln_message **, size_t count);
  kiln_error *(*poll)(kiln_device *, kiln_message *, bool *is_done);
  /* Fails every message from now on, here and in the other processes. */
  void (*abandon)(kiln_error *cause);
  /* Only a network of GPUs has these. Its work is queued on a stream, and may fail after that. */
  kiln_error *(*collect)(kiln_device *, const kiln_collective *, const void *source, void *target, kiln_mark *end);
  kiln_error *(*failure)(void);
} kiln_network;

/* threads: queue.c */

typedef struct kiln_job {
  struct kiln_job *next;
  void (*run)(struct kiln_job *);
  int64_t caller; /* The thread that asked for it, if that is known. */
} kiln_job;

typedef struct kiln_queue {
  pthread_mutex_t lock;
  pthread_cond_t has_work, has_room;
  kiln_job *first, *last;
  int64_t accepted, finished; /* Counts of jobs. A job says itself that it has finished. */
  int64_t returned;           /* Those of which its thread has run the last instruction too. */
  int64_t outlasted;          /* A fork has given up waiting for this many. */
  int64_t running_caller;
  bool has_thread, is_closed;
  const char *name;
} kiln_queue;

bool kiln_start_thread(void *(*body)(void *), void *argument, const char *name);
void kiln_queue_init(kiln_queue *, const char *name);
/* False if the system has no thread to give. */
bool kiln_queue_offer(kiln_queue *, kiln_job *);
/* Without a thread, it runs the job at once. */
void kiln_queue_submit(kiln_queue *, kiln_job *);
void kiln_queue_job_finished(kiln_queue *);
bool kiln_queue_is_idle(kiln_queue *);
/* How many jobs there are up to the last that none of the listed threads asked for. */
int64_t kiln_queue_last_job_of_others(kiln_queue *, const int64_t *callers, size_t count);
void kiln_queue_wait_until_finished(kiln_queue *, int64_t jobs);
/* Of the jobs that it has now. Later ones do not count. */
void kiln_queue_wait_until_fewer(kiln_queue *, int jobs);
/* Its thread ends once it is empty. */
void kiln_queue_close(kiln_queue *);

/* clients and devices: device.c */

enum { KILN_SIZE_CLASSES = 64 * 8, KILN_MOST_LOCAL_DEVICES = 1024 };

/* Freed blocks that are kept for reuse. */
typedef struct {
  pthread_mutex_t lock; /* Also guards the lists of used blocks of the memories that draw on it. */
  struct kiln_block *blocks[KILN_SIZE_CLASSES];
  size_t spare_bytes, used_bytes, peak_used_bytes;
  bool has_sweeper; /* A thread that gives stale blocks back to the system. */
} kiln_spares;

struct kiln_memory {
  const void *vtable;
  struct kiln_user_data *user_data;
  kiln_device *device;
  int id, kind;
  char name[64];
  int64_t bytes_in_use, peak_bytes_in_use, allocations;
  struct kiln_block *used_blocks;
};

struct kiln_device {
  kiln_client *client;
  int id, process;
  int ordinal;     /* Its number within its process. */
  int hardware_id; /* For a GPU, the driver's number. */
  char name[64], kind[128];
  kiln_memory *memories[KILN_MEMORY_KINDS];
  kiln_gpu *gpu;
  int compute_capability, core_count;
  void *attributes; /* For the layer above. */
  kiln_queue queue; /* A GPU's programs leave it once they are on its stream. */
  kiln_event *last_queued; /* Of a program. It and its caller are guarded by kiln_buffer_lock. */
  int64_t last_caller;
};

struct kiln_client {
  char *name, *version, *target;
  int process;
  kiln_device **devices, **local_devices;
  kiln_memory **memories; /* Of the local devices. */
  size_t device_count, local_count, memory_count;
  const kiln_network *network;
  bool is_synchronous; /* Whether a program for one CPU device has finished when its call returns. */
  kiln_client *next;
};

extern const char *const kiln_memory_kind_names[KILN_MEMORY_KINDS];

/* The devices' threads end once their queues are empty. */
void kiln_client_close(kiln_client *);
/* The start of a list through `next`, of all that have real devices. */
kiln_client *kiln_clients(void);
void kiln_device_drain(kiln_device *);
void kiln_device_drain_streams(kiln_device *);

/* memory: storage.c */

typedef struct kiln_storage {
  int32_t references;
  int32_t readers; /* Work that was accepted and has yet to finish reading. */
  int32_t views;   /* Outsiders that hold its address. */
  int32_t generation;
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
/* On a GPU, programs that are queued already may still be using it. */
kiln_error *kiln_storage_for_program(kiln_memory *, size_t nbytes, kiln_storage **);
/* So that an error can name it, if memory runs out. */
void kiln_storage_describe(kiln_storage *, const kiln_shape *);
kiln_storage *kiln_storage_borrow(kiln_memory *, void *data, size_t nbytes,
                                  void (*give_back)(void *, void *), void *argument);
/* The same memory for a new array, whose readers are counted apart from the old one's. */
kiln_storage *kiln_storage_take_over(kiln_storage *);
kiln_storage *kiln_storage_retain(kiln_storage *);
void kiln_storage_release(kiln_storage *);
/* For a GPU's memory that a queued program uses. A mark of the compute stream must follow. */
void kiln_storage_release_in_order(kiln_storage *);
void kiln_memory_free_spares(kiln_memory *);
kiln_error *kiln_copy_bytes(kiln_device *, void *target, const void *source, size_t nbytes);

/* arrays: buffer.c, copy.c, sizes.c */

/* Of an array with dynamic dimensions. Its shape has their bounds, and its memory has room for those,
   but its elements lie at the start, as a static array of its sizes would have them. */
typedef struct kiln_sizes {
  kiln_buffer *vector; /* An int32_t for each of its dimensions. */
  const size_t *dynamic;
  size_t count;
  bool are_known;
  int64_t dims[]; /* What the vector holds, once they are known. */
} kiln_sizes;

struct kiln_buffer {
  int32_t references;
  kiln_storage *storage; /* NULL once deleted or donated. Guarded by kiln_buffer_lock. */
  kiln_storage *viewed;
  int32_t views;
  kiln_memory *memory;
  kiln_event *ready;
  kiln_sizes *sizes; /* NULL if it is static. */
  kiln_shape shape;
  int64_t numbers[]; /* The shape's dimensions and layout. */
};

/* One lock for all buffers, so that work on several of them is accepted in one order everywhere. */
extern pthread_mutex_t kiln_buffer_lock;

size_t kiln_shape_nbytes(const kiln_shape *);
bool kiln_shapes_match(const kiln_shape *, const kiln_shape *);
void kiln_shape_strides(const kiln_shape *, int64_t *byte_strides);
bool kiln_shape_has_strides(const kiln_shape *, const int64_t *byte_strides);
/* It takes over the references to `storage` and `ready`. A NULL layout means row-major. */
kiln_buffer *kiln_buffer_new(const kiln_shape *, kiln_memory *, kiln_storage *, kiln_event *ready);
void kiln_buffer_delete(kiln_buffer *);
kiln_error *kiln_error_deleted(void);
/* An array in another library's memory. On a GPU it is ready once `stream`, if not NULL, has done its work. */
kiln_buffer *kiln_buffer_adopt(const kiln_shape *, kiln_storage *, void *stream);
/* Makes another library's stream wait until the array is ready. */
kiln_error *kiln_buffer_put_before(kiln_buffer *, void *stream);
/* Gives a reference to its storage, and counts the caller among the readers. */
kiln_error *kiln_buffer_begin_reading(kiln_buffer *, kiln_storage **);
kiln_error *kiln_buffer_add_view(kiln_buffer *);
kiln_error *kiln_buffer_drop_view(kiln_buffer *);
kiln_error *kiln_buffer_address(kiln_buffer *, void **);
kiln_error *kiln_buffer_copy(kiln_buffer *, kiln_memory *, kiln_buffer **);
/* The same bytes as another shape. The old buffer is donated. */
kiln_error *kiln_buffer_bitcast(kiln_buffer *, const kiln_shape *, kiln_buffer **);
/* It takes over the reference to `vector`. No one else may have the buffer yet. */
void kiln_buffer_set_sizes(kiln_buffer *, kiln_buffer *vector, const size_t *dynamic, size_t count);
void kiln_sizes_free(kiln_sizes *);
/* For a dynamic array it waits until they have been computed. */
kiln_error *kiln_buffer_unpadded_dims(kiln_buffer *, const int64_t **dims);
kiln_error *kiln_buffer_check_static(const kiln_buffer *, const char *use);
/* Returns once the whole array has arrived. */
kiln_error *kiln_storage_fill(kiln_storage *, const kiln_shape *, const void *data, const int64_t *byte_strides);
/* To and from another process: remote_copy.c */
kiln_error *kiln_buffer_send(kiln_buffer *, kiln_device *peer, kiln_event **done);
kiln_error *kiln_buffer_receive(const kiln_shape *, kiln_memory *, kiln_device *peer, kiln_buffer **);

/* running programs: dispatch.c, execute.c, exchange.c, thread_pool.c, sharing_trials.c, ffi.c */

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
  kiln_trials *trials; /* Its program's, if it has taken them. */
  struct execution *execution;
  kiln_mark guard_written; /* Set from when guarded launches begin until the host reads their guard. */
} kiln_run;

/* Calls the entry point, and traces it if anyone is profiling: trace.c */
int32_t kiln_run_program(kiln_run *);
int32_t kiln_run_fail(kiln_run *, kiln_error *);
/* Waits until the GPU has done all that the run has given it, so that the host may look at the results. */
kiln_error *kiln_run_catch_up(kiln_run *);
/* A GPU runs on after a failure elsewhere. This tells of one that has spoilt what the run has read. */
kiln_error *kiln_run_check_inputs(kiln_run *);

kiln_team *kiln_team_new(const kiln_program *);
/* Drops a member's reference. An error fails the others' exchanges; it then returns once they
   have stopped using the member's memory. The member is NULL if it never ran. */
void kiln_team_leave(kiln_team *, const kiln_member *, kiln_error *);
int32_t kiln_exchange_start(kiln_context *, int64_t number, void **args);
int32_t kiln_exchange_await(kiln_context *, int64_t number, void **args);

/* `args` is in the run's table of buffers. */
void kiln_parallel_for(kiln_context *, kiln_kernel *, void **args, int64_t tasks);
void kiln_give_back_trials(kiln_run *);
/* Runs the tasks from `first` on, with whichever threads of the pool are free. */
void kiln_share_tasks(kiln_run *, kiln_kernel *, void **args, int64_t first, int64_t tasks);
/* `scratch` has `scratch_bytes` for each thread. `busy_cores` counts the caller's. */
void kiln_pool_run(kiln_kernel *, void **args, int64_t first, int64_t tasks, void *scratch, size_t scratch_bytes,
                   int busy_cores);
void kiln_copy_on_pool(void *target, const void *source, size_t nbytes);

void kiln_ffi_destroy_state(ffi_state *);
int32_t kiln_custom_call_run(kiln_context *, int64_t number, void **args);

#include "gpu.h"
