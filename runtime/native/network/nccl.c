/* The network between processes with GPUs: NCCL, with a rank for each device.

   Its communicators do not block, so that they can be aborted at any time. An abort ends only this
   process's kernels, and what follows them in their streams then runs on whatever they left. */
#include "../cuda/interface.h"

#include <dlfcn.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

typedef struct unique_id {
  char bytes[KILN_NCCL_ID_BYTES];
} unique_id;

/* As of version 2.14. Later ones take it, and fill in their own fields. */
typedef struct config {
  size_t size;
  unsigned magic, version;
  int is_blocking, unset;
} config;

#define NCCL_FUNCTIONS(X)                                                      \
  X(ncclGetVersion, int *)                                                     \
  X(ncclGetUniqueId, unique_id *)                                              \
  X(ncclCommInitRankConfig, void **, int, unique_id, int, config *)            \
  X(ncclCommGetAsyncError, void *, int *)                                      \
  X(ncclCommAbort, void *)                                                     \
  X(ncclGroupStart, void)                                                      \
  X(ncclGroupEnd, void)                                                        \
  X(ncclSend, const void *, size_t, int, int, void *, void *)                  \
  X(ncclRecv, void *, size_t, int, int, void *, void *)                        \
  X(ncclAllGather, const void *, void *, size_t, int, void *, void *)          \
  X(ncclAllReduce, const void *, void *, size_t, int, int, void *, void *)     \
  X(ncclReduceScatter, const void *, void *, size_t, int, int, void *, void *)

NCCL_FUNCTIONS(DECLARE)
static const char *(*ncclGetErrorString)(int);

enum { UINT8 = 1, IN_PROGRESS = 7, MICROSECONDS_BETWEEN_CHECKS = 100000 };
enum { FIRST_WITH_GROUPED_ABORTS = 22200, NANOSECONDS_FOR_AN_ABORT = 1000000000 };

/* One device's place in a group. The order of the members' ids gives the ranks. */
typedef struct communicator {
  struct communicator *next;
  void *handle;
  kiln_device *device;
  size_t size;
  int32_t members[];
} communicator;

static struct {
  pthread_mutex_t lock; /* Around every use of a communicator. */
  communicator *communicators;
  communicator *world[KILN_MOST_LOCAL_DEVICES]; /* By ordinal. */
  kiln_error *failure;                          /* Once it is set, all communicators are gone. */
  kiln_signal aborts_ended;
  int version;
  bool has_watcher;
} nccl = {.lock = PTHREAD_MUTEX_INITIALIZER};

static kiln_error *checked(int status, const char *call) {
  if (status == 0 || status == IN_PROGRESS) return NULL;
  return kiln_error_new(KILN_UNAVAILABLE, "NCCL's %s failed with status %d (%s); another process may have died.", call,
                        status, ncclGetErrorString(status));
}

#define NCCL(function, ...) checked(function(__VA_ARGS__), #function)

kiln_error *kiln_nccl_failure(void) { return kiln_error_retain(LOAD(nccl.failure)); }

#define UNLESS_FAILED(expression)                             \
  ({                                                          \
    pthread_mutex_lock(&nccl.lock);                           \
    kiln_error *outcome = kiln_nccl_failure() ?: (expression); \
    pthread_mutex_unlock(&nccl.lock);                         \
    outcome;                                                  \
  })

/* An abort tells its communicator's kernels to end, and then frees memory, which waits for all the
   kernels on the GPU. In a group, every communicator is told before any waits. */
static void abort_in_one_group(void) {
  ncclGroupStart();
  for (communicator *c = nccl.communicators; c; c = c->next) ncclCommAbort(c->handle);
  ncclGroupEnd();
}

static void *abort_one(void *handle) {
  ncclCommAbort(handle);
  kiln_signal_raise(&nccl.aborts_ended);
  return NULL;
}

/* Waits until `count` aborts have ended, for at most `nanoseconds` unless that is 0. */
static void await_aborts(uint32_t count, int64_t nanoseconds) {
  int64_t deadline = kiln_nanoseconds() + nanoseconds;
  for (uint32_t ended; (ended = LOAD(nccl.aborts_ended.count)) < count;) {
    int64_t left = nanoseconds ? deadline - kiln_nanoseconds() : 0;
    if (nanoseconds && left <= 0) return;
    kiln_signal_wait(&nccl.aborts_ended, ended, left);
  }
}

/* Before 2.22 an abort waits even in a group, so each gets a thread. They overlap only once one seems
   stuck: NCCL is not safe in threads, and two aborts that start together may join the same thread. */
static void abort_in_threads(void) {
  uint32_t started = 0;
  for (communicator *c = nccl.communicators; c; c = c->next) {
    if (!kiln_start_thread(abort_one, c->handle, "kiln-abort")) abort_one(c->handle);
    await_aborts(++started, NANOSECONDS_FOR_AN_ABORT);
  }
  await_aborts(started, 0);
}

