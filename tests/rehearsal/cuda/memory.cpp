// Device memory is address space that may not be touched, so a host that reads it crashes.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "stand_in.h"

namespace {

constexpr size_t CONTEXT_BYTES = size_t(500) << 20;  // what the driver and its libraries take
constexpr double BUS_BYTES_PER_SECOND = 25e9;

struct Region {
    size_t bytes;
    cudaMemoryType type;
    int device;
};

// Never destroyed, since torch frees memory while the process exits.
auto& regions = *new std::map<const char*, Region>;
size_t used = CONTEXT_BYTES, peak = CONTEXT_BYTES;

cudaError_t allocate(void** address, size_t bytes, cudaMemoryType type) {
    LOCKED;
    bool on_device = type == cudaMemoryTypeDevice;
    if (on_device && used + bytes > card().memory) return fail(cudaErrorMemoryAllocation);
    *address = nullptr;
    if (!bytes) return cudaSuccess;
    int access = on_device ? PROT_NONE : PROT_READ | PROT_WRITE;
    *address = mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    regions[static_cast<char*>(*address)] = {bytes, type, current_device()};
    counts[ALLOCATIONS]++;
    if (on_device) peak = std::max(peak, used += bytes);
    return cudaSuccess;
}

cudaError_t release(void* address, const char* what) {
    if (!address) return cudaSuccess;
    if (auto error = refuse_in_capturing_thread(what)) return error;
    wait_for_device(what);
    LOCKED;
    auto found = regions.find(static_cast<char*>(address));
    if (found == regions.end()) return violation(cudaErrorInvalidValue, "%s of a bad address", what);
    if (found->second.type == cudaMemoryTypeDevice) used -= found->second.bytes;
    munmap(address, found->second.bytes);
    regions.erase(found);
    return cudaSuccess;
}

Region region_of(const void* address) {
    LOCKED;
    auto byte = static_cast<const char*>(address);
    if (auto after = regions.upper_bound(byte); after != regions.begin()) {
        auto& [start, region] = *--after;
        if (byte < start + region.bytes) return region;
    }
    return {0, cudaMemoryTypeUnregistered, current_device()};
}

}  // namespace

cudaMemoryType memory_type(const void* address) { return region_of(address).type; }

int device_of(const void* address) { return region_of(address).device; }

API size_t stand_in_take_peak_bytes() {
    LOCKED;
    size_t highest = peak;
    peak = used;
    return highest;
}

API cudaError_t cudaMalloc(void** address, size_t bytes) {
    if (auto error = refuse_in_capturing_thread("cudaMalloc")) return error;
    return allocate(address, bytes, cudaMemoryTypeDevice);
}

API cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
    if (auto error = refuse_in_capturing_thread("cudaHostAlloc")) return error;
    return allocate(address, bytes, cudaMemoryTypeHost);
}

API cudaError_t cudaFree(void* address) { return release(address, "cudaFree"); }

API cudaError_t cudaFreeHost(void* address) { return release(address, "cudaFreeHost"); }

API cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    LOCKED;
    *total = card().memory;
    *free = *total - used;
    return cudaSuccess;
}

API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
    *found = {};
    found->type = memory_type(address);
    found->device = device_of(address);
    return cudaSuccess;
}

// Triton asks this of every tensor that it passes to a kernel, and so refuses one on the host.
API CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
    if (!memory_type(reinterpret_cast<void*>(address))) return CUDA_ERROR_INVALID_VALUE;
    *static_cast<CUdeviceptr*>(value) = address;
    return CUDA_SUCCESS;
}

API cudaError_t cudaMemcpyAsync(
    void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream
) {
    cudaMemoryType target = memory_type(to), source = memory_type(from);
    bool uploads = source != cudaMemoryTypeDevice, downloads = target != cudaMemoryTypeDevice;
    if (target == cudaMemoryTypeUnregistered || source == cudaMemoryTypeUnregistered) {
        const char* what = "a copy to or from pageable memory";
        if (auto error = refuse_in_captured_stream(stream, what)) return error;
        wait_for_device(what);
    }
    if (downloads) memset(to, 0, bytes);
    LOCKED;
    counts[UPLOADED_BYTES] += uploads ? bytes : 0;
    counts[DOWNLOADED_BYTES] += downloads ? bytes : 0;
    double speed = uploads || downloads ? BUS_BYTES_PER_SECOND : card().bytes_per_second / 2;
    return enqueue(COPIES, stream, LAUNCH_SECONDS + bytes / speed);
}

API cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    if (auto error = cudaMemcpyAsync(to, from, bytes, kind, nullptr)) return error;
    return wait_for_device("cudaMemcpy");
}

API cudaError_t cudaMemsetAsync(void*, int, size_t bytes, cudaStream_t stream) {
    return enqueue(COPIES, stream, LAUNCH_SECONDS + bytes / card().bytes_per_second);
}

API cudaError_t cudaMemset(void* address, int value, size_t bytes) {
    return cudaMemsetAsync(address, value, bytes, nullptr);
}
