// Streams and events. Each wait of the host is noted, and so is whatever a real capture would refuse.
#include <memory>

#include "order.h"

struct Event {
  bool is_timed;
  long num_timed_before = 0;  // when it was last recorded
  bool is_captured = false;
  std::shared_ptr<Clock> clock = std::make_shared<Clock>();  // a new one for each record, since a graph keeps it
};

static auto& events = *new std::map<cudaEvent_t, Event>;
static long num_timed = 0;

static Event copy_of(cudaEvent_t event) {
  auto held = lock();
  return events[event];
}

void note_host_wait(const char* what, cudaStream_t stream) {
  trace("%s\t%s", is_capturing(stream) ? "illegal_in_capture" : "host_wait", what);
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
  host_waits_for(clock_of(stream));
  return take_fault();
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return has_ended(clock_of(stream)) ? cudaSuccess : cudaErrorNotReady; }

cudaError_t cudaDeviceSynchronize() {
  trace("%s\tdevice", is_any_capturing() ? "illegal_in_capture" : "host_wait");
  host_waits_for(clock_of_device());
  return take_fault();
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
  event.is_captured = is_capturing(stream);
  event.num_timed_before = num_timed += event.is_timed;
  event.clock = std::make_shared<Clock>();
  enqueue(stream, [stream, clock = event.clock] { *clock = clock_of(stream); });
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

// The trainer ends each step with a timed event. A wait for an earlier one leaves the device a step to work on.
cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  Event event = copy_of(handle);
  if (!event.is_timed || event.num_timed_before == num_timed) note_host_wait("event", nullptr);
  host_waits_for(*event.clock);
  return take_fault();
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  Event event = copy_of(handle);
  if (event.is_captured && is_any_capturing()) trace("illegal_in_capture\tquery of a captured event");
  return has_ended(*event.clock) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 10;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  Event event = copy_of(handle);
  if (event.is_captured && is_any_capturing()) {
    join_capture(stream);
  } else if (is_capturing(stream)) {
    trace("illegal_in_capture\twait for an event from outside");
  }
  enqueue(stream, [stream, clock = event.clock] { stream_waits_for(stream, *clock); });
  return cudaSuccess;
}
}
