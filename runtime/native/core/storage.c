/* Memory for arrays. Large blocks are kept for reuse, because touching fresh pages costs more than
   most kernels do. */
#include "core.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
  LINE = 64,
  CACHE_WAY = 4096,
  HUGE_PAGE = 2 << 20,
  SMALLEST_KEPT = 16 << 10,
  SMALLEST_GPU_BLOCK = 512,
  MOST_SPARE_HOST_BYTES = 1 << 30,
  SPARE_TIMES_PEAK = 4,
  SPARE_SECONDS = 3,
  MOST_NAMED_DIMS = 8,
  MOST_NAMED_BLOCKS = 3,
};

typedef struct kiln_block {
  struct kiln_block *next, **link; /* Among the spare blocks of its class, or else those in use. */
  struct kiln_block *left;         /* With `next`, its children among a GPU's spare blocks. */
  char *start;
  size_t size;
  int size_class, colour;
  uint64_t last_use;   /* On a GPU, a mark of the compute stream that follows all programs that used it. */
  int64_t freed_at;    /* In seconds, while it is spare. */
  size_t nbytes, rank; /* Of the array in it. The rank is 0 for a program's temporaries. */
  int64_t dims[MOST_NAMED_DIMS];
} kiln_block;

static int guarded_side;

bool kiln_memory_is_on_gpu(const kiln_memory *memory) {
  return memory->device->gpu && memory->kind == KILN_DEVICE_MEMORY;
}

/* CPU devices all draw on the same RAM, so what they keep does not multiply with their number. */
static kiln_spares cpu_spares = {.lock = PTHREAD_MUTEX_INITIALIZER};

static kiln_spares *spares_of(kiln_memory *memory) {
  return memory->device->gpu ? kiln_gpus.spares(memory) : &cpu_spares;
}

static kiln_stream *programs_stream(kiln_memory *memory) { return kiln_gpus.stream_of(memory->device, KILN_COMPUTE); }

void kiln_storage_at_fork(kiln_fork_stage stage) {
  if (stage == KILN_IN_CHILD) cpu_spares.has_sweeper = false;
  kiln_hold_over_fork(&cpu_spares.lock, stage);
}

/* Eight classes for each power of two, so at most an eighth is wasted. */
static int size_class(size_t *size) {
  int shift = 60 - __builtin_clzll(*size - 1);
  size_t eighths = ((*size - 1) >> shift) + 1;
  *size = eighths << shift;
  return shift * 8 + (int)eighths - 9;
}

/* Not from malloc, which keeps freed blocks in each thread's arena, so that a long run's memory creeps up. */
static char *map_huge_pages(size_t size) {
  char *mapped = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return NULL;
  size_t before = -(uintptr_t)mapped % HUGE_PAGE;
  if (before) munmap(mapped, before);
  munmap(mapped + before + size, HUGE_PAGE - before);
  kiln_prefer_huge_pages(mapped + before, size);
  return mapped + before;
}

static char *allocate(kiln_memory *memory, size_t size) {
  if (memory->device->gpu) return kiln_gpus.allocate(memory, size);
  return size >= HUGE_PAGE ? map_huge_pages(size) : aligned_alloc(LINE, size);
}

static bool is_idle(kiln_memory *memory, kiln_block *block) {
  return !memory->device->gpu ||
         kiln_gpus.mark_is_behind((kiln_mark){programs_stream(memory), LOAD(block->last_use)});
}

static void free_block(kiln_memory *memory, kiln_block *block) {
  if (!is_idle(memory, block)) kiln_error_release(kiln_gpus.stream_synchronize(programs_stream(memory)));
  if (memory->device->gpu) kiln_gpus.free(memory, block->start, block->size);
  else if (block->size >= HUGE_PAGE) munmap(block->start, block->size);
  else free(block->start);
  free(block);
}

/* A GPU's spare blocks are in skew heaps, lowest address first. Repeated calls then get the same
   addresses in whatever order those were freed, which lets their graphs be replayed. */
static kiln_block *merged(kiln_block *x, kiln_block *y) {
  kiln_block *root, **place = &root;
  while (x && y) {
    kiln_block *lower = x->start < y->start ? x : y;
    y = lower == x ? y : x;
    x = lower->next;
    lower->next = lower->left;
    *place = lower;
    place = &lower->left;
  }
  *place = x ?: y;
  return root;
}

