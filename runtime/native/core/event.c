/* Errors, and the one-shot events that carry them. */
#include "core.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *kiln_record(size_t nbytes) {
  void *record = calloc(1, nbytes ? nbytes : 1);
  if (!record) {
    fputs("kiln: the process has no memory left at all\n", stderr);
    abort();
  }
  return record;
}

struct kiln_error {
  const void *vtable;
  int32_t references;
  int code;
  int32_t was_seen; /* Whether the client has looked at an array that this error spoils. */
  char message[];
};

kiln_error *kiln_error_new(int code, const char *format, ...) {
  va_list args;
  va_start(args, format);
  size_t size = (size_t)vsnprintf(NULL, 0, format, args) + 1;
  va_end(args);
  kiln_error *error = kiln_record(sizeof *error + size);
  error->vtable = kiln_error_vtable;
  error->references = 1;
  error->code = code;
  va_start(args, format);
  vsnprintf(error->message, size, format, args);
  va_end(args);
  return error;
}

kiln_error *kiln_error_retain(kiln_error *error) {
  if (error) ADD(error->references, 1);
  return error;
}

void kiln_error_release(kiln_error *error) {
  if (error && ADD(error->references, -1) == 0) free(error);
}

int kiln_error_code(const kiln_error *error) { return error->code; }

const char *kiln_error_message(const kiln_error *error) { return error->message; }

typedef struct waiter {
  struct waiter *next;
  kiln_callback *callback;
  void *argument;
} waiter;

struct kiln_event {
  int32_t references, is_ready, is_watched, generation;
  kiln_error *error;
  kiln_mark mark;
  pthread_mutex_t lock;
  pthread_cond_t became_ready; /* Or was announced. */
  waiter *waiters, **end_of_waiters;
  kiln_event *next, **link; /* Among those with waiters. */
};

/* A forked child finds here whom it has to tell. To change an event's waiters takes both locks. */
static pthread_mutex_t awaited_lock = PTHREAD_MUTEX_INITIALIZER;
static kiln_event *awaited;

/* Only a parent's thread could have set it, and one of those may hold its lock. */
static bool is_orphaned(kiln_event *event) { return event->generation != kiln_generation; }

static kiln_error *left_in_parent(void) {
  return kiln_error_new(KILN_FAILED_PRECONDITION,
                        "This was still being computed when the process was forked. Wait for it before the fork.");
}

/* Shared by all that has succeeded already, so that quick calls allocate no event. */
static kiln_event done = {.is_ready = 1};

kiln_event *kiln_event_done(void) { return &done; }

kiln_event *kiln_event_new(void) {
  kiln_event *event = kiln_record(sizeof *event);
  event->references = 1;
  event->generation = kiln_generation;
  event->end_of_waiters = &event->waiters;
  pthread_mutex_init(&event->lock, NULL);
  pthread_cond_init(&event->became_ready, NULL);
  return event;
}

kiln_event *kiln_event_retain(kiln_event *event) {
  if (event != &done) ADD(event->references, 1);
  return event;
}

void kiln_event_release(kiln_event *event) {
  if (!event || event == &done || ADD(event->references, -1) > 0) return;
  kiln_error_release(event->error);
  if (!is_orphaned(event)) {
    pthread_mutex_destroy(&event->lock);
    pthread_cond_destroy(&event->became_ready);
  }
  free(event);
}

static void add_waiter(kiln_event *event, kiln_callback *callback, void *argument) {
  waiter *added = kiln_record(sizeof *added);
  *added = (waiter){NULL, callback, argument};
  pthread_mutex_lock(&awaited_lock);
  if (!event->waiters) {
    event->link = &awaited;
    if ((event->next = awaited)) awaited->link = &event->next;
    awaited = kiln_event_retain(event);
  }
  *event->end_of_waiters = added;
  event->end_of_waiters = &added->next;
  pthread_mutex_unlock(&awaited_lock);
}

static waiter *take_waiters(kiln_event *event) {
  waiter *first = event->waiters;
  if (!first) return NULL;
  pthread_mutex_lock(&awaited_lock);
  if ((*event->link = event->next)) event->next->link = event->link;
  event->waiters = NULL;
  pthread_mutex_unlock(&awaited_lock);
  return first;
}

