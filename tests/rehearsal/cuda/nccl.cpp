// NCCL. A collective is a launch on its stream, and no rank waits for another.
#include <cstring>

#include "stand_in.h"

namespace {

constexpr int UNHANDLED_CUDA_ERROR = 1;

struct UniqueId {
    char bytes[128];
};

struct Communicator {
    int size, rank, device;
};

int collective(const void* data, const Communicator* group, cudaStream_t stream) {
    if (device_of(data) != group->device) {
        violation(cudaSuccess, "a collective on card %d, with a communicator of card %d",
                  device_of(data), group->device);
    }
    return enqueue(NCCL_LAUNCHES, stream, 5 * LAUNCH_SECONDS) ? UNHANDLED_CUDA_ERROR : 0;
}

}  // namespace

API int ncclGetUniqueId(UniqueId* id) {
    memset(id, 1, sizeof *id);
    return 0;
}

API int ncclCommInitRank(Communicator** group, int size, UniqueId, int rank) {
    if (refuse_in_capturing_thread("ncclCommInitRank")) return UNHANDLED_CUDA_ERROR;
    *group = new Communicator{size, rank, current_device()};
    return 0;
}

API int ncclCommCount(const Communicator* group, int* size) { return *size = group->size, 0; }

API int ncclCommUserRank(const Communicator* group, int* rank) { return *rank = group->rank, 0; }

API int ncclCommGetAsyncError(void*, int* error) { return *error = 0; }

API int ncclAllReduce(void*, void* out, size_t, int, int, Communicator* group, cudaStream_t stream) {
    return collective(out, group, stream);
}

API int ncclAllGather(void*, void* out, size_t, int, Communicator* group, cudaStream_t stream) {
    return collective(out, group, stream);
}

API int ncclBroadcast(void*, void* out, size_t, int, int, Communicator* group, cudaStream_t stream) {
    return collective(out, group, stream);
}

API int ncclBcast(void* data, size_t, int, int, Communicator* group, cudaStream_t stream) {
    return collective(data, group, stream);
}

// Each of these takes one more argument, with settings, which nothing here reads.
#define WITH_SETTINGS(name) API decltype(name) name##Config __attribute__((alias(#name)));
WITH_SETTINGS(ncclCommInitRank)
WITH_SETTINGS(ncclAllReduce)
WITH_SETTINGS(ncclAllGather)
WITH_SETTINGS(ncclBroadcast)

SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclCommRegister)
SUCCEEDS(ncclCommDeregister)
SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclCommDestroy)
