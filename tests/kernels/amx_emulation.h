// AMX tiles in software, as Intel's manual defines them, so that any AVX-512 machine tests amx.h.
#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated {

inline thread_local unsigned char tiles[8][16][64];
inline thread_local bool configured = false;

inline void configure(const void* config) {
  auto* bytes = (const unsigned char*)config;
  configured = bytes[0] == 1;
  for (int t = 0; t < 8; t++) configured &= bytes[16 + 2 * t] == 64 && bytes[48 + t] == 16;
}

inline auto& tile(int t) {
  if (!configured) abort();
  return tiles[t];
}

inline float half(const unsigned char* row, int index) {
  uint32_t bits = uint32_t(row[2 * index] | row[2 * index + 1] << 8) << 16;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

inline void dot(int c, int a, int b) {
  for (int m = 0; m < 16; m++) {
    for (int k = 0; k < 16; k++) {
      for (int n = 0; n < 16; n++) {
        ((float*)tile(c)[m])[n] += half(tile(a)[m], 2 * k) * half(tile(b)[k], 2 * n) +
                                   half(tile(a)[m], 2 * k + 1) * half(tile(b)[k], 2 * n + 1);
      }
    }
  }
}

inline void dot_bytes(int c, int a, int b) {  // signed by unsigned
  for (int m = 0; m < 16; m++) {
    for (int k = 0; k < 64; k++) {
      for (int n = 0; n < 16; n++) {
        ((int32_t*)tile(c)[m])[n] += (int8_t)tile(a)[m][k] * tile(b)[k / 4][4 * n + k % 4];
      }
    }
  }
}

inline void load(int t, const void* from, long stride) {
  for (int r = 0; r < 16; r++) memcpy(tile(t)[r], (const char*)from + r * stride, 64);
}

inline void store(int t, void* to, long stride) {
  for (int r = 0; r < 16; r++) memcpy((char*)to + r * stride, tile(t)[r], 64);
}

}  // namespace emulated

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#undef _tile_dpbsud
#define _tile_loadconfig emulated::configure
#define _tile_release() (emulated::configured = false)
#define _tile_loadd emulated::load
#define _tile_stored emulated::store
#define _tile_zero(t) memset(emulated::tile(t), 0, 1024)
#define _tile_dpbf16ps emulated::dot
#define _tile_dpbsud emulated::dot_bytes
