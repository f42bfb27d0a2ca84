/* Runs a loop of one kernel of four tasks on a made-up clock. Each argument is a phase:
   "launches,a task's nanoseconds,a shared launch's nanoseconds". Prints each phase's time. */
#include "../../runtime/native/cpu/sharing_trials.c"

#include <stdio.h>

static int64_t clock_now = 1, task_time, shared_time, tasks_done;

int64_t kiln_nanoseconds(void) { return clock_now; }
int kiln_pool_threads(void) { return 4; }
void *kiln_record(size_t nbytes) { return calloc(1, nbytes); }

static void kernel(void **args, int64_t task, void *scratch) {
  if (task != tasks_done++ % 4) abort();
  clock_now += task_time;
}

void kiln_share_tasks(kiln_run *run, kiln_kernel *each, void **args, int64_t first, int64_t tasks) {
  int64_t end = clock_now + shared_time;
  while (first < tasks) each(args, first++, NULL);
  clock_now = end;
}

int main(int count, char **phases) {
  void *buffers[1];
  kiln_program program = {.member_count = 1, .binding_count = 1};
  for (int n = 1; n < count; n++) {
    int64_t launches, start = clock_now, before = tasks_done;
    sscanf(phases[n], "%ld,%ld,%ld", &launches, &task_time, &shared_time);
    for (int64_t done = 0; done < launches;) {
      kiln_run run = {.program = &program, .buffers = buffers};
      do kiln_parallel_for(&run.context, kernel, buffers, 4);
      while (++done % 10 && done < launches);
      kiln_give_back_trials(&run);
    }
    if (tasks_done - before != 4 * launches) abort();
    printf("%ld\n", clock_now - start);
  }
}
