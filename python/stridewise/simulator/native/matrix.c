// The matrix instructions: D = A B + C, with operands that the kernel has widened to f32.
//
// In the formulas, `l` is the lane and `e` the position in its vector. B is laid out like A, with n for m.
#include <math.h>
#include <string.h>

#include "simulator.h"

#define INLINE [[gnu::always_inline]] static inline
#define UNROLLED _Pragma("clang loop unroll(full)")

enum { MAX_SIDE = 32, MAX_DEPTH = 64 };

typedef enum { MFMA, WMMA_GFX11, WMMA_GFX12, WMMA_GFX12_BYTES } Family;

// The instruction multiplies side × depth by depth × side.
typedef struct {
  Family family;
  int side, depth;
} Shape;

INLINE int wave_size(Shape shape) { return shape.family == MFMA ? 64 : 32; }

INLINE int inputs_per_lane(Shape shape) {
  return shape.family == WMMA_GFX11 ? 16 : shape.depth * shape.side / wave_size(shape);
}

INLINE int outputs_per_lane(Shape shape) { return shape.side * shape.side / wave_size(shape); }

// For A, m = l % side. `group` is l / side.
INLINE int input_k(Shape shape, int group, int e) {
  switch (shape.family) {
    case MFMA:
    case WMMA_GFX12_BYTES: return inputs_per_lane(shape) * group + e;
    case WMMA_GFX11: return e;
    case WMMA_GFX12: return 8 * (e / 4) + 4 * group + e % 4;
  }
}

// For C and D, n = l % side.
INLINE int output_m(Shape shape, int group, int e) {
  switch (shape.family) {
    case MFMA: return 4 * group + e % 4 + (256 / shape.side) * (e / 4);
    case WMMA_GFX11: return 2 * e + group;
    case WMMA_GFX12:
    case WMMA_GFX12_BYTES: return 8 * group + e;
  }
}

INLINE void require_valid_operands(Worker *worker, Shape shape) {
  if (worker->live != lowest_bits(wave_size(shape)))
    fault(worker, worker->first_at_site, "only %d of the wave's %d lanes reach %s",
          __builtin_popcountll(worker->live), wave_size(shape), worker->site->name);
  if (shape.family != WMMA_GFX11) return;
  size_t half_wave_bytes = 16 * 16 * sizeof(float);
  for (int operand = 0; operand < 2; operand++) {
    const char *values = worker->exchange.operands[operand];
    if (memcmp(values, values + half_wave_bytes, half_wave_bytes))
      fault(worker, worker->first_at_site, "lanes 16 to 31 must hold the same %c as lanes 0 to 15 in %s",
            "AB"[operand], worker->site->name);
  }
}

INLINE void multiply(Worker *worker, Shape shape) {
  require_valid_operands(worker, shape);
  const int side = shape.side, groups = wave_size(shape) / side;
  const int inputs = inputs_per_lane(shape), outputs = outputs_per_lane(shape);
  const float *a_of_lanes = (float *)worker->exchange.operands[0];
  const float *b_of_lanes = (float *)worker->exchange.operands[1];
  const float *c_of_lanes = (float *)worker->exchange.operands[2];
  float *d_of_lanes = (float *)worker->exchange.result;

  float a[MAX_DEPTH][MAX_SIDE], b[MAX_DEPTH][MAX_SIDE];
  for (int group = 0; group < groups; group++)
    for (int m = 0; m < side; m++)
      UNROLLED for (int e = 0; e < inputs; e++) {
        a[input_k(shape, group, e)][m] = a_of_lanes[(group * side + m) * inputs + e];
        b[input_k(shape, group, e)][m] = b_of_lanes[(group * side + m) * inputs + e];
      }

  for (int n = 0; n < side; n++) {
    float column[MAX_SIDE];
    UNROLLED for (int group = 0; group < groups; group++)
      UNROLLED for (int e = 0; e < outputs; e++)
        column[output_m(shape, group, e)] = c_of_lanes[(group * side + n) * outputs + e];
    UNROLLED for (int k = 0; k < shape.depth; k++)
      UNROLLED for (int m = 0; m < side; m++) column[m] += a[k][m] * b[k][n];
    UNROLLED for (int group = 0; group < groups; group++)
      UNROLLED for (int e = 0; e < outputs; e++)
        d_of_lanes[(group * side + n) * outputs + e] = column[output_m(shape, group, e)];
  }
}

