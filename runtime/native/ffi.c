/* Calls handlers written for XLA's foreign function interface, and serves their requests. */
#include "core.h"

#include <stdlib.h>

enum { INSTANTIATE = 0, EXECUTE = 3, BUFFER = 1 };

/* A struct's size, as XLA counts it, ends with its last required field. */
#define SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

#define SERVICE(returns, name, ...)                                                \
  typedef struct { size_t struct_size; void *extension_start; __VA_ARGS__ } name##_args; \
  static returns name(name##_args *a)

SERVICE(kiln_error *, error_create, const char *message; int32_t code;) {
  return kiln_error_new(a->code, "%s", a->message);
}

SERVICE(void, error_get_message, kiln_error *error; const char *message;) {
  a->message = kiln_error_message(a->error);
}

SERVICE(void, error_destroy, kiln_error *error;) { kiln_error_release(a->error); }

SERVICE(kiln_error *, state_set, ffi_context *context; int32_t stage; void *type; void *state;) {
  a->context->call->state = a->state;
  return NULL;
}

SERVICE(kiln_error *, state_get, ffi_context *context; int32_t stage; void *type; void *state;) {
  a->state = a->context->call->state;
  return a->state ? NULL : kiln_error_new(KILN_NOT_FOUND, "The FFI handler has set no state.");
}

SERVICE(kiln_error *, allocate, ffi_context *context; size_t size, alignment; void *data;) {
  if (posix_memalign(&a->data, a->alignment < 64 ? 64 : a->alignment, a->size) == 0) return NULL;
  return kiln_error_new(KILN_RESOURCE_EXHAUSTED, "Out of memory: an FFI handler asked for %zu bytes.", a->size);
}

SERVICE(kiln_error *, deallocate, ffi_context *context; size_t size; void *data;) {
  free(a->data);
  return NULL;
}

SERVICE(kiln_error *, schedule, ffi_context *context; void (*task)(void *); void *data;) {
  a->task(a->data);
  return NULL;
}

SERVICE(kiln_error *, thread_count, ffi_context *context; int64_t *count;) {
  *a->count = 1;
  return NULL;
}

SERVICE(kiln_error *, future_create, kiln_event *future;) {
  a->future = kiln_event_retain(kiln_event_new()); /* One reference for each side. */
  return NULL;
}

static kiln_error *fulfil(kiln_event *future, kiln_error *error) {
  kiln_event_set(future, error);
  kiln_event_release(future);
  return NULL;
}

SERVICE(kiln_error *, future_set_available, kiln_event *future;) { return fulfil(a->future, NULL); }

SERVICE(kiln_error *, future_set_error, kiln_event *future; kiln_error *error;) {
  return fulfil(a->future, a->error);
}

SERVICE(kiln_error *, run_id, ffi_context *context; int64_t id;) {
  a->id = a->context->run_id;
  return NULL;
}

SERVICE(kiln_error *, device_ordinal, ffi_context *context; int32_t ordinal;) {
  a->ordinal = a->context->device;
  return NULL;
}

static kiln_error *unavailable(void *args) {
  (void)args;
  return kiln_error_new(KILN_UNIMPLEMENTED, "kiln gives FFI handlers no stream, user data or registry.");
}

typedef struct ffi_api {
  size_t struct_size;
  void *extension_start;
  struct { size_t struct_size; void *extension_start; int major, minor; } version;
  void *internal;
  void *services[20];
} ffi_api;

static const ffi_api api = {
    .struct_size = sizeof api,
    .version = {24, NULL, 0, 3},
    .services = {error_create, error_get_message, error_destroy, unavailable, unavailable, unavailable,
                 unavailable, state_set, state_get, allocate, deallocate, schedule, thread_count,
                 future_create, future_set_available, future_set_error, run_id, device_ordinal,
                 unavailable, unavailable},
};

static kiln_error *invoke(ffi_context *context, void *handler, int32_t stage, void **data) {
  kiln_custom_call *call = context->call;
  int64_t count = call->operand_count + call->result_count;
  ffi_buffer *buffers = kiln_record((size_t)count * (sizeof(ffi_buffer) + sizeof(void *) + sizeof(int32_t)));
  ffi_buffer **pointers = (ffi_buffer **)(buffers + count);
  int32_t *types = (int32_t *)(pointers + count);
  for (int64_t n = 0; n < count; n++) {
    buffers[n] = call->buffers[n];
    buffers[n].data = data ? data[n] : NULL;
    pointers[n] = &buffers[n];
    types[n] = BUFFER;
  }
  ffi_call_frame frame = {
      .struct_size = SIZE_THROUGH(ffi_call_frame, attributes),
      .api = &api,
      .context = context,
      .stage = stage,
      .operands = {sizeof(ffi_buffers), NULL, call->operand_count, types, pointers},
      .results = {sizeof(ffi_buffers), NULL, call->result_count, types, pointers + call->operand_count},
      .attributes = *call->attributes,
  };
  kiln_error *error = ((kiln_error * (*)(ffi_call_frame *)) handler)(&frame);
  if (!error && frame.future) error = kiln_event_wait(frame.future);
  kiln_event_release(frame.future);
  free(buffers);
  return error;
}

kiln_error *kiln_ffi_instantiate(kiln_custom_call *call, void *handler) {
  return invoke(&(ffi_context){.call = call}, handler, INSTANTIATE, NULL);
}

static kiln_error *use_channel(ffi_call_frame *frame, const ffi_buffers *arrays, const size_t *nbytes, bool is_send) {
  const kiln_run *run = frame->context->run;
  int64_t id = (intptr_t)frame->context->call->state;
  for (const kiln_channel *c = run->channels; c < run->channels + run->channel_count; c++) {
    if (c->id != id || c->is_send != is_send) continue;
    for (int64_t n = 0; n + 1 < arrays->size; n++) /* The last is the token. */
      RETURN_IF_ERROR(c->transfer(c, arrays->buffers[n]->data, nbytes[n]));
    return NULL;
  }
  return kiln_error_new(KILN_INVALID_ARGUMENT,
                        "The program has a %s on channel %lld, but the call has no callback for it.",
                        is_send ? "send" : "recv", (long long)id);
}

kiln_error *kiln_ffi_send(ffi_call_frame *frame) {
  return use_channel(frame, &frame->operands, frame->context->call->nbytes, true);
}

kiln_error *kiln_ffi_receive(ffi_call_frame *frame) {
  return use_channel(frame, &frame->results, frame->context->call->nbytes + frame->operands.size, false);
}

bool kiln_ffi_is_cancelled(const ffi_call_frame *frame) {
  const kiln_run *run = frame->context->run;
  return LOAD(*run->context.cancelled);
}

/* Handlers run on the host, so a GPU's buffers travel there and back. Those that alias still do. */
static kiln_error *invoke_from_gpu(ffi_context *context, kiln_device *device, void **args) {
  kiln_custom_call *call = context->call;
  int64_t count = call->operand_count + call->result_count;
  void **copies = kiln_record(2 * (size_t)count * sizeof(void *)), **owned = copies + count;
  kiln_error *error = kiln_cuda_synchronize(device);
  for (int64_t n = 0; n < count && !error; n++) {
    for (int64_t earlier = 0; earlier < n; earlier++)
      if (args[earlier] == args[n] && call->nbytes[earlier] == call->nbytes[n]) copies[n] = copies[earlier];
    if (copies[n]) continue;
    allocate_args request = {.size = call->nbytes[n] + 1};
    if ((error = allocate(&request))) break;
    copies[n] = owned[n] = request.data;
    if (n < call->operand_count) error = kiln_copy_bytes(device, copies[n], args[n], call->nbytes[n]);
  }
  if (!error) error = invoke(context, call->handler, EXECUTE, copies);
  for (int64_t n = call->operand_count; n < count && !error; n++)
    error = kiln_copy_bytes(device, args[n], copies[n], call->nbytes[n]);
  for (int64_t n = 0; n < count; n++) free(owned[n]);
  free(copies);
  return error;
}

int32_t kiln_custom_call_run(kiln_context *context, int64_t number, void **args) {
  kiln_run *run = (kiln_run *)context;
  ffi_context ffi = {&run->program->custom_calls[number], run->device->ordinal, run->id, run};
  kiln_restore_float_mode(run->callers_float_mode);
  kiln_error *error = run->device->gpu ? invoke_from_gpu(&ffi, run->device, args)
                                       : invoke(&ffi, ffi.call->handler, EXECUTE, args);
  kiln_flush_subnormals();
  return kiln_run_fail(run, error);
}
