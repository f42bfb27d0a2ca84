/* Finds by trial whether a program's brief kernels are sooner done on one thread.

   That depends on how far apart the cores are, and a scheduler or a hypervisor changes it from one
   second to the next: passing a cache line can take four times as long. So now and then some launches
   are timed, then switched over and timed again, and the quicker way stays. They switch together,
   and a launch's time runs up to the next one, since a kernel also pays for where the one before left
   its data. Results do not depend on which thread runs a task. */
#include "../core/core.h"

enum { BRIEF_NANOSECONDS = 40000, LONGEST_ALONE = 4 * BRIEF_NANOSECONDS, STAGE_NANOSECONDS = 300000 };
enum { SHORTEST_REST = 10000000, LONGEST_REST = 1000000000, REST_FOR_A_LOSS = 100 };
enum { LAUNCHES_BETWEEN_LOOKS = 16, FEWEST_SAMPLES = 2, HOPELESS = 3, WORTH_SWITCHING_PERCENT = 93 };
enum { MOST_STRANGERS = 4096 }; /* After so many other launches, the program has left the trial's behind. */

typedef enum { RESTING, TIMING_USUAL, SETTLING, TIMING_OTHER } stage;

/* A place in the host program where a kernel is launched. */
typedef struct site {
  struct site *next; /* In the trial. */
  bool is_alone, is_in_trial;
  int32_t launches;               /* The other way. */
  int64_t usual_time, other_time; /* The shortest seen, which noise cannot lengthen. */
} site;

struct kiln_trials {
  stage stage;
  bool tries_alone;
  uint32_t looks;
  int64_t rests_until, launches, usual_launches, strangers, spent, usual_spent;
  site *first, *timed; /* The time of `timed` began at `started`, and has yet to end. */
  int64_t started;
  site sites[];
};

static void end_trial(kiln_trials *t, bool switches, int64_t now) {
  for (site *s = t->first, *next; s; s = next) {
    next = s->next;
    *s = (site){.is_alone = switches && s->launches >= FEWEST_SAMPLES ? t->tries_alone : s->is_alone};
  }
  int64_t rest = REST_FOR_A_LOSS * (t->spent - t->usual_spent * t->launches / t->usual_launches);
  rest = rest < SHORTEST_REST ? SHORTEST_REST : rest > LONGEST_REST ? LONGEST_REST : rest;
  *t = (kiln_trials){.rests_until = now + rest};
}

static bool other_is_quicker(const kiln_trials *t) {
  int64_t usual = 0, other = 0;
  for (const site *s = t->first; s; s = s->next)
    if (s->launches >= FEWEST_SAMPLES) usual += s->launches * s->usual_time, other += s->launches * s->other_time;
  return 100 * other < WORTH_SWITCHING_PERCENT * usual;
}

static void keep_shorter(int64_t *shortest, int64_t time) {
  if (!*shortest || time < *shortest) *shortest = time;
}

static void end_timing(kiln_trials *t, int64_t now) {
  site *s = t->timed;
  int64_t time = now - t->started;
  t->timed = NULL;
  t->launches++;
  t->spent += time < LONGEST_ALONE ? time : LONGEST_ALONE; /* Beyond that, it is other work. */
  if (t->stage == TIMING_USUAL) {
    keep_shorter(&s->usual_time, time);
    if (t->spent < STAGE_NANOSECONDS) return;
    t->stage = SETTLING, t->tries_alone = !s->is_alone;
    t->usual_launches = t->launches, t->usual_spent = t->spent;
    t->launches = t->spent = 0;
    return;
  }
  if (t->stage == TIMING_OTHER) s->launches++, keep_shorter(&s->other_time, time);
  if (t->launches == t->usual_launches) t->stage = TIMING_OTHER;
  if (t->spent > 2 * HOPELESS * t->usual_spent) end_trial(t, false, now);
  else if (t->launches == 2 * t->usual_launches) end_trial(t, other_is_quicker(t), now);
}

/* A kernel's time can depend on its data, so one that turns out to be long shares what is left. */
static void run_alone(kiln_run *run, site *s, kiln_kernel *kernel, void **args, int64_t tasks, int64_t start) {
  for (int64_t done = 0; done < tasks;) {
    kernel(args, done++, run->context.scratch);
    if (done == tasks || done & (done - 1) || kiln_nanoseconds() - start < LONGEST_ALONE) continue;
    s->is_alone = false;
    kiln_share_tasks(run, kernel, args, done, tasks);
    return;
  }
}

static void launch(kiln_run *run, site *s, kiln_kernel *kernel, void **args, int64_t tasks) {
  kiln_trials *t = run->trials;
  bool looks = t->stage != RESTING || s->is_alone || t->looks++ % LAUNCHES_BETWEEN_LOOKS == 0;
  int64_t now = looks ? kiln_nanoseconds() : 0;
  if (t->timed) end_timing(t, now);
  if (t->stage == RESTING && now > t->rests_until) t->stage = TIMING_USUAL;
  if (t->stage > TIMING_USUAL && !s->is_in_trial && ++t->strangers > MOST_STRANGERS) end_trial(t, false, now);
  bool is_alone = t->stage > TIMING_USUAL && s->is_in_trial ? t->tries_alone : s->is_alone;
  if (is_alone) run_alone(run, s, kernel, args, tasks, now);
  else kiln_share_tasks(run, kernel, args, 0, tasks);
  if (t->stage == TIMING_USUAL && !s->is_in_trial && (is_alone || kiln_nanoseconds() - now < BRIEF_NANOSECONDS))
    s->is_in_trial = true, s->next = t->first, t->first = s;
  if (s->is_in_trial) t->timed = s, t->started = now;
}

/* One run at a time has a program's trials. Any other shares all its kernels. */
static bool take_trials(kiln_run *run) {
  kiln_program *program = run->program;
  if (program->member_count > 1 || kiln_pool_threads() == 1) return false;
  if (LOAD(program->trials_are_taken) || __atomic_exchange_n(&program->trials_are_taken, 1, __ATOMIC_ACQUIRE)) return false;
  if (!program->trials) program->trials = kiln_record(sizeof(kiln_trials) + program->binding_count * sizeof(site));
  run->trials = program->trials;
  return true;
}

void kiln_parallel_for(kiln_context *context, kiln_kernel *kernel, void **args, int64_t tasks) {
  kiln_run *run = (kiln_run *)context;
  if (run->trials || take_trials(run)) launch(run, &run->trials->sites[args - run->buffers], kernel, args, tasks);
  else kiln_share_tasks(run, kernel, args, 0, tasks);
}

void kiln_give_back_trials(kiln_run *run) {
  if (!run->trials) return;
  if (run->trials->timed) end_timing(run->trials, kiln_nanoseconds());
  __atomic_store_n(&run->program->trials_are_taken, 0, __ATOMIC_RELEASE);
}
