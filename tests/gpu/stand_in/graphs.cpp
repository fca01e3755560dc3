// CUDA graphs. With values, a capture keeps the work with the addresses that it had, and a replay does it.
#include <set>
#include <vector>

#include "order.h"

struct Graph {
  cudaStream_t origin;
  std::vector<std::function<void()>> work;
};

static auto& capturing = *new std::set<cudaStream_t>;
static Graph* captured = nullptr;
static thread_local bool has_begun_capture = false;
static long num_captures = 0;

bool is_capturing(cudaStream_t stream) {
  auto held = lock();
  return capturing.contains(stream);
}

bool is_any_capturing() {
  auto held = lock();
  return !capturing.empty();
}

void join_capture(cudaStream_t stream) {
  auto held = lock();
  capturing.insert(stream);
}

static void keep(std::function<void()> work) {
  auto held = lock();
  captured->work.push_back(std::move(work));
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
  if (has_values()) is_capturing(stream) ? keep(std::move(work)) : work();
}

void enqueue_on_any(std::function<void()> work) { has_begun_capture ? keep(std::move(work)) : work(); }

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  auto held = lock();
  join_capture(stream);
  captured = new Graph{stream, {}};
  has_begun_capture = true;
  num_captures++;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  auto held = lock();
  capturing.clear();
  has_begun_capture = false;
  *graph = reinterpret_cast<cudaGraph_t>(captured);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* num_dependencies) {
  if (id) *id = num_captures;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(captured);
  if (num_dependencies) *num_dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
  *runnable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

// The work keeps the streams that it was captured on, so the race check sees inside a graph too.
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  trace("graph_launch");
  const Graph& graph = *reinterpret_cast<Graph*>(runnable);
  stream_waits_for(graph.origin, clock_of(stream));
  for (auto& work : graph.work) work();
  stream_waits_for(stream, clock_of(graph.origin));
  return take_fault();
}
}
