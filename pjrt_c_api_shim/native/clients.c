/* The plugin, clients, devices and memories. Making a client needs no Python, so it costs programs
   that never use kiln next to nothing. */
#include "pjrt.h"

#include "../../runtime/native/cuda/interface.h"

#include <stdio.h>
#include <stdlib.h>

ENTRY(Plugin_Initialize, ) { return NULL; }

/* The newest StableHLO that kiln reads. jaxlib sends that, or its own if older. */
static const int64_t stablehlo_version[] = {1, 25, 3};
#define NAMED(text) .struct_size = sizeof(pjrt_named_value), .name = {text, sizeof text - 1}
static const pjrt_named_value attributes[] = {
    {NAMED("stablehlo_current_version"), .type = PJRT_INT64_LIST, .int64_array_value = stablehlo_version,
     .value_size = 3},
    {NAMED("supports_cross_host_transfers"), .type = PJRT_BOOL, .bool_value = true, .value_size = 1},
};

ENTRY(Plugin_Attributes, pjrt_list attributes;) {
  a->attributes = (pjrt_list){attributes, sizeof attributes / sizeof *attributes};
  return NULL;
}

static const pjrt_named_value *find_option(pjrt_list options, const char *name, int32_t type) {
  const pjrt_named_value *all = options.items;
  for (size_t n = 0; n < options.count; n++)
    if (all[n].type == type && all[n].name.size == strlen(name) && !memcmp(all[n].name.data, name, strlen(name)))
      return &all[n];
  return NULL;
}

int64_t pjrt_number_option(pjrt_list options, const char *name, int64_t otherwise) {
  const pjrt_named_value *option = find_option(options, name, PJRT_INT64);
  return option ? option->int64_value : otherwise;
}

void pjrt_text_option(pjrt_list options, const char *name, char *text, size_t size) {
  const pjrt_named_value *option = find_option(options, name, PJRT_STRING);
  if (option) snprintf(text, size, "%.*s", (int)option->value_size, option->string_value);
}

static kiln_error *configure_gpus(pjrt_list options) {
  const pjrt_named_value *visible = find_option(options, "visible_devices", PJRT_INT64_LIST);
  const pjrt_named_value *fraction = find_option(options, "memory_fraction", PJRT_FLOAT);
  kiln_cuda_limit_memory((size_t)pjrt_number_option(options, "memory_limit", 0), fraction ? fraction->float_value : 0);
  REQUIRE(!visible || !visible->value_size || visible->int64_array_value, "list of visible devices");
  return kiln_cuda_choose_devices(visible ? visible->int64_array_value : NULL, visible ? visible->value_size : 0);
}

/* For a client that names no number of threads. JAX gets one from support/machine.py. */
static int usable_cores(void) {
  int cores = kiln_allowed_cores(), asked;
  const char *limit = getenv("PJRT_NPROC") ?: getenv("NPROC");
  return limit && sscanf(limit, "%d", &asked) == 1 && asked < cores ? asked : cores;
}

ENTRY(Client_Create, pjrt_list options; pjrt_store store; kiln_client *client;) {
  REQUIRE(a->options.items || !a->options.count, "list of options");
  int64_t devices = pjrt_number_option(a->options, "num_devices", 1);
  if (devices < 1 || devices > KILN_MOST_LOCAL_DEVICES)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "kiln offers 1 to %d devices, not %lld.", KILN_MOST_LOCAL_DEVICES,
                          (long long)devices);
  char name[32] = "kiln", version[256] = "kiln", target[32] = "";
  pjrt_text_option(a->options, "name", name, sizeof name);
  pjrt_text_option(a->options, "version", version, sizeof version);
  pjrt_text_option(a->options, "target", target, sizeof target);
  if (*target) {
    a->client = kiln_client_imagine(name, version, target, (int)devices);
    return NULL;
  }
  kiln_pool_configure((int)pjrt_number_option(a->options, "num_threads", usable_cores()));
  bool is_gpu = !strcmp(name, "kiln_cuda") || !strcmp(name, "cuda");
  if (is_gpu) RETURN_IF_ERROR(configure_gpus(a->options));
  RETURN_IF_ERROR(kiln_client_new(name, version, is_gpu ? 0 : (int)devices, &a->client));
  a->client->is_synchronous = !pjrt_number_option(a->options, "asynchronous", 1);
  pjrt_join_args join = {a->client, (int32_t)pjrt_number_option(a->options, "node_id", 0),
                         (int32_t)pjrt_number_option(a->options, "num_nodes", 1), a->store};
  return join.process_count > 1 ? pjrt_join_processes(&join) : NULL;
}

ENTRY(Client_Destroy, kiln_client *client;) {
  if (a->client) kiln_client_close(a->client);
  return NULL;
}

#define CLIENT kiln_client *client
#define DEVICE kiln_device *device
#define MEMORY kiln_memory *memory
#define LIST(items, count) ((pjrt_list){items, count})

GETTER(Client_PlatformName, CLIENT, pjrt_text, text_of(a->client->name))
GETTER(Client_PlatformVersion, CLIENT, pjrt_text, text_of(a->client->version))
GETTER(Client_ProcessIndex, CLIENT, int32_t, a->client->process)
GETTER(Client_Devices, CLIENT, pjrt_list, LIST(a->client->devices, a->client->device_count))
GETTER(Client_AddressableDevices, CLIENT, pjrt_list,
       *a->client->target ? LIST(a->client->devices, a->client->device_count)
                          : LIST(a->client->local_devices, a->client->local_count))
GETTER(Client_AddressableMemories, CLIENT, pjrt_list, LIST(a->client->memories, a->client->memory_count))

