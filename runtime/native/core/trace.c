/* Times the steps of programs: as spans while anyone is tracing, and as totals for those with tallies.

   A traced run gets other functions in its context, so runs that are not traced pay nothing. */
#include "core.h"

#include <stdlib.h>

enum { MOST_SPANS = 1 << 21, BRIEF_NANOSECONDS = 2000, SAMPLING = 31 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int32_t tracers;
static kiln_trace trace;
static size_t room;

static void record(kiln_run *run, int64_t binding, int32_t kind, int64_t start, int64_t end) {
  kiln_span span = {run->program, run->device->id, kind, binding, run->id, start, end};
  kiln_program *replaced = NULL;
  pthread_mutex_lock(&lock);
  if (kind == KILN_WHOLE_PROGRAM) {
    kiln_program_retain(run->program);
    replaced = trace.last_program, trace.last_program = run->program;
  }
  if (trace.count == room && room < MOST_SPANS) {
    kiln_span *larger = realloc(trace.spans, 2 * (room + 512) * sizeof span);
    if (larger) trace.spans = larger, room = 2 * (room + 512);
  }
  if (trace.count < room) {
    kiln_program_retain(run->program);
    trace.spans[trace.count++] = span;
  } else {
    trace.dropped++;
  }
  pthread_mutex_unlock(&lock);
  if (replaced) kiln_program_release(replaced);
}

/* Returns the time, or 0 to leave this run untimed: reading the clock costs as much as a brief step. */
static int64_t begin(kiln_run *run, int64_t binding, int32_t kind) {
  if (!run->tallies || kind != KILN_WORK) return kiln_nanoseconds();
  kiln_tally *tally = &run->tallies[binding];
  int64_t runs = ADD(tally->runs, 1), timed = LOAD(tally->timed);
  bool is_brief = timed > SAMPLING && LOAD(tally->nanoseconds) < BRIEF_NANOSECONDS * timed;
  return is_brief && runs % SAMPLING && !run->is_traced ? 0 : kiln_nanoseconds();
}

static void end(kiln_run *run, int64_t binding, int32_t kind, int64_t start) {
  int64_t now = kiln_nanoseconds();
  if (run->is_traced) record(run, binding, kind, start, now);
  if (!run->tallies) return;
  ADD(run->tallies[binding].timed, kind == KILN_WORK);
  ADD(run->tallies[binding].nanoseconds, now - start);
}

#define TIMED(binding, kind, statement)                         \
  do {                                                          \
    int64_t start = begin((kiln_run *)context, binding, kind);  \
    statement;                                                  \
    if (start) end((kiln_run *)context, binding, kind, start);  \
  } while (0)

/* A step is known by the first of its bindings. */
#define BINDING (args - ((kiln_run *)context)->buffers)

static void one_task(void **args, int64_t task, void *scratch, kiln_kernel *kernel, kiln_context *context) {
  TIMED(BINDING, KILN_WORK, kernel(args, task, scratch));
}

static void parallel_for(kiln_context *context, kiln_kernel *kernel, void **args, int64_t tasks) {
  TIMED(BINDING, KILN_WORK, kiln_parallel_for(context, kernel, args, tasks));
}

#define SERVICE(name, untraced, kind)                                  \
  static int32_t name(kiln_context *context, int64_t number, void **args) { \
    int32_t status;                                                    \
    TIMED(BINDING, kind, status = untraced(context, number, args));    \
    return status;                                                     \
  }

SERVICE(custom_call, kiln_custom_call_run, KILN_WORK)
SERVICE(start_exchange, kiln_exchange_start, KILN_WORK)
SERVICE(await_exchange, kiln_exchange_await, KILN_WAITING)

static int32_t launch_and_wait(kiln_run *run, int64_t number) {
  int64_t binding = run->member->launches[number].first_binding, nanoseconds;
  if (!begin(run, binding, KILN_WORK)) return kiln_gpus.launch(&run->context, number, 1);
  int32_t status = kiln_run_fail(run, kiln_gpus.time_launch(run, number, &nanoseconds));
  if (!status) end(run, binding, KILN_WORK, kiln_nanoseconds() - nanoseconds);
  return status;
}

static int32_t launch(kiln_context *context, int64_t first, int64_t count) {
  kiln_run *run = (kiln_run *)context;
  const kiln_launch *l = &run->member->launches[first];
  uint8_t goes_on = 1; /* Kernels that their guard would stop are not counted. */
  void *guard = count && l->is_guarded ? run->buffers[l->first_binding + l->binding_count - 1] : NULL;
  int32_t status = guard ? kiln_gpus.read_back(context, &goes_on, guard, 1) : 0;
  for (int64_t n = first; n < first + count && goes_on && !status; n++) status = launch_and_wait(run, n);
  return status;
}

int32_t kiln_run_program(kiln_run *run) {
  kiln_entry_point *entry_point = (kiln_entry_point *)run->program->entry_point;
  kiln_context *context = &run->context;
  kiln_tally *tallies = run->member == run->program->members ? LOAD(run->program->tallies) : NULL;
  run->is_traced = LOAD(tracers);
  if (!run->is_traced && !tallies) return entry_point(context, run->buffers);
  kiln_tally *whole = tallies ? tallies + run->program->binding_count : NULL;
  int64_t runs = whole ? ADD(whole->runs, 1) : 0;
  /* Timing a GPU's steps makes it wait after each. */
  if (run->is_traced || !run->device->gpu || runs <= SAMPLING || runs % SAMPLING == 0) {
    if (whole) ADD(whole->timed, 1);
    run->tallies = tallies;
    context->one_task = one_task;
    context->parallel_for = parallel_for;
    context->custom_call = custom_call;
    context->launch = launch;
    context->start_exchange = start_exchange;
    context->await_exchange = await_exchange;
  }
  int32_t status = run->device->gpu ? kiln_run_fail(run, kiln_run_catch_up(run)) : 0;
  int64_t start = kiln_nanoseconds();
  if (!status) status = entry_point(context, run->buffers);
  if (run->device->gpu && !status) status = kiln_run_fail(run, kiln_run_catch_up(run));
  int64_t now = kiln_nanoseconds();
  if (run->is_traced) record(run, 0, KILN_WHOLE_PROGRAM, start, now);
  if (whole) ADD(whole->nanoseconds, now - start);
  return status;
}

void kiln_trace_at_fork(kiln_fork_stage stage) { kiln_hold_over_fork(&lock, stage); }

void kiln_trace_start(void) { ADD(tracers, 1); }

void kiln_trace_stop(void) { ADD(tracers, -1); }

kiln_trace kiln_trace_take(void) {
  pthread_mutex_lock(&lock);
  kiln_trace taken = trace;
  trace = (kiln_trace){0};
  room = 0;
  pthread_mutex_unlock(&lock);
  return taken;
}

void kiln_trace_free(kiln_trace taken) {
  for (size_t n = 0; n < taken.count; n++) kiln_program_release(taken.spans[n].program);
  if (taken.last_program) kiln_program_release(taken.last_program);
  free(taken.spans);
}
