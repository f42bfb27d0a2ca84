/* The PJRT C API. Entry points only translate; PJRT's opaque types are the core's own. */
#pragma once
#include "../../runtime/native/core.h"

#include <string.h>

#include "shared.h"

/* Declares the arguments of PJRT_<name> and begins its body, which sees them as `a`. A pointer
   followed by its length is declared as one pjrt_text. */
#define ENTRY(name, ...)                                                               \
  typedef struct { size_t struct_size; void *extension_start; __VA_ARGS__ } name##_args; \
  static kiln_error *name##_body(name##_args *a __attribute__((unused)));              \
  kiln_error *pjrt_##name(void *args) { return name##_body(args); }                    \
  static kiln_error *name##_body(name##_args *a __attribute__((unused)))

/* An entry point that writes one answer and cannot fail. */
#define GETTER(name, subject, type, answer) \
  ENTRY(name, subject; type out;) {         \
    a->out = answer;                        \
    return NULL;                            \
  }

/* Whether the caller's version of the struct has this field. */
#define HAS(args, field) ((size_t)((char *)(&(args)->field + 1) - (char *)(args)) <= (args)->struct_size)

typedef struct pjrt_list {
  const void *items;
  size_t count;
} pjrt_list;

/* Bytes, with what the caller must call to free them. */
typedef struct pjrt_owned_text {
  pjrt_text text;
  void *owner;
  void (*deleter)(void *);
} pjrt_owned_text;

enum { PJRT_STRING, PJRT_INT64, PJRT_INT64_LIST };

static inline pjrt_text text_of(const char *string) { return (pjrt_text){string, strlen(string)}; }

pjrt_owned_text pjrt_copy_of(pjrt_text);

/* A layout is its text, such as {1,0}, and is freed with free(). */
pjrt_text *pjrt_layout_new(const int64_t *minor_to_major, size_t rank);
