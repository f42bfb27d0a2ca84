// Prints the most f32 operations a second that one thread can do: multiply-adds that wait for nothing.
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
typedef float vector __attribute__((vector_size(64)));
#elif defined(__AVX__)
typedef float vector __attribute__((vector_size(32)));
#else
typedef float vector __attribute__((vector_size(16)));
#endif

enum { CHAINS = 12, STEPS = 1 << 21, ROUNDS = 20 };
static volatile vector source, sink;

int main(void) {
  double best = 0;
  for (int round = 0; round < ROUNDS; round++) {
    struct timespec start, end;
    vector sums[CHAINS], factor = source;
    for (int n = 0; n < CHAINS; n++) sums[n] = source;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int step = 0; step < STEPS; step++)
#pragma GCC unroll 12
      for (int n = 0; n < CHAINS; n++) sums[n] = sums[n] * factor + factor;
    for (int n = 0; n < CHAINS; n++) sink = sums[n];
    clock_gettime(CLOCK_MONOTONIC, &end);
    double seconds = (double)(end.tv_sec - start.tv_sec) + 1e-9 * (double)(end.tv_nsec - start.tv_nsec);
    double rate = 2.0 * CHAINS * STEPS * (sizeof(vector) / sizeof(float)) / seconds;
    if (rate > best) best = rate;
  }
  printf("%g\n", best);
}
