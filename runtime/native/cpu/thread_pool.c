/* One pool for the whole process. The thread that starts a loop works on it too, and several devices
   may each have a loop open.

   Each thread begins with its own share of the tasks, so that from one kernel to the next it meets
   the data that is in its cache. Then it helps with the other shares.

   A loop is its tasks: whoever claims one may read the loop's kernel, since the loop cannot end
   before that task has. So a worker never signs in, and the owner waits only for tasks. */
#include "../core/core.h"

#include <sched.h>
#include <string.h>

enum { MOST_THREADS = 256, MOST_LOOPS = 32, SPIN_NANOSECONDS = 200000, MOST_TASKS = 1 << 30 };
enum { WAKERS_CHILDREN = 4 }; /* Waking a thread takes the waker microseconds, so they form a tree. */

typedef struct share {
  _Alignas(128) uint64_t tasks; /* The next in the lower half, and the end in the upper. */
  int32_t unfinished;
} share;

typedef struct loop {
  _Alignas(128) int32_t is_taken;
  _Alignas(128) int32_t share_count, last_helper, has_spare_tasks;
  kiln_kernel *kernel;
  void **args;
  char *scratch;
  size_t scratch_bytes;
  int64_t first_task;
  share shares[MOST_THREADS];
} loop;

typedef struct worker {
  _Alignas(128) int32_t is_asleep;
  kiln_signal alarm;
} worker;

static loop loops[MOST_LOOPS];
static worker workers[MOST_THREADS];

static struct {
  int32_t threads, started, loops_used;
  pthread_mutex_t lock;
  _Alignas(128) uint32_t generation;
} pool = {.threads = 1, .lock = PTHREAD_MUTEX_INITIALIZER};

/* Enough for a loop's description: a worker reads it only after an atomic that saw a later store. Going
   to sleep orders a store before a load, which takes the other macros. */
#define PUBLISH(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

/* Only the first call counts: running programs have sized their scratch memory by it. */
void kiln_pool_configure(int threads) {
  static int32_t calls;
  if (ADD(calls, 1) == 1) pool.threads = threads < 1 ? 1 : threads > MOST_THREADS ? MOST_THREADS : threads;
}

int kiln_pool_threads(void) { return pool.threads; }

/* A child has no workers until it needs some, and no loop is open in it. */
void kiln_pool_at_fork(kiln_fork_stage stage) {
  if (stage == KILN_IN_CHILD) {
    memset(workers, 0, (size_t)(pool.started + 1) * sizeof *workers);
    for (loop *l = loops; l < loops + MOST_LOOPS; l++)
      if (l->is_taken) memset(l, 0, sizeof *l);
    pool.started = 0;
  }
  kiln_hold_over_fork(&pool.lock, stage);
}

static bool has_task(uint64_t tasks) { return (uint32_t)tasks < tasks >> 32; }

static void work_off(loop *l, share *s, int thread) {
  int32_t done = 0;
  for (uint64_t tasks; has_task(LOAD(s->tasks)) && has_task(tasks = ADD(s->tasks, 1) - 1); done++)
    l->kernel(l->args, l->first_task + (uint32_t)tasks, l->scratch + (size_t)thread * l->scratch_bytes);
  if (done) ADD(s->unfinished, -done);
}

static void wake_children(int thread, int last_helper) {
  int first = thread * WAKERS_CHILDREN + 1;
  for (int n = first; n < first + WAKERS_CHILDREN && n <= last_helper; n++)
    if (LOAD(workers[n].is_asleep) && __atomic_exchange_n(&workers[n].is_asleep, 0, __ATOMIC_SEQ_CST))
      kiln_signal_raise(&workers[n].alarm);
}

/* Returns whether the loop wants this thread. With one task a share, only the owner takes others'. */
static bool help_with(loop *l, int thread) {
  int last_helper = LOAD(l->last_helper);
  if (thread > last_helper) return false;
  int count = LOAD(l->share_count); /* It is published first, so by now it is not 0. */
  wake_children(thread, last_helper);
  int visited = LOAD(l->has_spare_tasks) ? count : 1;
  for (int n = 0; n < visited; n++) work_off(l, &l->shares[(thread + n) % count], thread);
  return true;
}

/* Yielding now and then matters when the thread that we wait for needs our core. */
static void spin(unsigned turn) {
  if (turn % 256 == 0) sched_yield();
  else kiln_relax();
}

