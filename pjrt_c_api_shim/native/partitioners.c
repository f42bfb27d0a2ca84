/* Keeps the callbacks that JAX registers for `custom_partitioning`, until the compiler wants them. */
#include "pjrt.h"

typedef struct registration {
  struct registration *next;
  pjrt_partitioner *partitioner;
  char target[];
} registration;

static registration *registrations;

/* Unlike all others, this extension's arguments have no `extension_start`. */
typedef struct register_args {
  size_t struct_size;
  pjrt_text target;
  pjrt_partitioner *partitioner;
} register_args;

kiln_error *pjrt_Register_Custom_Partitioner(void *args) {
  register_args *a = args;
  registration *added = kiln_record(sizeof *added + a->target.size + 1);
  memcpy(added->target, a->target.data, a->target.size);
  added->partitioner = a->partitioner;
  added->next = LOAD(registrations);
  while (!__atomic_compare_exchange_n(&registrations, &added->next, added, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
  }
  return NULL;
}

/* Such calls say themselves how many batch dimensions they have, which is all that kiln needs. */
ENTRY(Register_Batch_Partitionable, ) { return NULL; }

pjrt_partitioner *pjrt_find_partitioner(const char *target) {
  for (registration *each = LOAD(registrations); each; each = each->next)
    if (!strcmp(each->target, target)) return each->partitioner;
  return NULL;
}
