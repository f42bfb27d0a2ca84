/* Running a program: taking its arguments, donation, and the choice between now and the queue. */
#include "core.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DEVICE_NUMBER_SPACING = 16 };

static pthread_mutex_t unused_lock = PTHREAD_MUTEX_INITIALIZER;
static kiln_program *unused_programs;
static int64_t run_count;

/* Work that a host callback submits must not queue behind the program that is waiting for it. */
static _Thread_local int runs_on_this_thread;

kiln_error *kiln_program_set_constants(kiln_program *program, size_t number, const void *data, size_t nbytes, bool lends) {
  kiln_storage *storage = NULL;
  for (kiln_member *member = program->members; member < program->members + program->member_count; member++) {
    if (lends && !member->device->gpu) {
      member->constants[number].data = (char *)data;
      continue;
    }
    bool is_shared = storage && !member->device->gpu;
    if (is_shared) kiln_storage_retain(storage);
    else RETURN_IF_ERROR(kiln_storage_new(member->device->memories[KILN_DEVICE_MEMORY], nbytes, &storage));
    member->constants[number] = (kiln_constants){storage->data, storage};
    if (!is_shared) RETURN_IF_ERROR(kiln_copy_bytes(member->device, storage->data, data, nbytes));
  }
  return NULL;
}

void kiln_program_release(kiln_program *program) {
  if (ADD(program->references, -1) > 0 || kiln_has_forked()) return;
  for (size_t n = 0; n < program->member_count; n++)
    for (size_t k = 0; k < program->constants_count; k++) kiln_storage_release(program->members[n].constants[k].storage);
  for (size_t n = 0; n < program->custom_call_count; n++) kiln_ffi_destroy_state(&program->custom_calls[n].state);
  pthread_mutex_lock(&unused_lock);
  program->next_unused = unused_programs;
  unused_programs = program;
  pthread_mutex_unlock(&unused_lock);
}

kiln_program *kiln_collect_programs(void) {
  pthread_mutex_lock(&unused_lock);
  kiln_program *first = unused_programs;
  unused_programs = NULL;
  pthread_mutex_unlock(&unused_lock);
  return first;
}

int32_t kiln_run_fail(kiln_run *run, kiln_error *error) {
  if (!error) return 0;
  run->error = error;
  return kiln_error_code(error);
}

typedef struct slot {
  kiln_storage *storage;
  kiln_event *ready; /* Of an argument. */
  bool is_taken_over;
} slot;

typedef struct execution {
  kiln_job job;
  kiln_program *program;
  const kiln_member *member;
  kiln_device *device;
  kiln_team *team;
  kiln_watch watch;
  kiln_event *done;
  kiln_channel *channels;
  size_t channel_count;
  kiln_storage *workspace, *host_workspace;
  slot *arguments, *results;
  void **buffers;
  kiln_completion completion; /* Only on a GPU. */
} execution;

static kiln_stream *stream_of(const execution *e) { return kiln_stream_of(e->device, KILN_COMPUTE); }

/* NULL unless the program runs on GPUs and exchanges with other processes. */
static const kiln_network *gpu_network_of(const execution *e) {
  bool spans_processes = e->program->transfer_count && e->program->member_count < e->program->device_count;
  return e->device->gpu && spans_processes ? e->device->client->network : NULL;
}

static kiln_error *failure_of_inputs(execution *e) {
  for (size_t n = 0; n < e->program->parameter_count; n++) RETURN_IF_ERROR(kiln_event_wait(e->arguments[n].ready));
  if (!e->program->transfer_count) return NULL;
  for (size_t n = 0; n < e->program->member_count; n++) RETURN_IF_ERROR(kiln_cuda_check(e->program->members[n].device));
  return gpu_network_of(e) ? gpu_network_of(e)->failure() : NULL;
}

kiln_error *kiln_run_check_inputs(kiln_run *run) { return failure_of_inputs(run->execution); }

kiln_error *kiln_run_catch_up(kiln_run *run) {
  return kiln_stream_synchronize(stream_of(run->execution)) ?: kiln_run_check_inputs(run);
}

static kiln_error *wait_for_arguments(execution *e) {
  kiln_error *first = NULL;
  for (size_t n = 0; n < e->program->parameter_count; n++) {
    slot *argument = &e->arguments[n];
    kiln_error *error = e->device->gpu ? kiln_event_put_before(argument->ready, stream_of(e)) : kiln_event_wait(argument->ready);
    if (first) kiln_error_release(error);
    else first = error;
    /* Whatever still reads it was accepted earlier, so it is running or about to. */
    while (argument->is_taken_over && LOAD(argument->storage->readers) > 1) usleep(20);
  }
  return first;
}

