// The card's properties, which cards.py puts in the environment, and each thread's device and error.
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "stand_in.h"

namespace {

constexpr int CUDA_VERSION_REPORTED = 13000;
thread_local int device_of_thread;
thread_local cudaError_t last_error;

const char* setting(const char* name) {
    const char* value = getenv(name);
    return value ? value : "0";
}

int attribute(int which) {
    switch (which) {
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxBlockDimX:
        case cudaDevAttrMaxBlockDimY: return 1024;
        case cudaDevAttrMaxBlockDimZ: return 64;
        case cudaDevAttrMaxGridDimX: return 0x7fffffff;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return 65535;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrMultiProcessorCount: return card().multiprocessors;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return card().threads_per_multiprocessor;
        case cudaDevAttrMaxBlocksPerMultiprocessor: return 16;
        case cudaDevAttrComputeCapabilityMajor: return card().major;
        case cudaDevAttrComputeCapabilityMinor: return card().minor;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card().shared_per_block;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor:  // since Ampere, a block reserves 1 KiB
            return card().shared_per_block + (card().major >= 8 ? 1024 : 0);
        case cudaDevAttrL2CacheSize: return 32 << 20;
        case cudaDevAttrClockRate: return 1500000;
        case cudaDevAttrGlobalMemoryBusWidth: return 4096;
        case cudaDevAttrMemoryClockRate: return card().bytes_per_second / (2 * 4096 / 8) / 1000;
        case cudaDevAttrUnifiedAddressing: return 1;
        default: return 0;
    }
}

}  // namespace

const Card& card() {
    static const Card chosen{
        setting("STAND_IN_NAME"),
        atoi(setting("STAND_IN_COUNT")),
        atoi(setting("STAND_IN_SM")) / 10,
        atoi(setting("STAND_IN_SM")) % 10,
        atoi(setting("STAND_IN_MULTIPROCESSORS")),
        atoi(setting("STAND_IN_THREADS")),
        size_t(atoi(setting("STAND_IN_MEMORY_MIB"))) << 20,
        size_t(atoi(setting("STAND_IN_SHARED_KIB"))) << 10,
        atof(setting("STAND_IN_GIGABYTES_PER_SECOND")) * 1e9,
        atof(setting("STAND_IN_TERAFLOPS")) * 1e12,
    };
    return chosen;
}

int current_device() { return device_of_thread; }

cudaError_t fail(cudaError_t error) { return last_error = error; }

void* new_handle() {
    static std::atomic<size_t> next{4096};
    return reinterpret_cast<void*>(next += 64);
}

API cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

API cudaError_t cudaPeekAtLastError() { return last_error; }

API cudaError_t cudaGetDeviceCount(int* count) {
    *count = card().count;
    return cudaSuccess;
}

API cudaError_t cudaGetDevice(int* device) {
    *device = device_of_thread;
    return cudaSuccess;
}

API cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= card().count) return fail(cudaErrorInvalidDevice);
    device_of_thread = device;
    return cudaSuccess;
}

API cudaError_t cudaDriverGetVersion(int* version) {
    *version = CUDA_VERSION_REPORTED;
    return cudaSuccess;
}

API cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
    *value = attribute(which);
    return cudaSuccess;
}

API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int device) {
    *found = {};
    strncpy(found->name, card().name, sizeof found->name - 1);
    found->pciBusID = found->uuid.bytes[0] = device;
    found->major = card().major;
    found->minor = card().minor;
    found->totalGlobalMem = card().memory;
    found->multiProcessorCount = card().multiprocessors;
    found->maxThreadsPerMultiProcessor = card().threads_per_multiprocessor;
    found->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    found->warpSize = attribute(cudaDevAttrWarpSize);
    found->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    found->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
    found->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
    found->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    found->sharedMemPerBlockOptin = card().shared_per_block;
    found->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    found->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
    found->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    for (int axis = 0; axis < 3; axis++) {
        found->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
        found->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
    }
    return cudaSuccess;
}

// The driver's view of the same. One context is always current.

API CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }

API CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }

API CUresult cuCtxGetDevice(CUdevice* device) { return CUresult(cudaGetDevice(device)); }

API CUresult cuDeviceGet(CUdevice* device, int index) {
    *device = index;
    return CUDA_SUCCESS;
}

API CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
    *value = attribute(which);
    return CUDA_SUCCESS;
}

API CUresult cuCtxGetCurrent(CUcontext* context) {
    static void* only = new_handle();
    *context = CUcontext(only);
    return CUDA_SUCCESS;
}

API CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
    return cuCtxGetCurrent(context);
}

API CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
    *flags = 0;
    *active = 1;
    return CUDA_SUCCESS;
}

API CUresult cuGetErrorString(CUresult, const char** text) {
    *text = "refused by the stand-in CUDA library";
    return CUDA_SUCCESS;
}

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
