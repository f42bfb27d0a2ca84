/* Calls handlers written for XLA's foreign function interface, and serves their requests. */
#include "../cpu/blas_threads.h"
#include "../cpu/handler_tasks.h"
#include "core.h"

#include <stdlib.h>

enum { BUFFER = 1 };

/* A struct's size, as XLA counts it, ends with its last required field. */
#define SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

#define SERVICE(returns, name, ...)                                                \
  typedef struct { size_t struct_size; void *extension_start; __VA_ARGS__ } name##_args; \
  static returns name(name##_args *a)

SERVICE(kiln_error *, error_create, const char *message; int32_t code;) {
  return kiln_error_new(a->code, "%s", a->message);
}

SERVICE(void, error_get_details, kiln_error *error; const char *message; int32_t code;) {
  a->message = kiln_error_message(a->error);
  if (a->struct_size >= SIZE_THROUGH(error_get_details_args, code)) a->code = kiln_error_code(a->error);
}

SERVICE(void, error_destroy, kiln_error *error;) { kiln_error_release(a->error); }

typedef struct registered_type {
  struct registered_type *next;
  const int64_t *id;
  const struct { size_t struct_size; void *extension_start; void (*destroy)(void *); } *info;
} registered_type;

static registered_type *types;

void kiln_ffi_register_type(const int64_t *id, const void *info) {
  registered_type *type = kiln_record(sizeof *type);
  *type = (registered_type){LOAD(types), id, info};
  while (!__atomic_compare_exchange_n(&types, &type->next, type, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {}
}

void kiln_ffi_destroy_state(ffi_state *state) {
  if (state->destroy) state->destroy(state->object);
}

static ffi_state *state_of(ffi_context *context, int32_t stage) {
  return stage == FFI_INSTANTIATE ? &context->call->state : &context->states[stage & 3];
}

SERVICE(kiln_error *, state_set, ffi_context *context; int32_t stage; const int64_t *type; void *object;) {
  ffi_state *state = state_of(a->context, a->stage);
  if (state->object) return kiln_error_new(KILN_FAILED_PRECONDITION, "The FFI handler has set its state already.");
  const registered_type *type = LOAD(types);
  while (type && *type->id != *a->type) type = type->next;
  *state = (ffi_state){a->object, *a->type, type && type->info ? type->info->destroy : NULL};
  return NULL;
}

SERVICE(kiln_error *, state_get, ffi_context *context; int32_t stage; const int64_t *type; void *object;) {
  const ffi_state *state = state_of(a->context, a->stage);
  if (!(a->object = state->object)) return kiln_error_new(KILN_NOT_FOUND, "The FFI handler has set no state.");
  return state->type == *a->type ? NULL : kiln_error_new(KILN_INVALID_ARGUMENT, "The FFI state has another type.");
}

/* NULL unless the handler is a GPU's, and is running. */
static kiln_device *gpu_of(const ffi_context *context) {
  return context && context->run && context->call->is_on_gpu ? ((kiln_run *)context->run)->device : NULL;
}

SERVICE(kiln_error *, stream_get, ffi_context *context; void *stream;) {
  if (gpu_of(a->context)) return kiln_gpus.lend_stream(gpu_of(a->context), &a->stream);
  return kiln_error_new(KILN_FAILED_PRECONDITION, "Only a running FFI handler for CUDA has a stream.");
}

typedef struct ffi_scratch {
  struct ffi_scratch *next;
  kiln_storage *storage;
} ffi_scratch;

static kiln_error *allocate_on_gpu(ffi_context *context, size_t size, size_t alignment, void **data) {
  kiln_storage *storage;
  if (__builtin_add_overflow(size, alignment, &size)) size = SIZE_MAX;
  RETURN_IF_ERROR(kiln_gpus.take_scratch(gpu_of(context), size, &storage));
  ffi_scratch *scratch = kiln_record(sizeof *scratch);
  *scratch = (ffi_scratch){context->scratch, storage};
  context->scratch = scratch;
  *data = storage->data + (alignment ? -(uintptr_t)storage->data % alignment : 0);
  return NULL;
}

static void return_scratch(ffi_context *context) {
  for (ffi_scratch *scratch; (scratch = context->scratch); free(scratch)) {
    context->scratch = scratch->next;
    kiln_gpus.return_scratch(scratch->storage);
  }
}

SERVICE(kiln_error *, allocate, ffi_context *context; size_t size, alignment; void *data;) {
  if (gpu_of(a->context)) return allocate_on_gpu(a->context, a->size, a->alignment, &a->data);
  if (posix_memalign(&a->data, a->alignment < 64 ? 64 : a->alignment, a->size) == 0) return NULL;
  return kiln_error_new(KILN_RESOURCE_EXHAUSTED, "Out of memory: an FFI handler asked for %zu bytes.", a->size);
}

SERVICE(kiln_error *, deallocate, ffi_context *context; size_t size; void *data;) {
  if (!gpu_of(a->context)) free(a->data); /* A GPU's goes back when the call ends. */
  return NULL;
}

SERVICE(kiln_error *, schedule, ffi_context *context; void (*task)(void *); void *data;) {
  kiln_schedule(a->task, a->data);
  return NULL;
}

SERVICE(kiln_error *, thread_count, ffi_context *context; int64_t *count;) {
  bool is_lapack = a->context && a->context->call->blas; /* jaxlib would split its batch again. */
  *a->count = is_lapack ? 1 : kiln_pool_threads();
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

SERVICE(kiln_error *, find_extension, ffi_context *context; int64_t type; const void *extension;) {
  a->extension = NULL;
  return NULL;
}

SERVICE(kiln_error *, custom_options, ffi_context *context; const ffi_attributes *options;) {
  static const ffi_attributes none = {.struct_size = sizeof none};
  a->options = &none;
  return NULL;
}

SERVICE(kiln_error *, logical_device, ffi_context *context; int32_t replica, partition, replicas, partitions;) {
  const kiln_run *run = a->context->run;
  if (!run) return kiln_error_new(KILN_FAILED_PRECONDITION, "An FFI handler has no device until it runs.");
  a->partitions = (int32_t)run->program->partition_count;
  a->replicas = (int32_t)run->program->device_count / a->partitions;
  a->replica = run->member->number / a->partitions;
  a->partition = run->member->number % a->partitions;
  return NULL;
}

static kiln_error *unavailable(void *args) {
  (void)args;
  return kiln_error_new(KILN_UNIMPLEMENTED, "kiln gives FFI handlers no user data or registry.");
}

typedef struct ffi_api {
  size_t struct_size;
  void *extension_start;
  struct { size_t struct_size; void *extension_start; int major, minor; } version;
  void *internal;
  void *services[21];
} ffi_api;

static const ffi_api api = {
    .struct_size = sizeof api,
    .version = {24, NULL, 0, 6},
    .services = {error_create, error_get_details, error_destroy, unavailable, stream_get, unavailable,
                 unavailable, state_set, state_get, allocate, deallocate, schedule, thread_count,
                 future_create, future_set_available, future_set_error, run_id, device_ordinal,
                 find_extension, custom_options, logical_device},
};

static kiln_error *invoke(ffi_context *context, int32_t stage, void **data) {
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
  kiln_error *error = ((kiln_error * (*)(ffi_call_frame *)) call->handlers[stage])(&frame);
  if (!error && frame.future) error = kiln_event_wait(frame.future);
  kiln_event_release(frame.future);
  free(buffers);
  return error;
}

kiln_error *kiln_ffi_instantiate(kiln_custom_call *call) {
  return call->handlers[FFI_INSTANTIATE] ? invoke(&(ffi_context){.call = call}, FFI_INSTANTIATE, NULL) : NULL;
}

static kiln_error *invoke_stages(ffi_context *context, void **args) {
  kiln_error *error = NULL;
  for (int32_t stage = FFI_PREPARE; stage <= FFI_EXECUTE && !error; stage++)
    if (context->call->handlers[stage]) error = invoke(context, stage, args);
  for (int32_t stage = FFI_EXECUTE; stage >= FFI_PREPARE; stage--) kiln_ffi_destroy_state(&context->states[stage]);
  return_scratch(context);
  return error;
}

kiln_error *kiln_ffi_rng_state(ffi_call_frame *frame) {
  static uint64_t draws;
  uint64_t *state = frame->results.buffers[0]->data; /* A key, and a counter. */
  state[0] = ADD(draws, 1) + ((uint64_t)((kiln_run *)frame->context->run)->device->process << 48);
  state[1] = 0;
  return NULL;
}

static kiln_error *use_channel(ffi_call_frame *frame, const ffi_buffers *arrays, const size_t *nbytes, bool is_send) {
  const kiln_run *run = frame->context->run;
  int64_t id = (intptr_t)frame->context->call->state.object;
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

/* kiln gives each element a byte. Handlers take 2- and 4-bit ones packed, from the lowest bits up. */
static void pack(uint8_t *bytes, size_t count, size_t bits) {
  for (size_t n = 0; n < count; n++) {
    unsigned code = bytes[n] & ((1u << bits) - 1), shift = n * bits % 8;
    bytes[n * bits / 8] = (uint8_t)(shift ? bytes[n * bits / 8] | code << shift : code);
  }
}

static void unpack(uint8_t *bytes, size_t count, size_t bits) {
  for (size_t n = count; n--;) bytes[n] = bytes[n * bits / 8] >> n * bits % 8 & ((1u << bits) - 1);
}

/* A host's handlers get copies of packed arrays, and on a GPU of all. Buffers that alias still do. */
static kiln_error *invoke_on_copies(ffi_context *context, kiln_device *device, void **args) {
  kiln_custom_call *call = context->call;
  int64_t count = call->operand_count + call->result_count;
  void **copies = kiln_record(2 * (size_t)count * sizeof(void *)), **owned = copies + count;
  kiln_error *error = device->gpu ? kiln_run_catch_up(context->run) : NULL;
  for (int64_t n = 0; n < count && !error; n++) {
    size_t bits = call->packed_bits ? (size_t)call->packed_bits[n] : 0;
    if (!device->gpu && !bits) copies[n] = args[n];
    for (int64_t earlier = 0; earlier < n; earlier++)
      if (args[earlier] == args[n] && call->nbytes[earlier] == call->nbytes[n]) copies[n] = copies[earlier];
    if (copies[n]) continue;
    allocate_args request = {.size = call->nbytes[n] + 1};
    if ((error = allocate(&request))) break;
    copies[n] = owned[n] = request.data;
    if (n >= call->operand_count) continue;
    error = kiln_copy_bytes(device, copies[n], args[n], call->nbytes[n]);
    if (bits && !error) pack(copies[n], call->nbytes[n], bits);
  }
  if (!error) error = invoke_stages(context, copies);
  for (int64_t n = call->operand_count; n < count && !error; n++) {
    if (call->packed_bits && call->packed_bits[n]) unpack(copies[n], call->nbytes[n], (size_t)call->packed_bits[n]);
    if (copies[n] != args[n]) error = kiln_copy_bytes(device, args[n], copies[n], call->nbytes[n]);
  }
  for (int64_t n = 0; n < count; n++) free(owned[n]);
  free(copies);
  return error;
}

static kiln_error *invoke_on_gpu(ffi_context *context, kiln_device *device, void **args) {
  RETURN_IF_ERROR(kiln_gpus.enter(device)); /* CUDA's libraries work on the current device. */
  context->device = device->hardware_id;
  return invoke_stages(context, args);
}

typedef struct batch {
  const ffi_context *context;
  void **args;
  kiln_error *errors[KILN_MOST_BLAS_TASKS];
} batch;

/* A kernel that calls the handler on its task's part of the batch. No buffer has over 3 dimensions. */
static void invoke_on_part(void **argument, int64_t task, void *scratch) {
  (void)scratch;
  batch *whole = (batch *)argument;
  kiln_custom_call call = *whole->context->call;
  int64_t count = call.operand_count + call.result_count, size = call.buffers->dims[0];
  int64_t first = size * task / call.tasks, end = size * (task + 1) / call.tasks, dims[count][3];
  ffi_buffer buffers[count];
  void *data[count];
  for (int64_t n = 0; n < count; n++) {
    buffers[n] = call.buffers[n];
    for (int64_t dim = 0; dim < buffers[n].rank; dim++) dims[n][dim] = dim ? buffers[n].dims[dim] : end - first;
    buffers[n].dims = dims[n];
    data[n] = (char *)whole->args[n] + call.nbytes[n] / (size_t)size * (size_t)first;
  }
  call.buffers = buffers;
  ffi_context context = *whole->context;
  context.call = &call;
  uint64_t mode = kiln_keep_subnormals();
  kiln_restore_float_mode(((kiln_run *)context.run)->callers_float_mode);
  kiln_blas_begin_task();
  whole->errors[task] = invoke_stages(&context, data);
  kiln_blas_end_task();
  kiln_restore_float_mode(mode);
}

/* Of several errors it returns the first task's, as one thread would. */
static kiln_error *invoke_in_tasks(ffi_context *context, void **args) {
  batch whole = {.context = context, .args = args};
  kiln_share_tasks((kiln_run *)context->run, invoke_on_part, (void **)&whole, 0, context->call->tasks);
  kiln_error *first = NULL;
  for (int64_t task = 0; task < context->call->tasks; task++) {
    if (first) kiln_error_release(whole.errors[task]);
    else first = whole.errors[task];
  }
  return first;
}

static kiln_error *invoke_lapack(ffi_context *context, void **args) {
  const kiln_custom_call *call = context->call;
  kiln_blas_enter(call->blas, call->tasks > 0);
  kiln_error *error = call->tasks > 1 ? invoke_in_tasks(context, args) : invoke_stages(context, args);
  kiln_blas_leave(call->blas);
  return error;
}

int32_t kiln_custom_call_run(kiln_context *context, int64_t number, void **args) {
  kiln_run *run = (kiln_run *)context;
  ffi_context ffi = {
      .call = &run->program->custom_calls[number], .device = run->device->ordinal, .run_id = run->id, .run = run};
  kiln_restore_float_mode(run->callers_float_mode);
  bool needs_copies = run->device->gpu || ffi.call->packed_bits;
  kiln_error *error = ffi.call->is_on_gpu ? invoke_on_gpu(&ffi, run->device, args)
                      : needs_copies      ? invoke_on_copies(&ffi, run->device, args)
                      : ffi.call->blas    ? invoke_lapack(&ffi, args)
                                          : invoke_stages(&ffi, args);
  kiln_flush_subnormals();
  return kiln_run_fail(run, error);
}
