// The operations that move values between a wave's lanes. Their operands are widened to 64 bits.
#include "simulator.h"

typedef uint32_t SourceLane(const Worker *worker, uint32_t lane, uint32_t selector);

static inline void shuffle(Worker *worker, SourceLane *source_lane) {
  const uint64_t *values = (uint64_t *)worker->exchange.operands[0];
  const uint64_t *selectors = (uint64_t *)worker->exchange.operands[1];
  uint64_t *results = (uint64_t *)worker->exchange.result;
  for (uint32_t lane = 0; lane < sw_wave_size; lane++) {
    uint32_t source = source_lane(worker, lane, selectors[lane]) & (sw_wave_size - 1);
    // As on the hardware, a lane that has returned supplies zero.
    results[lane] = worker->live >> source & 1 ? values[source] : 0;
  }
}

static uint32_t first_live_lane(const Worker *worker, uint32_t, uint32_t) {
  return __builtin_ctzll(worker->live);
}

// The selector is a scalar register, so the first live lane's value serves them all.
static uint32_t selected_lane(const Worker *worker, uint32_t, uint32_t) {
  return ((const uint64_t *)worker->exchange.operands[1])[__builtin_ctzll(worker->live)];
}

static uint32_t addressed_lane(const Worker *, uint32_t, uint32_t byte_address) { return byte_address / 4; }

static uint32_t swizzled_lane(const Worker *, uint32_t lane, uint32_t pattern) {
  bool permutes_quads = pattern & 0x8000;
  if (permutes_quads) return (lane & ~3u) | (pattern >> 2 * (lane & 3) & 3);
  uint32_t and_mask = pattern & 31, or_mask = pattern >> 5 & 31, xor_mask = pattern >> 10 & 31;
  return (lane & 32) | (((lane & and_mask) | or_mask) ^ xor_mask);
}

void sw_readfirstlane(Worker *worker) { shuffle(worker, first_live_lane); }
void sw_readlane(Worker *worker) { shuffle(worker, selected_lane); }
void sw_bpermute(Worker *worker) { shuffle(worker, addressed_lane); }
void sw_swizzle(Worker *worker) { shuffle(worker, swizzled_lane); }

void sw_ballot(Worker *worker) {
  const uint64_t *votes = (uint64_t *)worker->exchange.operands[0];
  uint64_t *results = (uint64_t *)worker->exchange.result;
  uint64_t mask = 0;
  for (uint32_t lane = 0; lane < sw_wave_size; lane++) mask |= (votes[lane] & 1) << lane;
  for (uint32_t lane = 0; lane < sw_wave_size; lane++) results[lane] = mask & worker->live;
}

// Of the 64 elements that 16 lanes have read, lane i receives i, i + 16, i + 32 and i + 48.
void sw_transpose_16_bits(Worker *worker) {
  if (worker->live != lowest_bits(sw_wave_size))
    fault(worker, worker->first_at_site, "the whole wave must reach %s", worker->site->name);
  const uint16_t *read = (uint16_t *)worker->exchange.operands[0];
  uint16_t *results = (uint16_t *)worker->exchange.result;
  for (uint32_t lane = 0; lane < sw_wave_size; lane++)
    for (uint32_t e = 0; e < 4; e++) results[4 * lane + e] = read[lane / 16 * 64 + lane % 16 + 16 * e];
}

// That the lanes have met is all that it does.
void sw_wave_barrier(Worker *) {}

uint32_t sw_mbcnt_lo(uint32_t lane, uint32_t mask, uint32_t base) {
  return base + __builtin_popcountll(mask & lowest_bits(lane));
}

uint32_t sw_mbcnt_hi(uint32_t lane, uint32_t mask, uint32_t base) {
  return base + __builtin_popcountll((uint64_t)mask << 32 & lowest_bits(lane));
}
