/* Copies to and from arrays. */
#include "core.h"

#include <stdlib.h>
#include <string.h>

static void copy_strided(char *target, const int64_t *target_strides, const char *source,
                         const int64_t *source_strides, const int64_t *dims, size_t rank, size_t itemsize) {
  if (rank == 0) {
    memcpy(target, source, itemsize);
    return;
  }
  int64_t to = target_strides[0], from = source_strides[0];
  if (rank == 1 && to == from && to == (int64_t)itemsize) {
    memcpy(target, source, (size_t)dims[0] * itemsize);
  } else if (rank == 1 && itemsize == 4) {
    for (int64_t n = 0; n < dims[0]; n++) memcpy(target + n * to, source + n * from, 4);
  } else {
    for (int64_t n = 0; n < dims[0]; n++)
      copy_strided(target + n * to, target_strides + 1, source + n * from, source_strides + 1, dims + 1,
                   rank - 1, itemsize);
  }
}

static kiln_error *to_host(char *host, kiln_storage *storage) {
  if (storage->nbytes && kiln_memory_is_on_gpu(storage->memory)) return kiln_gpus.download(host, storage);
  return kiln_copy_bytes(storage->memory->device, host, storage->data, storage->nbytes);
}

static kiln_error *from_host(kiln_storage *storage, const char *host, kiln_event **ready) {
  if (kiln_memory_is_on_gpu(storage->memory)) return kiln_gpus.upload(storage, host, ready);
  return kiln_copy_bytes(storage->memory->device, storage->data, host, storage->nbytes);
}

/* Between an array and host memory with any strides. Rearranging for a GPU happens on the host.
   With `ready`, the copy is into the array, and that may be set to an event for its end.
   The shape of a dynamic array may leave the end of its storage unused. */
static kiln_error *transfer(const kiln_shape *shape, kiln_storage *storage, char *host,
                            const int64_t *host_strides, kiln_event **ready) {
  size_t nbytes = storage->nbytes, itemsize = (size_t)shape->itemsize;
  bool is_whole = kiln_shape_nbytes(shape) == nbytes;
  if (!is_whole && !kiln_shape_nbytes(shape)) return NULL;
  if (nbytes == 0 || (is_whole && kiln_shape_has_strides(shape, host_strides)))
    return ready ? from_host(storage, host, ready) : to_host(host, storage);
  bool is_staged = kiln_memory_is_on_gpu(storage->memory);
  char *dense = is_staged ? malloc(nbytes) : storage->data;
  if (!dense) return kiln_error_new(KILN_RESOURCE_EXHAUSTED, "Out of memory: cannot stage %zu bytes.", nbytes);
  int64_t strides[shape->rank + 1];
  kiln_shape_strides(shape, strides);
  kiln_error *error = is_staged && !ready ? to_host(dense, storage) : NULL;
  if (ready) copy_strided(dense, strides, host, host_strides, shape->dims, shape->rank, itemsize);
  else copy_strided(host, host_strides, dense, strides, shape->dims, shape->rank, itemsize);
  if (is_staged && ready) error = from_host(storage, dense, ready);
  if (is_staged) free(dense);
  return error;
}

/* It always copies: jaxlib offers to lend memory even when the user has said that it may change. */
kiln_error *kiln_buffer_from_host(const kiln_shape *shape, kiln_memory *memory, const void *data,
                                  const int64_t *byte_strides, kiln_buffer **out) {
  kiln_storage *storage;
  kiln_event *ready = kiln_event_done();
  RETURN_IF_ERROR(kiln_storage_new(memory, kiln_shape_nbytes(shape), &storage));
  kiln_error *error = transfer(shape, storage, (char *)data, byte_strides, &ready);
  if (error) kiln_storage_release(storage);
  else *out = kiln_buffer_new(shape, memory, storage, ready);
  return error;
}

kiln_error *kiln_storage_fill(kiln_storage *storage, const kiln_shape *shape, const void *data, const int64_t *byte_strides) {
  kiln_event *ready = kiln_event_done();
  kiln_error *error = transfer(shape, storage, (char *)data, byte_strides, &ready) ?: kiln_event_wait(ready);
  kiln_event_release(ready);
  return error;
}

/* A copy out of an array that may not be ready yet. */
typedef struct pending_copy {
  kiln_completion completion;
  kiln_buffer *buffer;
  kiln_storage *source, *target;
  char *host;
  kiln_shape shape; /* With its sizes, if it is dynamic. */
  int64_t host_strides[];
} pending_copy;

static void discard(pending_copy *copy) {
  ADD(copy->source->readers, -1);
  kiln_storage_release(copy->source);
  kiln_storage_release(copy->target);
  kiln_buffer_release(copy->buffer);
  free(copy);
}

