// Runs one workgroup. A wave runs all the way to its next barrier before another starts.
#include <string.h>

#include "simulator.h"

static inline void run_lane(Lane *lane) {
  Worker *worker = lane->worker;
  sw_kernel(lane, &worker->exchange, lane->index & (sw_wave_size - 1), lane->id, worker->workgroup);
  // As s_endpgm does.
  sw_await_copies(lane, 0);
}

static void run_lane_as_fiber(Lane *lane) {
  run_lane(lane);
  lane->worker->exited |= 1ull << (lane->index & (sw_wave_size - 1));
  switch_fiber(lane->next, lane);
}

[[gnu::noinline]] static void meet_at_new_site(Lane *lane, const Site *site) {
  Worker *worker = lane->worker;
  if (worker->site)
    fault(worker, lane,
          "reached %s while thread %u of the same wave waits at %s; every live lane must reach both",
          site->name, worker->first_at_site->index, worker->site->name);
  worker->site = site;
  worker->first_at_site = lane;
  switch_fiber(lane->next, lane);
}

// Returns once every live lane has arrived and the site has been resolved.
void sw_meet(Lane *lane, const Site *site) {
  if (lane->worker->site != site)
    meet_at_new_site(lane, site);
  else
    switch_fiber(lane->next, lane);
}

// Checking mode reverses the order of waves and lanes, on which no result may depend.
static inline uint32_t in_running_order(const Worker *worker, uint32_t position, uint32_t count) {
  return worker->checked ? count - 1 - position : position;
}

// Makes a ring of the scheduler and the live lanes.
static void link_live_lanes(Worker *worker, Lane *wave) {
  Lane *last = &worker->scheduler;
  for (uint32_t position = 0; position < sw_wave_size; position++) {
    uint32_t lane = in_running_order(worker, position, sw_wave_size);
    if (worker->live >> lane & 1) last = last->next = &wave[lane];
  }
  last->next = &worker->scheduler;
}

// Returns the barrier at which the wave waits, or null once all its lanes have returned.
static const Site *run_wave_to_barrier(Worker *worker, Lane *wave) {
  link_live_lanes(worker, wave);
  while (worker->live) {
    worker->site = NULL;
    worker->exited = 0;
    switch_fiber(worker->scheduler.next, &worker->scheduler);
    worker->round++;
    if (worker->exited) {
      worker->live &= ~worker->exited;
      link_live_lanes(worker, wave);
    }
    if (!worker->site || !worker->site->resolve) return worker->site;
    worker->site->resolve(worker);
  }
  return NULL;
}

static inline uint32_t lanes_in_wave(const Worker *worker, uint32_t wave) {
  uint32_t remaining = worker->lane_count - wave * sw_wave_size;
  return remaining < sw_wave_size ? remaining : sw_wave_size;
}

static void run_waves_as_fibers(Worker *worker, uint32_t wave_count) {
  uint64_t live[MAX_WAVES];
  for (uint32_t wave = 0; wave < wave_count; wave++) live[wave] = lowest_bits(lanes_in_wave(worker, wave));
  for (uint32_t lane = 0; lane < worker->lane_count; lane++)
    start_fiber(&worker->lanes[lane], run_lane_as_fiber);

  const Site *barrier;
  do {
    barrier = NULL;
    worker->first_round_since_barrier = worker->round;
    for (uint32_t position = 0; position < wave_count; position++) {
      uint32_t wave = in_running_order(worker, position, wave_count);
      worker->first_round_of_wave = worker->round;
      worker->live = live[wave];
      const Site *reached = run_wave_to_barrier(worker, &worker->lanes[wave * sw_wave_size]);
      live[wave] = worker->live;
      if (reached && barrier && reached != barrier)
        fault(worker, worker->first_at_site,
              "reached %s while another wave waits at %s; every live lane must reach both", reached->name,
              barrier->name);
      if (reached) barrier = reached;
    }
  } while (barrier);
}

static void run_waves_as_calls(Worker *worker, uint32_t wave_count) {
  worker->first_round_since_barrier = worker->round;
  for (uint32_t position = 0; position < wave_count; position++, worker->round++) {
    uint32_t wave = in_running_order(worker, position, wave_count);
    uint32_t count = lanes_in_wave(worker, wave);
    worker->first_round_of_wave = worker->round;
    for (uint32_t lane = 0; lane < count; lane++)
      run_lane(&worker->lanes[wave * sw_wave_size + in_running_order(worker, lane, count)]);
  }
}

void run_workgroup(Worker *worker) {
  uint32_t wave_count = (worker->lane_count + sw_wave_size - 1) / sw_wave_size;
  memset(worker->lds, POISON, worker->lds_bytes);
  if (sw_has_sites)
    run_waves_as_fibers(worker, wave_count);
  else
    run_waves_as_calls(worker, wave_count);
}
