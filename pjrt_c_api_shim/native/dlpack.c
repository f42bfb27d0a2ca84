/* Sharing a GPU's arrays with other libraries: PJRT's stream extension, and DLPack's tensors. */
#include "pjrt.h"

#include "../../runtime/native/cuda/interface.h"

#include <stdlib.h>

static kiln_error *check_gpu(const kiln_device *device) {
  return device && device->gpu ? NULL : kiln_error_new(KILN_UNIMPLEMENTED, "Only a local GPU has streams.");
}

/* Unlike all others, the arguments of these two have no `extension_start`. */

kiln_error *pjrt_Get_Stream_For_External_Ready_Events(void *args) {
  struct { size_t struct_size; kiln_device *device; void *stream; } *a = args;
  REQUIRE(a && HAS(a, stream), "struct of arguments");
  return check_gpu(a->device) ?: kiln_stream_lend(kiln_stream_of(a->device, KILN_COPIES), &a->stream);
}

/* DLPack's -1 asks for no waiting. Its other numbers are the driver's own. */
static kiln_error *put_before(kiln_buffer *buffer, intptr_t stream) {
  return stream == -1 ? NULL : kiln_buffer_put_before(buffer, (void *)stream);
}

kiln_error *pjrt_Wait_Until_Buffer_Ready_On_Stream(void *args) {
  struct { size_t struct_size; intptr_t stream; kiln_buffer *buffer; } *a = args;
  REQUIRE(a && HAS(a, buffer) && a->buffer, "buffer");
  return check_gpu(a->buffer->memory->device) ?: put_before(a->buffer, a->stream);
}

enum { DL_CUDA = 2, DL_CUDA_HOST = 3 };

typedef struct managed_tensor {
  void *data;
  int32_t device_type, device_id, rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *dims, *strides;
  uint64_t byte_offset;
  kiln_buffer *buffer;
  void (*deleter)(struct managed_tensor *);
  int64_t own_strides[];
} managed_tensor;

static _Thread_local bool is_asked;
static _Thread_local kiln_buffer *lent;

void pjrt_dlpack_ask(void) { is_asked = true; }

kiln_error *pjrt_lend_if_asked(kiln_buffer *buffer) {
  if (!is_asked) return NULL;
  is_asked = false;
  RETURN_IF_ERROR(kiln_buffer_check_static(buffer, "lent through DLPack"));
  RETURN_IF_ERROR(kiln_buffer_add_view(buffer));
  lent = buffer;
  return NULL;
}

static void delete_tensor(managed_tensor *tensor) {
  kiln_error_release(kiln_buffer_drop_view(tensor->buffer));
  free(tensor);
}

kiln_error *pjrt_dlpack_take(uint8_t type_code, intptr_t stream, void **out) {
  kiln_buffer *buffer = lent;
  is_asked = false, lent = NULL;
  if (!buffer) return kiln_error_deleted();
  const kiln_shape *shape = &buffer->shape;
  managed_tensor *tensor = kiln_record(sizeof *tensor + shape->rank * sizeof(int64_t));
  *tensor = (managed_tensor){.device_type = kiln_memory_is_on_gpu(buffer->memory) ? DL_CUDA : DL_CUDA_HOST,
                             .device_id = buffer->memory->device->hardware_id, .rank = (int32_t)shape->rank,
                             .type_code = type_code, .bits = (uint8_t)(8 * shape->itemsize), .lanes = 1,
                             .dims = shape->dims, .strides = tensor->own_strides, .buffer = buffer,
                             .deleter = delete_tensor};
  kiln_shape_strides(&(kiln_shape){shape->type, 1, shape->rank, shape->dims, shape->minor_to_major}, tensor->own_strides);
  kiln_error *error = stream ? put_before(buffer, stream) : kiln_event_wait(buffer->ready);
  if (!error) error = kiln_buffer_address(buffer, &tensor->data);
  if (error) delete_tensor(tensor);
  else *out = tensor;
  return error;
}

/* From Python's stable ABI. */
int PyCapsule_IsValid(void *capsule, const char *name);
void *PyCapsule_GetPointer(void *capsule, const char *name);

/* A consumer renames the capsule when it takes the tensor over. */
void pjrt_dlpack_destroy_capsule(void *capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor")) delete_tensor(PyCapsule_GetPointer(capsule, "dltensor"));
}
