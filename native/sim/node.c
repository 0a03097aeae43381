#include "node.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

// Older than these commands, glibc 2.17 does not name them.
#ifndef F_OFD_GETLK
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#endif

#define BUSY_PERIOD (100 * MILLISECOND)
// Above the kernel's highest PID, so that a made-up host PID names no real process.
#define FOREIGN_PIDS 5000000

enum { CONFIG_CAPABILITY = 1, FIRST_ACCESS_CAPABILITY = 3, GPU_INSTANCE_IDS = 15 };

struct state *node;
static int descriptor = -1;
static char root[PATH_MAX];
static struct process *self;

static bool map_state(void) {
  struct stat status;
  if (fstat(descriptor, &status) || status.st_size != sizeof *node) return false;
  struct state *state = mmap(NULL, sizeof *node, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (state == MAP_FAILED) return false;
  if (strcmp(state->magic, STATE_MAGIC) || state->version != STATE_VERSION) {
    munmap(state, sizeof *state);
    return false;
  }
  node = state;
  return true;
}

// An installed library's file is named for its version. One mounted at its SONAME does not say, and a
// forward-compatible one is made for other versions.
static bool matches_loaded_version(const char *library) {
  if (strstr(library, "/compat/libcuda.")) return true;
  const char *suffix = strstr(strrchr(library, '/'), ".so.");
  return !suffix || !strchr(suffix + 4, '.') || !strcmp(suffix + 4, node->driver_version);
}

enum attachment node_attach(void) {
  Dl_info info;
  char library[PATH_MAX], path[PATH_MAX + sizeof STATE_PATH];
  if (!dladdr(&descriptor, &info) || !realpath(info.dli_fname, library)) return DRIVER_NOT_LOADED;
  if (!node) {
    strcpy(root, library);
    for (char *slash; descriptor < 0 && (slash = strrchr(root, '/'));) {
      *slash = 0;
      snprintf(path, sizeof path, "%s%s", root, STATE_PATH);
      descriptor = open(path, O_RDWR | O_CLOEXEC);
    }
    if (descriptor < 0) return DRIVER_NOT_LOADED;
    if (!map_state()) {
      close(descriptor);
      descriptor = -1;
      return VERSION_MISMATCH;
    }
  }
  if (!node_has_device_file("nvidiactl")) return DRIVER_NOT_LOADED;
  return matches_loaded_version(library) ? ATTACHED : VERSION_MISMATCH;
}

bool node_has_device_file(const char *name) {
  char path[PATH_MAX + 32];
  snprintf(path, sizeof path, "%s/dev/%s", root, name);
  return access(path, F_OK) == 0;
}

static bool has_capability(unsigned minor) {
  char name[40];
  snprintf(name, sizeof name, "nvidia-caps/nvidia-cap%u", minor);
  return node_has_device_file(name);
}

bool node_may_configure_mig(void) { return has_capability(CONFIG_CAPABILITY); }

static bool may_use_mig_device(unsigned gpu) {
  unsigned instance = node->gpus[gpu].minor * GPU_INSTANCE_IDS + mig_gpu_instance_id(gpu);
  unsigned minor = FIRST_ACCESS_CAPABILITY + instance * (1 + MIG_SLICES);
  return node_may_configure_mig() || (has_capability(minor) && has_capability(minor + 1 + mig_compute_instance_id(gpu)));
}

bool node_shows_gpu(unsigned gpu) {
  if (is_mig_device(gpu) ? !node->gpus[gpu].compute_slices || !may_use_mig_device(gpu) : gpu >= node->gpu_count) return false;
  char name[24];
  snprintf(name, sizeof name, "nvidia%u", node->gpus[gpu].minor);
  return node_has_device_file(name);
}

void node_wait_while_hung(void) {
  while (node->hung) clock_sleep(10 * MILLISECOND);
}

static uint64_t own_pid_namespace(void) {
  struct stat status;
  return stat("/proc/self/ns/pid", &status) ? 0 : status.st_ino;
}

void node_wait_while_checkpointed(void) {
  for (struct process *process = node->processes; process < node->processes + node_process_count(); process++) {
    if (process->stage != CHECKPOINTED || process->pid != (uint32_t)getpid()) continue;
    if (process->pid_namespace == own_pid_namespace() && process_is_alive(process))
      while (process->stage != RUNNING) clock_sleep(MILLISECOND);
  }
}

static struct flock lock_on(uint64_t byte) {
  return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = (off_t)byte, .l_len = 1};
}