static char *base_of(execution *e, kiln_binding binding) {
  switch (binding.space) {
    case KILN_PARAMETER: return e->arguments[binding.number].storage->data;
    case KILN_RESULT: return e->results[binding.number].storage->data;
    case KILN_CONSTANTS: return e->member->constants[binding.number].data;
    case KILN_DEVICE_NUMBER: return e->member->constants->data + DEVICE_NUMBER_SPACING * e->member->number;
    case KILN_HOST_ARENA: return e->host_workspace ? e->host_workspace->data : NULL;
    default: return e->workspace ? e->workspace->data : NULL;
  }
}

static kiln_error *call_entry_point(execution *e) {
  kiln_program *program = e->program;
  char *scratch = e->workspace ? e->workspace->data + program->arena_bytes : NULL;
  for (size_t n = 0; n < program->result_count; n++) {
    int32_t donor = program->results[n].donor;
    kiln_storage *result = e->results[n].storage;
    if (donor < 0 || e->arguments[donor].is_taken_over) continue;
    char *kept = e->arguments[donor].storage->data;
    RETURN_IF_ERROR(e->device->gpu ? kiln_stream_copy(stream_of(e), result->data, kept, result->nbytes)
                                   : kiln_copy_bytes(e->device, result->data, kept, result->nbytes));
  }
  for (size_t n = 0; n < program->binding_count; n++)
    e->buffers[n] = base_of(e, program->bindings[n]) + program->bindings[n].offset;
  kiln_run run = {
      .context = {KILN_ABI_VERSION, &e->watch.is_cancelled, scratch, kiln_parallel_for,
                  kiln_custom_call_run, kiln_cuda_launch, kiln_cuda_read_back, kiln_exchange_start,
                  kiln_exchange_await, NULL},
      .program = program,
      .member = e->member,
      .device = e->device,
      .team = e->team,
      .channels = e->channels,
      .channel_count = e->channel_count,
      .buffers = e->buffers,
      .execution = e,
      .id = ADD(run_count, 1),
      .callers_float_mode = kiln_flush_subnormals(),
  };
  if (program->is_interruptible) STORE(e->watch.started_at, kiln_nanoseconds());
  runs_on_this_thread++;
  int32_t status = kiln_run_program(&run);
  runs_on_this_thread--;
  kiln_restore_float_mode(run.callers_float_mode);
  if (!status) return NULL;
  return run.error ? run.error : kiln_error_new(status, "The program was interrupted.");
}

static kiln_error *run_with_workspace(execution *e) {
  RETURN_IF_ERROR(wait_for_arguments(e));
  size_t nbytes = e->program->arena_bytes + e->program->scratch_bytes * (size_t)kiln_pool_threads();
  size_t host_bytes = e->program->host_arena_bytes;
  kiln_memory **memories = e->device->memories;
  if (nbytes) RETURN_IF_ERROR(kiln_storage_for_program(memories[KILN_DEVICE_MEMORY], nbytes, &e->workspace));
  if (host_bytes) RETURN_IF_ERROR(kiln_storage_for_program(memories[KILN_PINNED_HOST], host_bytes, &e->host_workspace));
  return call_entry_point(e);
}

static void stop_using_memory(execution *e, void release(kiln_storage *)) {
  for (size_t n = 0; n < e->program->parameter_count && e->arguments[n].storage; n++) {
    kiln_storage *storage = e->arguments[n].storage;
    ADD(storage->readers, -1);
    if (storage->give_back) continue; /* Its lender knows nothing of our streams. */
    release(storage);
    e->arguments[n].storage = NULL;
  }
  for (size_t n = 0; n < e->program->result_count; n++) release(e->results[n].storage);
  release(e->workspace);
  release(e->host_workspace);
}

static void free_execution(execution *e) {
  if (e->program->is_interruptible) kiln_watch_end(&e->watch);
  for (size_t n = 0; n < e->program->parameter_count; n++) {
    if (e->arguments[n].storage) kiln_storage_release(e->arguments[n].storage);
    kiln_event_release(e->arguments[n].ready);
  }
  kiln_program_release(e->program);
  free(e);
}

static void discard(execution *e) {
  stop_using_memory(e, kiln_storage_release);
  free_execution(e);
}

static kiln_error *complete_on_gpu(kiln_completion *completion, kiln_error *error) {
  execution *e = (execution *)((char *)completion - offsetof(execution, completion));
  if (!error) error = failure_of_inputs(e);
  if (error) kiln_note_failure(error);
  if (error && gpu_network_of(e)) gpu_network_of(e)->abandon(error);
  free_execution(e);
  return error;
}

/* The program is only queued, and the next one may follow it at once. */
static void leave_to_gpu(execution *e, kiln_error *error) {
  stop_using_memory(e, kiln_storage_release_in_order);
  STORE(e->watch.started_at, 0); /* Ctrl-C allows it no less time for being behind others. */
  e->completion = (kiln_completion){.finish = complete_on_gpu, .done = e->done, .started_at = &e->watch.started_at};
  kiln_stream_then(stream_of(e), &e->completion, error);
}

