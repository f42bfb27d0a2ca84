/* Memory for arrays. Large blocks are kept for reuse, because touching fresh pages costs more than
   most kernels do. */
#include "core.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
  LINE = 64,
  PAGE = 4096,
  HUGE_PAGE = 2 << 20,
  SMALLEST_KEPT = 16 << 10,
  SMALLEST_GPU_BLOCK = 512,
  MOST_SPARE_HOST_BYTES = 1 << 30,
};

typedef struct kiln_block {
  struct kiln_block *next;
  char *start;
  size_t size;
  int size_class, colour;
} kiln_block;

bool kiln_memory_is_on_gpu(const kiln_memory *memory) {
  return memory->device->gpu && memory->kind == KILN_DEVICE_MEMORY;
}

/* Eight classes for each power of two, so at most an eighth is wasted. */
static int size_class(size_t *size) {
  int shift = 60 - __builtin_clzll(*size - 1);
  size_t eighths = ((*size - 1) >> shift) + 1;
  *size = eighths << shift;
  return shift * 8 + (int)eighths - 9;
}

static char *allocate(kiln_memory *memory, size_t size) {
  if (memory->device->gpu) return kiln_cuda_allocate(memory, size);
  void *start;
  if (posix_memalign(&start, size >= HUGE_PAGE ? HUGE_PAGE : LINE, size)) return NULL;
  if (size >= HUGE_PAGE) madvise(start, size, MADV_HUGEPAGE);
  return start;
}

static void free_block(kiln_memory *memory, kiln_block *block) {
  if (memory->device->gpu) kiln_cuda_free(memory, block->start);
  else free(block->start);
  free(block);
}

static void free_spare_blocks(kiln_memory *memory) {
  for (int n = 0; n < KILN_SIZE_CLASSES; n++)
    for (kiln_block *block; (block = memory->spare_blocks[n]);) {
      memory->spare_blocks[n] = block->next;
      free_block(memory, block);
    }
  memory->spare_bytes = 0;
}

static kiln_block *take_block(kiln_memory *memory, size_t size) {
  int class = size_class(&size);
  pthread_mutex_lock(&memory->lock);
  kiln_block *block = memory->spare_blocks[class];
  if (block) {
    memory->spare_blocks[class] = block->next;
    memory->spare_bytes -= size;
  } else {
    char *start = allocate(memory, size);
    if (!start) {
      free_spare_blocks(memory);
      start = allocate(memory, size);
    }
    if (start) {
      /* Arrays that start at the same place in a page would fight over the same cache sets. */
      int colour = memory->device->gpu ? 0 : (int)(LOAD(memory->allocations) * 7 * LINE % PAGE);
      block = kiln_record(sizeof *block);
      *block = (kiln_block){NULL, start, size, class, colour};
    }
  }
  pthread_mutex_unlock(&memory->lock);
  return block;
}

static void return_block(kiln_memory *memory, kiln_block *block) {
  size_t limit = kiln_memory_is_on_gpu(memory) ? SIZE_MAX : MOST_SPARE_HOST_BYTES;
  if (block->size > limit) {
    free_block(memory, block);
    return;
  }
  pthread_mutex_lock(&memory->lock);
  if (memory->spare_bytes + block->size > limit) free_spare_blocks(memory);
  block->next = memory->spare_blocks[block->size_class];
  memory->spare_blocks[block->size_class] = block;
  memory->spare_bytes += block->size;
  pthread_mutex_unlock(&memory->lock);
}

static void count_allocation(kiln_memory *memory, size_t nbytes) {
  int64_t in_use = ADD(memory->bytes_in_use, (int64_t)nbytes), peak = LOAD(memory->peak_bytes_in_use);
  while (in_use > peak && !__atomic_compare_exchange_n(&memory->peak_bytes_in_use, &peak, in_use, true,
                                                       __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
  }
  ADD(memory->allocations, 1);
}

kiln_error *kiln_storage_new(kiln_memory *memory, size_t nbytes, kiln_storage **out) {
  bool is_gpu = memory->device->gpu;
  kiln_storage *storage = NULL;
  if (!is_gpu && nbytes < SMALLEST_KEPT) {
    if ((storage = malloc(sizeof *storage + LINE + nbytes)))
      *storage = (kiln_storage){.data = (char *)(((uintptr_t)(storage + 1) + LINE - 1) & -(uintptr_t)LINE)};
  } else if (nbytes < (size_t)1 << 60) {
    size_t size = !is_gpu ? nbytes + PAGE : nbytes < SMALLEST_GPU_BLOCK ? SMALLEST_GPU_BLOCK : nbytes;
    kiln_block *block = take_block(memory, size);
    if (block) {
      storage = kiln_record(sizeof *storage);
      *storage = (kiln_storage){.data = block->start + block->colour, .block = block};
    }
  }
  if (!storage)
    return kiln_error_new(KILN_RESOURCE_EXHAUSTED, "Out of memory: %s cannot give %zu bytes; %lld are in use.",
                          memory->name, nbytes, (long long)LOAD(memory->bytes_in_use));
  storage->references = 1;
  storage->nbytes = nbytes;
  storage->memory = memory;
  count_allocation(memory, nbytes);
  *out = storage;
  return NULL;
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
                            .owner = kiln_storage_retain(old->owner ? old->owner : old)};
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
  if (storage->block) return_block(storage->memory, storage->block);
  free(storage);
}

kiln_error *kiln_copy_bytes(kiln_device *device, void *target, const void *source, size_t nbytes) {
  if (nbytes && device->gpu) return kiln_cuda_copy(device, target, source, nbytes);
  if (nbytes) memcpy(target, source, nbytes);
  return NULL;
}
