/* A program's life, and running it once it has its arguments and a thread. */
#include "execution.h"

#include <stdlib.h>
#include <unistd.h>

enum { DEVICE_NUMBER_SPACING = 16 };

static pthread_mutex_t unused_lock = PTHREAD_MUTEX_INITIALIZER;
static kiln_program *unused_programs;
static int64_t run_count;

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

void kiln_program_retain(kiln_program *program) { ADD(program->references, 1); }

void kiln_program_release(kiln_program *program) {
  if (ADD(program->references, -1) > 0) return;
  if (program->member_count && kiln_is_parents_gpu(program->members->device)) return;
  for (size_t n = 0; n < program->member_count; n++)
    for (size_t k = 0; k < program->constants_count; k++) kiln_storage_release(program->members[n].constants[k].storage);
  for (size_t n = 0; n < program->custom_call_count; n++) kiln_ffi_destroy_state(&program->custom_calls[n].state);
  free(program->trials);
  kiln_event_release(program->compiled);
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

void kiln_programs_at_fork(kiln_fork_stage stage) {
  if (stage == KILN_IN_CHILD) unused_programs = NULL; /* Unloading them may need a GPU. */
  kiln_hold_over_fork(&unused_lock, stage);
}

int32_t kiln_run_fail(kiln_run *run, kiln_error *error) {
  if (!error) return 0;
  run->error = error;
  return kiln_error_code(error);
}

static kiln_stream *stream_of(const execution *e) { return kiln_gpus.stream_of(e->device, KILN_COMPUTE); }

const kiln_network *kiln_execution_gpu_network(const execution *e) {
  bool spans_processes = e->program->transfer_count && e->program->member_count < e->program->device_count;
  return e->device->gpu && spans_processes ? e->device->client->network : NULL;
}

static kiln_error *failure_of_inputs(execution *e) {
  for (size_t n = 0; n < e->program->parameter_count; n++) RETURN_IF_ERROR(kiln_event_wait(e->arguments[n].ready));
  if (!e->program->transfer_count) return NULL;
  for (size_t n = 0; n < e->program->member_count; n++) RETURN_IF_ERROR(kiln_gpus.check(e->program->members[n].device));
  const kiln_network *network = kiln_execution_gpu_network(e);
  return network ? network->failure() : NULL;
}

kiln_error *kiln_run_check_inputs(kiln_run *run) { return failure_of_inputs(run->execution); }

kiln_error *kiln_run_catch_up(kiln_run *run) {
  return kiln_gpus.stream_synchronize(stream_of(run->execution)) ?: kiln_run_check_inputs(run);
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
    RETURN_IF_ERROR(e->device->gpu ? kiln_gpus.stream_copy(stream_of(e), result->data, kept, result->nbytes)
                                   : kiln_copy_bytes(e->device, result->data, kept, result->nbytes));
  }
  for (size_t n = 0; n < program->binding_count; n++)
    e->buffers[n] = base_of(e, program->bindings[n]) + program->bindings[n].offset;
  kiln_run run = {
      .context = {KILN_ABI_VERSION, &e->watch.is_cancelled, scratch, kiln_parallel_for,
                  kiln_custom_call_run, kiln_gpus.launch, kiln_gpus.read_back, kiln_exchange_start,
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
  if (e->is_watched) STORE(e->watch.started_at, kiln_nanoseconds());
  int64_t start = program->is_timed ? kiln_nanoseconds() : 0;
  int32_t status = kiln_run_program(&run);
  kiln_give_back_trials(&run);
  if (start) STORE(program->was_brief, !status && kiln_nanoseconds() - start < KILN_BRIEF_NANOSECONDS);
  kiln_restore_float_mode(run.callers_float_mode);
  if (!status) return NULL;
  return run.error ? run.error : kiln_error_new(status, "The program was interrupted.");
}

static kiln_error *run_with_workspace(execution *e) {
  RETURN_IF_ERROR(wait_for_arguments(e));
  if (e->program->compiled) RETURN_IF_ERROR(kiln_event_wait(e->program->compiled));
  if (e->is_early) e->buffers = e->late_buffers = kiln_record(e->program->binding_count * sizeof(void *));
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
  if (e->is_watched) kiln_watch_end(&e->watch);
  for (size_t n = 0; n < e->program->parameter_count; n++) {
    if (e->arguments[n].storage) kiln_storage_release(e->arguments[n].storage);
    kiln_event_release(e->arguments[n].ready);
  }
  kiln_program_release(e->program);
  free(e->late_buffers);
  free(e);
}

void kiln_execution_discard(execution *e) {
  stop_using_memory(e, kiln_storage_release);
  free_execution(e);
}

static kiln_error *complete_on_gpu(kiln_completion *completion, kiln_error *error) {
  execution *e = (execution *)((char *)completion - offsetof(execution, completion));
  const kiln_network *network = kiln_execution_gpu_network(e);
  if (!error) error = failure_of_inputs(e);
  if (error) kiln_note_failure(error);
  if (error && network) network->abandon(error);
  free_execution(e);
  return error;
}

/* The program is only queued, and the next one may follow it at once. */
static void leave_to_gpu(execution *e, kiln_error *error) {
  stop_using_memory(e, kiln_storage_release_in_order);
  STORE(e->watch.started_at, 0); /* Ctrl-C allows it no less time for being behind others. */
  e->completion = (kiln_completion){.finish = complete_on_gpu, .done = e->done, .started_at = &e->watch.started_at};
  kiln_gpus.stream_then(stream_of(e), &e->completion, error);
}

kiln_event *kiln_execution_run(execution *e, kiln_error **error) {
  kiln_event *done = e->device->gpu ? NULL : e->done;
  *error = run_with_workspace(e);
  if (*error && done) kiln_note_failure(*error);
  if (e->team) kiln_team_leave(e->team, e->member, *error);
  if (done) kiln_execution_discard(e);
  else leave_to_gpu(e, *error);
  return done;
}
