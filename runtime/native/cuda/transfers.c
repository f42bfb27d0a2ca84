/* Copies between a GPU and the host's ordinary memory. They pass through pinned memory in chunks, so
   that the host copies one chunk while the GPU copies another. */
#include "driver.h"

#include <stdlib.h>
#include <string.h>

enum { CHUNK_BYTES = 4 << 20, MOST_CHUNKS_IN_FLIGHT = 32 };

static size_t at_most(size_t nbytes, size_t limit) { return nbytes < limit ? nbytes : limit; }

kiln_error *kiln_cuda_copy(kiln_device *device, void *target, const void *source, size_t nbytes) {
  kiln_stream *stream = kiln_stream_of(device, KILN_DOWNLOADS);
  return kiln_stream_copy(stream, target, source, nbytes) ?: kiln_stream_synchronize(stream);
}

typedef struct chunk {
  kiln_completion completion;
  kiln_storage *staging, *target;
} chunk;

static kiln_error *finish_chunk(kiln_completion *completion, kiln_error *error) {
  chunk *c = (chunk *)completion;
  kiln_storage_release(c->staging);
  kiln_storage_release(c->target);
  free(c);
  return error;
}

static kiln_error *upload_chunk(kiln_storage *target, size_t start, const char *host, kiln_event *done) {
  kiln_device *device = target->memory->device;
  kiln_stream *stream = kiln_stream_of(device, KILN_UPLOADS);
  size_t nbytes = at_most(target->nbytes - start, CHUNK_BYTES);
  kiln_storage *staging;
  kiln_queue_wait_until_fewer(&stream->queue, MOST_CHUNKS_IN_FLIGHT);
  RETURN_IF_ERROR(kiln_storage_new(device->memories[KILN_PINNED_HOST], nbytes, &staging));
  memcpy(staging->data, host + start, nbytes);
  kiln_error *error = kiln_stream_copy(stream, target->data + start, staging->data, nbytes);
  chunk *c = kiln_record(sizeof *c);
  bool is_last = start + nbytes == target->nbytes;
  *c = (chunk){{.finish = finish_chunk, .done = is_last ? kiln_event_retain(done) : NULL}, staging, kiln_storage_retain(target)};
  kiln_stream_then(stream, &c->completion, kiln_error_retain(error));
  return error;
}

kiln_error *kiln_cuda_upload(kiln_storage *target, const char *host, kiln_event **out) {
  kiln_event *done = target->nbytes ? kiln_event_new() : kiln_event_done();
  kiln_error *error = NULL;
  for (size_t start = 0; start < target->nbytes && !error; start += CHUNK_BYTES)
    error = upload_chunk(target, start, host, done);
  if (error) kiln_event_release(done);
  else *out = done;
  return error;
}

static kiln_error *download_through(kiln_stream *stream, char *staging, char *host, const char *source, size_t nbytes) {
  kiln_mark arrivals[2];
  for (size_t n = 0, count = (nbytes + CHUNK_BYTES - 1) / CHUNK_BYTES; n <= count; n++) {
    size_t start = n * CHUNK_BYTES, half = n % 2, other = 1 - half;
    if (n < count) {
      size_t size = at_most(nbytes - start, CHUNK_BYTES);
      RETURN_IF_ERROR(kiln_stream_copy(stream, staging + half * CHUNK_BYTES, source + start, size));
      RETURN_IF_ERROR(kiln_stream_mark(stream, &arrivals[half]));
    }
    if (n > 0) {
      start -= CHUNK_BYTES;
      RETURN_IF_ERROR(kiln_mark_await(arrivals[other]));
      memcpy(host + start, staging + other * CHUNK_BYTES, at_most(nbytes - start, CHUNK_BYTES));
    }
  }
  return NULL;
}

kiln_error *kiln_cuda_download(char *host, kiln_storage *source) {
  kiln_device *device = source->memory->device;
  kiln_stream *stream = kiln_stream_of(device, KILN_DOWNLOADS);
  kiln_storage *staging;
  RETURN_IF_ERROR(kiln_storage_new(device->memories[KILN_PINNED_HOST], at_most(source->nbytes, 2 * CHUNK_BYTES), &staging));
  kiln_error *error = download_through(stream, staging->data, host, source->data, source->nbytes);
  if (error) kiln_error_release(kiln_stream_synchronize(stream));
  kiln_storage_release(staging);
  return error;
}
