/* Accepting a call: taking its arguments, donation, and the choice of the thread that runs it.

   A program goes into its devices' queues, unless it is brief, or:
   - It has one CPU device and a Python callback. The callback then has the caller's thread and state, and
     the call raises its error. With asynchronous dispatch off, that holds for all that have one.
   - A callback submits it. The program that waits for that callback may be in the queues.
   - A queued program with a callback has yet to end, and this one need not follow it. That callback
     may be waiting for this caller. */
#include "execution.h"

#include <string.h>
#include <unistd.h>

enum { MOST_PENDING_JOBS = 32 };

static _Thread_local int runs_on_this_thread;

/* Executions with Python callbacks that have yet to end. Those in queues have one caller. */
static struct {
  int32_t unfinished, queued;
  int64_t caller;
} callbacks;

void kiln_dispatch_at_fork(kiln_fork_stage stage) {
  if (stage == KILN_IN_CHILD) callbacks.queued = 0;
  kiln_hold_over_fork(&kiln_buffer_lock, stage);
}

static void finish(execution *e, bool was_queued) {
  kiln_queue *queue = &e->device->queue;
  bool calls_back = e->program->calls_back;
  kiln_error *error;
  runs_on_this_thread++;
  kiln_event *done = kiln_execution_run(e, &error);
  runs_on_this_thread--;
  /* First, so that whoever the event wakes finds the device idle. */
  if (calls_back) ADD(callbacks.unfinished, -1);
  if (calls_back && was_queued) ADD(callbacks.queued, -1);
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

/* Not memory that someone else can see: a NumPy view, a lender, or another argument of this call. */
static bool may_take_over(execution *e, size_t donor, kiln_memory *memory) {
  kiln_storage *storage = e->arguments[donor].storage;
  if (storage->views || storage->give_back || storage->memory != memory) return false;
  /* Other readers may be held up by a callback that waits for this work, or be left behind by a fork. */
  bool may_wait = !runs_on_this_thread && !LOAD(callbacks.unfinished) && storage->generation == kiln_generation;
  if (!may_wait && LOAD(storage->readers) > 1) return false;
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
    if (donor >= 0 && !kiln_is_listed(donor, kept, kept_count) && may_take_over(e, (size_t)donor, memory)) {
      e->arguments[donor].is_taken_over = true;
      e->results[n].storage = kiln_storage_take_over(e->arguments[donor].storage);
    } else {
      RETURN_IF_ERROR(kiln_storage_for_program(memory, kiln_shape_nbytes(&result->shape), &e->results[n].storage));
    }
  }
  return NULL;
}

