/* The table through which the core reaches a GPU. */
#include "interface.h"

#define OF_DEVICE(name) .name = kiln_cuda_##name,
#define OF_STREAM(name) .name = kiln_##name,
const struct kiln_gpus kiln_gpus = {OF_DEVICES(OF_DEVICE) OF_STREAMS(OF_STREAM)};
