// cuBLAS. A product takes as long as the card needs to do its arithmetic or to read its operands.
#include <algorithm>
#include <cstdint>

#include "stand_in.h"

namespace {

constexpr int CUBLAS_FAILED = 13;

struct Cublas {
    cudaStream_t stream = nullptr;
};

struct Layout {
    double rows, columns;
};

int multiply(cudaStream_t stream, double m, double n, double k) {
    double arithmetic = 2 * m * n * k / card().flops;
    double traffic = 2 * (m * k + k * n + m * n) / card().bytes_per_second;
    double seconds = LAUNCH_SECONDS + std::max(arithmetic, traffic);
    return enqueue(LIBRARY_LAUNCHES, stream, seconds) ? CUBLAS_FAILED : 0;
}

}  // namespace

API int cublasCreate_v2(Cublas** handle) {
    if (refuse_in_capturing_thread("cublasCreate")) return CUBLAS_FAILED;
    *handle = new Cublas;
    return 0;
}

API int cublasSetStream_v2(Cublas* handle, cudaStream_t stream) {
    handle->stream = stream;
    return 0;
}

// These begin with the same arguments. The batch of a strided product is left out of its time.
#define PRODUCT(name) \
    API int name(Cublas* handle, int, int, int m, int n, int k) { \
        return multiply(handle->stream, m, n, k); \
    }

PRODUCT(cublasGemmEx)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasDgemm_v2)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasDgemmStridedBatched)

API int cublasSgemv_v2(Cublas* handle, int, int m, int n) { return multiply(handle->stream, m, 1, n); }

API int cublasStrsmBatched(Cublas* handle, int, int, int, int, int m, int n) {
    return multiply(handle->stream, m, n, m);
}

API int cublasStrsm_v2(Cublas* handle, int, int, int, int, int m, int n) {
    return multiply(handle->stream, m, n, m);
}

API int cublasLtMatrixLayoutCreate(Layout** layout, int, uint64_t rows, uint64_t columns) {
    *layout = new Layout{double(rows), double(columns)};
    return 0;
}

API int cublasLtMatrixLayoutDestroy(Layout* layout) {
    delete layout;
    return 0;
}

API int cublasLtMatmulAlgoGetHeuristic(
    void*, void*, Layout*, Layout*, Layout*, Layout*, void*, int, void*, int* found
) {
    *found = 1;
    return 0;
}

API int cublasLtMatmul(
    void*, void*, void*, void*, Layout* a, void*, Layout*, void*, void*, Layout*, void*, Layout* out,
    void*, void*, size_t, cudaStream_t stream
) {
    return multiply(stream, out->rows, out->columns, a->rows * a->columns / out->rows);
}

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
