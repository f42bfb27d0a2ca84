/* A stand-in for libnccl.so.2. The unique id names a folder, and each message is a file in it.
   A group does its sends, and then waits for its receives. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int cuMemcpyAsync(void *target, const void *source, size_t size, void *stream);

enum { SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6, UINT8 = 1, MOST = 64 };

typedef struct { char folder[128]; } unique_id;
typedef struct { unique_id id; int rank, ranks, sent[MOST], received[MOST]; } communicator;
typedef struct { void *data; size_t size; int peer; communicator *comm; } receipt;

static _Thread_local receipt receipts[MOST];
static _Thread_local int depth, receipt_count;

#define PATH(name, comm, format, ...) char name[256]; snprintf(name, sizeof name, "%s/" format, (comm)->id.folder, ##__VA_ARGS__)

int ncclGetUniqueId(unique_id *id) {
  snprintf(id->folder, sizeof id->folder, "%s/XXXXXX", getenv("EMULATED_NETWORK"));
  return mkdtemp(id->folder) ? 0 : SYSTEM_ERROR;
}

int ncclCommInitRank(communicator **comm, int ranks, unique_id id, int rank) {
  if (rank < 0 || rank >= ranks || ranks > MOST || access(id.folder, F_OK)) return INVALID_ARGUMENT;
  *comm = calloc(1, sizeof **comm);
  **comm = (communicator){.id = id, .rank = rank, .ranks = ranks};
  return 0;
}

int ncclCommGetAsyncError(communicator *comm, int *status) { return *status = 0; }

int ncclCommAbort(communicator *comm) {
  PATH(path, comm, "aborted");
  return fclose(fopen(path, "w"));
}

static int check(int type, int peer, communicator *comm, void *stream) {
  return !depth ? INVALID_USAGE : type != UINT8 || peer < 0 || peer >= comm->ranks || !stream ? INVALID_ARGUMENT : 0;
}

int ncclSend(const void *data, size_t size, int type, int peer, communicator *comm, void *stream) {
  if (check(type, peer, comm, stream)) return check(type, peer, comm, stream);
  PATH(draft, comm, "draft-%d", comm->rank);
  PATH(path, comm, "%d-%d-%d", comm->rank, peer, comm->sent[peer]++);
  FILE *file = fopen(draft, "w");
  return fwrite(data, 1, size, file) != size || fclose(file) || rename(draft, path) ? SYSTEM_ERROR : 0;
}

int ncclRecv(void *data, size_t size, int type, int peer, communicator *comm, void *stream) {
  receipts[receipt_count++] = (receipt){data, size, peer, comm};
  return check(type, peer, comm, stream);
}

static int receive(receipt r) {
  PATH(path, r.comm, "%d-%d-%d", r.peer, r.comm->rank, r.comm->received[r.peer]++);
  PATH(aborted, r.comm, "aborted");
  FILE *file;
  for (; !(file = fopen(path, "r")); usleep(1000))
    if (access(aborted, F_OK) == 0) return REMOTE_ERROR;
  char *bytes = malloc(r.size + 1);
  int status = fread(bytes, 1, r.size + 1, file) == r.size ? cuMemcpyAsync(r.data, bytes, r.size, NULL) : INVALID_USAGE;
  return free(bytes), fclose(file), unlink(path), status;
}

int ncclGroupStart(void) { return depth++, 0; }

int ncclGroupEnd(void) {
  int status = 0;
  for (int n = 0; n < receipt_count && !status; n++) status = receive(receipts[n]);
  return depth--, receipt_count = 0, status;
}
