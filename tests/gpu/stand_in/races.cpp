// The race check: two streams touch the same bytes, at least one writes, and nothing orders them.
//
// It goes by addresses, so it also sees memory that the allocator has handed on while another stream still uses it.
#include <deque>
#include <ranges>

#include "order.h"

struct Access {
  long tick;
  Span span;
  bool is_write;
  std::string label;
};

// Each stream's accesses that the host has not waited for, oldest first.
static auto& history = *new std::map<cudaStream_t, std::deque<Access>>;

static std::string describe(const Access& access) { return access.label + (access.is_write ? " writes" : " reads"); }

void check_for_races(cudaStream_t stream, const Clock& clock, const std::string& label, Span span, bool is_write) {
  auto held = lock();
  Access now{clock.at(stream), span, is_write, label};
  for (auto& [other, accesses] : history) {
    long ended = clock.contains(other) ? clock.at(other) : 0;
    for (const Access& earlier : accesses | std::views::reverse) {
      if (earlier.tick <= ended) break;
      if ((is_write || earlier.is_write) && span.overlaps(earlier.span)) {
        fault("a race: " + describe(now) + " memory that " + describe(earlier) +
              " on another stream. A wait is missing, or the memory was freed too early.");
      }
    }
  }
  history[stream].push_back(std::move(now));
}

void forget_accesses(const Clock& ended) {
  auto held = lock();
  for (auto [stream, tick] : ended) {
    auto& accesses = history[stream];
    while (!accesses.empty() && accesses.front().tick <= tick) accesses.pop_front();
  }
}
