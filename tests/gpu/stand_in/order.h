// The order of work on a stand-in that computes. Without VALUES=1, nothing here has an effect.
//
// Each stream has a vector clock: how much of each stream's work is sure to have ended before its next work
// starts. The host has one too. Events and waits pass clocks on, and nothing else does.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "stand_in.h"

using Clock = std::map<cudaStream_t, long>;

struct Span {
  char* start = nullptr;
  size_t size = 0;

  Span() = default;
  Span(const void* start, size_t size) : start(static_cast<char*>(const_cast<void*>(start))), size(size) {}
  bool overlaps(Span other) const {
    return size && other.size && start < other.start + other.size && other.start < start + size;
  }
};

// values.cpp

bool has_values();
bool computes();  // as has_values, but false while this thread runs an op only for its checks

void fill_with_nan(Span span);

// Something that a real card would get wrong. It is printed, and fails the next op or wait of the host.
void fault(const std::string& text);
cudaError_t take_fault();

// graphs.cpp

bool is_capturing(cudaStream_t stream);
bool is_any_capturing();
void join_capture(cudaStream_t stream);

// Do the work now. While the stream is being captured, do it in each replay instead.
void enqueue(cudaStream_t stream, std::function<void()> work);

// The same for work of no stream, where this thread is the one that captures.
void enqueue_on_any(std::function<void()> work);

// order.cpp

// Count a new piece of work on the stream.
void begin_work(cudaStream_t stream);

// The stream's current work reads or writes these bytes.
void access(cudaStream_t stream, const std::string& label, Span span, bool is_write);

// Leave the end of the stream's current work, which concerns `span`, until something depends on it.
enum class Late { on_device, on_host };
void finish_late(cudaStream_t stream, Late where, Span span, std::function<void()> finish);

// Finish the late work that the stream's next kernel may rely on.
void finish_before_kernel(cudaStream_t stream);

Clock clock_of(cudaStream_t stream);
Clock clock_of_device();
void stream_waits_for(cudaStream_t stream, const Clock& clock);
void host_waits_for(const Clock& clock);

// The answer to a query of an event that was recorded at `clock`.
bool has_ended(const Clock& clock);

// races.cpp

// Report each access of another stream that conflicts with this one, and that `clock` does not cover.
void check_for_races(cudaStream_t stream, const Clock& clock, const std::string& label, Span span, bool is_write);
void forget_accesses(const Clock& ended);
