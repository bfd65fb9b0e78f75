// Pillow's resampling of 8-bit RGB, in the same integer arithmetic but on many bytes at once.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#define EXPORT extern "C" __attribute__((visibility("default")))
#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

namespace {

using i64 = int64_t;

constexpr int kFractionBits = 22;
constexpr i64 kLanes = 64;         // bytes that are blended at once
constexpr i64 kRows = kLanes / 4;  // that the horizontal pass takes at once, with 4 bytes a pixel

enum Filter : i64 { kLanczos = 1, kBilinear = 2, kBicubic = 3 };  // Pillow's numbers

double sinc(double x) { return x == 0 ? 1 : std::sin(x * M_PI) / (x * M_PI); }

double response(Filter filter, double x) {
  if (filter == kLanczos) return -3 <= x && x < 3 ? sinc(x) * sinc(x / 3) : 0;
  x = std::abs(x);
  if (filter == kBilinear) return x < 1 ? 1 - x : 0;
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// One row of a table: an output is a weighted sum of `count` inputs, from `first` on.
struct Window {
  explicit Window(const int32_t* row) : first(row[0]), count(row[1]), weights(row + 2) {}
  i64 first, count;
  const int32_t* weights;
};

// The window's sum over lines that lie `stride` apart, for `bytes` of each.
__attribute__((always_inline)) inline void blend(Window window, const uint8_t* lines, i64 stride,
                                                 uint8_t* __restrict out, i64 bytes) {
  int32_t sums[kLanes];
  for (i64 i = 0; i < bytes; i++) sums[i] = 1 << (kFractionBits - 1);
  for (i64 tap = 0; tap < window.count; tap++) {
    const uint8_t* line = lines + (window.first + tap) * stride;
    const int32_t weight = window.weights[tap];
    for (i64 i = 0; i < bytes; i++) sums[i] += line[i] * weight;
  }
  for (i64 i = 0; i < bytes; i++) out[i] = std::min(std::max(sums[i] >> kFractionBits, 0), 255);
}

}  // namespace

// Fills a table of `outputs` rows, each of `pitch` numbers. `support` is the filter's half width.
EXPORT void mmcore_windows(Filter filter, i64 support, i64 inputs, i64 outputs, int32_t* table,
                           i64 pitch) {
  const double scale = double(inputs) / outputs, stretch = std::max(scale, 1.0);
  const double reach = support * stretch, shrink = 1 / stretch;
  for (i64 output = 0; output < outputs; output++, table += pitch) {
    const double centre = (output + 0.5) * scale;
    const i64 first = std::max<i64>(centre - reach + 0.5, 0);
    const i64 count = std::min<i64>(centre + reach + 0.5, inputs) - first;
    auto weight = [&](i64 tap) { return response(filter, (first + tap - centre + 0.5) * shrink); };
    double total = 0;
    for (i64 tap = 0; tap < count; tap++) total += weight(tap);
    table[0] = first, table[1] = count;
    for (i64 tap = 0; tap < count; tap++) {
      const double share = weight(tap) / total * (1 << kFractionBits);
      table[2 + tap] = share + (share < 0 ? -0.5 : 0.5);
    }
  }
}

// Turns a few rows into columns, so that a column is blended as a row is in the vertical pass.
// `scratch` has kLanes bytes for each input column and each output column.
EXPORT WIDEST_VECTORS void mmcore_resize_across(const int32_t* table, i64 pitch, const uint8_t* in,
                                                i64 in_width, uint8_t* out, i64 out_width,
                                                i64 height, uint8_t* scratch) {
  uint8_t* blended = scratch + in_width * kLanes;
  for (i64 top = 0; top < height; top += kRows) {
    const i64 rows = std::min(kRows, height - top);
    // A pixel moves as 4 bytes, but for a row's last, after which the array may end.
    for (i64 x = 0; x < in_width; x++) {
      for (i64 row = 0; row < rows; row++) {
        uint8_t* to = scratch + x * kLanes + row * 4;
        const uint8_t* from = in + ((top + row) * in_width + x) * 3;
        x + 1 < in_width ? std::memcpy(to, from, 4) : std::memcpy(to, from, 3);
      }
    }
    for (i64 x = 0; x < out_width; x++)
      blend(Window(table + x * pitch), scratch, kLanes, blended + x * kLanes, kLanes);
    for (i64 row = 0; row < rows; row++) {
      uint8_t* to = out + (top + row) * out_width * 3;
      const uint8_t* from = blended + row * 4;
      for (i64 x = 1; x < out_width; x++, to += 3, from += kLanes) std::memcpy(to, from, 4);
      std::memcpy(to, from, 3);
    }
  }
}

EXPORT WIDEST_VECTORS void mmcore_resize_down(const int32_t* table, i64 pitch, const uint8_t* in,
                                              uint8_t* out, i64 out_height, i64 row_bytes) {
  for (i64 y = 0; y < out_height; y++, out += row_bytes) {
    const Window window(table + y * pitch);
    i64 at = 0;
    for (; at + kLanes <= row_bytes; at += kLanes)
      blend(window, in + at, row_bytes, out + at, kLanes);
    blend(window, in + at, row_bytes, out + at, row_bytes - at);
  }
}
