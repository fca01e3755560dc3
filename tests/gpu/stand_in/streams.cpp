// Streams, events and graphs. Work is done the moment that it is queued, but each wait of the host is noted,
// and so is whatever a real capture would refuse.
#include <map>
#include <set>

#include "stand_in.h"

struct Event {
  bool is_timed;
  long num_timed_before = 0;  // when it was last recorded
  bool is_captured = false;
};

static auto& events = *new std::map<cudaEvent_t, Event>;
static auto& capturing = *new std::set<cudaStream_t>;
static long num_captures = 0, num_timed = 0;

void note_host_wait(const char* what, cudaStream_t stream) {
  auto held = lock();
  trace("%s\t%s", capturing.count(stream) ? "illegal_in_capture" : "host_wait", what);
}

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new_handle<cudaStream_t>();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  note_host_wait("stream", stream);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  auto held = lock();
  note_host_wait("device", capturing.empty() ? nullptr : *capturing.begin());
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  auto held = lock();
  events[*event = new_handle<cudaEvent_t>()] = {.is_timed = !(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  auto held = lock();
  events.erase(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  auto held = lock();
  Event& event = events[handle];
  event.is_captured = capturing.count(stream);
  event.num_timed_before = num_timed += event.is_timed;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

// The trainer ends each step with a timed event. A wait for an earlier one leaves the device a step to work on.
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  auto held = lock();
  if (!events[event].is_timed || events[event].num_timed_before == num_timed) note_host_wait("event", nullptr);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  auto held = lock();
  if (events[event].is_captured && !capturing.empty()) trace("illegal_in_capture\tquery of a captured event");
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 10;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  auto held = lock();
  if (events[event].is_captured && !capturing.empty()) {
    capturing.insert(stream);
  } else if (capturing.count(stream)) {
    trace("illegal_in_capture\twait for an event from outside");
  }
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  auto held = lock();
  capturing.insert(stream);
  num_captures++;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  auto held = lock();
  capturing.clear();
  *graph = new_handle<cudaGraph_t>();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  auto held = lock();
  *status = capturing.count(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* num_dependencies) {
  static cudaGraph_t only = new_handle<cudaGraph_t>();
  if (id) *id = num_captures;
  if (graph) *graph = only;
  if (num_dependencies) *num_dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t, unsigned long long) {
  *runnable = new_handle<cudaGraphExec_t>();
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  trace("graph_launch");
  return cudaSuccess;
}
}
