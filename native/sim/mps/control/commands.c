// The control daemon's commands.
#include <inttypes.h>
#include <string.h>

#include "daemon.h"

static const char *next_word(void) { return strtok(NULL, " \t\r\n") ?: ""; }

// A UUID in place of the ordinal is accepted and has no effect, as on the drivers that users have reported.
static void memory_limit(struct mps_terms *terms, bool set, FILE *answer) {
  const char *device = next_word();
  char *end;
  unsigned long ordinal = strtoul(device, &end, 10);
  if (*end || ordinal >= MAX_GPUS) return;
  uint64_t *limit = &terms->gpus[ordinal].limit;
  if (set) *limit = mps_read_size(next_word());
  else if (*limit >> 30) fprintf(answer, "%" PRIu64 "G\n", *limit >> 30);
  else fprintf(answer, "%" PRIu64 "M\n", *limit >> 20);
}

static void thread_percentage(struct mps_terms *terms, bool set, FILE *answer) {
  double percent = set ? atof(next_word()) : 0;
  if (percent > 0) terms->percent = MIN(percent, 100);
  fprintf(answer, "%.1f\n", terms->percent);
}

static bool names_server(const struct daemon *daemon, FILE *answer) {
  const char *pid = next_word();
  if (daemon->server.pid && atoi(pid) == daemon->server.pid) return true;
  fprintf(answer, "Server %s not found\n", pid);
  return false;
}

// The answer is a CUresult. A real one that meets a large matmul fails the other clients, and this does so for any work.
static void terminate_client(struct daemon *daemon, FILE *answer) {
  int pid = atoi(next_word()), status = 1;
  for (int seat = 0; seat < MAX_CONNECTIONS; seat++) {
    if (daemon->connections[seat].role != CLIENT || daemon->connections[seat].peer.pid != pid) continue;
    struct mps_board *board = daemon->server.board;
    board->seats[seat].terminated = true;
    if (board->seats[seat].busy) board->fault = true;
    status = 0;
  }
  fprintf(answer, "%d\n", status);
}

void command_perform(struct daemon *daemon, char *line, FILE *answer) {
  const char *name = strtok(line, " \t\r\n") ?: "";
  bool set = !strncmp(name, "set_", 4);
  const char *subject = set || !strncmp(name, "get_", 4) ? name + 4 : "";
  if (!strcmp(subject, "default_device_pinned_mem_limit")) {
    memory_limit(&daemon->defaults, set, answer);
  } else if (!strcmp(subject, "default_active_thread_percentage")) {
    thread_percentage(&daemon->defaults, set, answer);
  } else if (!strcmp(subject, "device_pinned_mem_limit")) {
    if (names_server(daemon, answer)) memory_limit(&daemon->server.terms, set, answer);
  } else if (!strcmp(subject, "active_thread_percentage")) {
    if (names_server(daemon, answer)) thread_percentage(&daemon->server.terms, set, answer);
  } else if (!strcmp(name, "get_server_list")) {
    if (daemon->server.pid) fprintf(answer, "%d\n", daemon->server.pid);
  } else if (!strcmp(name, "get_client_list")) {
    if (!names_server(daemon, answer)) return;
    for (const struct connection *each = daemon->connections; each < daemon->connections + MAX_CONNECTIONS; each++)
      if (each->role == CLIENT) fprintf(answer, "%d\n", each->peer.pid);
  } else if (!strcmp(name, "get_server_status")) {
    if (names_server(daemon, answer)) fputs(daemon->server.board->fault ? "FAULT\n" : "ACTIVE\n", answer);
  } else if (!strcmp(name, "terminate_client")) {
    if (names_server(daemon, answer)) terminate_client(daemon, answer);
  } else if (!strcmp(name, "quit")) {
    daemon->quitting = true;
    daemon->quit_by = strcmp(next_word(), "-t") ? UINT64_MAX : clock_now() + SECOND * (uint64_t)atoi(next_word());
  } else if (*name) {
    fprintf(answer, "Invalid command\n");
  }
}
