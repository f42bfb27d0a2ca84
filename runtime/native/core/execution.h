/* One member's share of one call. dispatch.c makes it and finds it a thread, and execute.c runs it. */
#pragma once
#include "core.h"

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
  bool is_watched, is_early; /* An early one came before its program's code. */
  void **buffers, **late_buffers; /* So it had no room for the first, and allocates them as the second. */
  kiln_completion completion; /* Only on a GPU. */
} execution;

/* NULL unless the program runs on GPUs and exchanges with other processes. */
const kiln_network *kiln_execution_gpu_network(const execution *);
/* Runs it, and lets go of it. It returns the event to set, unless a GPU will set that, and the error for it. */
kiln_event *kiln_execution_run(execution *, kiln_error **);
/* Lets go of one that never ran. */
void kiln_execution_discard(execution *);
