// What VALUES=1 switches on: NaN in new memory, faults, and the calls by which Python computes the kernels.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <set>
#include <utility>

#include "order.h"

static thread_local bool is_dry_run = false;
static auto& untaken_fault = *new std::string;

bool has_values() {
  static bool is_on = setting("VALUES", 0);
  return is_on;
}

bool computes() { return has_values() && !is_dry_run; }

void fault(const std::string& text) {
  auto held = lock();
  static auto& printed = *new std::set<std::string>;
  if (printed.insert(text).second) fprintf(stderr, "The stand-in GPU found %s\n", text.c_str());
  if (untaken_fault.empty()) untaken_fault = text;
}

cudaError_t take_fault() {
  auto held = lock();
  return std::exchange(untaken_fault, "").empty() ? cudaSuccess : fail(cudaErrorLaunchFailure);
}

void check_is_computed(const char* kernel) {
  if (computes()) fault(std::string("a kernel that it cannot compute: ") + kernel);
}

// torch's caching allocator tells its profiler of each block that it hands out, whoever asked for it.
namespace c10 {
struct Device {
  int8_t type, index;
};

void reportMemoryUsageToProfiler(void* block, int64_t size, size_t allocated, size_t reserved, Device device) {
  constexpr int8_t cuda = 1;
  static auto report = reinterpret_cast<decltype(&reportMemoryUsageToProfiler)>(dlsym(
      dlopen("libc10.so", RTLD_NOW | RTLD_NOLOAD), "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"));
  if (has_values() && device.type == cuda && size > 0) enqueue_on_any([=] { fill_with_nan({block, size_t(size)}); });
  report(block, size, allocated, reserved, device);
}
}  // namespace c10

// All bits set is NaN in each floating type, and -1 in an integer.
void fill_with_nan(Span span) { memset(span.start, 0xff, span.size); }

// For stand_in_values/device.py, through ctypes.
extern "C" {

void stand_in_set_dry_run(bool is_on) { is_dry_run = is_on; }
bool stand_in_is_dry_run() { return is_dry_run; }
bool stand_in_is_capturing(cudaStream_t stream) { return is_capturing(stream); }
void stand_in_enqueue(cudaStream_t stream, void (*work)()) { enqueue(stream, work); }
void stand_in_fault(const char* text) { fault(text); }

void stand_in_begin_kernel(cudaStream_t stream) {
  finish_before_kernel(stream);
  begin_work(stream);
}

void stand_in_access(cudaStream_t stream, const char* label, void* start, size_t size, bool is_write) {
  access(stream, label, {start, size}, is_write);
}

const char* stand_in_take_fault() {
  auto held = lock();
  static thread_local std::string taken;
  taken = std::exchange(untaken_fault, "");
  return taken.c_str();
}
}
