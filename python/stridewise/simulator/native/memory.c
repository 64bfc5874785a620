// Turns a kernel's pointers into host addresses. Bounds are always checked, which protects the host.
#include <inttypes.h>
#include <string.h>

#include "simulator.h"

// The bits above these are the region's index. The offset is biased, so a negative one keeps its region.
enum { OFFSET_BITS = 48 };

static inline char *locate(Lane *lane, uint64_t pointer, uint64_t size, const char *verb) {
  Worker *worker = lane->worker;
  // Region 0 is at index 1, so that a null pointer belongs to none.
  uint64_t index = (pointer >> OFFSET_BITS) - 1;
  if (index >= sw_region_count) fault(worker, lane, "%s through a pointer into no buffer", verb);
  const Region *region = &worker->regions[index];
  uint64_t offset = (pointer & lowest_bits(OFFSET_BITS)) - (1ull << (OFFSET_BITS - 1));
  if (offset > region->size || size > region->size - offset)
    fault(worker, lane, "%s %" PRIu64 " bytes at offset %" PRId64 ", outside the %" PRIu64 " bytes of %s",
          verb, size, (int64_t)offset, region->size, region->name);
  return region->base + (size_t)lane->index * region->lane_stride + offset;
}

static const Region *region_of(const Lane *lane, uint64_t pointer) {
  return &lane->worker->regions[(pointer >> OFFSET_BITS) - 1];
}

static char *locate_aligned(Lane *lane, uint64_t pointer, uint64_t size, uint64_t alignment,
                            const char *verb) {
  char *address = locate(lane, pointer, size, verb);
  if ((uintptr_t)address & (alignment - 1)) {
    const Region *region = region_of(lane, pointer);
    fault(lane->worker, lane, "%s offset %td of %s, which lacks the declared alignment of %" PRIu64 " bytes",
          verb, address - region->base - (ptrdiff_t)lane->index * region->lane_stride, region->name,
          alignment);
  }
  return address;
}

// A barrier orders the accesses of two waves, and any site orders those of two lanes in one wave.
static inline bool is_unordered(const Lane *lane, Touch earlier) {
  const Worker *worker = lane->worker;
  if (earlier.round < worker->first_round_since_barrier) return false;
  return earlier.round < worker->first_round_of_wave ||
         (earlier.round == worker->round && earlier.lane != lane->index);
}

static inline void refuse_race(Lane *lane, const Region *region, const char *byte, const char *verb,
                               Touch earlier, const char *earlier_verb) {
  if (is_unordered(lane, earlier))
    fault(lane->worker, lane, "race: %s offset %td of %s, which thread %u %s, with no barrier between them",
          verb, byte - region->base, region->name, (unsigned)earlier.lane, earlier_verb);
}

static inline void refuse_pending(Lane *lane, const Region *region, const char *byte, const char *verb,
                                  const History *history) {
  if (history->is_pending)
    fault(lane->worker, lane, "%s offset %td of %s, before thread %u has waited for its load to there", verb,
          byte - region->base, region->name, (unsigned)history->write.lane);
}

char *sw_address_to_load(Lane *lane, uint64_t pointer, uint64_t size) {
  return locate(lane, pointer, size, "reads");
}

char *sw_address_to_store(Lane *lane, uint64_t pointer, uint64_t size) {
  return locate(lane, pointer, size, "writes");
}

void sw_note_access(Lane *lane, uint64_t pointer, uint64_t size, uint64_t writes, uint64_t number) {
  const Worker *worker = lane->worker;
  // Null stands for a load that its buffer's bounds have stopped.
  if (pointer) locate(lane, pointer, size, writes ? "writes" : "reads");
  Space space = pointer ? region_of(lane, pointer)->space : ARGUMENT;
  if (space != ARGUMENT && space != LDS) return;
  const Trace *trace = worker->trace;
  uint32_t *executions = &trace->executions[number * worker->lane_count + lane->index];
  if (*executions == TRACED_EXECUTIONS) return;
  trace->accesses[number] = (Access){size, writes, space};
  trace->pointers[(number * TRACED_EXECUTIONS + (*executions)++) * worker->lane_count + lane->index] = pointer;
}

// The host, too, needs an atomic access to be aligned.
char *sw_address_of_atomic(Lane *lane, uint64_t pointer, uint64_t size) {
  return locate_aligned(lane, pointer, size, size, "atomically accesses");
}

char *sw_checked_address_to_load(Lane *lane, uint64_t pointer, uint64_t size, uint64_t alignment) {
  Worker *worker = lane->worker;
  char *address = locate_aligned(lane, pointer, size, alignment, "reads");
  const Region *region = region_of(lane, pointer);
  if (region->space != LDS) return address;
  Touch now = {worker->round, lane->index};
  History *history = &worker->lds_history[address - worker->lds];
  for (uint64_t i = 0; i < size; i++, history++) {
    refuse_pending(lane, region, address + i, "reads", history);
    refuse_race(lane, region, address + i, "reads", history->write, "writes");
    if (history->first_read_since_barrier.round < worker->first_round_since_barrier)
      history->first_read_since_barrier = now;
    if (history->first_read_of_round.round != now.round) history->first_read_of_round = now;
  }
  return address;
}