ENTRY(Client_UpdateGlobalProcessInfo, CLIENT;) { return NULL; }

kiln_error *pjrt_look_up(kiln_client *client, int32_t id, kiln_device **device) {
  if (id < 0 || (size_t)id >= client->device_count)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "%s has no device %d.", client->name, id);
  *device = client->devices[id];
  return NULL;
}

ENTRY(Client_LookupDevice, CLIENT; int32_t id; DEVICE;) { return pjrt_look_up(a->client, a->id, &a->device); }

ENTRY(Client_LookupAddressableDevice, CLIENT; int32_t id; DEVICE;) {
  for (size_t n = 0; n < a->client->local_count; n++)
    if ((a->device = a->client->local_devices[n])->hardware_id == a->id) return NULL;
  return kiln_error_new(KILN_INVALID_ARGUMENT, "This process has no device %d.", a->id);
}

ENTRY(Client_DefaultDeviceAssignment, CLIENT; int32_t replicas, partitions; size_t size; int32_t *ids;) {
  REQUIRE(a->ids, "list to fill in");
  if (a->replicas < 1 || a->partitions < 1)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "There must be at least one replica and one partition.");
  size_t wanted = (size_t)a->replicas * (size_t)a->partitions;
  if (wanted > a->size || wanted > a->client->device_count)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "There is no room for %zu devices.", wanted);
  for (size_t n = 0; n < wanted; n++) a->ids[n] = (int32_t)n;
  return NULL;
}

/* JAX and its libraries read these from any device that is called a GPU. */
static pjrt_list attributes_of(kiln_device *device) {
  struct { pjrt_named_value values[3]; char capability[24]; } *made;
  if (!device->compute_capability) return LIST(NULL, 0);
  if (!LOAD(device->attributes)) {
    made = kiln_record(sizeof *made);
    int size = sprintf(made->capability, "%d.%d", device->compute_capability / 10, device->compute_capability % 10);
    made->values[0] = (pjrt_named_value){NAMED("compute_capability"), .type = PJRT_STRING,
                                         .string_value = made->capability, .value_size = (size_t)size};
    made->values[1] = (pjrt_named_value){NAMED("core_count"), .type = PJRT_INT64, .int64_value = device->core_count,
                                         .value_size = 1};
    made->values[2] = (pjrt_named_value){NAMED("device_vendor"), .type = PJRT_STRING,
                                         .string_value = "NVIDIA Corporation", .value_size = 18};
    STORE(device->attributes, made);
  }
  return LIST(LOAD(device->attributes), 3);
}

/* A device is its own description. */
GETTER(Device_GetDescription, DEVICE, kiln_device *, a->device)
GETTER(DeviceDescription_Id, DEVICE, int32_t, a->device->id)
GETTER(DeviceDescription_ProcessIndex, DEVICE, int32_t, a->device->process)
GETTER(DeviceDescription_Kind, DEVICE, pjrt_text, text_of(a->device->kind))
GETTER(DeviceDescription_DebugString, DEVICE, pjrt_text, text_of(a->device->name))
GETTER(DeviceDescription_ToString, DEVICE, pjrt_text, text_of(a->device->name))
GETTER(Device_IsAddressable, DEVICE, bool, a->device->process == a->device->client->process)
GETTER(Device_LocalHardwareId, DEVICE, int32_t, kiln_device_is_local(a->device) ? a->device->hardware_id : -1)
GETTER(Device_AddressableMemories, DEVICE, pjrt_list, LIST(a->device->memories, KILN_MEMORY_KINDS))
GETTER(Device_DefaultMemory, DEVICE, kiln_memory *, a->device->memories[KILN_DEVICE_MEMORY])

ENTRY(DeviceDescription_Attributes, DEVICE; size_t count; const void *attributes;) {
  pjrt_list all = attributes_of(a->device);
  a->count = all.count;
  a->attributes = all.items;
  return NULL;
}

ENTRY(Device_GetAttributes, DEVICE; pjrt_list attributes; void *owner; void (*deleter)(void *);) {
  a->attributes = attributes_of(a->device);
  a->owner = NULL;
  a->deleter = free;
  return NULL;
}

typedef struct optional {
  int64_t value;
  bool is_set;
} optional;

ENTRY(Device_MemoryStats, DEVICE; int64_t bytes_in_use; optional peak, allocations, largest, limit, reserved[4], pool;
      char others[];) {
  kiln_memory *memory = a->device->memories[KILN_DEVICE_MEMORY];
  memset((char *)a + offsetof(Device_MemoryStats_args, peak), 0, a->struct_size - offsetof(Device_MemoryStats_args, peak));
  a->bytes_in_use = LOAD(memory->bytes_in_use);
  a->peak = (optional){LOAD(memory->peak_bytes_in_use), true};
  a->allocations = (optional){LOAD(memory->allocations), true};
  if (!a->device->gpu) return NULL;
  a->limit = (optional){(int64_t)kiln_cuda_memory_limit(a->device), true};
  a->pool = (optional){(int64_t)kiln_cuda_pool_bytes(a->device), true};
  return NULL;
}

GETTER(Memory_Id, MEMORY, int32_t, a->memory->id)
GETTER(Memory_Kind, MEMORY, pjrt_text, text_of(kiln_memory_kind_names[a->memory->kind]))
GETTER(Memory_Kind_Id, MEMORY, int32_t, a->memory->kind + 1)
GETTER(Memory_DebugString, MEMORY, pjrt_text, text_of(a->memory->name))
GETTER(Memory_ToString, MEMORY, pjrt_text, text_of(a->memory->name))
GETTER(Memory_AddressableByDevices, MEMORY, pjrt_list, LIST(&a->memory->device, 1))
