/* A program's sends to the host and recvs from it, as PJRT's callbacks and streams. */
#include "pjrt.h"

#include <stdlib.h>

typedef struct chunk {
  void *data;
  size_t size;
  void (*deleter)(void *data, void *argument);
  void *argument;
} chunk;

typedef kiln_error *send_callback(chunk *, pjrt_make_error **, size_t total_size, bool is_last, void *argument);

static void free_chunk(void *data, void *argument) { (void)argument, free(data); }

/* The callback may keep the chunk, so it gets a copy. */
static kiln_error *send(const kiln_channel *channel, void *data, size_t nbytes) {
  chunk copy = {malloc(nbytes + 1), nbytes, free_chunk, NULL};
  if (!copy.data) return kiln_error_new(KILN_RESOURCE_EXHAUSTED, "Out of memory: cannot send %zu bytes.", nbytes);
  if (nbytes) memcpy(copy.data, data, nbytes);
  return ((send_callback *)channel->callback)(&copy, pjrt_error_maker(), nbytes, true, channel->argument);
}

/* The program waits until it is full, or is destroyed. The callback destroys it, perhaps later. */
typedef struct stream {
  char *data;
  int64_t total, filled;
  kiln_event *done;
} stream;

static kiln_error *receive(const kiln_channel *channel, void *data, size_t nbytes) {
  stream *s = kiln_record(sizeof *s);
  kiln_event *done = kiln_event_retain(kiln_event_new());
  *s = (stream){data, (int64_t)nbytes, 0, done};
  if (!nbytes) kiln_event_set(done, NULL);
  ((void (*)(stream *, void *))channel->callback)(s, channel->argument);
  kiln_error *error = kiln_event_wait(done);
  kiln_event_release(done);
  return error;
}

kiln_channel pjrt_channel(pjrt_callback callback, bool is_send) {
  return (kiln_channel){callback.channel, is_send, is_send ? send : receive, callback.function, callback.argument};
}

ENTRY(CopyToDeviceStream_AddChunk, stream *stream; chunk *chunk; kiln_event *done;) {
  REQUIRE(a->chunk && (a->chunk->data || !a->chunk->size), "chunk");
  stream *s = a->stream;
  size_t size = a->chunk->size, room = (size_t)(s->total - s->filled);
  if (size && size <= room) {
    memcpy(s->data + s->filled, a->chunk->data, size);
    if (ADD(s->filled, (int64_t)size) == s->total) kiln_event_set(s->done, NULL);
  }
  if (a->chunk->deleter) a->chunk->deleter(a->chunk->data, a->chunk->argument);
  a->done = kiln_event_done();
  if (size <= room) return NULL;
  return kiln_error_new(KILN_INVALID_ARGUMENT, "The recv has room for %zu bytes, not %zu.", room, size);
}

ENTRY(CopyToDeviceStream_Destroy, stream *stream;) {
  if (!a->stream) return NULL;
  stream *s = a->stream;
  if (s->filled < s->total)
    kiln_event_set(s->done, kiln_error_new(KILN_CANCELLED, "A recv got only %lld of its %lld bytes.",
                                           (long long)s->filled, (long long)s->total));
  kiln_event_release(s->done);
  free(s);
  return NULL;
}

GETTER(CopyToDeviceStream_TotalBytes, stream *stream, int64_t, a->stream->total)
GETTER(CopyToDeviceStream_GranuleSize, stream *stream, int64_t, 1)
GETTER(CopyToDeviceStream_CurrentBytes, stream *stream, int64_t, LOAD(a->stream->filled))
