// Vector types and conversions. The compiler flags of each build choose their width.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using i64 = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float vf __attribute__((vector_size(kLanes * 4)));
typedef uint32_t vu __attribute__((vector_size(kLanes * 4)));
typedef uint16_t vh __attribute__((vector_size(kLanes * 2)));
typedef int32_t vi __attribute__((vector_size(kLanes * 4)));
typedef int8_t vb __attribute__((vector_size(kLanes)));

struct bf16 { uint16_t bits; };
struct f16 { uint16_t bits; };

enum Dtype : i64 { kFloat32, kBfloat16, kFloat16 };

// Calls `body` with a value of the element type that `dtype` names.
template <class Body>
INLINE auto with_type(Dtype dtype, Body body) {
  if (dtype == kBfloat16) return body(bf16{});
  if (dtype == kFloat16) return body(f16{});
  return body(float{});
}

INLINE i64 size_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

template <class V>
INLINE V load_bits(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store_bits(void* to, V value) { memcpy(to, &value, sizeof value); }

INLINE vf splat(float x) { return x - vf{}; }

// Spelled out, so that every caller rounds alike whatever the optimiser would have fused.
INLINE vf mul_add(vf a, vf b, vf c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vf{fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]),
            fmaf(a[3], b[3], c[3])};
#else
  return a * b + c;
#endif
}

// Both return `b` where either side is NaN.
INLINE vf max_of(vf a, vf b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

INLINE vf min_of(vf a, vf b) {
#if defined(__AVX512F__)
  return _mm512_min_ps(a, b);
#else
  return -max_of(-a, -b);
#endif
}

#if defined(__AVX512F__)
INLINE vf larger_magnitude(vf a, vf b) { return _mm512_range_ps(a, b, 0b1011); }
#endif

INLINE float sum_lanes(vf x) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(x);
#else
  float sum = 0;
  for (int i = 0; i < kLanes; i++) sum += x[i];
  return sum;
#endif
}

INLINE float max_lane(vf x) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(x);
#else
  float best = x[0];
  for (int i = 1; i < kLanes; i++) best = std::max(best, x[i]);
  return best;
#endif
}

INLINE uint32_t sum_lanes(vu x) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_epi32((__m512i)x);
#else
  uint32_t sum = 0;
  for (int i = 0; i < kLanes; i++) sum += x[i];
  return sum;
#endif
}

INLINE int32_t max_lane(vi x) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_epi32((__m512i)x);
#else
  int32_t best = x[0];
  for (int i = 1; i < kLanes; i++) best = std::max(best, x[i]);
  return best;
#endif
}

INLINE vi lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_bits<vi>(kNumbers);
}

INLINE vu widen(const void* from) {
#if defined(__AVX512F__)
  return (vu)_mm512_cvtepu16_epi32(load_bits<__m256i>(from));
#elif defined(__AVX2__)
  return (vu)_mm256_cvtepu16_epi32(load_bits<__m128i>(from));
#else
  return __builtin_convertvector(load_bits<vh>(from), vu);
#endif
}

INLINE vf load(const float* from) { return load_bits<vf>(from); }
INLINE vf load(const bf16* from) { return (vf)(widen(from) << 16); }

INLINE vf load(const f16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load_bits<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_bits<__m128i>(from));
#else
  vu half = widen(from);
  vu magnitude = (vu)((vf)((half & 0x7fff) << 13) * 0x1p112f);
  magnitude = (half & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : magnitude;
  return (vf)(magnitude | (half & 0x8000) << 16);
#endif
}

INLINE void store(float* to, vf x) { store_bits(to, x); }

INLINE void store(bf16* to, vf x) {
#if defined(__AVX512BF16__)
  store_bits(to, _mm512_cvtneps_pbh(x));
#else
  vu bits = (vu)x;
  vu rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_bits(to, __builtin_convertvector(x == x ? rounded : vu{} + 0x7fc0, vh));
#endif
}

INLINE void store(f16* to, vf x) {
#if defined(__AVX512F__)
  store_bits(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  store_bits(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  vu magnitude = (vu)x & 0x7fffffff;
  vu normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  vu subnormal = (vu)((vf)magnitude + 0.5f) - 0x3f000000;
  vu half = magnitude < 0x38800000 ? subnormal : normal;
  half = magnitude >= 0x477ff000 ? vu{} + 0x7c00 : half;
  half = magnitude > 0x7f800000 ? vu{} + 0x7e00 : half;
  store_bits(to, __builtin_convertvector(half | ((vu)x >> 16 & 0x8000), vh));
#endif
}

// The first `count` lanes only; the others load as zero.
template <class T>
INLINE vf load(const T* from, i64 count) {
  if (count >= kLanes) return load(from);
  T part[kLanes] = {};
  memcpy(part, from, count * sizeof(T));
  return load(part);
}

template <class T>
INLINE void store(T* to, vf x, i64 count) {
  if (count >= kLanes) return store(to, x);
  T part[kLanes];
  store(part, x);
  memcpy(to, part, count * sizeof(T));
}

// Copies `count` values, then writes zeros up to `padded`.
template <class From, class To>
inline void convert(const From* from, To* to, i64 count, i64 padded = 0) {
  if constexpr (std::is_same_v<From, To>) {
    memcpy(to, from, count * sizeof(To));
  } else {
    for (i64 i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
  }
  if (padded > count) memset(to + count, 0, (padded - count) * sizeof(To));
}

inline void load_row(Dtype dtype, const void* base, i64 offset, float* to, i64 count) {
  with_type(dtype, [&](auto t) { convert((const decltype(t)*)base + offset, to, count); });
}

inline void store_row(Dtype dtype, void* base, i64 offset, const float* from, i64 count) {
  with_type(dtype, [&](auto t) { convert(from, (decltype(t)*)base + offset, count); });
}
