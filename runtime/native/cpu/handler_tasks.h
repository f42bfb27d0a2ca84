#pragma once

/* Runs a task of an FFI handler's on another thread, or at once if there is to be only one. */
void kiln_schedule(void (*run)(void *), void *data);
