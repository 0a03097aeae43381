// A process's view of its simulated node. Both libraries carry a copy.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "state.h"

#define MIB (1ull << 20)
#define MICROSECOND 1000ull
#define MILLISECOND 1000000ull
#define SECOND 1000000000ull
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define UNUSED __attribute__((unused))
#define UUID_TEXT_SIZE 41

enum attachment { ATTACHED, DRIVER_NOT_LOADED, VERSION_MISMATCH };

extern struct state *node;

#include "mig.h"

// Finds the node above this library's own file. Not thread-safe.
enum attachment node_attach(void);
bool node_has_device_file(const char *name);
bool node_shows_gpu(unsigned gpu);
// True on the host, and false in a container that was given only its own devices.
bool node_may_configure_mig(void);
void node_wait_while_hung(void);
// Until the caller has been restored and unlocked, if it is checkpointed.
void node_wait_while_checkpointed(void);

// Gives the caller a process record, or NULL if all are taken.
struct process *node_join(void);
unsigned node_process_count(void);
bool process_is_alive(struct process *process);
// The PID that NVML shows to the caller, or 0 if it shows none.
unsigned process_visible_pid(struct process *process);

// Asking the kernel who is alive is slow. Without that, the figure may be too high but never too low.
uint64_t gpu_used_memory(unsigned gpu, bool check_liveness);
uint64_t gpu_free_memory(unsigned gpu);
void format_uuid(const uint8_t bytes[16], char text[UUID_TEXT_SIZE]);
void gpu_format_uuid(unsigned gpu, char text[UUID_TEXT_SIZE]);

void recent_add(struct recent *recent, uint64_t from, uint64_t until);
// The part of the last second that was work.
double recent_load(struct recent *recent);

uint64_t clock_now(void);
void clock_sleep(uint64_t nanoseconds);