void kiln_nccl_abort(kiln_error *failure) {
  pthread_mutex_lock(&nccl.lock);
  if (nccl.failure) {
    kiln_error_release(failure);
  } else {
    STORE(nccl.failure, failure); /* First, so that whoever sees a kernel end also sees why. */
    if (nccl.version >= FIRST_WITH_GROUPED_ABORTS) abort_in_one_group();
    else abort_in_threads();
  }
  pthread_mutex_unlock(&nccl.lock);
}

static void abandon(kiln_error *cause) {
  kiln_nccl_abort(kiln_error_new(KILN_UNAVAILABLE, "An earlier program that spans processes failed: %s",
                                 kiln_error_message(cause)));
}

static kiln_error *ask_state(const communicator *c, int *state) {
  return NCCL(ncclCommGetAsyncError, c->handle, state) ?: checked(*state, "transfer");
}

static kiln_error *check_all(void) {
  int state;
  for (communicator *c = nccl.communicators; c; c = c->next) RETURN_IF_ERROR(ask_state(c, &state));
  return NULL;
}

static void *keep_watch(void *argument) {
  kiln_error *error;
  while (!(error = UNLESS_FAILED(check_all()))) usleep(MICROSECONDS_BETWEEN_CHECKS);
  kiln_nccl_abort(error);
  return argument;
}

/* Until this returns, the last call's kernels may not be in their stream. */
static kiln_error *settle(const communicator *c) {
  kiln_signal never = {0};
  for (kiln_patience patience = {0};; kiln_signal_linger(&never, 0, true, &patience)) {
    int state = 0;
    RETURN_IF_ERROR(UNLESS_FAILED(ask_state(c, &state)));
    if (state != IN_PROGRESS) return NULL;
  }
}

static kiln_stream *stream_of(kiln_device *device) { return kiln_stream_of(device, KILN_NETWORK); }

static kiln_error *send_and_receive(const communicator *c, kiln_message **messages, size_t count, void *stream) {
  RETURN_IF_ERROR(NCCL(ncclGroupStart));
  kiln_error *error = NULL;
  for (size_t n = 0; n < count && !error; n++) {
    kiln_message *m = messages[n];
    error = m->is_send ? NCCL(ncclSend, m->data, m->nbytes, UINT8, m->peer->id, c->handle, stream)
                       : NCCL(ncclRecv, m->data, m->nbytes, UINT8, m->peer->id, c->handle, stream);
  }
  int status = ncclGroupEnd();
  return error ?: checked(status, "ncclGroupEnd");
}

static kiln_error *post(kiln_device *device, kiln_message **messages, size_t count) {
  const communicator *c = nccl.world[device->ordinal];
  void *stream;
  kiln_mark end;
  RETURN_IF_ERROR(kiln_stream_lend(stream_of(device), &stream));
  RETURN_IF_ERROR(UNLESS_FAILED(send_and_receive(c, messages, count, stream)));
  RETURN_IF_ERROR(settle(c) ?: kiln_stream_mark(stream_of(device), &end));
  for (size_t n = 0; n < count; n++) messages[n]->mark = end;
  return NULL;
}

/* Not done until the kernel has ended, even after a failure, since it may still be using the memory. */
static kiln_error *poll(kiln_device *device, kiln_message *message, bool *is_done) {
  (void)device;
  RETURN_IF_ERROR(kiln_mark_poll(message->mark, is_done));
  return *is_done ? kiln_nccl_failure() : NULL;
}

/* It is listed as soon as it exists, so that an abort finds it. */
static kiln_error *join(kiln_device *device, const int32_t *members, size_t size, unique_id id, communicator **out) {
  communicator *c = kiln_record(sizeof *c + size * sizeof *members);
  *c = (communicator){.next = nccl.communicators, .device = device, .size = size};
  memcpy(c->members, members, size * sizeof *members);
  int rank = 0;
  while (members[rank] != device->id) rank++;
  RETURN_IF_ERROR(kiln_cuda_enter(device)); /* That is how NCCL knows which GPU is meant. */
  config settings = {sizeof settings, 0xcafebeef, 21400, false, INT_MIN};
  RETURN_IF_ERROR(NCCL(ncclCommInitRankConfig, &c->handle, (int)size, id, rank, &settings));
  nccl.communicators = *out = c;
  return NULL;
}