static void push(kiln_memory *memory, kiln_block **spares, kiln_block *block) {
  block->left = NULL;
  block->next = memory->device->gpu ? NULL : *spares;
  *spares = memory->device->gpu ? merged(*spares, block) : block;
}

static kiln_block *pop(kiln_block **spares) {
  kiln_block *block = *spares;
  if (block) *spares = merged(block->left, block->next);
  return block;
}

static kiln_block *pop_idle(kiln_memory *memory, kiln_block **spares) {
  kiln_block *block, *busy = NULL;
  while ((block = pop(spares)) && !is_idle(memory, block)) push(memory, &busy, block);
  *spares = merged(*spares, busy);
  return block;
}

static void free_spare_blocks(kiln_memory *memory) {
  kiln_spares *spares = spares_of(memory);
  for (int n = 0; n < KILN_SIZE_CLASSES; n++)
    for (kiln_block *block; (block = pop(&spares->blocks[n]));) free_block(memory, block);
  spares->spare_bytes = 0;
}

void kiln_memory_free_spares(kiln_memory *memory) {
  pthread_mutex_lock(&spares_of(memory)->lock);
  free_spare_blocks(memory);
  pthread_mutex_unlock(&spares_of(memory)->lock);
}

static int64_t seconds(void) { return kiln_nanoseconds() / 1000000000; }

/* Moves the CPU's blocks that have long been spare to a list. Returns whether the sweeper goes on. */
static bool take_stale_blocks(kiln_memory *memory, kiln_block **taken) {
  int64_t now = seconds();
  pthread_mutex_lock(&cpu_spares.lock);
  for (int n = 0; n < KILN_SIZE_CLASSES; n++) {
    kiln_block **stale = &cpu_spares.blocks[n]; /* The latest to be freed come first. */
    while (*stale && now - (*stale)->freed_at <= SPARE_SECONDS) stale = &(*stale)->next;
    for (kiln_block *block; (block = pop(stale)); push(memory, taken, block)) cpu_spares.spare_bytes -= block->size;
  }
  bool goes_on = cpu_spares.has_sweeper = cpu_spares.spare_bytes > 0;
  pthread_mutex_unlock(&cpu_spares.lock);
  return goes_on;
}

/* A thread that gives stale blocks back to the system, and ends when there are no spares left. */
static void *sweep(void *memory) {
  for (bool goes_on = true; goes_on;) {
    sleep(1);
    kiln_block *stale = NULL;
    goes_on = take_stale_blocks(memory, &stale);
    bool must_trim = !goes_on;
    for (kiln_block *block; (block = pop(&stale)); free_block(memory, block)) must_trim |= block->size < HUGE_PAGE;
    if (must_trim) kiln_trim_heap(); /* Smaller blocks go to malloc, which keeps their pages unless it is asked. */
  }
  return NULL;
}

static kiln_block *take_block(kiln_memory *memory, size_t size, size_t nbytes, bool must_be_idle) {
  kiln_spares *spares = spares_of(memory);
  int class = size_class(&size);
  pthread_mutex_lock(&spares->lock);
  kiln_block *block = must_be_idle ? pop_idle(memory, &spares->blocks[class]) : pop(&spares->blocks[class]);
  if (block) {
    spares->spare_bytes -= size;
  } else {
    char *start = allocate(memory, size);
    if (!start) {
      free_spare_blocks(memory);
      start = allocate(memory, size);
    }
    if (start) {
      /* Arrays that start at the same place in a page would fight over the same cache sets. */
      int colour = memory->device->gpu ? 0 : (int)(LOAD(memory->allocations) * 7 * LINE % CACHE_WAY);
      block = kiln_record(sizeof *block);
      *block = (kiln_block){.start = start, .size = size, .size_class = class, .colour = colour};
    }
  }
  if (block) {
    spares->used_bytes += size;
    if (spares->used_bytes > spares->peak_used_bytes) spares->peak_used_bytes = spares->used_bytes;
    block->nbytes = nbytes;
    STORE(block->rank, 0);
    block->link = &memory->used_blocks;
    if ((block->next = memory->used_blocks)) block->next->link = &block->next;
    memory->used_blocks = block;
  }
  pthread_mutex_unlock(&spares->lock);
  return block;
}

/* Enough for several programs to take turns, but in proportion to what they use. */
static size_t most_spare_bytes(kiln_memory *memory) {
  if (memory->device->gpu) return kiln_memory_is_on_gpu(memory) ? SIZE_MAX : MOST_SPARE_HOST_BYTES;
  size_t generous = SPARE_TIMES_PEAK * spares_of(memory)->peak_used_bytes;
  return generous < MOST_SPARE_HOST_BYTES ? generous : MOST_SPARE_HOST_BYTES;
}

