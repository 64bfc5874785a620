// Spreads a grid's workgroups over host threads, and reports the first fault.
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>

#include "simulator.h"

// A stack holds only a lane's registers. The odd size spreads the stacks' tops over the cache's sets.
enum { STACK_BYTES = 256 * 1024 + 17 * 64 };
// Enough batches to balance the threads, and few enough that they rarely contend for the next.
enum { BATCHES_PER_THREAD = 32 };

typedef struct {
  char *address;
  uint64_t size;
} Buffer;

typedef struct {
  const uint32_t *grid, *block;
  const Buffer *buffers;
  bool checked;
  const Trace *trace;
  uint64_t end, batch_size;
  _Atomic uint64_t next_workgroup;

  pthread_mutex_t fault_lock;
  uint64_t faulting_workgroup;
  char *message;
} Launch;

void fault(Worker *worker, const Lane *lane, const char *format, ...) {
  const uint32_t *group = worker->workgroup;
  char *message = worker->message;
  int used = snprintf(message, MESSAGE_BYTES, "workgroup (%u, %u, %u)", group[0], group[1], group[2]);
  if (lane) used += snprintf(message + used, MESSAGE_BYTES - used, ", thread %u", lane->index);
  used += snprintf(message + used, MESSAGE_BYTES - used, ": ");
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, MESSAGE_BYTES - used, format, arguments);
  va_end(arguments);
  _longjmp(worker->on_fault, 1);
}

void sw_trap(Lane *lane) { fault(lane->worker, lane, "reached a trap or unreachable code"); }

// Keeps the lowest workgroup's fault, so that the message does not depend on the threads' timing.
static void report(Launch *launch, uint64_t workgroup, const char *message) {
  launch->next_workgroup = launch->end;
  pthread_mutex_lock(&launch->fault_lock);
  if (workgroup < launch->faulting_workgroup) {
    launch->faulting_workgroup = workgroup;
    snprintf(launch->message, MESSAGE_BYTES, "%s", message);
  }
  pthread_mutex_unlock(&launch->fault_lock);
}

static void unflatten(uint64_t index, const uint32_t extents[3], uint32_t coordinates[3]) {
  coordinates[0] = index % extents[0];
  coordinates[1] = index / extents[0] % extents[1];
  coordinates[2] = index / extents[0] / extents[1];
}

static size_t padded(size_t bytes) { return (bytes + 255) / 256 * 256; }

static size_t bytes_in_space(Space space) {
  size_t bytes = 0;
  for (uint32_t i = 0; i < sw_region_count; i++)
    if (sw_regions[i].space == space) bytes += padded(sw_regions[i].size);
  return bytes;
}

static void *carve(char **unused, size_t bytes) {
  void *piece = *unused;
  *unused += padded(bytes);
  return piece;
}

static void place_regions(Worker *worker, const Buffer *buffer, char *private_memory) {
  char *lds = worker->lds;
  for (uint32_t i = 0; i < sw_region_count; i++) {
    Region region = sw_regions[i];
    if (region.space == ARGUMENT) {
      region.base = buffer->address;
      region.size = buffer++->size;
    } else if (region.space == LDS) {
      region.base = carve(&lds, region.size);
    } else if (region.space == PRIVATE) {
      region.lane_stride = padded(region.size);
      region.base = carve(&private_memory, (size_t)region.lane_stride * worker->lane_count);
    }
    worker->regions[i] = region;
  }
}

// A worker and all that it points to are one mapping, of `*mapped_bytes`.
static Worker *map_worker(const Launch *launch, size_t *mapped_bytes) {
  uint32_t lane_count = launch->block[0] * launch->block[1] * launch->block[2];
  size_t lane_bytes = lane_count * sizeof(Lane), region_bytes = sw_region_count * sizeof(Region);
  size_t lds_bytes = bytes_in_space(LDS), private_bytes = lane_count * bytes_in_space(PRIVATE);
  size_t history_bytes = launch->checked ? lds_bytes * sizeof(History) : 0;
  size_t stack_bytes = sw_has_sites ? STACK_BYTES : 0;
  size_t copy_bytes = lane_count * MAX_COPIES * sizeof(Copy);
  *mapped_bytes = padded(sizeof(Worker)) + padded(lane_bytes) + padded(region_bytes) + lds_bytes +
                  padded(history_bytes) + private_bytes + padded(copy_bytes) + lane_count * stack_bytes;
  char *unused =
      mmap(NULL, *mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (unused == MAP_FAILED) return NULL;
  // Huge pages would commit the whole of every stack.
  madvise(unused, *mapped_bytes, MADV_NOHUGEPAGE);

  Worker *worker = carve(&unused, sizeof(Worker));
  worker->checked = launch->checked;
  worker->trace = launch->trace;
  worker->round = 1;  // A zeroed history then lies before every barrier.
  worker->lane_count = lane_count;
  worker->lanes = carve(&unused, lane_bytes);
  worker->regions = carve(&unused, region_bytes);
  worker->lds_bytes = lds_bytes;
  worker->lds = carve(&unused, lds_bytes);
  worker->lds_history = carve(&unused, history_bytes);
  place_regions(worker, launch->buffers, carve(&unused, private_bytes));
  Copy *copies = carve(&unused, copy_bytes);
  for (uint32_t i = 0; i < lane_count; i++) {
    worker->lanes[i] = (Lane){.worker = worker, .index = i, .stack_top = unused + (i + 1) * stack_bytes};
    worker->lanes[i].copies = &copies[i * MAX_COPIES];
    unflatten(i, launch->block, worker->lanes[i].id);
  }
  return worker;
}

static void run_batches(Launch *launch, Worker *worker) {
  volatile uint64_t workgroup = 0;
  if (_setjmp(worker->on_fault)) {
    report(launch, workgroup, worker->message);
    return;
  }
  uint64_t first;
  while ((first = atomic_fetch_add(&launch->next_workgroup, launch->batch_size)) < launch->end)
    for (workgroup = first; workgroup < first + launch->batch_size && workgroup < launch->end; workgroup++) {
      unflatten(workgroup, launch->grid, worker->workgroup);
      run_workgroup(worker);
    }
}

static void *work(void *launch) {
  size_t mapped_bytes;
  Worker *worker = map_worker(launch, &mapped_bytes);
  if (!worker) {
    report(launch, 0, "the host has too little memory to simulate a workgroup");
    return NULL;
  }
  run_batches(launch, worker);
  munmap(worker, mapped_bytes);
  return NULL;
}

// Runs the workgroups from `first` up to `end`. Only a kernel that was translated for tracing needs a `trace`.
// Leaves `message`, of MESSAGE_BYTES, untouched unless there is a fault.
[[gnu::visibility("default")]] void sw_launch(const uint32_t grid[3], const uint32_t block[3],
                                              const Buffer *buffers, uint64_t first, uint64_t end, bool checked,
                                              const Trace *trace, uint32_t thread_count, char *message) {
  Launch launch = {
      .grid = grid,
      .block = block,
      .buffers = buffers,
      .checked = checked,
      .trace = trace,
      .next_workgroup = first,
      .end = end,
      .batch_size = 1 + (end - first) / (thread_count * BATCHES_PER_THREAD),
      .fault_lock = PTHREAD_MUTEX_INITIALIZER,
      .faulting_workgroup = UINT64_MAX,
      .message = message,
  };
  pthread_t helpers[thread_count];
  uint32_t started = 0;
  while (started + 1 < thread_count && pthread_create(&helpers[started], NULL, work, &launch) == 0) started++;
  work(&launch);
  while (started) pthread_join(helpers[--started], NULL);
}
