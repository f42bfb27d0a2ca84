/* Clients and devices.

   Their records are never freed: jaxlib destroys buffers after the client that they belong to. */
#include "core.h"

#include <stdio.h>
#include <string.h>

const char *const kiln_memory_kind_names[] = {"device", "pinned_host", "unpinned_host"};

static pthread_mutex_t clients_lock = PTHREAD_MUTEX_INITIALIZER;
static kiln_client *clients;

static char *copy_of(const char *text) { return strcpy(kiln_record(strlen(text) + 1), text); }

static void number_device(kiln_device *device, int id) {
  device->id = id;
  snprintf(device->name, sizeof device->name, "%s:%d", device->client->name, id);
  for (int kind = 0; kind < KILN_MEMORY_KINDS; kind++) {
    kiln_memory *memory = device->memories[kind];
    memory->id = id * KILN_MEMORY_KINDS + kind;
    snprintf(memory->name, sizeof memory->name, "%.40s %s", device->name, kiln_memory_kind_names[kind]);
  }
}

static kiln_device *new_device(kiln_client *client, int id, int process, int ordinal, const char *kind) {
  kiln_device *device = kiln_record(sizeof *device);
  *device = (kiln_device){.client = client, .process = process, .ordinal = ordinal, .hardware_id = ordinal};
  snprintf(device->kind, sizeof device->kind, "%s", kind);
  kiln_queue_init(&device->queue, "kiln-device");
  for (int n = 0; n < KILN_MEMORY_KINDS; n++) {
    kiln_memory *memory = device->memories[n] = kiln_record(sizeof *memory);
    memory->vtable = kiln_memory_vtable;
    memory->device = device;
    memory->kind = n;
  }
  number_device(device, id);
  return device;
}

kiln_client *kiln_client_imagine(const char *name, const char *version, const char *target, int device_count) {
  kiln_client *client = kiln_record(sizeof *client);
  *client = (kiln_client){.name = copy_of(name), .version = copy_of(version), .target = copy_of(target)};
  client->device_count = (size_t)device_count;
  client->devices = kiln_record(client->device_count * sizeof(void *));
  client->memories = kiln_record(client->device_count * KILN_MEMORY_KINDS * sizeof(void *));
  for (int n = 0; n < device_count; n++) {
    client->devices[n] = new_device(client, n, 0, n, strncmp(target, "sm_", 3) ? "cpu" : target);
    for (int kind = 0; kind < KILN_MEMORY_KINDS; kind++)
      client->memories[client->memory_count++] = client->devices[n]->memories[kind];
  }
  return client;
}

kiln_error *kiln_client_new(const char *name, const char *version, int device_count, kiln_client **out) {
  if (device_count > KILN_MOST_LOCAL_DEVICES)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "A process has at most %d devices, not %d.",
                          KILN_MOST_LOCAL_DEVICES, device_count);
  bool is_gpu = device_count == 0;
  if (is_gpu) RETURN_IF_ERROR(kiln_check_not_forked() ?: kiln_gpus.device_count(&device_count));
  kiln_client *client = kiln_client_imagine(name, version, "", device_count);
  client->local_devices = client->devices;
  client->local_count = client->device_count;
  for (int n = 0; is_gpu && n < device_count; n++) RETURN_IF_ERROR(kiln_gpus.open(client->devices[n]));
  kiln_notice_forks();
  pthread_mutex_lock(&clients_lock);
  client->next = clients;
  clients = *out = client;
  pthread_mutex_unlock(&clients_lock);
  return NULL;
}

void kiln_client_join(kiln_client *client, int process, int process_count, const int *device_counts) {
  client->process = process;
  client->device_count = 0;
  for (int p = 0; p < process_count; p++) client->device_count += (size_t)device_counts[p];
  client->devices = kiln_record(client->device_count * sizeof(void *));
  for (int p = 0, id = 0; p < process_count; p++)
    for (int n = 0; n < device_counts[p]; n++, id++) {
      kiln_device *device = client->devices[id] =
          p == process ? client->local_devices[n] : new_device(client, id, p, n, client->local_devices[0]->kind);
      device->process = p;
      device->compute_capability = client->local_devices[0]->compute_capability;
      device->core_count = client->local_devices[0]->core_count;
      number_device(device, id);
    }
}

const char *kiln_client_target(const kiln_client *client) { return client->target; }

int kiln_device_id(const kiln_device *device) { return device->id; }

int kiln_device_process(const kiln_device *device) { return device->process; }

bool kiln_device_is_local(const kiln_device *device) {
  return device->client->local_count && device->process == device->client->process;
}

int kiln_client_device_count(const kiln_client *client) { return (int)client->device_count; }

int kiln_client_devices_per_host(const kiln_client *client) { return client->network ? (int)client->local_count : 0; }

kiln_device *kiln_client_device(kiln_client *client, int id) { return client->devices[id]; }

kiln_memory *kiln_device_memory(kiln_device *device, int kind) { return device->memories[kind]; }

int kiln_device_compute_capability(const kiln_device *device) { return device->compute_capability; }

kiln_client *kiln_clients(void) {
  pthread_mutex_lock(&clients_lock);
  kiln_client *first = clients;
  pthread_mutex_unlock(&clients_lock);
  return first;
}

/* A child's queues are empty, and start threads of their own. */
void kiln_clients_at_fork(kiln_fork_stage stage) {
  for (kiln_client *client = stage == KILN_IN_CHILD ? clients : NULL; client; client = client->next)
    for (size_t n = 0; n < client->local_count; n++) {
      kiln_device *device = client->local_devices[n];
      kiln_queue_init(&device->queue, device->queue.name);
      device->last_caller = 0;
    }
  kiln_hold_over_fork(&clients_lock, stage);
}

void kiln_device_drain(kiln_device *device) {
  kiln_queue_wait_until_fewer(&device->queue, 1);
  kiln_device_drain_streams(device);
}

void kiln_device_drain_streams(kiln_device *device) {
  for (int kind = 0; device->gpu && !kiln_is_parents_gpu(device) && kind < KILN_STREAM_KINDS; kind++)
    kiln_queue_wait_until_fewer(kiln_gpus.stream_queue(kiln_gpus.stream_of(device, kind)), 1);
}

void kiln_client_close(kiln_client *client) {
  for (size_t n = 0; n < client->local_count; n++) kiln_queue_close(&client->local_devices[n]->queue);
}