void sw_checked_store(Lane *lane, uint64_t pointer, uint64_t size, uint64_t alignment, const char *value) {
  Worker *worker = lane->worker;
  char *address = locate_aligned(lane, pointer, size, alignment, "writes");
  const Region *region = region_of(lane, pointer);
  if (region->space == LDS) {
    History *history = &worker->lds_history[address - worker->lds];
    for (uint64_t i = 0; i < size; i++, history++) {
      refuse_pending(lane, region, address + i, "writes", history);
      refuse_race(lane, region, address + i, "writes", history->first_read_since_barrier, "reads");
      refuse_race(lane, region, address + i, "writes", history->first_read_of_round, "reads");
      // Several lanes may store the same value, as after a butterfly reduction.
      if (address[i] != value[i])
        refuse_race(lane, region, address + i, "writes", history->write, "also writes");
      history->write = (Touch){worker->round, lane->index};
    }
  }
  memmove(address, value, size);
}

void sw_copy(Lane *lane, uint64_t to, uint64_t to_alignment, uint64_t from, uint64_t from_alignment,
             uint64_t size) {
  if (!size) return;
  if (lane->worker->checked)
    sw_checked_store(lane, to, size, to_alignment,
                     sw_checked_address_to_load(lane, from, size, from_alignment));
  else
    memmove(sw_address_to_store(lane, to, size), sw_address_to_load(lane, from, size), size);
}

void sw_fill(Lane *lane, uint64_t to, uint64_t alignment, uint64_t value, uint64_t size) {
  char byte = value;
  if (lane->worker->checked)
    for (uint64_t i = 0; i < size; i++) sw_checked_store(lane, to + i, 1, i ? 1 : alignment, &byte);
  else if (size)
    memset(sw_address_to_store(lane, to, size), byte, size);
}

// Each word that lies past the buffer's `nbytes` is zero. Returns the lane's pointer, or null if any did.
uint64_t sw_load_from_buffer(Lane *lane, uint64_t base, uint64_t nbytes, uint64_t offset, uint64_t size,
                             char *value) {
  uint64_t word = size < 4 ? size : 4, inside = offset < nbytes ? nbytes - offset : 0;
  // The chips disagree about these.
  if (offset % word || (inside < size && inside % word))
    fault(lane->worker, lane, "loads a word at offset %" PRIu64 " that is unaligned or straddles its buffer's end",
          offset);
  if (inside > size) inside = size;
  memset(value + inside, 0, size - inside);
  if (inside) memcpy(value, locate(lane, base + offset, inside, "reads"), inside);
  return inside < size ? 0 : base + offset;
}

static void mark_pending(Lane *lane, const Copy *copy, bool is_pending) {
  Worker *worker = lane->worker;
  History *history = &worker->lds_history[locate(lane, copy->pointer, copy->size, "writes") - worker->lds];
  for (uint64_t i = 0; i < copy->size; i++) history[i].is_pending = is_pending;
}

static void write_copy(Lane *lane, const Copy *copy, const char *value) {
  if (lane->worker->checked)
    sw_checked_store(lane, copy->pointer, copy->size, copy->size, value);
  else
    memcpy(sw_address_to_store(lane, copy->pointer, copy->size), value, copy->size);
}

// It may land at any time until it is awaited. So it destroys the old bytes now, and gives the new ones then.
void sw_start_copy(Lane *lane, uint64_t pointer, uint64_t size, const char *value) {
  sw_await_copies(lane, MAX_COPIES - 1);
  Copy *copy = &lane->copies[lane->copies_started++ % MAX_COPIES];
  *copy = (Copy){pointer, size};
  memset(copy->value, POISON, size);
  write_copy(lane, copy, copy->value);
  if (region_of(lane, pointer)->space != LDS) fault(lane->worker, lane, "loads to a place that is not in LDS");
  if (lane->worker->checked) mark_pending(lane, copy, true);
  memcpy(copy->value, value, size);
}

void sw_await_copies(Lane *lane, uint64_t pending) {
  while (lane->copies_started - lane->copies_landed > pending) {
    const Copy *copy = &lane->copies[lane->copies_landed++ % MAX_COPIES];
    if (lane->worker->checked) mark_pending(lane, copy, false);
    write_copy(lane, copy, copy->value);
  }
}

uint64_t sw_scalar_argument(Lane *lane, uint64_t index) { return (uint64_t)lane->worker->regions[index].base; }
