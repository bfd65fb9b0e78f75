// Runs a list of phases, each a set of independent tasks, inside one parallel region.
#pragma once

#include <omp.h>
#include <sched.h>

#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "simd.h"

// Aligned memory that only grows, and forgets its contents when it does.
class Buffer {
 public:
  ~Buffer() { free(data_); }
  char* data() const { return data_; }

  void reserve(i64 bytes) {
    if (bytes <= size_) return;
    char* larger = (char*)aligned_alloc(4096, round_up(bytes, 4096));
    if (!larger) throw std::bad_alloc();
    free(data_);
    data_ = larger;
    size_ = bytes;
  }

 private:
  char* data_ = nullptr;
  i64 size_ = 0;
};

struct Span {
  const void* start = nullptr;
  i64 bytes = 0;
};

struct Phase {
  i64 tasks;
  i64 scratch_bytes;  // private to the thread that runs a task
  std::function<void(i64 task, char* scratch)> run;
  // Multiplies `tasks`, if an earlier phase has to count them. It is not kept in the shared memory,
  // which a later operation may have overwritten by the time that a slow thread looks.
  std::shared_ptr<const i64> factor = nullptr;
  Span reads = {};  // weights that its tasks read in order
};

class Team {
 public:
  int threads = 1;
  std::vector<Phase> phases;
  Buffer shared;  // carries results from one phase of an operation to the next

  // Threads wait for a phase's tasks, not for each other, so one that the system has put to sleep
  // between tasks holds nobody up.
  template <class Enter>
  void run(Enter enter) {
    i64 stride = 0;
    for (const Phase& phase : phases) stride = std::max(stride, round_up(phase.scratch_bytes, 4096));
    scratch_.reserve(stride * threads);
    std::vector<Counter> counters(phases.size() * (threads + 1));
#pragma omp parallel num_threads(threads)
    {
      [[maybe_unused]] auto thread_state = enter();
      int me = omp_get_thread_num(), size = omp_get_num_threads();
      Ahead ahead;
      for (size_t p = 0; p < phases.size(); p++) {
        if (ahead.phase <= p) ahead = next_reads(p, me, size);
        work(phases[p], &counters[p * (threads + 1)], me, size, scratch_.data() + me * stride, ahead);
      }
    }
  }

 private:
  struct alignas(64) Counter { std::atomic<i64> value{0}; };
  static constexpr int kNeighbours = 4;
  static constexpr int kSpinsBeforeYield = 2000;
  static constexpr i64 kMostBytesAhead = 256 << 10;

  // While a thread waits, it fetches the start of its share of the next weights. The memory would
  // otherwise be idle through every small phase.
  struct Ahead {
    size_t phase = 0;
    const char *next = nullptr, *end = nullptr;
  };

  Ahead next_reads(size_t p, int me, int size) const {
    while (++p < phases.size()) {
      const Phase& phase = phases[p];
      if (!phase.reads.bytes) continue;
      const i64 first = phase.reads.bytes / phase.tasks * ceil_div(phase.tasks * me, size);
      const char* start = (const char*)phase.reads.start + first;
      return {p, start, start + std::min(phase.reads.bytes / size, kMostBytesAhead)};
    }
    return {p};
  }

  // Each thread owns a contiguous share, which keeps its reads sequential, then helps neighbours.
  static void work(const Phase& phase, Counter* counters, int me, int size, char* scratch, Ahead& ahead) {
    std::atomic<i64>& done = counters[0].value;
    const i64 tasks = phase.factor ? phase.tasks * *phase.factor : phase.tasks;
    i64 finished = 0;
    for (int step = 0; step < std::min(size, kNeighbours); step++) {
      int owner = (me + step) % size;
      i64 first = ceil_div(tasks * owner, size);
      i64 count = ceil_div(tasks * (owner + 1), size) - first;
      std::atomic<i64>& taken = counters[1 + owner].value;
      if (step > 0 && tasks == 1) break;  // tiny phases stay in one core's cache
      while (count > 0) {
        i64 next = taken.fetch_add(1, std::memory_order_relaxed);
        if (next >= count) break;
        phase.run(first + next, scratch);
        finished++;
      }
    }
    if (finished) done.fetch_add(finished, std::memory_order_release);
    for (i64 spins = 0; done.load(std::memory_order_acquire) < tasks; spins++) {
      if (ahead.next < ahead.end) {
        for (int line = 0; line < 8; line++, ahead.next += 64) __builtin_prefetch(ahead.next, 0, 2);
        continue;
      }
      if (spins > kSpinsBeforeYield) sched_yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }

  Buffer scratch_;
};
