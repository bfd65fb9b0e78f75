// cuDNN's graph interface, which torch uses for attention and convolutions. It offers one engine for
// every graph, so only torch's own rules can refuse a shape.
#include <cstdint>
#include <cstring>

#include "stand_in.h"

namespace {

constexpr int CUDNN_FAILED = 5000;

// From cudnnBackendAttributeType_t.
constexpr int INT64 = 3, BACKEND_DESCRIPTOR = 15, INT32 = 23;

struct Cudnn {
    cudaStream_t stream = nullptr;
};

}  // namespace

API int cudnnCreate(Cudnn** handle) {
    if (refuse_in_capturing_thread("cudnnCreate")) return CUDNN_FAILED;
    *handle = new Cudnn;
    return 0;
}

API int cudnnSetStream(Cudnn* handle, cudaStream_t stream) {
    handle->stream = stream;
    return 0;
}

API int cudnnGetStream(Cudnn* handle, cudaStream_t* stream) {
    *stream = handle->stream;
    return 0;
}

API int cudnnBackendCreateDescriptor(int, void** descriptor) {
    *descriptor = new_handle();
    return 0;
}

// Every number is 0, a list of descriptors has one, and any other list is empty.
API int cudnnBackendGetAttribute(void*, int, int type, int64_t room, int64_t* count, void* values) {
    size_t bytes = type == INT64 ? 8 : type == INT32 ? 4 : 0;
    if (values && room) memset(values, 0, bytes);
    if (count) *count = bytes || type == BACKEND_DESCRIPTOR;
    return 0;
}

API int cudnnBackendExecute(Cudnn* handle) {
    return enqueue(LIBRARY_LAUNCHES, handle->stream) ? CUDNN_FAILED : 0;
}

SUCCEEDS(cudnnDestroy)
SUCCEEDS(cudnnBackendSetAttribute)
SUCCEEDS(cudnnBackendFinalize)
SUCCEEDS(cudnnBackendDestroyDescriptor)
