/* Copies on the pool's threads. One core cannot use all of memory's bandwidth, and touching fresh
   pages costs more than the copy itself. */
#include "../core/core.h"

#include <string.h>

enum { PIECE_BYTES = 2 << 20 }; /* A huge page, and far more than it takes to wake a thread. */

typedef struct copy {
  char *target;
  const char *source;
  size_t nbytes, piece;
} copy;

static void copy_piece(void **args, int64_t task, void *scratch) {
  (void)scratch;
  const copy *c = (const copy *)args;
  size_t start = (size_t)task * c->piece, rest = c->nbytes - start;
  memcpy(c->target + start, c->source + start, rest < c->piece ? rest : c->piece);
}

void kiln_copy_on_pool(void *target, const void *source, size_t nbytes) {
  size_t threads = (size_t)kiln_pool_threads(), pieces = nbytes / PIECE_BYTES;
  if (pieces < 2 || threads < 2) {
    memcpy(target, source, nbytes);
    return;
  }
  /* One long piece for each thread, since libc streams past the cache only in a long copy. */
  if (pieces > threads) pieces = threads;
  copy c = {target, source, nbytes, (nbytes / pieces + 4096) & ~(size_t)4095};
  kiln_pool_run(copy_piece, (void **)&c, 0, (int64_t)((nbytes + c.piece - 1) / c.piece), NULL, 0, 1);
}