static void sleep_unless_changed(worker *w, uint32_t seen) {
  uint32_t alarms = LOAD(w->alarm.count);
  STORE(w->is_asleep, 1);
  if (LOAD(pool.generation) == seen) kiln_signal_wait(&w->alarm, alarms, 0);
  STORE(w->is_asleep, 0);
}

/* Loops that have no use for a worker do not keep it awake. */
static void *help(void *argument) {
  int thread = (int)(intptr_t)argument;
  kiln_flush_subnormals();
  int64_t deadline = 0;
  for (unsigned turn = 1;;) {
    uint32_t seen = LOAD(pool.generation);
    bool is_wanted = false;
    for (int used = LOAD(pool.loops_used), n = 0; n < used; n++) is_wanted |= help_with(&loops[(thread + n) % used], thread);
    if (is_wanted) deadline = kiln_nanoseconds() + SPIN_NANOSECONDS;
    for (; LOAD(pool.generation) == seen; turn++) {
      spin(turn);
      if (turn % 64 == 0 && kiln_nanoseconds() > deadline) sleep_unless_changed(&workers[thread], seen);
    }
  }
  return NULL;
}

static loop *take_loop(void) {
  for (loop *l = loops; l < loops + MOST_LOOPS; l++)
    if (!__atomic_exchange_n(&l->is_taken, 1, __ATOMIC_SEQ_CST)) return l;
  return NULL;
}

static void grow(int helpers, int loops_used) {
  pthread_mutex_lock(&pool.lock);
  while (pool.started < helpers && kiln_start_thread(help, (void *)(intptr_t)(pool.started + 1), "kiln-worker"))
    ADD(pool.started, 1);
  if (pool.loops_used < loops_used) STORE(pool.loops_used, loops_used);
  pthread_mutex_unlock(&pool.lock);
}

static void run_tasks(loop *l, int64_t tasks, int spare_cores) {
  int count = tasks <= spare_cores ? (int)tasks : spare_cores + 1, number = (int)(l - loops);
  int last_helper = number ? spare_cores : count - 1; /* The first loop may be keeping the first helpers busy. */
  PUBLISH(l->share_count, count);
  PUBLISH(l->has_spare_tasks, tasks > count || number);
  PUBLISH(l->last_helper, last_helper);
  for (int n = 0; n < count; n++) {
    uint64_t first = (uint64_t)(tasks * n / count), end = (uint64_t)(tasks * (n + 1) / count);
    PUBLISH(l->shares[n].unfinished, (int32_t)(end - first));
    PUBLISH(l->shares[n].tasks, end << 32 | first);
  }
  if (LOAD(pool.started) < last_helper || LOAD(pool.loops_used) <= number) grow(last_helper, number + 1);
  ADD(pool.generation, 1);
  wake_children(0, last_helper);
  for (int n = 0; n < count; n++) work_off(l, &l->shares[n], 0);
  unsigned turn = 1;
  for (int n = 0; n < count; n++)
    while (LOAD(l->shares[n].unfinished)) spin(turn++);
  if (number) STORE(l->last_helper, 0);
}

void kiln_pool_run(kiln_kernel *kernel, void **args, int64_t first, int64_t tasks, void *scratch, size_t scratch_bytes,
                   int busy_cores) {
  int spare_cores = pool.threads - busy_cores;
  loop *l = spare_cores > 0 ? take_loop() : NULL;
  if (!l) {
    for (int64_t task = first; task < tasks; task++) kernel(args, task, scratch);
    return;
  }
  l->kernel = kernel;
  l->args = args;
  l->scratch = scratch;
  l->scratch_bytes = scratch_bytes;
  for (l->first_task = first; l->first_task < tasks; l->first_task += MOST_TASKS)
    run_tasks(l, tasks - l->first_task < MOST_TASKS ? tasks - l->first_task : MOST_TASKS, spare_cores);
  PUBLISH(l->is_taken, 0);
}

/* Each of the program's devices has a core already. More helpers would only take turns with them. */
void kiln_share_tasks(kiln_run *run, kiln_kernel *kernel, void **args, int64_t first, int64_t tasks) {
  const kiln_program *program = run->program;
  kiln_pool_run(kernel, args, first, tasks, run->context.scratch, program->scratch_bytes, (int)program->member_count);
}
