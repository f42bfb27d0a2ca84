/* Exchanges between the devices that run one program.

   An exchange is a set of transfers. Starting it only says where a device's arrays are. Once both
   ends of a transfer have started, whichever gets there first does the copy, so a device that waits
   works for those that are still computing. Transfers to other processes go through the network.

   On GPUs the devices' threads only queue the copies, between marks of the two compute streams. */
#include "core.h"

#include <stdlib.h>
#include <string.h>

enum { NOBODY = -1, MOST_BYTES_COPIED_AT_START = 16 << 10 };

/* How far a transfer has got. The counts go up by one each time that its exchange runs. */
typedef struct link {
  char *source, *target;
  uint32_t offered, asked, claimed, copied;
  bool is_in_flight; /* In the network. */
  kiln_mark source_written, target_free, end;
  kiln_message message;
} link;

struct kiln_team {
  int32_t references, unfinished;
  const kiln_program *program;
  kiln_error *error;
  link *links;
  kiln_signal signals[]; /* By device number. */
};

kiln_team *kiln_team_new(const kiln_program *program) {
  size_t signal_bytes = program->device_count * sizeof(kiln_signal);
  kiln_team *team = kiln_record(sizeof *team + signal_bytes + program->transfer_count * sizeof(link));
  team->references = team->unfinished = (int32_t)program->member_count;
  team->program = program;
  team->links = (link *)((char *)team->signals + signal_bytes);
  return team;
}

static bool is_local(const kiln_team *team, int32_t number) {
  return number == NOBODY || kiln_device_is_local(team->program->devices[number]);
}

static void signal_everyone(kiln_team *team) {
  for (size_t n = 0; n < team->program->device_count; n++) kiln_signal_raise(&team->signals[n]);
}

