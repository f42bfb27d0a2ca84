/* Topologies. One is a client: a real one, or one with imagined devices to compile for. */
#include "pjrt.h"

#include <stdio.h>
#include <stdlib.h>

#define TOPOLOGY kiln_client *topology

enum { MOST_DEVICES = 4096, TEXT_BYTES = 512 };

static kiln_error *imagine(const char *version, const char *target, int64_t devices, kiln_client **out) {
  if (devices < 1 || devices > MOST_DEVICES)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "A topology has 1 to %d devices, not %lld.", MOST_DEVICES,
                          (long long)devices);
  *out = kiln_client_imagine(strncmp(target, "sm_", 3) ? "kiln" : "kiln_cuda", version, target, (int)devices);
  return NULL;
}

/* Its name is what to compile for, such as avx512 or sm_90. */
ENTRY(TopologyDescription_Create, pjrt_text name; pjrt_list options; TOPOLOGY;) {
  REQUIRE(a->options.items || !a->options.count, "list of options");
  char target[32], version[256] = "kiln";
  snprintf(target, sizeof target, "%.*s", (int)a->name.size, a->name.size ? a->name.data : "");
  pjrt_text_option(a->options, "version", version, sizeof version);
  return imagine(version, target, pjrt_number_option(a->options, "num_devices", 1), &a->topology);
}

ENTRY(TopologyDescription_Destroy, TOPOLOGY;) { return NULL; }

GETTER(Client_TopologyDescription, TOPOLOGY, kiln_client *, a->topology)
GETTER(TopologyDescription_PlatformName, TOPOLOGY, pjrt_text, text_of(a->topology->name))
GETTER(TopologyDescription_PlatformVersion, TOPOLOGY, pjrt_text, text_of(a->topology->version))
GETTER(TopologyDescription_Attributes, TOPOLOGY, pjrt_list, ((pjrt_list){NULL, 0}))
GETTER(TopologyDescription_GetDeviceDescriptions, TOPOLOGY, pjrt_list,
       ((pjrt_list){a->topology->devices, a->topology->device_count}))

static const int32_t memory_kind_ids[] = {1, 2, 3};

GETTER(TopologyDescription_GetMemorySpaceKindIds, TOPOLOGY, pjrt_list,
       ((pjrt_list){memory_kind_ids, KILN_MEMORY_KINDS}))

/* jaxlib reads the stored form as a PjRtTopologyDescriptionProto, so this text is its field 2. */
#define FIELD_HEADER "\x12\x80\x04"
#define STORED_FORM "kiln topology 1\n%zu devices for %s\n%s"

static pjrt_text stored_form(const kiln_client *topology, char *bytes) {
  const kiln_device *first = topology->devices[0];
  char target[32];
  if (first->compute_capability) snprintf(target, sizeof target, "sm_%d", first->compute_capability);
  else snprintf(target, sizeof target, "%s", *topology->target ? topology->target : "native");
  char *text = (char *)memcpy(bytes, FIELD_HEADER, 3) + 3;
  memset(text, 0, TEXT_BYTES);
  snprintf(text, TEXT_BYTES, STORED_FORM, topology->device_count, target, topology->version);
  return (pjrt_text){bytes, 3 + TEXT_BYTES};
}

GETTER(TopologyDescription_Serialize, TOPOLOGY, pjrt_owned_text,
       pjrt_copy_of(stored_form(a->topology, (char[3 + TEXT_BYTES]){0})))

ENTRY(TopologyDescription_Deserialize, pjrt_text stored; TOPOLOGY;) {
  char text[TEXT_BYTES + 1] = "", target[32], version[256] = "";
  size_t devices;
  if (a->stored.size == 3 + TEXT_BYTES) memcpy(text, a->stored.data + 3, TEXT_BYTES);
  if (sscanf(text, "kiln topology 1\n%zu devices for %31s\n%255[^\n]", &devices, target, version) < 2)
    return kiln_error_new(KILN_INVALID_ARGUMENT, "These bytes are not a kiln topology.");
  return imagine(version, target, (int64_t)devices, &a->topology);
}

ENTRY(TopologyDescription_Fingerprint, TOPOLOGY; uint64_t fingerprint;) {
  pjrt_text stored = stored_form(a->topology, (char[3 + TEXT_BYTES]){0});
  a->fingerprint = 14695981039346656037u; /* FNV-1a. */
  for (size_t n = 0; n < stored.size; n++) a->fingerprint = (a->fingerprint ^ (uint8_t)stored.data[n]) * 1099511628211u;
  return NULL;
}

/* A memory is its own description too. */
ENTRY(DeviceDescription_MemoryDescriptions, kiln_device *device; pjrt_list memories; size_t default_memory;) {
  a->memories = (pjrt_list){a->device->memories, KILN_MEMORY_KINDS};
  a->default_memory = KILN_DEVICE_MEMORY;
  return NULL;
}

ENTRY(MemoryDescription_Kind, kiln_memory *memory; pjrt_text kind; int32_t id;) {
  a->kind = text_of(kiln_memory_kind_names[a->memory->kind]);
  a->id = memory_kind_ids[a->memory->kind];
  return NULL;
}
