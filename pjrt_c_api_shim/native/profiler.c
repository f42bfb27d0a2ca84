/* The profiler extension. Python is called only if a kiln program ran. */
#include "pjrt.h"

#include <stdlib.h>

typedef struct profiler {
  bool is_running;
  kiln_trace trace;
  pjrt_owned_text space;
} profiler;

/* Unlike PJRT's own, these arguments have no `extension_start`. */
#define CALL(name, ...)                                          \
  typedef struct { size_t struct_size; __VA_ARGS__ } name##_args; \
  static kiln_error *name(name##_args *a)

CALL(create, pjrt_text options; profiler *profiler;) {
  a->profiler = kiln_record(sizeof(profiler));
  return NULL;
}

CALL(start, profiler *profiler;) {
  kiln_trace_free(kiln_trace_take()); /* From programs that outlasted the last profile. */
  if (!a->profiler->is_running) kiln_trace_start();
  a->profiler->is_running = true;
  return NULL;
}

/* Each platform has a profiler, and the first to stop gets the spans of both. */
CALL(stop, profiler *profiler;) {
  if (!a->profiler->is_running) return NULL;
  kiln_trace_stop();
  kiln_trace_free(a->profiler->trace);
  *a->profiler = (profiler){false, kiln_trace_take(), a->profiler->space};
  return NULL;
}

CALL(collect, profiler *profiler; pjrt_text space;) {
  profiler *p = a->profiler;
  if (p->trace.count && !p->space.owner) {
    pjrt_profile_args args = {.trace = p->trace};
    RETURN_IF_ERROR(pjrt_write_profile(&args));
    p->space = args.space;
  }
  a->space = p->space.text;
  return NULL;
}

CALL(destroy, profiler *profiler;) {
  if (a->profiler->is_running) kiln_trace_stop();
  kiln_trace_free(a->profiler->trace);
  free(a->profiler->space.owner);
  free(a->profiler);
  return NULL;
}

kiln_error *pjrt_Error_Destroy(void *), *pjrt_Error_Message(void *), *pjrt_Error_GetCode(void *);

/* jaxlib 0.10.2 crashes unless this has exactly its size, so newer functions cannot be added. */
const struct pjrt_profiler_api {
  size_t struct_size;
  void *unused, *functions[8];
} pjrt_profiler_api = {sizeof pjrt_profiler_api,
                       NULL,
                       {pjrt_Error_Destroy, pjrt_Error_Message, pjrt_Error_GetCode, create, destroy, start, stop,
                        collect}};
