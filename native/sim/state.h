// The file that all processes of a simulated node map. src/aliquot/sim/state.py mirrors it.
// Nothing in it is ever locked, so no stopped or killed process can hold up another.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define STATE_MAGIC "ALIQSIM"
#define STATE_VERSION 1
// A device node cannot carry shared memory. This is the one writable path that every GPU
// container gets from a real driver too.
#define STATE_PATH "/run/nvidia-persistenced/socket"

enum { MAX_GPUS = 16, MAX_PROCESSES = 1024, MAX_XIDS = 64, BUSY_PERIODS = 12 };

enum feature {
  FEATURE_MIG = 1,
  FEATURE_GPM = 2,
  FEATURE_UNIFIED_MEMORY = 4,
  FEATURE_DATA_CENTRE = 8,
  FEATURE_HBM = 16,
};

enum { COMPUTE_MODE_PROHIBITED = 2, COMPUTE_MODE_EXCLUSIVE = 3 };

enum fabric { FABRIC_NONE, FABRIC_UP, FABRIC_DOWN };

// Each entry has the number of a period in its high half, and its nanoseconds of work in the low.
struct recent {
  _Atomic uint64_t periods[BUSY_PERIODS];
};

struct gpu {
  char name[64];
  uint8_t uuid[16];
  uint64_t memory, reserved_memory;
  uint32_t minor, pci_bus, pci_device_id, numa_node;
  uint32_t compute_major, compute_minor, multiprocessors, threads_per_multiprocessor;
  uint32_t features, nvlinks, sm_mhz, memory_mhz, idle_watts, max_watts, bytes_per_nanosecond;
  _Atomic uint32_t lost;
  // NVML's number for it.
  _Atomic uint32_t compute_mode;
  // The end of the last time slice that any process has booked.
  _Atomic uint64_t booked_until;
  _Atomic uint64_t gpu_time, bytes_moved, bytes_to_host, bytes_from_host;
  struct recent recent;
};

struct usage {
  _Atomic uint64_t memory, managed_memory, gpu_time, contexts;
  struct recent recent;
};

// Its owner holds two locks on the file. Byte 2 x ticket is locked through the open file, which
// forked children share, so it ends when a real driver would free the memory. The next byte is
// locked by the process, so the kernel tells any reader its PID in the reader's own namespace.
struct process {
  _Atomic uint64_t ticket;
  // Equal to `ticket` from when the rest is filled in until someone sees that the owner is gone.
  _Atomic uint64_t valid_for;
  _Atomic uint64_t pid, pid_namespace;
  struct usage usage[MAX_GPUS];
};

struct xid {
  _Atomic uint32_t gpu, number;
};

struct state {
  char magic[8];
  uint32_t version, size;
  char driver_version[32];
  uint32_t cuda_version, gpu_count;
  _Atomic uint32_t hung, fabric;
  // Unless zero, NVML gives true PIDs only to callers in this PID namespace.
  _Atomic uint64_t host_pid_namespace;
  uint64_t loaded_at;
  _Atomic uint64_t tickets, xid_count;
  struct xid xids[MAX_XIDS];
  struct gpu gpus[MAX_GPUS];
  struct process processes[MAX_PROCESSES];
};
