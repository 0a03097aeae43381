// GPU time. Each process plays its own streams forward on a model clock that follows the real one,
// so a thread that wakes late changes no timestamp. Its streams overlap fully. To run at all it
// books a slice at the end of the GPU's shared timeline, which makes processes take turns, and
// one that stops or dies leaves at most one slice behind. An MPS client books nothing, and so overlaps.
#include <signal.h>

#include "driver.h"

#define NEVER UINT64_MAX
#define SLICE (2 * MILLISECOND)
#define POLL (200 * MICROSECOND)
// The least that a thread sleeps, so that short kernels do not keep a core busy.
#define WAITER_REST (30 * MICROSECOND)
#define TICKER_REST (300 * MICROSECOND)

struct queued {
  struct work work;
  uint64_t serial, not_before, remaining;
  // HELD_UP waits for something outside the model clock, and RELEASED has seen it happen.
  enum { NEW, HELD_UP, RELEASED } stage;
  struct queued *next;
};

static struct engine {
  CUstream busy;
  uint64_t time, slice_start, slice_end;
} engines[MAX_GPUS];

// What the heads of a device's streams are doing.
struct outlook {
  uint64_t next_start, shortest, backlog;
  bool polling;
};

static pthread_cond_t ticker_needed, host_call_returned;
static uint64_t ticker_due = NEVER;

static uint64_t advance_all(void);

