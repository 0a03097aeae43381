// The inside of the simulated libcuda. One lock covers all of it: ENTER takes it until the function
// returns, and every other function here expects it to be held.
#pragma once

// This declares every version and per-thread variant under its own name. What it declares is exported.
#define __CUDA_API_VERSION_INTERNAL
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "node.h"

#define TRY(call) \
  do { \
    CUresult failure_ = (call); \
    if (failure_) return failure_; \
  } while (0)
#define REQUIRE(condition, error) \
  do { \
    if (!(condition)) return CUDA_ERROR_##error; \
  } while (0)
#define ENTER() \
  __attribute__((cleanup(driver_leave))) CUresult entered_ = driver_enter(); \
  if (entered_) return entered_
// Also declares `context`, the thread's current one.
#define ENTER_CONTEXT() \
  ENTER(); \
  CUcontext context; \
  TRY(context_current(&context))
// Inside WITH_PER_THREAD_TWIN. Also declares `stream`, which the handle stands for.
#define ENTER_STREAM(handle) \
  ENTER(); \
  CUstream stream; \
  TRY(stream_resolve((handle) ? (handle) : default_stream, &stream))

#define UNWRAP(...) __VA_ARGS__
// Defines an export and its _ptsz or _ptds twin over one body, which is given `default_stream`.
#define WITH_PER_THREAD_TWIN(name, suffix, parameters, ...) \
  static CUresult name##_body(CUstream default_stream, UNWRAP parameters); \
  CUresult name parameters { return name##_body(CU_STREAM_LEGACY, __VA_ARGS__); } \
  CUresult name##suffix parameters { return name##_body(CU_STREAM_PER_THREAD, __VA_ARGS__); } \
  static CUresult name##_body(CUstream default_stream, UNWRAP parameters)

#define PAGE (2 * MIB)
#define POOL_STEP (32 * MIB)
// More than any card has, and small enough to round up without overflow.
#define LARGEST_SIZE (1ull << 46)

static inline uint64_t round_up(uint64_t size, uint64_t step) { return (size + step - 1) / step * step; }

// objects.c: everything that has a handle. Their memory is reused but never returned, so a stale
// handle is an error and not a crash.

enum kind {
  FREED, CONTEXT, STREAM, EVENT, BUFFER, BLOCK, POOL, PHYSICAL, RESERVATION, ARRAY, MIPMAP,
  MODULE, FUNCTION, LIBRARY, KERNEL, GRAPH, GRAPH_NODE, GRAPH_EXEC, USER_OBJECT, CAPTURE, KINDS,
};

struct object {
  enum kind kind;
  // The context that takes the object with it, if any.
  CUcontext context;
  struct object *previous, *next;
};

void *object_new(enum kind kind, size_t size, CUcontext context);
void object_free(void *object);
void *object_first(enum kind kind);
static inline bool is_a(enum kind kind, const void *handle) {
  return handle && ((const struct object *)handle)->kind == kind;
}
// The body may free the current object.
#define EACH(type, name, kind) \
  for (__typeof__(type) name = object_first(kind), name##_next; \
       name && (name##_next = (type)name->object.next, true); name = name##_next)
// Host memory for the driver's own records. Running out of it ends the process.
void *resized(void *memory, size_t size);
char *text_copy(const char *text, size_t length);

// devices.c

extern pthread_mutex_t driver_lock;
CUresult driver_enter(void);
void driver_leave(CUresult *entered);
uint64_t thread_number(void);
// An index into `present`, or enough of a UUID to tell it from the others. -1 if it names none.
int device_find(const char *entry, size_t length, const unsigned *present, int count);
bool device_exists(CUdevice device);
// Whether the compute mode lets this process have a context.
bool device_admits(CUdevice device);
struct gpu *device_gpu(CUdevice device);
struct usage *device_usage(CUdevice device);
CUresult device_charge(CUdevice device, uint64_t size);
void device_credit(CUdevice device, uint64_t size);

// mps.c

bool mps_is_server(void);
bool mps_is_client(void);
CUresult mps_join(void);
bool mps_shows_gpu(unsigned gpu);
// `gpus` are the process's devices, in its own order.
void mps_read_variables(const unsigned *gpus, int count);
// The bytes that this one process may still take.
uint64_t mps_room(CUdevice device);
uint32_t mps_multiprocessors(const struct gpu *gpu);
void mps_note_busy(bool busy);
void mps_spread_fault(void);
// What fails this client through no fault of its own.
CUresult mps_fault(void);
CUresult mps_check_server(void);

// contexts.c

struct CUctx_st {
  struct object object;
  CUdevice device;
  bool active, primary;
  unsigned flags, retained;
  uint64_t id, footprint;
  size_t limits[CU_LIMIT_MAX];
  // A fault in a kernel fails every later call, until the context is destroyed.
  CUresult fault;
  CUstream legacy_stream;
  // With one hardware queue: the last thing that it has to wait for.
  CUstream blocking_stream;
  uint64_t blocking_serial;
};

CUresult context_current(CUcontext *context);
CUresult context_check(CUcontext context);
CUresult context_set_limit(CUcontext context, CUlimit limit, size_t value);

// buffers.c: every address that the driver knows

enum buffer_kind { PLAIN, MODULE_GLOBAL, MANAGED, PINNED, REGISTERED, POOLED, GRAPH_OWNED, MAPPING };

struct buffer {
  struct object object;
  enum buffer_kind kind;
  CUdeviceptr base;
  uint64_t size, id;
  CUdevice device;
  struct block *block;
  CUmemoryPool pool;
  struct physical *physical;
  bool inaccessible;
  // Of a mapping: the CUmemAccess_flags of each device.
  uint8_t access[MAX_GPUS];
  // Of pooled and graph memory: handed out, and not freed since.
  bool live;
  // Of graph memory: the nodes and executable graphs that name it.
  unsigned references;
};

// Address space that costs nothing until it is written. Returns 0 if there is none.
CUdeviceptr address_space_take(uint64_t size, uint64_t alignment, int protection);
struct buffer *buffer_add(enum buffer_kind kind, CUdeviceptr base, uint64_t size, CUdevice device, CUcontext context);
// The same, on fresh address space. NULL if there is none.
struct buffer *buffer_map(enum buffer_kind kind, uint64_t size, CUdevice device, CUcontext context);
void buffer_forget(struct buffer *buffer);
void buffer_unmap(struct buffer *buffer);
struct buffer *buffer_overlapping(CUdeviceptr base, uint64_t size);
static inline struct buffer *buffer_at(CUdeviceptr address) { return buffer_overlapping(address, 1); }
bool buffer_is_on_host(const struct buffer *buffer);
bool range_is_accessible(CUdeviceptr base, uint64_t size);

// memory.c, pools.c, virtual_memory.c, arrays.c

CUresult memory_allocate(CUcontext context, uint64_t size, struct buffer **buffer);
void memory_free(struct buffer *buffer);
void pool_give_back(struct buffer *buffer);
void pool_finish_free(struct buffer *buffer);
void pools_release_excess(void);
bool physical_is_on_host(const struct physical *physical);
// Whether the range is mapped memory that has never been touched, and so holds zeros.
bool range_is_untouched(CUdeviceptr base, uint64_t size);
void arrays_destroy_all(CUcontext context);

// work.c: what streams carry

enum behaviour { DO_NOTHING, SPIN, ADD, WAIT_FOR, SET_FLAG };
enum work_kind { NO_WORK, RUN_KERNEL, COPY, FILL, CALL_HOST, RECORD, WAIT_FOR_STREAM, WAIT_FOR_VALUE, WRITE_VALUE, FREE_POOLED };

// A point in a stream's order.
struct position {
  CUstream stream;
  uint64_t serial;
};

struct rows {
  CUdeviceptr base;
  uint64_t pitch;
  // The driver has never heard of this host memory.
  bool pageable;
};

struct work {
  enum work_kind kind;
  uint64_t gpu_time;
  // Passes beside whatever the GPU runs.
  uint64_t bus_time;
  union {
    struct { enum behaviour behaviour; uint64_t arguments[4], threads; } kernel;
    struct { struct rows to, from; uint64_t width, height; uint32_t value, value_size; } transfer;
    struct { CUhostFn function; CUstreamCallback callback; CUstream handle; void *data; } host;
    struct { CUdeviceptr address; uint64_t value; unsigned comparison; bool wide; } word;
    struct position position;
    CUevent event;
    struct buffer *buffer;
  };
};

// Has the work's effect on memory. False if it waits for a word that has not changed yet.
bool work_perform(const struct work *work, CUcontext context);

// engine.c: GPU time

// A launch blocks while its stream holds more than this.
#define QUEUE_DEPTH 1024

// Nothing starts until one of the calls below looks at the clock.
void engine_enqueue(CUstream stream, const struct work *work);
CUstream engine_busy_streams(CUdevice device);
bool engine_has_reached(struct position position);
// These let go of the lock while they wait.
void engine_wait_for_room(CUstream stream);
// A call that waits for room holds a lock of the real driver's, which making an event needs.
void engine_wait_for_submitters(void);
void engine_wait(struct position position);
void engine_drain(CUcontext context);

// streams.c, events.c

struct CUstream_st {
  struct object object;
  unsigned flags;
  int priority;
  uint64_t id, owner_thread;
  bool destroyed;
  struct queued *head, *tail;
  uint64_t last_serial, depth, backlog;
  CUstream next_busy;
  struct capture *capture;
  // While capturing: what the next node depends on.
  struct node_set { CUgraphNode *nodes; size_t count; } frontier;
};

struct CUevent_st {
  struct object object;
  unsigned flags;
  struct position position;
  uint64_t time;
  // If it was last recorded in a capture.
  uint64_t capture_id;
  struct node_set frontier;
};

CUstream stream_new(CUcontext context, unsigned flags);
void stream_destroy(CUstream stream);
CUresult stream_resolve(CUstream handle, CUstream *stream);
static inline struct position stream_end(CUstream stream) { return (struct position){stream, stream->last_serial}; }
// Puts the stream behind those that it implicitly waits for.
void stream_order(CUstream stream);
// Queues the work, or captures it. May let go of the lock while the queue is full.
CUresult stream_submit(CUstream stream, const struct work *work);
CUresult word_describe(enum work_kind kind, CUdeviceptr address, uint64_t value, size_t size, unsigned flags,
                       struct work *work);
void event_destroy(CUevent event);

// modules.c, launches.c, transfers.c

void modules_unload_all(CUcontext context);
// Loads what a lazy kernel needs, grows the stack, and reads the arguments.
CUresult function_prepare(CUcontext context, CUfunction function, void **parameters, void **extra, struct work *work);
CUresult launch_describe(CUcontext context, const CUlaunchConfig *config, CUfunction function, void **parameters,
                         void **extra, struct work *work);
CUresult copy_describe(CUdevice device, const CUDA_MEMCPY3D *area, struct work *work);
CUresult fill_describe(CUdevice device, CUdeviceptr to, uint64_t pitch, uint32_t value, uint32_t value_size,
                       uint64_t count, uint64_t height, struct work *work);

// capture.c

// For calls that could synchronise: refuses them, and ruins the captures that forbid them.
CUresult capture_check_unsafe_call(void);
CUresult capture_check_context_wait(CUcontext context);
CUresult capture_check_legacy_use(CUstream stream);
CUresult capture_refuse(CUstream stream, CUresult error);
CUresult capture_refuse_event(CUevent event);
CUresult capture_node(CUstream stream, CUgraphNodeType type, CUgraphNode *node);
CUresult capture_work(CUstream stream, const struct work *work);
CUresult capture_record(CUstream stream, CUevent event);
CUresult capture_wait(CUstream stream, CUevent event);
void capture_abandon(CUstream stream);

// graphs.c, graph_edges.c, graph_nodes.c, graph_execs.c, user_objects.c

struct CUgraph_st {
  struct object object;
  CUgraphNode *nodes;
  size_t count;
  // One entry for each reference that it holds.
  CUuserObject *user_objects;
  size_t user_object_count;
};

struct CUgraphNode_st {
  struct object object;
  CUgraph graph, child;
  size_t index;
  CUgraphNodeType type;
  // A clone's node has the ID of the node that it was made from as its origin.
  uint64_t id, origin;
  struct node_set dependencies;
  // One for each dependency.
  CUgraphEdgeData *edges;
  bool disabled, device_updatable;
  struct work work;
  // Of a batch of memory operations, in place of `work`.
  struct work *batch;
  size_t batch_size;
  struct buffer *buffer;
  // Of an allocation, whose buffer may be a larger one that the graph has freed.
  uint64_t size;
};

void node_set_add(struct node_set *set, const CUgraphNode *nodes, size_t count);
void node_set_clear(struct node_set *set);
CUgraph graph_new(void);
void graph_destroy(CUgraph graph);
CUgraphNode graph_add(CUgraph graph, CUgraphNodeType type, const CUgraphNode *dependencies, size_t count);
CUgraph graph_clone(CUgraph graph);
bool graph_has_node(CUgraph graph, bool (*matches)(CUgraphNode));
bool node_uses_memory(CUgraphNode member);
bool node_is_device_updatable(CUgraphNode member);
// Gives the node the draft's work, buffer or child graph in place of its own.
void node_fill(CUgraphNode member, const struct CUgraphNode_st *draft);
void node_depend(CUgraphNode member, CUgraphNode on, CUgraphEdgeData edge);
// The nodes, each after all that it depends on, or NULL if there is a cycle. The caller frees this.
CUgraphNode *graph_sorted(CUgraph graph);
// The executable graph's own node for one of the graph that it was instantiated from, or NULL.
CUgraphNode exec_node(CUgraphExec exec, CUgraphNode original);
// Gives a graph the parameters of another of the same shape.
CUresult graph_update(CUgraph graph, CUgraph source);
// Gives a graph the references that another holds, or none, in place of its own.
void user_objects_replace(CUgraph graph, CUgraph source);
// For each node of the graph, whether it is in the set or leads to it. The caller frees this.
bool *graph_leads_to(CUgraph graph, struct node_set set);
// Gives a node, whose graph and dependencies are set, its buffer.
CUresult graph_place_allocation(CUgraphNode allocation, CUdevice device, uint64_t size);
void graph_memory_release(struct buffer *buffer);
void graph_memory_free(struct buffer *buffer);