static bool ticket_is_held(uint64_t ticket) {
  struct flock lock = lock_on(2 * ticket);
  return ticket && (fcntl(descriptor, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK);
}

struct process *node_join(void) {
  uint64_t ticket = ++node->tickets;
  struct flock by_file = lock_on(2 * ticket), by_process = lock_on(2 * ticket + 1);
  if (fcntl(descriptor, F_OFD_SETLK, &by_file) || fcntl(descriptor, F_SETLK, &by_process)) return NULL;
  // Records are used in turn, so that a finished process's GPU time can be read long afterwards.
  for (unsigned step = 0; step < MAX_PROCESSES; step++) {
    struct process *process = &node->processes[(ticket - 1 + step) % MAX_PROCESSES];
    uint64_t previous = process->ticket;
    if (ticket_is_held(previous) || !atomic_compare_exchange_strong(&process->ticket, &previous, ticket))
      continue;
    // A record that was never used is left as it is: a hole in the file.
    for (struct usage *usage = process->usage; previous && usage < process->usage + MAX_DEVICES; usage++) {
      usage->memory = usage->managed_memory = usage->gpu_time = usage->contexts = 0;
      for (unsigned period = 0; period < BUSY_PERIODS; period++) usage->recent.periods[period] = 0;
    }
    process->pid = (uint32_t)getpid();
    process->stage = RUNNING;
    process->pid_namespace = own_pid_namespace();
    process->valid_for = ticket;
    return self = process;
  }
  return NULL;
}

unsigned node_process_count(void) {
  uint64_t tickets = node->tickets;
  return (unsigned)MIN(tickets, MAX_PROCESSES);
}

static bool seems_alive(struct process *process) {
  uint64_t ticket = process->ticket;
  return ticket && process->valid_for == ticket;
}

bool process_is_alive(struct process *process) {
  uint64_t ticket = process->ticket;
  if (!ticket || process->valid_for != ticket) return false;
  if (process == self || ticket_is_held(ticket)) return true;
  atomic_compare_exchange_strong(&process->valid_for, &ticket, 0);
  return false;
}

unsigned process_visible_pid(struct process *process) {
  uint64_t here = own_pid_namespace(), host = node->host_pid_namespace;
  if (host && host != here) return FOREIGN_PIDS + (unsigned)process->ticket;
  if (here && process->pid_namespace == here) return (unsigned)process->pid;
  struct flock lock = lock_on(2 * process->ticket + 1);
  if (fcntl(descriptor, F_OFD_GETLK, &lock) || lock.l_type == F_UNLCK) return 0;
  return lock.l_pid > 0 ? (unsigned)lock.l_pid : 0;
}

static uint64_t own_used_memory(unsigned gpu, bool check_liveness) {
  uint64_t used = 0;
  for (unsigned i = 0, count = node_process_count(); i < count; i++) {
    struct process *process = &node->processes[i];
    if (!seems_alive(process) || process->stage == CHECKPOINTED) continue;
    uint64_t memory = process->usage[gpu].memory;
    if (memory && (!check_liveness || process_is_alive(process))) used += memory;
  }
  return used;
}

// The MIG devices of one GPU instance share its memory, and a card's figure covers them all.
uint64_t gpu_used_memory(unsigned gpu, bool check_liveness) {
  unsigned card = mig_card(gpu);
  if (!node->gpus[card].mig_mode) return own_used_memory(gpu, check_liveness);
  uint64_t used = 0;
  for (unsigned other = mig_device(card, 0); other < mig_device(card, MIG_SLICES); other++)
    if (gpu == card || node->gpus[other].instance_start == node->gpus[gpu].instance_start)
      used += own_used_memory(other, check_liveness);
  return used;
}

uint64_t gpu_free_memory(unsigned gpu) {
  uint64_t usable = node->gpus[gpu].memory - node->gpus[gpu].reserved_memory;
  uint64_t used = gpu_used_memory(gpu, true);
  return usable - MIN(used, usable);
}

void recent_add(struct recent *recent, uint64_t from, uint64_t until) {
  uint64_t period = from / BUSY_PERIOD;
  _Atomic uint64_t *entry = &recent->periods[period % BUSY_PERIODS];
  uint64_t old = *entry, new;
  do {
    if (old >> 32 > period) return;
    new = (old >> 32 == period ? old : period << 32) + (until - from);
  } while (!atomic_compare_exchange_weak(entry, &old, new));
}

double recent_load(struct recent *recent) {
  uint64_t current = clock_now() / BUSY_PERIOD, busy = 0;
  for (uint64_t period = current - SECOND / BUSY_PERIOD; period < current; period++) {
    uint64_t entry = recent->periods[period % BUSY_PERIODS];
    if (entry >> 32 == period) busy += (uint32_t)entry;
  }
  return (double)MIN(busy, SECOND) / SECOND;
}

void format_uuid(const uint8_t bytes[16], char text[UUID_TEXT_SIZE]) {
  text += sprintf(text, "GPU");
  for (int i = 0; i < 16; i++) {
    bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text += sprintf(text, starts_group ? "-%02x" : "%02x", bytes[i]);
  }
}

void gpu_format_uuid(unsigned gpu, char text[UUID_TEXT_SIZE]) {
  format_uuid(node->gpus[gpu].uuid, text);
  if (is_mig_device(gpu)) memcpy(text, "MIG", 3);
}

uint64_t clock_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

void clock_sleep(uint64_t nanoseconds) {
  nanosleep(&(struct timespec){(time_t)(nanoseconds / SECOND), (long)(nanoseconds % SECOND)}, NULL);
}