/* On whichever thread makes the source ready. */
static void copy_now(kiln_error *error, void *argument) {
  pending_copy *copy = argument;
  kiln_event *done = copy->completion.done;
  if (!error && copy->target)
    error = kiln_copy_bytes(copy->target->memory->device, copy->target->data, copy->source->data,
                            copy->source->nbytes);
  else if (!error)
    error = transfer(&copy->shape, copy->source, copy->host, copy->host_strides, NULL);
  discard(copy);
  kiln_event_set(done, error);
  kiln_event_release(done);
}

static kiln_queue *downloads(pending_copy *copy) {
  return kiln_gpus.stream_queue(kiln_gpus.stream_of(copy->source->memory->device, KILN_DOWNLOADS));
}

static void download(kiln_job *job) {
  pending_copy *copy = (pending_copy *)job;
  kiln_queue *queue = downloads(copy);
  copy_now(copy->completion.error, copy);
  kiln_queue_job_finished(queue);
}

/* It would hold up the caller, who may have the GIL, or the thread that reports a GPU's programs. */
static void download_elsewhere(kiln_error *error, void *argument) {
  pending_copy *copy = argument;
  copy->completion.error = error;
  copy->completion.job.run = download;
  kiln_queue_submit(downloads(copy), &copy->completion.job);
}

static kiln_error *finish_queued_copy(kiln_completion *completion, kiln_error *error) {
  pending_copy *copy = (pending_copy *)completion;
  if (!error) error = kiln_event_wait(copy->buffer->ready);
  discard(copy);
  return error;
}

static void queue_on_gpu(kiln_error *error, void *argument) {
  pending_copy *copy = argument;
  kiln_stream *stream = kiln_gpus.stream_of(copy->target->memory->device, KILN_COPIES);
  if (!error) error = kiln_event_put_before(copy->buffer->ready, stream);
  if (!error) error = kiln_gpus.stream_copy(stream, copy->target->data, copy->source->data, copy->source->nbytes);
  copy->completion.finish = finish_queued_copy;
  kiln_gpus.stream_then(stream, &copy->completion, error);
}

/* It takes over `copy`, and the reference to its target. */
static kiln_error *start_copy(kiln_buffer *buffer, pending_copy *copy, kiln_event **done) {
  bool is_gpu = buffer->memory->device->gpu;
  kiln_error *error = (is_gpu ? kiln_check_not_forked() : NULL) ?: kiln_buffer_begin_reading(buffer, &copy->source);
  if (error) {
    kiln_storage_release(copy->target);
    free(copy);
    return error;
  }
  ADD(buffer->references, 1);
  copy->buffer = buffer;
  copy->completion.done = kiln_event_retain(*done = kiln_event_new());
  if (!is_gpu || !copy->target) kiln_event_on_ready(buffer->ready, is_gpu ? download_elsewhere : copy_now, copy);
  else if (kiln_event_is_announced(buffer->ready)) queue_on_gpu(NULL, copy);
  else kiln_event_on_ready(buffer->ready, queue_on_gpu, copy);
  return NULL;
}

kiln_error *kiln_buffer_to_host(kiln_buffer *buffer, void *data, const int64_t *byte_strides,
                                kiln_event **done) {
  size_t size = buffer->shape.rank * sizeof(int64_t);
  kiln_shape shape = buffer->shape;
  RETURN_IF_ERROR(kiln_buffer_unpadded_dims(buffer, &shape.dims));
  pending_copy *copy = kiln_record(sizeof *copy + size);
  kiln_event_watch(buffer->ready);
  copy->host = data;
  copy->shape = shape;
  memcpy(copy->host_strides, byte_strides, size);
  return start_copy(buffer, copy, done);
}

static kiln_error *copy_elements(kiln_buffer *buffer, kiln_memory *memory, kiln_buffer **out) {
  kiln_storage *storage;
  RETURN_IF_ERROR(kiln_storage_new(memory, kiln_shape_nbytes(&buffer->shape), &storage));
  pending_copy *copy = kiln_record(sizeof *copy);
  copy->target = kiln_storage_retain(storage);
  kiln_event *done = NULL;
  kiln_error *error = start_copy(buffer, copy, &done);
  if (error) kiln_storage_release(storage);
  else *out = kiln_buffer_new(&buffer->shape, memory, storage, done);
  return error;
}

kiln_error *kiln_buffer_copy(kiln_buffer *buffer, kiln_memory *memory, kiln_buffer **out) {
  const kiln_sizes *sizes = buffer->sizes;
  kiln_buffer *vector = NULL;
  if (sizes) RETURN_IF_ERROR(copy_elements(sizes->vector, memory->device->memories[KILN_DEVICE_MEMORY], &vector));
  kiln_error *error = copy_elements(buffer, memory, out);
  if (sizes && error) kiln_buffer_release(vector);
  else if (sizes) kiln_buffer_set_sizes(*out, vector, sizes->dynamic, sizes->count);
  return error;
}
