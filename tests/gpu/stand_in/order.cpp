// Vector clocks, and work that ends as late as they allow.
//
// A kernel runs when it is launched. What comes from another rank or goes to the host arrives only once something
// that is ordered after it needs it, so a receive never blocks the host, and a missing wait reads NaN.
#include "order.h"

#include <unistd.h>

#include <algorithm>
#include <list>
#include <memory>
#include <vector>

struct LateWork {
  cudaStream_t stream;
  long tick;
  Late where;
  Span span;
  std::function<void()> finish;
  std::once_flag once;
};

static auto& clocks = *new std::map<cudaStream_t, Clock>;
static auto& host = *new Clock;
static auto& late = *new std::list<std::shared_ptr<LateWork>>;
static long num_idle_queries = 0;  // since the last new work

static void join(Clock& clock, const Clock& other) {
  for (auto [stream, tick] : other) clock[stream] = std::max(clock[stream], tick);
}

static bool covers(const Clock& clock, cudaStream_t stream, long tick) {
  auto found = clock.find(stream);
  return tick <= (found == clock.end() ? 0 : found->second);
}

static auto late_work(const Clock& clock, const std::function<bool(const LateWork&)>& is_wanted) {
  auto held = lock();
  std::vector<std::shared_ptr<LateWork>> found;
  for (auto& work : late) {
    if (covers(clock, work->stream, work->tick) && is_wanted(*work)) found.push_back(work);
  }
  return found;
}

// This may wait for another rank, so no caller holds the lock.
static void finish(const Clock& clock, const std::function<bool(const LateWork&)>& is_wanted) {
  for (auto& work : late_work(clock, is_wanted)) {
    std::call_once(work->once, work->finish);
    auto held = lock();
    late.remove(work);
  }
}

static bool is_on_device(const LateWork& work) { return work.where == Late::on_device; }

Clock clock_of(cudaStream_t stream) {
  auto held = lock();
  join(clocks[stream], host);  // The host queues the stream's next work after all that it has waited for.
  return clocks[stream];
}

Clock clock_of_device() {
  auto held = lock();
  Clock all;
  for (auto& [stream, clock] : clocks) join(all, clock);
  return all;
}

void begin_work(cudaStream_t stream) {
  auto held = lock();
  clocks[stream][stream]++;
  num_idle_queries = 0;
}

void access(cudaStream_t stream, const std::string& label, Span span, bool is_write) {
  Clock clock = clock_of(stream);
  check_for_races(stream, clock, label, span, is_write);
  finish(clock, [&](const LateWork& work) { return work.span.overlaps(span); });
}

void finish_late(cudaStream_t stream, Late where, Span span, std::function<void()> finish) {
  auto held = lock();
  late.emplace_back(new LateWork{stream, clocks[stream][stream], where, span, std::move(finish)});
}

void finish_before_kernel(cudaStream_t stream) { finish(clock_of(stream), is_on_device); }

void stream_waits_for(cudaStream_t stream, const Clock& clock) {
  auto held = lock();
  join(clocks[stream], clock);
}

void host_waits_for(const Clock& clock) {
  finish(clock, [](const LateWork&) { return true; });
  auto held = lock();
  join(host, clock);
  forget_accesses(host);
}

// The device is as slow as it may be: work has not ended until the host waits for it. A prompt yes would order
// everything after each query of torch's watchdog, and hide races. Only a loop that does nothing but ask gets one.
bool has_ended(const Clock& clock) {
  constexpr long patience = 50;
  {
    auto held = lock();
    if (std::ranges::all_of(clock, [](auto& entry) { return covers(host, entry.first, entry.second); })) return true;
    if (++num_idle_queries < patience) return false;
  }
  bool may_block = gettid() == getpid();
  if (!may_block && !late_work(clock, is_on_device).empty()) return false;
  host_waits_for(clock);
  return true;
}