static void fail(kiln_team *team, kiln_error *error) {
  kiln_error *none = NULL;
  if (__atomic_compare_exchange_n(&team->error, &none, error, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
    kiln_error_retain(error);
  /* Messages that nobody will receive would be mistaken for a later program's. */
  const kiln_network *network = team->program->devices[0]->client->network;
  if (network && team->program->member_count < team->program->device_count) network->abandon(error);
  signal_everyone(team);
}

void kiln_team_leave(kiln_team *team, const kiln_member *member, kiln_error *error) {
  if (error) fail(team, error);
  if (ADD(team->unfinished, -1) == 0 && LOAD(team->error)) signal_everyone(team);
  /* After a failure the others may still be copying from this member's memory, or into it. */
  kiln_signal *signal = error && member ? &team->signals[member->number] : NULL;
  for (uint32_t seen; signal && (seen = LOAD(signal->count), LOAD(team->unfinished));)
    kiln_signal_wait(signal, seen, 0);
  for (size_t n = 0; signal && member->device->gpu && n < team->program->member_count; n++)
    for (int kind = KILN_EXCHANGES; kind <= KILN_NETWORK; kind++)
      kiln_error_release(kiln_gpus.stream_synchronize(kiln_gpus.stream_of(team->program->members[n].device, kind)));
  if (ADD(team->references, -1) > 0) return;
  kiln_error_release(team->error);
  free(team);
}

static bool claim(link *l) {
  uint32_t claimed = LOAD(l->claimed);
  return LOAD(l->offered) != claimed && LOAD(l->asked) != claimed &&
         __atomic_compare_exchange_n(&l->claimed, &claimed, claimed + 1, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static kiln_error *queue_copy(kiln_device *device, link *l, size_t nbytes) {
  kiln_stream *stream = kiln_gpus.stream_of(device, KILN_EXCHANGES);
  if (l->source) RETURN_IF_ERROR(kiln_gpus.stream_wait(stream, l->source_written));
  RETURN_IF_ERROR(kiln_gpus.stream_wait(stream, l->target_free));
  return kiln_gpus.stream_copy(stream, l->target, l->source, nbytes) ?: kiln_gpus.stream_mark(stream, &l->end);
}

static kiln_error *copy(kiln_run *run, const kiln_transfer *t, link *l) {
  size_t nbytes = (size_t)t->nbytes;
  if (run->device->gpu) RETURN_IF_ERROR(queue_copy(run->device, l, nbytes));
  else if (t->sender == NOBODY) memset(l->target, 0, nbytes);
  else if (nbytes) memcpy(l->target, l->source, nbytes);
  ADD(l->copied, 1);
  return NULL;
}

static void signal_other_end(kiln_run *run, const kiln_transfer *t) {
  int32_t other = t->sender == run->member->number ? t->receiver : t->sender;
  if (other != NOBODY && other != run->member->number) kiln_signal_raise(&run->team->signals[other]);
}

static kiln_error *start_local(kiln_run *run, const kiln_transfer *t, link *l, char **args, kiln_mark now) {
  int32_t me = run->member->number;
  if (t->sender == me) l->source = args[0] + t->source_offset, l->source_written = now;
  if (t->receiver == me) l->target = args[1] + t->target_offset, l->target_free = now;
  if (t->sender == me || t->sender == NOBODY) ADD(l->offered, 1);
  if (t->receiver == me) ADD(l->asked, 1);
  bool is_quick = run->device->gpu || t->nbytes <= MOST_BYTES_COPIED_AT_START;
  if (!t->lent_binding && is_quick && claim(l)) RETURN_IF_ERROR(copy(run, t, l));
  signal_other_end(run, t);
  return NULL;
}

static kiln_error *start(kiln_run *run, int64_t number, char **args) {
  const kiln_member *member = run->member;
  int32_t first = member->first_transfers[number], end = member->first_transfers[number + 1];
  kiln_message *messages[end - first + 1];
  size_t message_count = 0;
  const kiln_network *network = run->device->client->network;
  kiln_mark now = {0};
  if (run->device->gpu) RETURN_IF_ERROR(kiln_gpus.stream_mark(kiln_gpus.stream_of(run->device, KILN_COMPUTE), &now));
  if (run->device->gpu && network)
    RETURN_IF_ERROR(kiln_gpus.stream_wait(kiln_gpus.stream_of(run->device, KILN_NETWORK), now));
  for (int32_t n = first; n < end; n++) {
    const kiln_transfer *t = &run->program->transfers[member->transfers[n]];
    link *l = &run->team->links[member->transfers[n]];
    if (t->collective) {
      RETURN_IF_ERROR(network->collect(run->device, t->collective, args[0], args[t->collective->target], &l->end));
      continue;
    }
    if (is_local(run->team, t->sender) && is_local(run->team, t->receiver)) {
      RETURN_IF_ERROR(start_local(run, t, l, args, now));
      continue;
    }
    bool is_send = t->sender == member->number;
    l->is_in_flight = !run->device->gpu;
    l->message = (kiln_message){.peer = run->program->devices[is_send ? t->receiver : t->sender],
                                .data = is_send ? args[0] + t->source_offset : args[1] + t->target_offset,
                                .nbytes = (size_t)t->nbytes,
                                .is_send = is_send};
    messages[message_count++] = &l->message;
  }
  return message_count ? network->post(run->device, messages, message_count) : NULL;
}

/* Does what can be done for one transfer now. */
static kiln_error *advance(kiln_run *run, const kiln_transfer *t, link *l, char **args, bool *is_done) {
  bool is_receiver = t->receiver == run->member->number;
  if (l->message.peer || t->collective) {
    if (l->is_in_flight) RETURN_IF_ERROR(run->device->client->network->poll(run->device, &l->message, is_done));
    l->is_in_flight = !*is_done;
  } else if (t->lent_binding) {
    *is_done = !is_receiver || LOAD(l->offered) == l->asked;
    if (is_receiver && *is_done) args[t->lent_binding] = l->source;
  } else {
    if (claim(l)) {
      RETURN_IF_ERROR(copy(run, t, l));
      signal_other_end(run, t);
    }
    *is_done = LOAD(l->copied) == (is_receiver ? l->asked : l->offered);
  }
  return NULL;
}

/* The sender waits too, since it may overwrite the source next. */
static kiln_error *make_gpu_wait(kiln_run *run, int64_t number) {
  const kiln_member *member = run->member;
  for (int32_t n = member->first_transfers[number]; n < member->first_transfers[number + 1]; n++) {
    const link *l = &run->team->links[member->transfers[n]];
    RETURN_IF_ERROR(kiln_gpus.stream_wait(kiln_gpus.stream_of(run->device, KILN_COMPUTE),
                                          l->message.peer ? l->message.mark : l->end));
  }
  return NULL;
}

static kiln_error *await(kiln_run *run, int64_t number, char **args) {
  const kiln_member *member = run->member;
  kiln_signal *signal = &run->team->signals[member->number];
  for (kiln_patience patience = {0};;) {
    uint32_t seen = LOAD(signal->count);
    bool is_complete = true, must_poll = false;
    for (int32_t n = member->first_transfers[number]; n < member->first_transfers[number + 1]; n++) {
      link *l = &run->team->links[member->transfers[n]];
      bool is_done = true;
      RETURN_IF_ERROR(advance(run, &run->program->transfers[member->transfers[n]], l, args, &is_done));
      is_complete &= is_done;
      must_poll |= !is_done && l->message.peer;
    }
    if (is_complete) return run->device->gpu ? make_gpu_wait(run, number) : NULL;
    RETURN_IF_ERROR(kiln_error_retain(LOAD(run->team->error)));
    if (LOAD(*run->context.cancelled)) return kiln_error_new(KILN_CANCELLED, "The program was interrupted.");
    kiln_signal_linger(signal, seen, must_poll, &patience);
  }
}

int32_t kiln_exchange_start(kiln_context *context, int64_t number, void **args) {
  return kiln_run_fail((kiln_run *)context, start((kiln_run *)context, number, (char **)args));
}

int32_t kiln_exchange_await(kiln_context *context, int64_t number, void **args) {
  return kiln_run_fail((kiln_run *)context, await((kiln_run *)context, number, (char **)args));
}