static bool can_start_at_once(execution *e) {
  bool is_brief = !e->is_early && (e->program->runs_inline || LOAD(e->program->was_brief));
  if (!is_brief || !kiln_queue_is_idle(&e->device->queue)) return false;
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
  bool is_early = program->compiled && !kiln_event_is_ready(program->compiled);
  size_t binding_count = is_early ? 0 : program->binding_count;
  execution *e = kiln_record(sizeof *e + slots * sizeof(slot) + binding_count * sizeof(void *) + channel_bytes);
  kiln_program_retain(program);
  *e = (execution){.job.run = run_queued, .program = program, .member = member, .device = call->device,
                   .channel_count = call->channel_count, .arguments = (slot *)(e + 1), .is_early = is_early,
                   .is_watched = is_early || program->is_interruptible};
  e->results = e->arguments + program->parameter_count;
  e->buffers = (void **)(e->arguments + slots);
  e->channels = (kiln_channel *)(e->buffers + binding_count);
  if (channel_bytes) memcpy(e->channels, call->channels, channel_bytes);
  e->watch.network = kiln_execution_gpu_network(e);
  if (e->is_watched) kiln_watch_begin(&e->watch);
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
    if (result->donor >= 0 && !kiln_is_listed(result->donor, kept, kept_count)) {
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

/* Members that wait for each other cannot take turns on one thread. Their callbacks may do so too. */
static void run_outside_queues(execution **executions, size_t count) {
  for (size_t n = 1; n < count; n++) {
    execution *e = executions[n];
    if ((e->team || e->program->calls_back) && kiln_start_thread(run_alone, e, "kiln-member")) continue;
    if (e->team) {
      kiln_error *error = kiln_error_new(KILN_RESOURCE_EXHAUSTED, "The system has no thread to give.");
      if (e->program->calls_back) ADD(callbacks.unfinished, -1);
      kiln_team_leave(e->team, NULL, error);
      kiln_event_set(e->done, error);
      kiln_event_release(e->done);
      kiln_execution_discard(e);
    } else {
      finish(e, false);
    }
  }
  if (count) finish(executions[0], false);
}

static bool spans_processes(const kiln_program *program) { return program->member_count < program->device_count; }

static bool is_synchronous(const kiln_program *program, const kiln_device *device) {
  return program->device_count == 1 && !device->gpu && (program->calls_back || device->client->is_synchronous);
}

/* Messages between processes must leave in the order of the calls, so those programs never do. */
static bool overtakes_callbacks(const kiln_program *program, const kiln_invocation *calls) {
  if (!LOAD(callbacks.queued) || spans_processes(program)) return false;
  if (callbacks.caller != kiln_this_thread()) return true;
  for (size_t n = 0; n < program->member_count; n++)
    for (size_t k = 0; k < program->parameter_count; k++)
      if (!kiln_event_is_announced(calls[n].arguments[k]->ready)) return false;
  return !program->has_effects;
}

/* What the caller has to wait for, for one member. */
typedef struct duty {
  kiln_event *before, *after; /* It runs the member between them. Either may be NULL. */
  int64_t jobs;               /* Or else: how many jobs of the queue have to finish, to leave room. */
} duty;

static bool enqueue(execution *e, duty *d) {
  kiln_device *device = e->device;
  bool calls_back = e->program->calls_back;
  e->job.caller = kiln_this_thread();
  kiln_event *done = kiln_event_retain(e->done); /* Once it is queued, `e` may go at any time. */
  if (calls_back) ADD(callbacks.queued, 1);
  if (!kiln_queue_offer(&device->queue, &e->job)) {
    if (calls_back) ADD(callbacks.queued, -1);
    kiln_event_release(done);
    return false;
  }
  if (calls_back) callbacks.caller = kiln_this_thread();
  kiln_event_release(device->last_queued);
  device->last_queued = done;
  device->last_caller = kiln_this_thread();
  d->jobs = LOAD(device->queue.accepted) - MOST_PENDING_JOBS;
  return true;
}

/* Effects keep the order of their caller's calls, although this one is outside the queue. */
static duty duty_outside_queue(execution *e) {
  kiln_device *device = e->device;
  bool has_effects = e->program->has_effects;
  bool follows = has_effects && !runs_on_this_thread && device->last_caller == kiln_this_thread();
  bool is_awaited = has_effects || is_synchronous(e->program, device);
  return (duty){follows ? kiln_event_retain(device->last_queued) : NULL, is_awaited ? kiln_event_retain(e->done) : NULL, 0};
}

static kiln_error *accept(kiln_program *program, const kiln_invocation *calls, const int64_t *kept, size_t kept_count,
                          kiln_error **outcome) {
  size_t count = program->member_count, unqueued = 0;
  execution *executions[count + 1];
  duty duties[count + 1];
  for (size_t n = 0; n < count; n++) {
    kiln_device *device = calls[n].device;
    if (device->gpu && !runs_on_this_thread)
      kiln_queue_wait_until_fewer(kiln_gpus.stream_queue(kiln_gpus.stream_of(device, KILN_COMPUTE)), MOST_PENDING_JOBS);
    executions[n] = new_execution(program, &program->members[n], &calls[n]);
    duties[n] = (duty){0};
  }

  /* Under one lock, so that all queues have their programs in the same order. */
  pthread_mutex_lock(&kiln_buffer_lock);
  kiln_error *error = NULL;
  for (size_t n = 0; n < count && !error; n++) {
    error = take_arguments(executions[n], calls[n].arguments);
    if (!error) error = find_results(executions[n], kept, kept_count);
  }
  kiln_team *team = !error && program->transfer_count ? kiln_team_new(program) : NULL;
  bool stays_here = runs_on_this_thread || is_synchronous(program, calls->device) || overtakes_callbacks(program, calls);
  for (size_t n = 0; n < count && !error; n++) {
    execution *e = executions[n];
    e->team = team;
    hand_out_results(e, &calls[n], kept, kept_count);
    if (program->calls_back) ADD(callbacks.unfinished, 1);
    if (stays_here) duties[n] = duty_outside_queue(e);
    if (stays_here || can_start_at_once(e) || !enqueue(e, &duties[n])) executions[unqueued++] = e;
  }
  pthread_mutex_unlock(&kiln_buffer_lock);
  for (size_t n = 0; error && n < count; n++) kiln_execution_discard(executions[n]);

  for (duty *d = duties; d < duties + count; d++) {
    if (d->before) kiln_error_release(kiln_event_wait(d->before));
    kiln_event_release(d->before);
  }
  run_outside_queues(executions, unqueued);
  for (size_t n = 0; n < count; n++) {
    kiln_event *after = duties[n].after;
    kiln_error *late = after ? kiln_event_wait(after) : NULL;
    if (late && is_synchronous(program, calls->device)) kiln_event_watch(after), *outcome = late;
    else kiln_error_release(late);
    kiln_event_release(after);
    /* A caller that is far ahead of its device is held back, so that pending results stay few. */
    kiln_queue_wait_until_finished(&calls[n].device->queue, duties[n].jobs);
  }
  return error;
}

/* Makes a program's failure the call's. After Ctrl-C the main thread gets KeyboardInterrupt instead,
   which Python raises only if the call returns. */
static kiln_error *fail_call(const kiln_program *program, const kiln_invocation *call, kiln_error *error, int64_t interrupts) {
  bool was_interrupted = kiln_interrupt_is_deferred() || kiln_interrupt_count() != interrupts;
  if (was_interrupted && kiln_error_code(error) == KILN_CANCELLED && kiln_this_thread() == getpid()) {
    kiln_error_release(error);
    return NULL;
  }
  for (size_t n = 0; n < program->result_count; n++) kiln_buffer_release(call->results[n]), call->results[n] = NULL;
  if (call->done) kiln_event_release(*call->done), *call->done = NULL;
  return error;
}

static bool is_out_of_memory(const kiln_error *error) { return error && kiln_error_code(error) == KILN_RESOURCE_EXHAUSTED; }

kiln_error *kiln_execute(kiln_program *program, const kiln_invocation *calls, size_t argument_count,
                         const int64_t *kept, size_t kept_count) {
  if (argument_count != program->parameter_count)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "The program takes %zu arguments, but got %zu.",
                          program->parameter_count, argument_count);
  if (calls->device->gpu || spans_processes(program)) RETURN_IF_ERROR(kiln_check_not_forked());
  if (!runs_on_this_thread) kiln_halt_if_exiting();
  int64_t interrupts = kiln_interrupt_count();
  kiln_error *outcome = NULL, *error = accept(program, calls, kept, kept_count, &outcome);
  /* Work that is under way holds memory that the caller has already let go of. */
  if (is_out_of_memory(error) && calls->device->gpu && !runs_on_this_thread) {
    kiln_error_release(error);
    for (size_t n = 0; n < program->member_count; n++) kiln_device_drain(calls[n].device);
    error = accept(program, calls, kept, kept_count, &outcome);
  }
  /* The other processes may have had room, and would wait for this one. */
  if (is_out_of_memory(error) && spans_processes(program)) calls->device->client->network->abandon(error);
  if (!runs_on_this_thread) kiln_halt_if_exiting();
  return outcome ? fail_call(program, calls, outcome, interrupts) : error;
}
