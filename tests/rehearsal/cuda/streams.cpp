// Streams, events and graphs.
//
// The device is one queue, with a clock that each piece of work moves on by an estimate of its time.
// It is as slow as it can be: work is done only once the host has waited for it or for later work.
// So a result that is read too early is always found, and not just on an unlucky run.
#include <algorithm>
#include <chrono>
#include <map>
#include <thread>
#include <utility>

#include "stand_in.h"

using Clock = std::chrono::steady_clock;

struct CUevent_st {
    bool timed;
    long long work = 0, nanoseconds = 0;  // the queue's length and clock when it was recorded
    Clock::time_point recorded;
    unsigned long long capture = 0;  // the one that it was recorded in
    std::map<cudaStream_t, int> follows;  // in a capture: so many nodes of each stream
};

struct CUgraph_st {
    size_t nodes = 0;
    double seconds = 0;
};

namespace {

constexpr auto POLLING_ENDS = std::chrono::seconds(1);  // or a host that polls would never go on

struct Capture {
    unsigned long long id = 0;
    cudaStream_t origin;
    std::thread::id thread;
    bool relaxed, invalid;
    CUgraph_st graph;
    // For each stream in the capture, how many nodes of each stream its next node would follow.
    std::map<cudaStream_t, std::map<cudaStream_t, int>> streams;
};

auto& capture = *new Capture;  // one at a time, as in torch
unsigned long long captures;
long long queued_work, finished_work;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool is_captured(cudaStream_t stream) { return capture.id && capture.streams.count(stream); }

bool is_capturing_thread() { return capture.id && capture.thread == std::this_thread::get_id(); }

cudaError_t invalidate(const char* what, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
    capture.invalid = true;
    return violation(error, "%s during a capture", what);
}

cudaError_t refuse_captured_event(cudaEvent_t event, const char* what) {
    LOCKED;
    if (!event->capture) return refuse_in_capturing_thread(what);
    if (event->capture == capture.id) return invalidate(what, cudaErrorCapturedEvent);
    return violation(cudaErrorInvalidValue, "%s of an event that was recorded in a capture", what);
}

}  // namespace

cudaError_t refuse_in_captured_stream(cudaStream_t stream, const char* what) {
    LOCKED;
    return is_captured(stream) ? invalidate(what) : cudaSuccess;
}

cudaError_t refuse_in_capturing_thread(const char* what) {
    LOCKED;
    bool allowed = capture.relaxed || thread_mode == cudaStreamCaptureModeRelaxed;
    return is_capturing_thread() && !allowed ? invalidate(what) : cudaSuccess;
}

cudaError_t enqueue(Counter kind, cudaStream_t stream, double seconds) {
    LOCKED;
    if (is_captured(stream)) {
        if (capture.invalid) return fail(cudaErrorStreamCaptureInvalidated);
        counts[CAPTURED]++;
        capture.streams[stream][stream]++;
        capture.graph.nodes++;
        capture.graph.seconds += seconds;
        return cudaSuccess;
    }
    // A GPU allows this, and the replays then silently lack the work.
    if (is_capturing_thread()) violation(cudaSuccess, "work outside the captured streams");
    counts[kind]++;
    counts[DEVICE_NANOSECONDS] += seconds * 1e9;
    queued_work++;
    return cudaSuccess;
}

cudaError_t wait_for_device(const char* what) {
    note_wait(what);
    LOCKED;
    finished_work = queued_work;
    return cudaSuccess;
}

// Streams

API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    *stream = cudaStream_t(new_handle());
    return cudaSuccess;
}

API cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    if (auto error = refuse_in_captured_stream(stream, "cudaStreamSynchronize")) return error;
    return wait_for_device("cudaStreamSynchronize");
}

API cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return refuse_in_captured_stream(stream, "cudaStreamQuery");
}

API cudaError_t cudaDeviceSynchronize() {
    if (LOCKED; capture.id) return invalidate("cudaDeviceSynchronize");
    return wait_for_device("cudaDeviceSynchronize");
}

API cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    LOCKED;
    if (capture.id && event->capture == capture.id) {  // the stream joins the capture
        auto& follows = capture.streams[stream];
        for (auto [other, nodes] : event->follows) follows[other] = std::max(follows[other], nodes);
    } else if (is_captured(stream) && event->work && flags != cudaEventWaitExternal) {
        return invalidate("a wait for uncaptured work", cudaErrorStreamCaptureIsolation);
    }
    return cudaSuccess;
}