static void finish(execution *e, bool was_queued) {
  kiln_event *done = e->device->gpu ? NULL : e->done;
  kiln_queue *queue = &e->device->queue;
  kiln_error *error = run_with_workspace(e);
  if (error && done) kiln_note_failure(error);
  if (e->team) kiln_team_leave(e->team, e->member, error);
  if (done) discard(e);
  else leave_to_gpu(e, error);
  /* First, so that whoever the event wakes finds the device idle. */
  if (was_queued) kiln_queue_job_finished(queue);
  if (done) kiln_event_set(done, error);
  kiln_event_release(done);
}

static void run_queued(kiln_job *job) { finish((execution *)job, true); }

static kiln_error *take_arguments(execution *e, kiln_buffer *const *arguments) {
  for (size_t n = 0; n < e->program->parameter_count; n++) {
    kiln_buffer *buffer = arguments[n];
    if (!buffer->storage)
      return kiln_error_new(KILN_INVALID_ARGUMENT, "Argument %zu has been deleted or donated.", n);
    if (!kiln_shapes_match(&e->program->parameters[n], &buffer->shape))
      return kiln_error_new(KILN_INVALID_ARGUMENT,
                            "Argument %zu does not have the type, shape and layout that the program takes.", n);
    if (buffer->memory->device != e->device)
      return kiln_error_new(KILN_INVALID_ARGUMENT, "Argument %zu is on %s, but the program runs on %s.", n,
                            buffer->memory->device->name, e->device->name);
    e->arguments[n] = (slot){kiln_storage_retain(buffer->storage), kiln_event_retain(buffer->ready), false};
    ADD(buffer->storage->readers, 1);
  }
  return NULL;
}

static bool is_listed(int64_t number, const int64_t *list, size_t count) {
  for (size_t n = 0; n < count; n++)
    if (list[n] == number) return true;
  return false;
}

/* Not memory that someone else can see: a NumPy view, a lender, or another argument of this call. */
static bool may_take_over(execution *e, size_t donor, kiln_memory *memory) {
  kiln_storage *storage = e->arguments[donor].storage;
  if (storage->views || storage->give_back || storage->memory != memory) return false;
  /* A callback's work cannot wait for readers, which may be queued behind its caller. */
  if (runs_on_this_thread && LOAD(storage->readers) > 1) return false;
  for (size_t n = 0; LOAD(storage->readers) > 1 && n < e->program->parameter_count; n++)
    if (n != donor && e->arguments[n].storage == storage) return false;
  return true;
}

static bool is_donated_twice(execution *e, size_t result) {
  const kiln_result *results = e->program->results;
  kiln_storage *storage = e->arguments[results[result].donor].storage;
  for (size_t n = 0; LOAD(storage->readers) > 1 && n < result; n++)
    if (results[n].donor >= 0 && e->arguments[results[n].donor].storage == storage) return true;
  return false;
}

static kiln_error *find_results(execution *e, const int64_t *kept, size_t kept_count) {
  for (size_t n = 0; n < e->program->result_count; n++) {
    const kiln_result *result = &e->program->results[n];
    kiln_memory *memory = e->device->memories[result->memory_kind];
    int32_t donor = result->donor;
    if (donor >= 0 && is_donated_twice(e, n))
      return kiln_error_new(KILN_INVALID_ARGUMENT, "Argument %d is a buffer that this call donates twice.", donor);
    if (donor >= 0 && !is_listed(donor, kept, kept_count) && may_take_over(e, (size_t)donor, memory)) {
      e->arguments[donor].is_taken_over = true;
      e->results[n].storage = kiln_storage_take_over(e->arguments[donor].storage);
    } else {
      RETURN_IF_ERROR(kiln_storage_for_program(memory, kiln_shape_nbytes(&result->shape), &e->results[n].storage));
    }
  }
  return NULL;
}

static bool can_start_at_once(execution *e) {
  if (!e->program->runs_inline || LOAD(e->device->queue.pending)) return false;
  for (size_t n = 0; n < e->program->parameter_count; n++) {
    slot *argument = &e->arguments[n];
    if (!kiln_event_is_announced(argument->ready)) return false;
    if (argument->is_taken_over && LOAD(argument->storage->readers) > 1) return false;
  }
  return true;
}