static void start_thread(void *(*function)(void *), void *argument) {
  // The program's signals are for its own threads.
  sigset_t all, previous;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  if (pthread_create(&thread, NULL, function, argument)) abort();
  pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void *call_host(void *argument) {
  struct queued *queued = argument;
  const struct work *work = &queued->work;
  if (work->host.function) work->host.function(work->host.data);
  else work->host.callback(work->host.handle, CUDA_SUCCESS, work->host.data);
  pthread_mutex_lock(&driver_lock);
  queued->stage = RELEASED;
  queued->not_before = clock_now();
  advance_all();
  pthread_cond_broadcast(&host_call_returned);
  pthread_mutex_unlock(&driver_lock);
  return NULL;
}

static bool has_passed(struct position position) {
  return !position.stream || !position.stream->head || position.stream->head->serial > position.serial;
}

// Called when the head of a stream needs no more GPU time. Returns whether it is done.
static bool finish(CUstream stream, struct queued *head, uint64_t now, struct outlook *outlook) {
  CUcontext context = stream->object.context;
  struct work *work = &head->work;
  if (head->stage == RELEASED) return true;
  if (work->kind == CALL_HOST) {
    if (head->stage == NEW) start_thread(call_host, head);
    head->stage = HELD_UP;
    return false;
  }
  if (work->bus_time) {
    head->not_before = engines[context->device].time + work->bus_time;
    work->bus_time = 0;
    return false;
  }
  if (work->kind == RECORD && work->event->position.serial == head->serial)
    work->event->time = engines[context->device].time;
  bool done = work->kind == WAIT_FOR_STREAM ? has_passed(work->position) : work_perform(work, context);
  if (done) {
    if (head->stage == NEW) return true;
    head->stage = RELEASED;
    head->not_before = now;
  } else if (work->kind == RUN_KERNEL) {
    stream->backlog += head->remaining = POLL;
  } else if (work->kind != WAIT_FOR_STREAM || work->position.stream->object.context->device != context->device) {
    head->stage = HELD_UP;
    outlook->polling = true;
  }
  return done && now <= engines[context->device].time;
}

static bool is_running(const struct queued *head, uint64_t time) { return head->not_before <= time && head->remaining; }

// Retires everything that is done at the engine's present time.
static struct outlook settle(struct engine *engine, uint64_t now) {
  struct outlook outlook;
  for (bool changed = true; changed;) {
    changed = false;
    outlook = (struct outlook){.next_start = NEVER, .shortest = NEVER};
    for (CUstream *link = &engine->busy, stream; (stream = *link);) {
      struct queued *head;
      while ((head = stream->head) && head->not_before <= engine->time && !head->remaining &&
             finish(stream, head, now, &outlook)) {
        stream->head = head->next;
        stream->depth--;
        free(head);
        changed = true;
      }
      if (!head) {
        *link = stream->next_busy;
        if (stream->destroyed) object_free(stream);
        continue;
      }
      if (head->not_before > engine->time) outlook.next_start = MIN(outlook.next_start, head->not_before);
      if (is_running(head, engine->time)) {
        outlook.shortest = MIN(outlook.shortest, head->remaining);
        outlook.backlog = MAX(outlook.backlog, stream->backlog);
      }
      link = &stream->next_busy;
    }
  }
  return outlook;
}

static void book_slice(struct engine *engine, struct gpu *gpu, uint64_t length) {
  if (mps_is_client()) {
    engine->slice_start = engine->time;
    engine->slice_end = engine->time + length;
    return;
  }
  uint64_t booked = gpu->booked_until;
  do {
    engine->slice_start = MAX(booked, engine->time);
    engine->slice_end = engine->slice_start + length;
  } while (!atomic_compare_exchange_weak(&gpu->booked_until, &booked, engine->slice_end));
}

// This works only while nobody has booked behind it.
static void return_rest_of_slice(struct engine *engine, struct gpu *gpu) {
  uint64_t end = engine->slice_end, used = MAX(engine->time, engine->slice_start);
  if (used < end && atomic_compare_exchange_strong(&gpu->booked_until, &end, used)) engine->slice_end = 0;
}

static void run(CUdevice device, uint64_t from, uint64_t until) {
  for (CUstream stream = engines[device].busy; stream; stream = stream->next_busy) {
    if (!is_running(stream->head, engines[device].time)) continue;
    stream->head->remaining -= until - from;
    stream->backlog -= until - from;
  }
  device_usage(device)->gpu_time += until - from;
  device_gpu(device)->gpu_time += until - from;
  recent_add(&device_usage(device)->recent, from, until);
  recent_add(&device_gpu(device)->recent, from, until);
}

// Returns when something next happens.
static uint64_t advance(CUdevice device, uint64_t now) {
  struct engine *engine = &engines[device];
  for (;;) {
    struct outlook outlook = settle(engine, now);
    uint64_t from = NEVER, until = outlook.next_start;
    if (outlook.shortest == NEVER) {
      return_rest_of_slice(engine, device_gpu(device));
    } else {
      if (engine->time >= engine->slice_end) book_slice(engine, device_gpu(device), MIN(outlook.backlog, SLICE));
      from = MAX(engine->time, engine->slice_start);
      until = MIN(until, from + MIN(outlook.shortest, engine->slice_end - from));
    }
    if (until > now) return outlook.polling ? MIN(until, now + POLL) : until;
    if (until > from) run(device, from, until);
    engine->time = until;
  }
}

static uint64_t advance_all(void) {
  uint64_t now = clock_now(), due = NEVER;
  for (CUdevice device = 0; device_exists(device); device++) {
    if (!engines[device].busy) continue;
    uint64_t next = advance(device, now);
    due = MIN(due, next);
  }
  if (due == NEVER) mps_note_busy(false);
  if (due < ticker_due && ticker_due > now + TICKER_REST) {
    ticker_due = due;
    pthread_cond_signal(&ticker_needed);
  }
  return due;
}

static void sleep_until(pthread_cond_t *condition, uint64_t time) {
  if (time == NEVER) pthread_cond_wait(condition, &driver_lock);
  else pthread_cond_timedwait(condition, &driver_lock, &(struct timespec){(time_t)(time / SECOND), (long)(time % SECOND)});
}

// Keeps the work going while the program makes no calls.
static void *tick(UNUSED void *argument) {
  pthread_mutex_lock(&driver_lock);
  for (;;) {
    uint64_t due = advance_all(), rested = clock_now() + TICKER_REST;
    sleep_until(&ticker_needed, ticker_due = MAX(due, rested));
  }
  return NULL;
}

static void start_ticker(void) {
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(&ticker_needed, &attributes);
  pthread_cond_init(&host_call_returned, &attributes);
  start_thread(tick, NULL);
}

void engine_enqueue(CUstream stream, const struct work *work) {
  static uint64_t serials;
  if (!serials) start_ticker();
  struct queued *queued = resized(NULL, sizeof *queued);
  *queued = (struct queued){.work = *work, .serial = ++serials, .not_before = clock_now(), .remaining = work->gpu_time};
  if (stream->head) {
    stream->tail->next = queued;
  } else {
    struct engine *engine = &engines[stream->object.context->device];
    stream->head = queued;
    stream->next_busy = engine->busy;
    engine->busy = stream;
  }
  stream->tail = queued;
  stream->last_serial = serials;
  stream->depth++;
  if (work->gpu_time) mps_note_busy(true);
  stream->backlog += work->gpu_time;
  if (work->kind == RECORD) work->event->position = stream_end(stream);
}

CUstream engine_busy_streams(CUdevice device) { return engines[device].busy; }

bool engine_has_reached(struct position position) {
  advance_all();
  return has_passed(position);
}

static void rest(uint64_t due) {
  uint64_t now = clock_now();
  // Another thread's work may end the wait, so it never sleeps long.
  sleep_until(&host_call_returned, MIN(MAX(due, now + WAITER_REST), now + SLICE));
}

void engine_wait(struct position position) {
  for (uint64_t due; due = advance_all(), !has_passed(position);) rest(due);
}

static unsigned waiting_for_room;

void engine_wait_for_room(CUstream stream) {
  waiting_for_room++;
  for (uint64_t due; due = advance_all(), stream->head && stream->depth > QUEUE_DEPTH;) rest(due);
  waiting_for_room--;
}

void engine_wait_for_submitters(void) {
  while (waiting_for_room) rest(0);
}

void engine_drain(CUcontext context) {
  // Work that other threads queue meanwhile is not waited for.
  uint64_t serial = 0;
  for (CUstream stream = engines[context->device].busy; stream; stream = stream->next_busy)
    serial = MAX(serial, stream->last_serial);
  for (CUstream stream = engines[context->device].busy; stream;) {
    struct position position = {stream, serial};
    if (stream->object.context != context || has_passed(position)) {
      stream = stream->next_busy;
    } else {
      engine_wait(position);
      stream = engines[context->device].busy;
    }
  }
}
