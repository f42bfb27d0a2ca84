/* One pool for the whole process. The thread that starts a loop works on it too, and several devices
   may each have a loop open.

   Each thread begins with its own share of the tasks, so that from one kernel to the next it meets
   the data that is in its cache. Then it helps with the other shares. */
#include "../core/core.h"

#include <sched.h>

enum { MOST_THREADS = 256, MOST_LOOPS = 32, SPIN_NANOSECONDS = 200000 };

typedef struct share {
  _Alignas(64) int64_t next;
  int64_t end;
} share;

typedef struct loop {
  _Alignas(64) int32_t is_taken;
  _Alignas(64) int32_t is_open, share_count, last_helper;
  kiln_kernel *kernel;
  void **args;
  char *scratch;
  size_t scratch_bytes;
  _Alignas(64) int32_t helpers;
  share shares[MOST_THREADS];
} loop;

static loop loops[MOST_LOOPS];

static struct {
  int32_t threads, started, loops_used;
  pthread_mutex_t lock;
  _Alignas(64) kiln_signal generation;
} pool = {.threads = 1, .lock = PTHREAD_MUTEX_INITIALIZER};

#if defined(__x86_64__)
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
void kiln_restore_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
static void relax(void) { __builtin_ia32_pause(); }
enum { FLUSHING_BITS = 0x8040 };
#else
static uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void kiln_restore_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static void relax(void) { __asm__ volatile("yield"); }
enum { FLUSHING_BITS = 1 << 24 };
#endif

uint64_t kiln_flush_subnormals(void) {
  uint64_t before = float_mode();
  kiln_restore_float_mode(before | FLUSHING_BITS);
  return before;
}

uint64_t kiln_keep_subnormals(void) {
  uint64_t before = float_mode();
  kiln_restore_float_mode(before & ~(uint64_t)FLUSHING_BITS);
  return before;
}

/* Only the first call counts: running programs have sized their scratch memory by it. */
void kiln_pool_configure(int threads) {
  static int32_t calls;
  if (ADD(calls, 1) == 1) pool.threads = threads < 1 ? 1 : threads > MOST_THREADS ? MOST_THREADS : threads;
}

int kiln_pool_threads(void) { return pool.threads; }

static void work(loop *l, int thread) {
  char *scratch = l->scratch + (size_t)thread * l->scratch_bytes;
  for (int n = 0; n < l->share_count; n++) {
    share *s = &l->shares[(thread + n) % l->share_count];
    for (int64_t task; LOAD(s->next) < s->end && (task = ADD(s->next, 1) - 1) < s->end;)
      l->kernel(l->args, task, scratch);
  }
}

/* Yielding now and then matters when the thread that we wait for needs our core. */
static void spin(unsigned turn) {
  if (turn % 256 == 0) sched_yield();
  else relax();
}

static void wait_for_work(uint32_t seen) {
  int64_t deadline = kiln_nanoseconds() + SPIN_NANOSECONDS;
  for (unsigned turn = 1; LOAD(pool.generation.count) == seen; turn++) {
    spin(turn);
    if (turn % 64 == 0 && kiln_nanoseconds() > deadline) kiln_signal_wait(&pool.generation, seen, 0);
  }
}

static void *help(void *argument) {
  int thread = (int)(intptr_t)argument;
  kiln_flush_subnormals();
  for (uint32_t seen = 0;;) {
    wait_for_work(seen);
    seen = LOAD(pool.generation.count);
    for (int used = LOAD(pool.loops_used), n = 0; n < used; n++) {
      loop *l = &loops[(thread + n) % used];
      if (!LOAD(l->is_open)) continue;
      /* The owner closes the loop and then waits for helpers, so one that sees it open is waited for. */
      ADD(l->helpers, 1);
      if (LOAD(l->is_open) && thread <= l->last_helper) work(l, thread);
      ADD(l->helpers, -1);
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

void kiln_parallel_for(kiln_context *context, kiln_kernel *kernel, void **args, int64_t tasks) {
  /* Each of the program's devices has a core already. More helpers would only take turns with them. */
  const kiln_program *program = ((kiln_run *)context)->program;
  int spare_cores = pool.threads - (int)program->member_count;
  loop *l = spare_cores > 0 ? take_loop() : NULL;
  if (!l) {
    for (int64_t task = 0; task < tasks; task++) kernel(args, task, context->scratch);
    return;
  }
  int count = l->share_count = tasks <= spare_cores ? (int)tasks : spare_cores + 1, number = (int)(l - loops);
  l->last_helper = number ? spare_cores : count - 1; /* The first loop may be keeping the first helpers busy. */
  if (LOAD(pool.started) < l->last_helper || LOAD(pool.loops_used) <= number) grow(l->last_helper, number + 1);
  l->kernel = kernel;
  l->args = args;
  l->scratch = context->scratch;
  l->scratch_bytes = program->scratch_bytes;
  for (int n = 0; n < count; n++) l->shares[n] = (share){tasks * n / count, tasks * (n + 1) / count};
  STORE(l->is_open, 1);
  kiln_signal_raise(&pool.generation);
  work(l, 0);
  STORE(l->is_open, 0);
  for (unsigned turn = 1; LOAD(l->helpers); turn++) spin(turn);
  STORE(l->is_taken, 0);
}
