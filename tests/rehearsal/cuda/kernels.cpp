// Loads and launches kernels: torch's through the runtime, and Triton's through the driver.
#include <dlfcn.h>

#include <cstdint>

#include "stand_in.h"

namespace {

thread_local cudaLaunchConfig_t pushed;  // by the <<< >>> that comes before a launch

cudaError_t launch(Counter kind, dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
        return violation(cudaErrorInvalidValue, "a grid of %u x %u x %u", grid.x, grid.y, grid.z);
    }
    size_t threads = size_t(block.x) * block.y * block.z;
    if (!threads || threads > 1024 || block.z > 64) {
        return violation(cudaErrorInvalidValue, "a block of %zu threads", threads);
    }
    if (shared > card().shared_per_block) {
        return violation(cudaErrorInvalidValue, "a block with %zu bytes of shared memory", shared);
    }
    return enqueue(kind, stream);
}

int not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

// The runtime

API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    pushed = {grid, block, shared, stream};
    return 0;
}

API int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
    *grid = pushed.gridDim;
    *block = pushed.blockDim;
    *shared = pushed.dynamicSmemBytes;
    *stream = pushed.stream;
    return 0;
}

API int __cudaGetKernel(const void** kernel, const void* function) {
    *kernel = function;
    return 0;
}

API cudaError_t __cudaLaunchKernel(
    const void*, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t stream
) {
    return launch(TORCH_LAUNCHES, grid, block, shared, stream);
}

API cudaError_t cudaLaunchKernel(
    const void*, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t stream
) {
    return launch(TORCH_LAUNCHES, grid, block, shared, stream);
}

API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void*, void**) {
    return launch(TORCH_LAUNCHES, how->gridDim, how->blockDim, how->dynamicSmemBytes, how->stream);
}

API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
    *found = {};
    int sm = card().major * 10 + card().minor;
    found->ptxVersion = found->binaryVersion = sm == 89 ? 86 : sm;  // torch has no code of Ada's own
    found->maxThreadsPerBlock = 1024;
    found->numRegs = 32;
    return cudaSuccess;
}

API cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute which, int value) {
    bool is_shared = which == cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (!is_shared || size_t(value) <= card().shared_per_block) return cudaSuccess;
    return violation(cudaErrorInvalidValue, "a kernel with %d bytes of shared memory", value);
}

API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void*, int, size_t, unsigned
) {
    *blocks = 2;
    return cudaSuccess;
}

// torch looks up many of the driver's functions at once, and calls few of them.
API cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long,
    cudaDriverEntryPointQueryResult* result
) {
    void* ours = dlsym(RTLD_DEFAULT, name);
    *function = ours ? ours : reinterpret_cast<void*>(not_supported);
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

// The driver

API CUresult cuModuleLoadData(CUmodule* module, const void*) {
    LOCKED;
    counts[KERNEL_LOADS]++;
    *module = CUmodule(new_handle());
    return CUDA_SUCCESS;
}

API CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
    *function = CUfunction(new_handle());
    return CUDA_SUCCESS;
}

API CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
}

API CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction, void**, void**) {
    dim3 grid(how->gridDimX, how->gridDimY, how->gridDimZ);
    dim3 block(how->blockDimX, how->blockDimY, how->blockDimZ);
    return CUresult(launch(TRITON_LAUNCHES, grid, block, how->sharedMemBytes, how->hStream));
}

// For the few kernels that torch compiles as it runs.
API CUresult cuLaunchKernel(
    CUfunction, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth,
    unsigned shared, CUstream stream, void**, void**
) {
    return CUresult(launch(TORCH_LAUNCHES, {x, y, z}, {width, height, depth}, shared, stream));
}

API CUresult cuTensorMapEncodeTiled(
    CUtensorMap*, CUtensorMapDataType, cuuint32_t rank, void* address, const cuuint64_t*,
    const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
    CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill
) {
    bool fits = card().major >= 9 && reinterpret_cast<uintptr_t>(address) % 16 == 0;
    for (unsigned axis = 0; axis < rank; axis++) {
        fits &= box[axis] <= 256 && (!axis || strides[axis - 1] % 16 == 0);
    }
    if (fits) return CUDA_SUCCESS;
    return CUresult(violation(cudaErrorInvalidValue, "a tensor map that TMA cannot use"));
}

SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