static kiln_error *pass_on(kiln_device *device, const kiln_collective *group, kiln_storage *storage, unique_id *id) {
  bool is_first = device->id == group->members[0];
  size_t count = is_first ? group->member_count - 1 : 1;
  kiln_message messages[count], *pointers[count];
  for (size_t n = 0; n < count; n++) {
    kiln_device *peer = device->client->devices[group->members[is_first ? n + 1 : 0]];
    messages[n] = (kiln_message){.peer = peer, .data = storage->data, .nbytes = sizeof *id, .is_send = is_first};
    pointers[n] = &messages[n];
  }
  if (is_first) RETURN_IF_ERROR(NCCL(ncclGetUniqueId, id) ?: kiln_copy_bytes(device, storage->data, id, sizeof *id));
  RETURN_IF_ERROR(post(device, pointers, count));
  RETURN_IF_ERROR(kiln_mark_await(messages->mark) ?: kiln_nccl_failure());
  return kiln_copy_bytes(device, id, storage->data, sizeof *id);
}

static kiln_error *look_up(kiln_device *device, const kiln_collective *group, communicator **out) {
  for (*out = nccl.communicators; *out; *out = (*out)->next)
    if ((*out)->device == device && (*out)->size == group->member_count &&
        !memcmp((*out)->members, group->members, group->member_count * sizeof *group->members))
      break;
  return NULL;
}

/* A split would need every device of every process, so the group's first member sends out a new id. */
static kiln_error *communicator_for(kiln_device *device, const kiln_collective *group, communicator **out) {
  RETURN_IF_ERROR(UNLESS_FAILED(look_up(device, group, out)));
  if (*out) return NULL;
  unique_id id;
  kiln_storage *storage;
  RETURN_IF_ERROR(kiln_storage_new(device->memories[KILN_DEVICE_MEMORY], sizeof id, &storage));
  kiln_error *error = pass_on(device, group, storage, &id);
  if (error) abandon(error); /* No kernel may go on using the storage. */
  kiln_storage_release(storage);
  return error ?: UNLESS_FAILED(join(device, group->members, group->member_count, id, out)) ?: settle(*out);
}

static kiln_error *queue_collective(const kiln_collective *x, const void *source, void *target, void *comm, void *stream) {
  switch (x->kind) {
    case KILN_ALL_GATHER: return NCCL(ncclAllGather, source, target, x->count, x->type, comm, stream);
    case KILN_ALL_REDUCE: return NCCL(ncclAllReduce, source, target, x->count, x->type, x->reducer, comm, stream);
    default: return NCCL(ncclReduceScatter, source, target, x->count, x->type, x->reducer, comm, stream);
  }
}

static kiln_error *collect(kiln_device *device, const kiln_collective *x, const void *source, void *target, kiln_mark *end) {
  communicator *c = NULL;
  void *stream;
  RETURN_IF_ERROR(communicator_for(device, x, &c));
  RETURN_IF_ERROR(kiln_stream_lend(stream_of(device), &stream));
  RETURN_IF_ERROR(UNLESS_FAILED(queue_collective(x, source, target, c->handle, stream)));
  return settle(c) ?: kiln_stream_mark(stream_of(device), end);
}

kiln_error *kiln_nccl_load(const char *path) {
  void *library = dlopen(path, RTLD_NOW);
  if (!library)
    return kiln_error_new(KILN_FAILED_PRECONDITION,
                          "kiln_cuda needs NCCL to run in several processes; install nvidia-nccl-cu12 or -cu13.");
#define LOOK_UP(name, ...)              \
  if (!(name = dlsym(library, #name))) \
    return kiln_error_new(KILN_FAILED_PRECONDITION, "kiln_cuda needs NCCL 2.14 or newer, and %s has no " #name ".", path);
  NCCL_FUNCTIONS(LOOK_UP)
  LOOK_UP(ncclGetErrorString)
  return NCCL(ncclGetVersion, &nccl.version);
}

kiln_error *kiln_nccl_make_id(char *id) { return NCCL(ncclGetUniqueId, (unique_id *)id); }

static kiln_error *join_world(kiln_client *client, unique_id id) {
  int32_t everyone[client->device_count];
  for (size_t n = 0; n < client->device_count; n++) everyone[n] = (int32_t)n;
  RETURN_IF_ERROR(NCCL(ncclGroupStart));
  kiln_error *error = NULL;
  for (size_t n = 0; n < client->local_count && !error; n++)
    error = join(client->local_devices[n], everyone, client->device_count, id, &nccl.world[n]);
  int status = ncclGroupEnd();
  RETURN_IF_ERROR(error ?: checked(status, "ncclGroupEnd"));
  if (!nccl.has_watcher) nccl.has_watcher = kiln_start_thread(keep_watch, NULL, "kiln-nccl");
  return nccl.has_watcher ? NULL : kiln_error_new(KILN_RESOURCE_EXHAUSTED, "The system has no thread to give.");
}

kiln_error *kiln_nccl_connect(kiln_client *client, const char *id) {
  static const kiln_network network = {post, poll, abandon, collect, kiln_nccl_failure};
  client->network = &network;
  RETURN_IF_ERROR(UNLESS_FAILED(join_world(client, *(const unique_id *)id)));
  for (size_t n = 0; n < client->local_count; n++) RETURN_IF_ERROR(settle(nccl.world[n]));
  return NULL;
}
