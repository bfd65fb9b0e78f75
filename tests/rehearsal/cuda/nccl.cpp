// NCCL. A collective is a launch on its stream, and no rank waits for another.
#include <cstring>

#include "stand_in.h"

namespace {

constexpr int UNHANDLED_CUDA_ERROR = 1;
constexpr size_t UNIQUE_ID_BYTES = 128;

int collective(cudaStream_t stream) {
    return enqueue(NCCL_LAUNCHES, stream, 5 * LAUNCH_SECONDS) ? UNHANDLED_CUDA_ERROR : 0;
}

}  // namespace

API int ncclGetUniqueId(char* id) {
    memset(id, 1, UNIQUE_ID_BYTES);
    return 0;
}

API int ncclCommInitRank(void** communicator) {
    if (refuse_in_capturing_thread("ncclCommInitRank")) return UNHANDLED_CUDA_ERROR;
    *communicator = new_handle();
    return 0;
}

API int ncclCommInitRankConfig(void** communicator) { return ncclCommInitRank(communicator); }

API int ncclCommGetAsyncError(void*, int* error) { return *error = 0; }

API int ncclAllReduce(void*, void*, size_t, int, int, void*, cudaStream_t stream) {
    return collective(stream);
}

API int ncclAllGather(void*, void*, size_t, int, void*, cudaStream_t stream) {
    return collective(stream);
}

API int ncclBroadcast(void*, void*, size_t, int, int, void*, cudaStream_t stream) {
    return collective(stream);
}

API int ncclBcast(void*, size_t, int, int, void*, cudaStream_t stream) { return collective(stream); }

SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclCommRegister)
SUCCEEDS(ncclCommDeregister)
SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclCommDestroy)
