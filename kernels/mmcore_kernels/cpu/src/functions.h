// Exponentials and activations on vectors.
#pragma once

#include "simd.h"

constexpr float kLog2e = 1.44269504f;

// 2^x for x < 128; exactly 0 from -127 down. The short series is good to 6e-5, which is far below
// the rounding of a bfloat16 result.
template <bool kShort = false>
INLINE vf power_of_two(vf x) {
  const vf shifter = splat(0x1.8p23f + 127);  // leaves round(x) + 127 in the low bits
  x = max_of(splat(-127), x);
  vf shifted = x + shifter;
  vf fraction = x - (shifted - shifter);
  vf series = splat(9.61812911e-3f);
  if constexpr (!kShort) {
    vf tail = mul_add(splat(1.52527338e-5f), fraction, splat(1.54035304e-4f));
    series = mul_add(mul_add(tail, fraction, splat(1.33335581e-3f)), fraction, series);
  }
  series = mul_add(series, fraction, splat(5.55041087e-2f));
  series = mul_add(series, fraction, splat(2.40226507e-1f));
  series = mul_add(series, fraction, splat(6.93147181e-1f));
  return mul_add(series, fraction, splat(1)) * (vf)((vu)shifted << 23);
}

#if defined(__AVX512F__)
// 2^x, good to 1e-4, for attention's weights in bfloat16.
INLINE vf weight_of(vf x) {
  const vf fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  vf series = mul_add(splat(0.07802452f), fraction, splat(0.22606716f));
  series = mul_add(mul_add(series, fraction, splat(0.69583356f)), fraction, splat(0.99992522f));
  return _mm512_scalef_ps(series, x);
}
#endif

// x * sigmoid(gate)
INLINE vf gated_by(vf x, vf gate) {
  return x / (1.0f + power_of_two(min_of(splat(126), gate * -kLog2e)));
}

// The error function follows Abramowitz and Stegun 7.1.26, good to 1.5e-7.
INLINE vf exact_gelu(vf x) {
  vf z = (vf)((vu)x & 0x7fffffff) * 0.70710678f;
  vf t = 1.0f / mul_add(z, splat(0.3275911f), splat(1));
  vf series = mul_add(t, splat(1.061405429f), splat(-1.453152027f));
  series = mul_add(series, t, splat(1.421413741f));
  series = mul_add(series, t, splat(-0.284496736f));
  series = mul_add(series, t, splat(0.254829592f));
  vf tail = 0.5f * series * t * power_of_two(z * z * -kLog2e);
  return x * (x < 0 ? tail : 1.0f - tail);
}

enum Activation : i64 { kIdentity, kSilu, kGelu, kGeluTanh, kQuickGelu, kSigmoid };

INLINE vf activate(Activation activation, vf x) {
  switch (activation) {
    case kSilu: return gated_by(x, x);
    case kGelu: return exact_gelu(x);
    case kGeluTanh: return gated_by(x, x * mul_add(x * x, splat(0.0713548163f), splat(1.59576912f)));
    case kQuickGelu: return gated_by(x, x * 1.702f);
    case kSigmoid: return gated_by(splat(1), x);
    default: return x;
  }
}