static void return_block(kiln_memory *memory, kiln_block *block) {
  kiln_spares *spares = spares_of(memory);
  pthread_mutex_lock(&spares->lock);
  size_t limit = most_spare_bytes(memory);
  bool is_kept = block->size <= limit;
  spares->used_bytes -= block->size;
  if ((*block->link = block->next)) block->next->link = block->link;
  if (is_kept) {
    if (spares->spare_bytes + block->size > limit) free_spare_blocks(memory);
    block->freed_at = seconds();
    push(memory, &spares->blocks[block->size_class], block);
    spares->spare_bytes += block->size;
  }
  if (!memory->device->gpu && !spares->has_sweeper) spares->has_sweeper = kiln_start_thread(sweep, memory, "kiln-sweeper");
  pthread_mutex_unlock(&spares->lock);
  if (!is_kept) free_block(memory, block);
}

void kiln_storage_describe(kiln_storage *storage, const kiln_shape *shape) {
  kiln_block *block = storage->block;
  if (!block || shape->rank > MOST_NAMED_DIMS || LOAD(block->rank)) return;
  for (size_t dim = 0; dim < shape->rank; dim++) block->dims[dim] = shape->dims[dim];
  STORE(block->rank, shape->rank);
}

static kiln_error *out_of_memory(kiln_memory *memory, size_t nbytes) {
  if (memory->device->gpu) RETURN_IF_ERROR(kiln_gpus.check(memory->device));
  char text[1024] = "", *end = text, limit[64] = "";
  if (kiln_memory_is_on_gpu(memory)) sprintf(limit, " of at most %zu", kiln_gpus.memory_limit(memory->device));
  const kiln_block *largest[MOST_NAMED_BLOCKS + 1] = {NULL};
  pthread_mutex_lock(&spares_of(memory)->lock);
  for (const kiln_block *block = memory->used_blocks; block; block = block->next) {
    int place = MOST_NAMED_BLOCKS;
    for (; place > 0 && (!largest[place - 1] || largest[place - 1]->nbytes < block->nbytes); place--)
      largest[place] = largest[place - 1];
    largest[place] = block;
  }
  for (int n = 0; n < MOST_NAMED_BLOCKS && largest[n]; n++) {
    size_t rank = LOAD(largest[n]->rank);
    end += sprintf(end, "%s %zu bytes (", n ? "," : " The largest buffers have", largest[n]->nbytes);
    for (size_t dim = 0; dim < rank; dim++)
      end += sprintf(end, dim ? " x %lld" : "%lld", (long long)largest[n]->dims[dim]);
    end += sprintf(end, rank ? ")" : "a program's own)");
  }
  pthread_mutex_unlock(&spares_of(memory)->lock);
  return kiln_error_new(KILN_RESOURCE_EXHAUSTED, "Out of memory: %s cannot give %zu bytes; %lld%s are in use.%s%s",
                        memory->name, nbytes, (long long)LOAD(memory->bytes_in_use), limit, text, *text ? "." : "");
}

void kiln_guard_arrays(int side) { guarded_side = side; }

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static size_t guarded_size(size_t nbytes) { return (nbytes + 3 * page_bytes() - 1) / page_bytes() * page_bytes(); }

static kiln_storage *new_guarded(size_t nbytes) {
  size_t size = guarded_size(nbytes), page = page_bytes();
  char *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
  if (nbytes && mprotect(start + page, size - 2 * page, PROT_READ | PROT_WRITE)) return NULL; /* QEMU refuses 0. */
  kiln_storage *storage = kiln_record(sizeof *storage);
  *storage = (kiln_storage){.data = guarded_side < 0 ? start + page : start + size - page - nbytes, .guarded = start};
  return storage;
}

kiln_error *kiln_make_executable(void *start, size_t nbytes) {
  __builtin___clear_cache(start, (char *)start + nbytes); /* AArch64's instruction cache does not see stores. */
  if (mprotect(start, nbytes, PROT_READ | PROT_EXEC) == 0) return NULL;
  return kiln_error_new(errno == ENOMEM ? KILN_RESOURCE_EXHAUSTED : KILN_FAILED_PRECONDITION,
                        "The system refuses memory for a program's code: %m.");
}

