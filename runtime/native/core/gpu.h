typedef enum {
  KILN_COMPUTE,
  KILN_UPLOADS,
  KILN_DOWNLOADS, /* It never waits for another stream, so a thread may wait for all of it. */
  KILN_COPIES,    /* From one array to another. */
  KILN_EXCHANGES,
  KILN_NETWORK,
  KILN_STREAM_KINDS,
} kiln_stream_kind;

/* What to do on the host once a stream has run some work. */
typedef struct kiln_completion {
  kiln_job job;
  /* Lets go of what the work used, this record too. It takes the error so far, and returns the last word. */
  kiln_error *(*finish)(struct kiln_completion *, kiln_error *);
  kiln_event *done; /* It may be NULL. The completion owns a reference. */
  int64_t *started_at; /* If set, it gets the time when the work before this has ended. */
  kiln_error *error;
  kiln_stream *stream;
  kiln_mark mark;
} kiln_completion;

/* The core reaches a GPU only through this table, which cuda/table.c fills in. */
extern const struct kiln_gpus {
  kiln_error *(*device_count)(int *);
  kiln_error *(*open)(kiln_device *);
  /* Makes it this thread's current GPU. */
  kiln_error *(*enter)(kiln_device *);
  /* What is wrong with the GPU, if anything. It does not wait. */
  kiln_error *(*check)(kiln_device *);

  /* streams */

  kiln_stream *(*stream_of)(kiln_device *, kiln_stream_kind);
  /* Its jobs are the stream's completions, and whatever else has to wait for it. */
  kiln_queue *(*stream_queue)(kiln_stream *);
  /* A source of NULL gives zeros. */
  kiln_error *(*stream_copy)(kiln_stream *, void *target, const void *source, size_t nbytes);
  kiln_error *(*stream_mark)(kiln_stream *, kiln_mark *);
  /* The stream waits, and the host does not. */
  kiln_error *(*stream_wait)(kiln_stream *, kiln_mark);
  /* The same, for all that another library has queued on a stream of its own, and the other way. */
  kiln_error *(*stream_wait_for_foreign)(kiln_stream *, void *handle);
  kiln_error *(*foreign_stream_wait)(void *handle, kiln_mark);
  kiln_error *(*stream_synchronize)(kiln_stream *);
  /* A mark that will follow all that is queued now. It may not exist yet, so nothing can wait for it. */
  kiln_mark (*stream_next_mark)(kiln_stream *);
  /* As far as the host has heard. It does not ask the driver. */
  bool (*mark_is_behind)(kiln_mark);
  /* Follows all that is queued. Without an error, other streams may wait for `done` from now on. */
  void (*stream_then)(kiln_stream *, kiln_completion *, kiln_error *);

  /* memory */

  kiln_spares *(*spares)(kiln_memory *);
  /* NULL if the driver has none, or if it would go over the limit or into the driver's own room. */
  void *(*allocate)(kiln_memory *, size_t nbytes);
  void (*free)(kiln_memory *, void *, size_t nbytes);
  size_t (*memory_limit)(const kiln_device *);
  /* For an FFI handler: the stream that programs run on, and memory for what it queues there. */
  kiln_error *(*lend_stream)(kiln_device *, void **stream);
  kiln_error *(*take_scratch)(kiln_device *, size_t nbytes, kiln_storage **);
  void (*return_scratch)(kiln_storage *);

  /* to and from the host's own memory */

  /* It returns once it has read `host`. */
  kiln_error *(*upload)(kiln_storage *, const char *host, kiln_event **done);
  kiln_error *(*download)(char *host, kiln_storage *);
  /* Between any two addresses that no queued work uses. It returns when it is done. */
  kiln_error *(*copy)(kiln_device *, void *target, const void *source, size_t nbytes);

  /* kernels */

  int32_t (*launch)(kiln_context *, int64_t first, int64_t count);
  /* One launch, which it waits for. The time is the GPU's own. */
  kiln_error *(*time_launch)(kiln_run *, int64_t number, int64_t *nanoseconds);
  int32_t (*read_back)(kiln_context *, void *host, const void *device, int64_t nbytes);
} kiln_gpus;
