// The hardware's scalar instructions. The transcendental ones flush f32 denormals, in and out.
#include <float.h>
#include <math.h>

static inline float flushed(float x) { return fabsf(x) < FLT_MIN ? copysignf(0, x) : x; }

float sw_rcp(float x) { return flushed(1 / flushed(x)); }
float sw_rsq(float x) { return 1 / sqrt(flushed(x)); }
float sw_sqrt(float x) { return sqrtf(flushed(x)); }
float sw_exp2(float x) { return flushed(exp2f(x)); }
float sw_log(float x) { return log2f(flushed(x)); }

float sw_fmed3(float a, float b, float c) {
  if (isnan(a) || isnan(b) || isnan(c)) return fminf(fminf(a, b), c);
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

// To the nearest e4m3, ties to even. What is too large becomes NaN.
static unsigned fp8_code(float x, int is_fnuz) {
  const int least_exponent = is_fnuz ? -7 : -6;
  const unsigned sign = signbit(x) ? 0x80 : 0, nan = is_fnuz ? 0x80 : sign | 0x7F;
  if (!isfinite(x)) return nan;
  const int exponent = fabsf(x) < ldexpf(1, least_exponent) ? least_exponent : ilogbf(x);
  const unsigned size = 8 * (exponent - least_exponent) + rintf(ldexpf(fabsf(x), 3 - exponent));
  if (size > (is_fnuz ? 0x7F : 0x7E)) return nan;
  return is_fnuz && !size ? 0 : sign | size;
}

unsigned sw_cvt_pk_fp8(float first, float second, unsigned old, int is_high, int is_fnuz) {
  const unsigned pair = fp8_code(first, is_fnuz) | fp8_code(second, is_fnuz) << 8;
  return is_high ? (old & 0xFFFF) | pair << 16 : (old & 0xFFFF0000) | pair;
}