static void count_allocation(kiln_memory *memory, size_t nbytes) {
  int64_t in_use = ADD(memory->bytes_in_use, (int64_t)nbytes), peak = LOAD(memory->peak_bytes_in_use);
  while (in_use > peak && !__atomic_compare_exchange_n(&memory->peak_bytes_in_use, &peak, in_use, true,
                                                       __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
  }
  ADD(memory->allocations, 1);
}

static kiln_error *new_storage(kiln_memory *memory, size_t nbytes, bool must_be_idle, kiln_storage **out) {
  bool is_gpu = memory->device->gpu;
  kiln_storage *storage = NULL;
  if (is_gpu) RETURN_IF_ERROR(kiln_check_not_forked());
  if (!is_gpu && guarded_side) {
    storage = new_guarded(nbytes);
  } else if (!is_gpu && nbytes < SMALLEST_KEPT) {
    if ((storage = malloc(sizeof *storage + LINE + nbytes)))
      *storage = (kiln_storage){.data = (char *)(((uintptr_t)(storage + 1) + LINE - 1) & -(uintptr_t)LINE)};
  } else if (nbytes < (size_t)1 << 60) {
    size_t size = !is_gpu ? nbytes + CACHE_WAY : nbytes < SMALLEST_GPU_BLOCK ? SMALLEST_GPU_BLOCK : nbytes;
    kiln_block *block = take_block(memory, size, nbytes, must_be_idle);
    if (block) {
      storage = kiln_record(sizeof *storage);
      *storage = (kiln_storage){.data = block->start + block->colour, .block = block};
    }
  }
  if (!storage) return out_of_memory(memory, nbytes);
  storage->references = 1;
  storage->generation = kiln_generation;
  storage->nbytes = nbytes;
  storage->memory = memory;
  count_allocation(memory, nbytes);
  *out = storage;
  return NULL;
}

kiln_error *kiln_storage_new(kiln_memory *memory, size_t nbytes, kiln_storage **out) {
  return new_storage(memory, nbytes, true, out);
}

kiln_error *kiln_storage_for_program(kiln_memory *memory, size_t nbytes, kiln_storage **out) {
  return new_storage(memory, nbytes, false, out);
}

static void keep_forever(void *data, void *argument) { (void)data, (void)argument; }

kiln_storage *kiln_storage_borrow(kiln_memory *memory, void *data, size_t nbytes,
                                  void (*give_back)(void *, void *), void *argument) {
  kiln_storage *storage = kiln_record(sizeof *storage);
  *storage = (kiln_storage){.references = 1, .data = data, .nbytes = nbytes, .memory = memory,
                            .give_back = give_back ? give_back : keep_forever, .give_back_argument = argument};
  return storage;
}

kiln_storage *kiln_storage_take_over(kiln_storage *old) {
  kiln_storage *storage = kiln_record(sizeof *storage);
  *storage = (kiln_storage){.references = 1, .data = old->data, .nbytes = old->nbytes, .memory = old->memory,
                            .generation = kiln_generation, .owner = kiln_storage_retain(old->owner ? old->owner : old)};
  return storage;
}

kiln_storage *kiln_storage_retain(kiln_storage *storage) {
  ADD(storage->references, 1);
  return storage;
}

void kiln_storage_release(kiln_storage *storage) {
  if (!storage || ADD(storage->references, -1) > 0) return;
  if (storage->owner) kiln_storage_release(storage->owner);
  else if (storage->give_back) storage->give_back(storage->data, storage->give_back_argument);
  else ADD(storage->memory->bytes_in_use, -(int64_t)storage->nbytes);
  if (storage->block && !kiln_is_parents_gpu(storage->memory->device)) return_block(storage->memory, storage->block);
  if (storage->guarded) munmap(storage->guarded, guarded_size(storage->nbytes));
  free(storage);
}

void kiln_storage_release_in_order(kiln_storage *storage) {
  kiln_block *block = storage ? (storage->owner ?: storage)->block : NULL;
  if (block) kiln_raise_to(&block->last_use, kiln_gpus.stream_next_mark(programs_stream(storage->memory)).number);
  kiln_storage_release(storage);
}

kiln_error *kiln_copy_bytes(kiln_device *device, void *target, const void *source, size_t nbytes) {
  if (nbytes && device->gpu) return kiln_gpus.copy(device, target, source, nbytes);
  if (nbytes) kiln_copy_on_pool(target, source, nbytes);
  return NULL;
}
