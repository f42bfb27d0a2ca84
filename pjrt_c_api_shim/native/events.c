/* Errors and events. */
#include "pjrt.h"

ENTRY(Error_Destroy, kiln_error *error;) {
  kiln_error_release(a->error);
  return NULL;
}

GETTER(Error_Message, kiln_error *error, pjrt_text, text_of(kiln_error_message(a->error)))
GETTER(Error_GetCode, kiln_error *error, int32_t, kiln_error_code(a->error))

static kiln_error *make_error(int32_t code, const char *message, size_t size) {
  return kiln_error_new(code, "%.*s", (int)size, message);
}

pjrt_make_error **pjrt_error_maker(void) {
  static pjrt_make_error *maker = make_error;
  return &maker;
}

ENTRY(Error_ForEachPayload, kiln_error *error;) { return NULL; }

ENTRY(Event_Destroy, kiln_event *event;) {
  kiln_event_release(a->event);
  return NULL;
}

GETTER(Event_IsReady, kiln_event *event, bool, kiln_event_is_ready(a->event))

ENTRY(Event_Error, kiln_event *event;) { return kiln_event_wait(a->event); }

ENTRY(Event_Await, kiln_event *event;) { return kiln_event_wait(a->event); }

ENTRY(Event_OnReady, kiln_event *event; kiln_callback *callback; void *argument;) {
  REQUIRE(a->callback, "callback");
  kiln_event_on_ready(a->event, a->callback, a->argument);
  return NULL;
}

ENTRY(Event_Create, kiln_event *event;) {
  a->event = kiln_event_new();
  return NULL;
}

ENTRY(Event_Set, kiln_event *event; int32_t code; pjrt_text message;) {
  if (kiln_event_is_ready(a->event)) return kiln_error_new(KILN_FAILED_PRECONDITION, "The event is already set.");
  kiln_error *error = a->code ? make_error(a->code, a->message.data, a->message.size) : NULL;
  kiln_event *event = kiln_event_retain(a->event); /* Whoever hears of it may destroy it. */
  kiln_event_set(event, error);
  kiln_event_release(event);
  return NULL;
}
