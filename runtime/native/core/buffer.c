/* Arrays: their shapes, and who may use their memory. */
#include "core.h"

#include <stdlib.h>
#include <string.h>

pthread_mutex_t kiln_buffer_lock = PTHREAD_MUTEX_INITIALIZER;

kiln_error *kiln_error_deleted(void) {
  return kiln_error_new(KILN_INVALID_ARGUMENT, "The buffer has been deleted or donated.");
}

size_t kiln_shape_nbytes(const kiln_shape *shape) {
  size_t nbytes = (size_t)shape->itemsize;
  bool overflows = false;
  for (size_t dim = 0; dim < shape->rank; dim++) {
    if (shape->dims[dim] == 0) return 0;
    overflows |= __builtin_mul_overflow(nbytes, (size_t)shape->dims[dim], &nbytes);
  }
  return overflows ? SIZE_MAX : nbytes;
}

void kiln_shape_strides(const kiln_shape *shape, int64_t *byte_strides) {
  int64_t stride = shape->itemsize;
  for (size_t n = 0; n < shape->rank; n++) {
    int64_t dim = shape->minor_to_major ? shape->minor_to_major[n] : (int64_t)(shape->rank - 1 - n);
    byte_strides[dim] = stride;
    stride *= shape->dims[dim];
  }
}

bool kiln_shape_has_strides(const kiln_shape *shape, const int64_t *byte_strides) {
  int64_t own[shape->rank + 1];
  kiln_shape_strides(shape, own);
  for (size_t dim = 0; dim < shape->rank; dim++)
    if (shape->dims[dim] > 1 && own[dim] != byte_strides[dim]) return false;
  return true;
}

bool kiln_shapes_match(const kiln_shape *x, const kiln_shape *y) {
  if (kiln_shape_nbytes(x) == 0) return kiln_shape_nbytes(y) == 0; /* A token arrives as pred[0]. */
  size_t size = x->rank * sizeof(int64_t);
  if (x->type != y->type || x->rank != y->rank || memcmp(x->dims, y->dims, size)) return false;
  if (memcmp(x->minor_to_major, y->minor_to_major, size) == 0) return true;
  int64_t strides[x->rank + 1];
  kiln_shape_strides(x, strides);
  return kiln_shape_has_strides(y, strides);
}

kiln_buffer *kiln_buffer_new(const kiln_shape *shape, kiln_memory *memory, kiln_storage *storage,
                             kiln_event *ready) {
  size_t rank = shape->rank;
  kiln_buffer *buffer = kiln_record(sizeof *buffer + 2 * rank * sizeof(int64_t));
  buffer->references = 1;
  buffer->storage = storage;
  buffer->memory = memory;
  buffer->ready = ready;
  kiln_storage_describe(storage, shape);
  buffer->shape = (kiln_shape){shape->type, shape->itemsize, rank, buffer->numbers, buffer->numbers + rank};
  for (size_t n = 0; n < rank; n++) {
    buffer->numbers[n] = shape->dims[n];
    buffer->numbers[rank + n] = shape->minor_to_major ? shape->minor_to_major[n] : (int64_t)(rank - 1 - n);
  }
  return buffer;
}

void kiln_buffer_release(kiln_buffer *buffer) {
  if (ADD(buffer->references, -1) > 0) return;
  kiln_storage_release(buffer->storage);
  kiln_event_release(buffer->ready);
  kiln_sizes_free(buffer->sizes);
  free(buffer);
}

static kiln_storage *take_storage(kiln_buffer *buffer) {
  pthread_mutex_lock(&kiln_buffer_lock);
  kiln_storage *storage = buffer->storage;
  STORE(buffer->storage, NULL);
  pthread_mutex_unlock(&kiln_buffer_lock);
  return storage;
}

kiln_error *kiln_buffer_begin_reading(kiln_buffer *buffer, kiln_storage **storage) {
  pthread_mutex_lock(&kiln_buffer_lock);
  if ((*storage = buffer->storage)) ADD(kiln_storage_retain(*storage)->readers, 1);
  pthread_mutex_unlock(&kiln_buffer_lock);
  return *storage ? NULL : kiln_error_deleted();
}

void kiln_buffer_delete(kiln_buffer *buffer) { kiln_storage_release(take_storage(buffer)); }

kiln_error *kiln_buffer_bitcast(kiln_buffer *buffer, const kiln_shape *shape, kiln_buffer **out) {
  RETURN_IF_ERROR(kiln_buffer_check_static(buffer, "bitcast"));
  size_t before = kiln_shape_nbytes(&buffer->shape), after = kiln_shape_nbytes(shape);
  if (before != after)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "A bitcast cannot turn %zu bytes into %zu.", before, after);
  kiln_storage *storage = take_storage(buffer);
  if (!storage) return kiln_error_deleted();
  *out = kiln_buffer_new(shape, buffer->memory, storage, kiln_event_retain(buffer->ready));
  return NULL;
}

kiln_error *kiln_buffer_add_view(kiln_buffer *buffer) {
  pthread_mutex_lock(&kiln_buffer_lock);
  kiln_storage *storage = buffer->storage;
  if (storage) {
    buffer->viewed = kiln_storage_retain(storage);
    storage->views++;
    buffer->views++;
    ADD(buffer->references, 1);
  }
  pthread_mutex_unlock(&kiln_buffer_lock);
  return storage ? NULL : kiln_error_deleted();
}

kiln_error *kiln_buffer_drop_view(kiln_buffer *buffer) {
  pthread_mutex_lock(&kiln_buffer_lock);
  kiln_storage *storage = buffer->views ? buffer->viewed : NULL;
  if (storage) {
    storage->views--;
    buffer->views--;
  }
  pthread_mutex_unlock(&kiln_buffer_lock);
  if (!storage) return kiln_error_new(KILN_INVALID_ARGUMENT, "The buffer has no external reference.");
  kiln_storage_release(storage);
  kiln_buffer_release(buffer);
  return NULL;
}

kiln_error *kiln_buffer_address(kiln_buffer *buffer, void **address) {
  pthread_mutex_lock(&kiln_buffer_lock);
  kiln_storage *storage = buffer->views ? buffer->viewed : buffer->storage;
  *address = storage ? storage->data : NULL;
  pthread_mutex_unlock(&kiln_buffer_lock);
  return storage ? NULL : kiln_error_deleted();
}

static kiln_error *let_go(kiln_completion *completion, kiln_error *error) {
  free(completion);
  return error;
}

kiln_buffer *kiln_buffer_adopt(const kiln_shape *shape, kiln_storage *storage, void *foreign) {
  kiln_device *device = storage->memory->device;
  kiln_event *ready = foreign && device->gpu ? kiln_event_new() : kiln_event_done();
  if (foreign && device->gpu) {
    kiln_stream *stream = kiln_gpus.stream_of(device, KILN_COPIES);
    kiln_completion *completion = kiln_record(sizeof *completion);
    *completion = (kiln_completion){.finish = let_go, .done = kiln_event_retain(ready)};
    kiln_gpus.stream_then(stream, completion, kiln_gpus.stream_wait_for_foreign(stream, foreign));
  }
  return kiln_buffer_new(shape, storage->memory, storage, ready);
}

kiln_error *kiln_buffer_put_before(kiln_buffer *buffer, void *foreign) {
  kiln_mark mark;
  RETURN_IF_ERROR(kiln_event_wait_for_mark(buffer->ready, &mark));
  return mark.stream ? kiln_gpus.foreign_stream_wait(foreign, mark) : NULL;
}