SUCCEEDS(cudaStreamDestroy)

// Events

API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
    *event = new CUevent_st{!(flags & cudaEventDisableTiming)};
    return cudaSuccess;
}

API cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

API cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    LOCKED;
    if (is_captured(stream) && flags != cudaEventRecordExternal) {
        event->capture = capture.id;
        event->follows = capture.streams[stream];
    } else {
        *event = {event->timed, ++queued_work, counts[DEVICE_NANOSECONDS], Clock::now()};
    }
    return cudaSuccess;
}

API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecordWithFlags(event, stream, 0);
}

API cudaError_t cudaEventQuery(cudaEvent_t event) {
    LOCKED;
    if (auto error = refuse_captured_event(event, "cudaEventQuery")) return error;
    bool done = event->work <= finished_work || Clock::now() - event->recorded > POLLING_ENDS;
    return done ? cudaSuccess : cudaErrorNotReady;
}

API cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    if (auto error = refuse_captured_event(event, "cudaEventSynchronize")) return error;
    if (LOCKED; event->work <= finished_work) return cudaSuccess;
    note_wait("cudaEventSynchronize");
    LOCKED;
    finished_work = std::max(finished_work, event->work);
    return cudaSuccess;
}

API cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    for (cudaEvent_t event : {start, end}) {
        if (!event->timed || !event->work) return fail(cudaErrorInvalidResourceHandle);
        if (auto error = cudaEventQuery(event)) return fail(error);
    }
    *milliseconds = (end->nanoseconds - start->nanoseconds) / 1e6;
    return cudaSuccess;
}

// Graphs

API cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(*mode, thread_mode);
    return cudaSuccess;
}

API cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    LOCKED;
    if (capture.id) return invalidate("cudaStreamBeginCapture", cudaErrorIllegalState);
    if (!stream) return violation(cudaErrorStreamCaptureUnsupported, "a capture of stream 0");
    bool relaxed = mode == cudaStreamCaptureModeRelaxed;
    capture = {++captures, stream, std::this_thread::get_id(), relaxed, false};
    capture.streams[stream];
    return cudaSuccess;
}

API cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    LOCKED;
    *graph = nullptr;
    if (!capture.id || stream != capture.origin) return fail(cudaErrorIllegalState);
    Capture ended = std::exchange(capture, {});
    if (ended.invalid) return fail(cudaErrorStreamCaptureInvalidated);
    for (auto& [other, follows] : ended.streams) {
        if (ended.streams[stream][other] < follows[other]) {
            return violation(cudaErrorStreamCaptureUnjoined, "a capture left a stream unjoined");
        }
    }
    counts[GRAPHS]++;
    *graph = new CUgraph_st(ended.graph);
    return cudaSuccess;
}

API cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    LOCKED;
    *status = !is_captured(stream) ? cudaStreamCaptureStatusNone
              : capture.invalid    ? cudaStreamCaptureStatusInvalidated
                                   : cudaStreamCaptureStatusActive;
    return cudaSuccess;
}

API CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    auto same = reinterpret_cast<cudaStreamCaptureStatus*>(status);
    return CUresult(cudaStreamIsCapturing(stream, same));
}

API cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
    cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* dependencies
) {
    LOCKED;
    if (id) *id = capture.id;
    if (graph) *graph = &capture.graph;
    if (dependencies) *dependencies = 0;
    return cudaStreamIsCapturing(stream, status);
}

API cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    *count = graph->nodes;
    return cudaSuccess;
}

API cudaError_t cudaGraphInstantiateWithFlags(
    cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long
) {
    *executable = reinterpret_cast<cudaGraphExec_t>(new CUgraph_st(*graph));
    return cudaSuccess;
}

API cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    if (auto error = refuse_in_captured_stream(stream, "cudaGraphLaunch")) return error;
    return enqueue(GRAPH_LAUNCHES, stream, reinterpret_cast<cudaGraph_t>(executable)->seconds);
}

API cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

API cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    delete reinterpret_cast<cudaGraph_t>(executable);
    return refuse_in_capturing_thread("cudaGraphExecDestroy");
}

// What a graph keeps alive is never freed here.
SUCCEEDS(cudaUserObjectCreate)
SUCCEEDS(cudaUserObjectRelease)
SUCCEEDS(cudaGraphRetainUserObject)
