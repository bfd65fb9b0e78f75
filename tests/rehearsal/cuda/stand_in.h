// A CUDA that computes nothing. It is preloaded, so it answers for the runtime, the driver, cuBLAS,
// cuDNN and NCCL. Work is counted, checked against the card's limits and the rules of capture, and
// dropped. Whatever is read back from the device is zero.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <mutex>

#define API extern "C" __attribute__((visibility("default")))
#define SUCCEEDS(name) API int succeeds_##name() __asm__(#name); int succeeds_##name() { return 0; }

// Guards all the state. NCCL's watchdog calls from a thread of its own.
extern std::recursive_mutex state_mutex;
#define LOCKED std::lock_guard<std::recursive_mutex> locked(state_mutex)

// card.cpp

struct Card {
    const char* name;
    int count, major, minor, multiprocessors, threads_per_multiprocessor;
    size_t memory, shared_per_block;
    double bytes_per_second, flops;
};

const Card& card();
int current_device();
cudaError_t fail(cudaError_t error);  // also keeps it for cudaGetLastError
void* new_handle();

// counts.cpp. `Counts` in counts.py has these in the same order.

enum Counter {
    TORCH_LAUNCHES,
    TRITON_LAUNCHES,
    LIBRARY_LAUNCHES,  // cuBLAS and cuDNN
    NCCL_LAUNCHES,
    GRAPH_LAUNCHES,
    COPIES,
    CAPTURED,  // of any kind above; those count only what is outside a capture
    GRAPHS,
    UPLOADED_BYTES,
    DOWNLOADED_BYTES,
    WAITS,
    ALLOCATIONS,
    KERNEL_LOADS,
    DEVICE_NANOSECONDS,
    COUNTERS
};

extern long long counts[COUNTERS];
void note_wait(const char* what);
cudaError_t violation(cudaError_t error, const char* format, ...);

// streams.cpp

constexpr double LAUNCH_SECONDS = 2e-6;

cudaError_t enqueue(Counter kind, cudaStream_t stream, double seconds = LAUNCH_SECONDS);
cudaError_t wait_for_device(const char* what);
// Each invalidates the capture and returns its error, or else returns success.
cudaError_t refuse_in_captured_stream(cudaStream_t stream, const char* what);
cudaError_t refuse_in_capturing_thread(const char* what);

// memory.cpp

cudaMemoryType memory_type(const void* address);
int device_of(const void* address);