static execution *new_execution(kiln_program *program, const kiln_member *member, const kiln_invocation *call) {
  size_t slots = program->parameter_count + program->result_count;
  size_t channel_bytes = call->channel_count * sizeof(kiln_channel);
  size_t binding_bytes = program->binding_count * sizeof(void *);
  execution *e = kiln_record(sizeof *e + slots * sizeof(slot) + binding_bytes + channel_bytes);
  ADD(program->references, 1);
  *e = (execution){.job.run = run_queued, .program = program, .member = member, .device = call->device,
                   .channel_count = call->channel_count, .arguments = (slot *)(e + 1)};
  e->results = e->arguments + program->parameter_count;
  e->buffers = (void **)(e->arguments + slots);
  e->channels = (kiln_channel *)(e->buffers + program->binding_count);
  if (channel_bytes) memcpy(e->channels, call->channels, channel_bytes);
  e->watch.network = gpu_network_of(e);
  if (program->is_interruptible) kiln_watch_begin(&e->watch);
  return e;
}

/* From here on the call cannot fail, except through its events. */
static void hand_out_results(execution *e, const kiln_invocation *call, const int64_t *kept, size_t kept_count) {
  e->done = kiln_event_new();
  if (call->done) *call->done = kiln_event_retain(e->done);
  for (size_t n = 0; n < e->program->result_count; n++) {
    const kiln_result *result = &e->program->results[n];
    kiln_storage *storage = kiln_storage_retain(e->results[n].storage);
    call->results[n] = kiln_buffer_new(&result->shape, storage->memory, storage, kiln_event_retain(e->done));
    if (result->donor >= 0 && !is_listed(result->donor, kept, kept_count)) {
      kiln_buffer *donor = call->arguments[result->donor];
      kiln_storage_release(donor->storage); /* Never the last reference: `e` has one. */
      STORE(donor->storage, NULL);
    }
  }
}

static void *run_alone(void *e) {
  finish(e, false);
  return NULL;
}

/* Members that wait for each other cannot take turns on one thread. */
static void run_outside_queues(execution **executions, size_t count) {
  for (size_t n = 0; n + 1 < count; n++) {
    execution *e = executions[n];
    if (e->team && kiln_start_thread(run_alone, e, "kiln-member")) continue;
    if (e->team) {
      kiln_error *error = kiln_error_new(KILN_RESOURCE_EXHAUSTED, "The system has no thread to give.");
      kiln_team_leave(e->team, NULL, error);
      kiln_event_set(e->done, error);
      kiln_event_release(e->done);
      discard(e);
    } else {
      finish(e, false);
    }
  }
  if (count) finish(executions[count - 1], false);
}

static kiln_error *accept(kiln_program *program, const kiln_invocation *calls, const int64_t *kept, size_t kept_count) {
  size_t count = program->member_count, unqueued = 0;
  execution *executions[count + 1];
  for (size_t n = 0; n < count; n++) {
    if (!runs_on_this_thread) kiln_device_wait_for_room(calls[n].device);
    executions[n] = new_execution(program, &program->members[n], &calls[n]);
  }

  /* Under one lock, so that all queues have their programs in the same order. */
  pthread_mutex_lock(&kiln_buffer_lock);
  kiln_error *error = NULL;
  for (size_t n = 0; n < count && !error; n++) {
    error = take_arguments(executions[n], calls[n].arguments);
    if (!error) error = find_results(executions[n], kept, kept_count);
  }
  kiln_team *team = !error && program->transfer_count ? kiln_team_new(program) : NULL;
  for (size_t n = 0; n < count && !error; n++) {
    execution *e = executions[n];
    e->team = team;
    hand_out_results(e, &calls[n], kept, kept_count);
    if (runs_on_this_thread || can_start_at_once(e) || !kiln_queue_offer(&e->device->queue, &e->job))
      executions[unqueued++] = e;
  }
  pthread_mutex_unlock(&kiln_buffer_lock);
  for (size_t n = 0; error && n < count; n++) discard(executions[n]);
  run_outside_queues(executions, unqueued);
  return error;
}

static bool is_out_of_memory(const kiln_error *error) { return error && kiln_error_code(error) == KILN_RESOURCE_EXHAUSTED; }

kiln_error *kiln_execute(kiln_program *program, const kiln_invocation *calls, size_t argument_count,
                         const int64_t *kept, size_t kept_count) {
  if (argument_count != program->parameter_count)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "The program takes %zu arguments, but got %zu.",
                          program->parameter_count, argument_count);
  RETURN_IF_ERROR(kiln_check_not_forked());
  kiln_error *error = accept(program, calls, kept, kept_count);
  /* Work that is under way holds memory that the caller has already let go of. */
  if (is_out_of_memory(error) && calls->device->gpu && !runs_on_this_thread) {
    kiln_error_release(error);
    for (size_t n = 0; n < program->member_count; n++) kiln_device_drain(calls[n].device);
    error = accept(program, calls, kept, kept_count);
  }
  /* The other processes may have had room, and would wait for this one. */
  if (is_out_of_memory(error) && program->member_count < program->device_count)
    calls->device->client->network->abandon(error);
  return error;
}
