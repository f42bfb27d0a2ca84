/* What the files of this folder share. */
#pragma once
#include "interface.h"

#include "api.h"

#define DRIVER_FIELD(name, ...) int (*name)(__VA_ARGS__);
extern struct kiln_driver { DRIVER_FUNCTIONS(DRIVER_FIELD) } kiln_driver;

kiln_error *kiln_driver_error(int status, const char *call);
#define DRIVER(function, ...) kiln_driver_error(kiln_driver.function(__VA_ARGS__), #function)

/* A stream's marks take turns at these. Whoever waits for an old mark may then wait for a newer one
   instead, which is safe. */
enum { EVENTS_PER_STREAM = 1024 };

struct kiln_stream {
  kiln_gpu *gpu;
  handle handle;
  pthread_mutex_t lock; /* For making marks. */
  uint64_t marked, passed;
  handle events[EVENTS_PER_STREAM];
  kiln_queue queue;
};

/* A process has one for each GPU, whichever clients use it. */
struct kiln_gpu {
  int device;
  handle context;
  kiln_stream streams[KILN_STREAM_KINDS];
  kiln_spares spares[KILN_MEMORY_KINDS];
  size_t total_bytes, headroom, pool_bytes;
  pthread_mutex_t graph_lock;
};

kiln_error *kiln_gpu_enter(kiln_gpu *);
/* For a caller that has no way to report an error. */
bool kiln_gpu_try_to_enter(kiln_gpu *);
size_t kiln_gpu_choose_headroom(size_t free_bytes);
