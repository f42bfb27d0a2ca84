/* The PJRT C API. Entry points only translate; PJRT's opaque types are the core's own. */
#pragma once
#include "../../runtime/native/core/core.h"

#include <string.h>

#include "shared.h"

/* Refuses arguments that are shorter than `size`, or that lack the object they are about. */
kiln_error *pjrt_check(const char *name, const void *args, size_t size);

/* Declares the arguments of PJRT_<name> and begins its body, which sees them as `a`. A pointer
   followed by its length is declared as one pjrt_text. Older callers lack the last `newer` bytes. */
#define GROWN_ENTRY(name, newer, ...)                                                    \
  typedef struct { size_t struct_size; void *extension_start; __VA_ARGS__ } name##_args; \
  static kiln_error *name##_body(name##_args *a __attribute__((unused)));                \
  kiln_error *pjrt_##name(void *args) {                                                  \
    return pjrt_check(#name, args, sizeof(name##_args) - (newer)) ?: name##_body(args);  \
  }                                                                                      \
  static kiln_error *name##_body(name##_args *a __attribute__((unused)))

#define ENTRY(name, ...) GROWN_ENTRY(name, 0, __VA_ARGS__)

/* An entry point that writes one answer and cannot fail. */
#define GETTER(name, subject, type, answer) \
  ENTRY(name, subject; type out;) {         \
    a->out = answer;                        \
    return NULL;                            \
  }

/* For pointers other than the one that an entry point is about. */
#define REQUIRE(pointer, what) \
  if (!(pointer)) return kiln_error_new(KILN_INVALID_ARGUMENT, "The " what " is missing.")

/* Whether the caller's version of the struct has this field. */
#define HAS(args, field) ((size_t)((char *)(&(args)->field + 1) - (char *)(args)) <= (args)->struct_size)

typedef struct pjrt_list {
  const void *items;
  size_t count;
} pjrt_list;

enum { PJRT_STRING, PJRT_INT64, PJRT_INT64_LIST, PJRT_FLOAT, PJRT_BOOL };

static inline pjrt_text text_of(const char *string) { return (pjrt_text){string, strlen(string)}; }

/* Options, by name. One that is missing or of another type changes nothing. */
int64_t pjrt_number_option(pjrt_list options, const char *name, int64_t otherwise);
void pjrt_text_option(pjrt_list options, const char *name, char *text, size_t size);

typedef struct pjrt_layout pjrt_layout;
/* The shape points into `dims` and the layout, which may be NULL. */
kiln_error *pjrt_make_shape(int32_t type, pjrt_list dims, const pjrt_layout *, kiln_shape *);
/* Checks the memory, or else picks the device's own. */
kiln_error *pjrt_choose_memory(kiln_device *, kiln_memory **);
/* As kiln_execute, where the program or an argument has dynamic dimensions. */
kiln_error *pjrt_execute_dynamic(const pjrt_executable *, const kiln_invocation *, size_t argument_count,
                                 const int64_t *kept, size_t kept_count);
kiln_error *pjrt_look_up(kiln_client *, int32_t id, kiln_device **);
/* Serves pjrt_dlpack_ask. */
kiln_error *pjrt_lend_if_asked(kiln_buffer *);
/* Has Python raise the KeyboardInterrupt that a callback met on this thread, once it runs again. */
void pjrt_raise_deferred_interrupt(void);
kiln_error *pjrt_join_processes(void *pjrt_join_args);
kiln_error *pjrt_analyse(void *pjrt_executable);
kiln_error *pjrt_write_profile(void *pjrt_profile_args);

/* PJRT's records of the callbacks for a program's sends and recvs. */
typedef struct pjrt_callback {
  int64_t channel;
  void *argument, *function;
} pjrt_callback;

kiln_channel pjrt_channel(pjrt_callback, bool is_send);