void sw_mfma_16x16x4(Worker *worker) { multiply(worker, (Shape){MFMA, 16, 4}); }
void sw_mfma_16x16x8(Worker *worker) { multiply(worker, (Shape){MFMA, 16, 8}); }
void sw_mfma_16x16x16(Worker *worker) { multiply(worker, (Shape){MFMA, 16, 16}); }
void sw_mfma_16x16x32(Worker *worker) { multiply(worker, (Shape){MFMA, 16, 32}); }
void sw_mfma_16x16x64(Worker *worker) { multiply(worker, (Shape){MFMA, 16, 64}); }
void sw_mfma_32x32x2(Worker *worker) { multiply(worker, (Shape){MFMA, 32, 2}); }
void sw_mfma_32x32x4(Worker *worker) { multiply(worker, (Shape){MFMA, 32, 4}); }
void sw_mfma_32x32x8(Worker *worker) { multiply(worker, (Shape){MFMA, 32, 8}); }
void sw_mfma_32x32x16(Worker *worker) { multiply(worker, (Shape){MFMA, 32, 16}); }
void sw_wmma_gfx11(Worker *worker) { multiply(worker, (Shape){WMMA_GFX11, 16, 16}); }
void sw_wmma_gfx12(Worker *worker) { multiply(worker, (Shape){WMMA_GFX12, 16, 16}); }
void sw_wmma_gfx12_bytes(Worker *worker) { multiply(worker, (Shape){WMMA_GFX12_BYTES, 16, 16}); }

// CDNA4's scaled MFMA, 16 × 16 × 128. Its operands come as they are in the registers.
enum { E4M3 = 0, E5M2 = 1, E2M1 = 4, SCALED_DEPTH = 128, BLOCK = 32 };

typedef struct {
  float sums[4];
  // For A and for B.
  uint32_t scales[2], formats[2];
} ScaledLane;

static float decode(unsigned code, int format) {
  const int bits = format == E2M1 ? 4 : 8, mantissa = format == E4M3 ? 3 : format == E5M2 ? 2 : 1;
  const int bias = (1 << (bits - mantissa - 2)) - 1, size = code & ((1 << (bits - 1)) - 1);
  const int exponent = size >> mantissa, fraction = size & ((1 << mantissa) - 1);
  float value = ldexpf(fraction + (exponent ? 1 << mantissa : 0), (exponent ? exponent : 1) - bias - mantissa);
  if (format == E4M3 && size == 0x7F) value = NAN;
  if (format == E5M2 && exponent == 31) value = fraction ? NAN : INFINITY;
  return code >> (bits - 1) ? -value : value;
}

// A lane of group g holds k from 32g in fp4, and from 16g and 64 + 16g in fp8. It has the scale of block g.
static double scaled_element(Worker *worker, int operand, int m, int k) {
  const ScaledLane *lanes = (ScaledLane *)worker->exchange.operands[2];
  const uint8_t(*bytes)[32] = (void *)worker->exchange.operands[operand];
  const int format = lanes->formats[operand], scale = lanes[k / BLOCK * 16 + m].scales[operand] & 0xFF;
  const unsigned code = format == E2M1 ? bytes[k / 32 * 16 + m][k % 32 / 2] >> k % 2 * 4 & 0xF
                                       : bytes[k % 64 / 16 * 16 + m][k / 64 * 16 + k % 16];
  return scale == 0xFF ? NAN : ldexp(decode(code, format), scale - 127);
}

void sw_mfma_scaled(Worker *worker) {
  const Shape shape = {MFMA, 16, SCALED_DEPTH};
  require_valid_operands(worker, shape);
  double factors[2][16][SCALED_DEPTH];
  for (int operand = 0; operand < 2; operand++)
    for (int m = 0; m < 16; m++)
      for (int k = 0; k < SCALED_DEPTH; k++) factors[operand][m][k] = scaled_element(worker, operand, m, k);
  for (int lane = 0; lane < 64; lane++)
    for (int e = 0; e < 4; e++) {
      const double *a = factors[0][output_m(shape, lane / 16, e)], *b = factors[1][lane % 16];
      double sum = ((ScaledLane *)worker->exchange.operands[2])[lane].sums[e];
      for (int k = 0; k < SCALED_DEPTH; k++) sum += a[k] * b[k];
      ((float *)worker->exchange.result)[4 * lane + e] = sum;
    }
}