void kiln_event_set(kiln_event *event, kiln_error *error) {
  if (is_orphaned(event)) {
    pthread_mutex_init(&event->lock, NULL);
    pthread_cond_init(&event->became_ready, NULL);
    event->generation = kiln_generation;
  }
  pthread_mutex_lock(&event->lock);
  event->error = error;
  if (error && event->is_watched) STORE(error->was_seen, 1);
  STORE(event->is_ready, 1);
  waiter *first = take_waiters(event);
  pthread_cond_broadcast(&event->became_ready);
  pthread_mutex_unlock(&event->lock);
  for (waiter *next = first, *current; (current = next); free(current)) {
    next = current->next;
    current->callback(kiln_error_retain(error), current->argument);
  }
  if (first) kiln_event_release(event);
}

void kiln_fail_parents_events(void) {
  for (kiln_event *event = awaited; event;) {
    bool is_parents = is_orphaned(event);
    if (is_parents) kiln_event_set(event, event->is_ready ? event->error : left_in_parent());
    event = is_parents ? awaited : event->next; /* Its waiters may have set others. */
  }
}

bool kiln_event_is_ready(kiln_event *event) { return LOAD(event->is_ready); }

kiln_error *kiln_event_wait(kiln_event *event) {
  if (!kiln_event_is_ready(event)) {
    if (is_orphaned(event)) return left_in_parent();
    pthread_mutex_lock(&event->lock);
    while (!event->is_ready) pthread_cond_wait(&event->became_ready, &event->lock);
    pthread_mutex_unlock(&event->lock);
  }
  return kiln_error_retain(event->error);
}

void kiln_event_on_ready(kiln_event *event, kiln_callback *callback, void *argument) {
  if (!kiln_event_is_ready(event) && !is_orphaned(event)) {
    pthread_mutex_lock(&event->lock);
    bool must_wait = !event->is_ready;
    if (must_wait) add_waiter(event, callback, argument);
    pthread_mutex_unlock(&event->lock);
    if (must_wait) return;
  }
  callback(kiln_event_wait(event), argument);
}

void kiln_event_announce(kiln_event *event, kiln_mark mark) {
  pthread_mutex_lock(&event->lock);
  event->mark.number = mark.number;
  STORE(event->mark.stream, mark.stream);
  pthread_cond_broadcast(&event->became_ready);
  pthread_mutex_unlock(&event->lock);
}

bool kiln_event_is_announced(kiln_event *event) { return kiln_event_is_ready(event) || LOAD(event->mark.stream); }

kiln_error *kiln_event_wait_for_mark(kiln_event *event, kiln_mark *mark) {
  if (!kiln_event_is_announced(event)) {
    if (is_orphaned(event)) return left_in_parent();
    pthread_mutex_lock(&event->lock);
    while (!kiln_event_is_announced(event)) pthread_cond_wait(&event->became_ready, &event->lock);
    pthread_mutex_unlock(&event->lock);
  }
  bool is_ready = kiln_event_is_ready(event);
  *mark = is_ready ? (kiln_mark){0} : event->mark;
  return is_ready ? kiln_error_retain(event->error) : NULL;
}

kiln_error *kiln_event_put_before(kiln_event *event, kiln_stream *stream) {
  kiln_mark mark;
  RETURN_IF_ERROR(kiln_event_wait_for_mark(event, &mark));
  return mark.stream ? kiln_gpus.stream_wait(stream, mark) : NULL;
}

/* Which failures the client has heard of. JAX keeps tokens that would repeat them for ever. */

static pthread_mutex_t latest_lock = PTHREAD_MUTEX_INITIALIZER;
static kiln_error *latest_failure;

void kiln_event_watch(kiln_event *event) {
  if (!kiln_event_is_ready(event) && !is_orphaned(event)) {
    pthread_mutex_lock(&event->lock);
    event->is_watched = 1;
    pthread_mutex_unlock(&event->lock);
  }
  if (kiln_event_is_ready(event) && event->error) STORE(event->error->was_seen, 1);
}

void kiln_note_failure(kiln_error *error) {
  pthread_mutex_lock(&latest_lock);
  kiln_error *before = latest_failure;
  latest_failure = kiln_error_retain(error);
  pthread_mutex_unlock(&latest_lock);
  kiln_error_release(before);
}

bool kiln_failure_is_news(const char *report) {
  pthread_mutex_lock(&latest_lock);
  bool is_latest = latest_failure && strstr(report, latest_failure->message);
  bool was_seen = is_latest && __atomic_exchange_n(&latest_failure->was_seen, 1, __ATOMIC_SEQ_CST);
  pthread_mutex_unlock(&latest_lock);
  return !was_seen;
}

void kiln_events_at_fork(kiln_fork_stage stage) {
  kiln_hold_over_fork(&latest_lock, stage);
  kiln_hold_over_fork(&awaited_lock, stage);
}
