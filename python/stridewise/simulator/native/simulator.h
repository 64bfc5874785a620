// What the parts of the runtime share with each other and with a translated kernel.
#pragma once

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_WAVE_SIZE = 64, MAX_WAVES = 32, MAX_OPERAND_BYTES = 64, MESSAGE_BYTES = 512 };

typedef struct Worker Worker;

typedef enum : uint32_t { ARGUMENT, CONSTANT, LDS, PRIVATE } Space;

// One allocation. A kernel's pointer holds the index of a region and an offset into it.
typedef struct {
  char *base;
  uint64_t size;
  const char *name;
  Space space;
  uint32_t lane_stride;
} Region;

// A place in the kernel where lanes meet.
typedef struct {
  // Computes every lane's result once all have arrived. A workgroup barrier has none.
  void (*resolve)(Worker *);
  const char *name;
} Site;

// A wave operation's operands and result. Each is an array of one value a lane, without gaps.
typedef struct {
  _Alignas(64) char operands[3][MAX_WAVE_SIZE * MAX_OPERAND_BYTES];
  char result[MAX_WAVE_SIZE * MAX_OPERAND_BYTES];
} Exchange;

// A NaN in every float type.
enum { POISON = 0xff };

// A load to LDS that has been issued but not awaited. The hardware counts no more than 63.
enum { MAX_COPIES = 64, MAX_COPY_BYTES = 16 };

typedef struct {
  uint64_t pointer, size;
  char value[MAX_COPY_BYTES];
} Copy;

typedef struct Lane {
  void *stack_pointer;  // First, for switch_fiber.
  struct Lane *next;    // Who runs when this lane stops.
  Worker *worker;
  char *stack_top;
  uint32_t index;  // Within the workgroup.
  uint32_t id[3];
  Copy *copies;  // A ring of MAX_COPIES.
  uint32_t copies_started, copies_landed;
} Lane;

// When a byte of LDS was touched, and by which lane.
typedef struct {
  uint64_t round : 54, lane : 10;
} Touch;

typedef struct {
  Touch write, first_read_since_barrier, first_read_of_round;
  bool is_pending;
} History;

// Where each lane pointed, the first times that it executed each of the kernel's loads and stores.
enum { TRACED_EXECUTIONS = 64 };

typedef struct {
  uint32_t bytes, writes;
  Space space;
} Access;

typedef struct {
  Access *accesses;      // [access]
  uint32_t *executions;  // [access][lane]
  uint64_t *pointers;    // [access][TRACED_EXECUTIONS][lane]
} Trace;

// A host thread, which runs one workgroup at a time, and in it one wave at a time.
struct Worker {
  Exchange exchange;
  const Site *site;  // Where this round's lanes have stopped.
  const Lane *first_at_site;
  Lane scheduler;
  Lane *lanes;
  uint32_t lane_count;
  uint32_t workgroup[3];
  uint64_t live;    // The running wave's lanes that had not returned before this round.
  uint64_t exited;  // And those that have returned in it.
  bool checked;
  const Trace *trace;

  Region *regions;
  char *lds;
  size_t lds_bytes;
  History *lds_history;

  // In a round, each lane of one wave runs to its next site. These order the accesses to LDS.
  uint64_t round, first_round_of_wave, first_round_since_barrier;

  jmp_buf on_fault;
  char message[MESSAGE_BYTES];
};

// The translated kernel defines these.
void sw_kernel(Lane *lane, Exchange *exchange, uint32_t lane_in_wave, const uint32_t *workitem,
               const uint32_t *workgroup);
extern const Region sw_regions[];
extern const uint32_t sw_region_count, sw_wave_size;
extern const bool sw_has_sites;

// Abandons the workgroup. `lane` is null when no single lane is to blame.
[[noreturn, gnu::cold, gnu::format(printf, 3, 4)]] void fault(Worker *worker, const Lane *lane,
                                                              const char *format, ...);

void run_workgroup(Worker *worker);

// Lands the lane's oldest loads to LDS, until only so many are pending.
void sw_await_copies(Lane *lane, uint64_t pending);

// Makes the next switch to `lane` call `entry(lane)` on the lane's own stack.
void start_fiber(Lane *lane, void (*entry)(Lane *));
void switch_fiber(Lane *to, Lane *from);

static inline uint64_t lowest_bits(uint32_t count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }
