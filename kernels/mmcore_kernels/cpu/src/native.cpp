// The library's C interface. setup.py builds it once for each instruction set.
#include "attention.h"
#include "coarsen.h"
#include "experts.h"
#include "linear_int16.h"
#include "linear_packed.h"
#include "low_rank.h"
#include "quantise_int4.h"
#include "recurrent.h"
#include "tower_attention.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

// Mirrors calls.py. Every field is eight bytes, and every operation starts with its row count.
struct Call {
  enum Kind : i64 {
    kLinear, kNorm, kRotate, kEmbed, kWriteKv, kAttention, kQuantise, kLinearPacked, kTowerAttention,
    kGate, kRoute, kExperts, kConvolve, kDeltaRule, kQuantiseInt4, kActivate, kLowRank, kCoarsen,
    kToInt16 = 18, kLinearInt16
  } kind;
  union {
    i64 words[31];
    Linear linear;
    Norm norm;
    Rotate rotate;
    Embed embed;
    WriteKv write_kv;
    Attention attention;
    Quantise quantise;
    LinearPacked linear_packed;
    TowerAttention tower_attention;
    Gate gate;
    Route route;
    Experts experts;
    Convolve convolve;
    DeltaRule delta_rule;
    QuantiseInt4 quantise_int4;
    Activate activate;
    LowRank low_rank;
    Coarsen coarsen;
    ToInt16 to_int16;
    LinearInt16 linear_int16;
  };
};
static_assert(sizeof(Call) == 32 * 8);

// Raised together with VERSION in calls.py, whenever a call changes or is added.
EXPORT int mmcore_version() { return 4; }

// Runs `calls` in order. Those over `padded_rows` rows run over the first `live_rows` only.
// Returns 1 if scratch memory could not be had, and then nothing has run.
EXPORT int mmcore_run(const Call* calls, i64 count, i64 padded_rows, i64 live_rows, i64 threads) {
  static thread_local Team team;
  team.threads = threads;
  team.phases.clear();
  try {
    for (i64 i = 0; i < count; i++) {
      Call call = calls[i];
      if (call.words[0] == padded_rows) call.words[0] = live_rows;
      if (call.words[0] == 0) continue;
      switch (call.kind) {
        case Call::kLinear: plan(call.linear, team); break;
        case Call::kNorm: plan(call.norm, team); break;
        case Call::kRotate: plan(call.rotate, team); break;
        case Call::kEmbed: plan(call.embed, team); break;
        case Call::kWriteKv: plan(call.write_kv, team); break;
        case Call::kAttention: plan(call.attention, team); break;
        case Call::kQuantise: plan(call.quantise, team); break;
        case Call::kLinearPacked: plan(call.linear_packed, team); break;
        case Call::kTowerAttention: plan(call.tower_attention, team); break;
        case Call::kGate: plan(call.gate, team); break;
        case Call::kRoute: plan(call.route, team); break;
        case Call::kExperts: plan(call.experts, team); break;
        case Call::kConvolve: plan(call.convolve, team); break;
        case Call::kDeltaRule: plan(call.delta_rule, team); break;
        case Call::kQuantiseInt4: plan(call.quantise_int4, team); break;
        case Call::kActivate: plan(call.activate, team); break;
        case Call::kLowRank: plan(call.low_rank, team); break;
        case Call::kCoarsen: plan(call.coarsen, team); break;
        case Call::kToInt16: plan(call.to_int16, team); break;
        case Call::kLinearInt16: plan(call.linear_int16, team); break;
      }
    }
    team.run([] { return ThreadState(); });
  } catch (const std::bad_alloc&) {
    return 1;
  }
  return 0;
}

// Whether this build, on this machine, can multiply kE4m3Pairs.
EXPORT int mmcore_reads_e4m3_pairs() {
#if defined(__AVX512BF16__)
  return __builtin_cpu_supports("avx512vbmi") != 0;
#else
  return 0;
#endif
}

// Whether linear_int16.h beats bfloat16 here. On Intel's cores, its additions would take the place
// of multiplications.
EXPORT int mmcore_prefers_int16() {
#if defined(__AVX512BF16__) && !defined(MMCORE_AMX)
  return __builtin_cpu_is("amd") != 0;
#else
  return 0;
#endif
}

// How many of library.py's instruction sets, after the portable one, this machine can run.
EXPORT int mmcore_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq")) return 1;
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 1, &a, &b, &c, &d) || !(a >> 5 & 1)) return 2;  // AVX512-BF16
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  if (!(d >> 22 & 1) || !(d >> 24 & 1) || !(d >> 25 & 1)) return 3;  // AMX-BF16, -TILE and -INT8
#if defined(__linux__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return 4;
#endif
  return 3;
#else
  return 0;
#endif
}
