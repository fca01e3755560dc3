// Copies to the device, from it and within it.
//
// With values, the host's side of a pinned copy stays in flight until the host waits for it. Until then its
// destination holds NaN, and its source must not change. So the host's races show, whoever reads or writes there.
#include <algorithm>
#include <cstring>

#include "order.h"

static std::string bytes_of(Span span) { return {span.start, span.size}; }

static void copy_within_device(Span to, Span from, cudaStream_t stream) {
  begin_work(stream);
  access(stream, "a copy", from, false);
  access(stream, "a copy", to, true);
  memmove(to.start, from.start, to.size);
}

static void copy_to_device(Span to, Span from, cudaStream_t stream) {
  begin_work(stream);
  access(stream, "a copy to the device", to, true);
  if (is_pinned(from.start)) {
    access(stream, "a copy to the device", from, false);
    finish_late(stream, Late::on_host, from, [from, sent = bytes_of(from)] {
      if (bytes_of(from) != sent) fault("a race: the host writes memory that a copy to the device still reads.");
    });
  }
  memcpy(to.start, from.start, to.size);
}

static void copy_to_host(Span to, Span from, cudaStream_t stream) {
  begin_work(stream);
  access(stream, "a copy to the host", from, false);
  access(stream, "a copy to the host", to, true);
  fill_with_nan(to);
  finish_late(stream, Late::on_host, to, [to, sent = bytes_of(from)] {
    if (std::any_of(to.start, to.start + to.size, [](char byte) { return byte != char(0xff); })) {
      fault("a race: the host writes memory that a copy to the host still writes.");
    }
    memcpy(to.start, sent.data(), to.size);
  });
}

extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  bool is_down = kind == cudaMemcpyDeviceToHost, is_up = kind == cudaMemcpyHostToDevice;
  bool is_pageable = (is_down || is_up) && !is_pinned(is_down ? to : from);
  if (is_pageable) note_host_wait("copy of pageable memory", stream);
  trace("copy\t%zu", size);
  if (!computes()) {
    // What comes back is zeros. A lone byte is 1, so that checks such as `isfinite().all()` pass.
    if (is_down) memset(to, size == 1, size);
    return cudaSuccess;
  }
  auto copy = is_down ? copy_to_host : is_up ? copy_to_device : copy_within_device;
  enqueue(stream, [=] { copy({to, size}, {from, size}, stream); });
  if (is_down && is_pageable) host_waits_for(clock_of(stream));
  return take_fault();
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t stream) {
  if (!computes()) return cudaSuccess;
  enqueue(stream, [=] {
    begin_work(stream);
    access(stream, "a memset", {to, size}, true);
    memset(to, byte, size);
  });
  return take_fault();
}

cudaError_t cudaMemset(void* to, int byte, size_t size) { return cudaMemsetAsync(to, byte, size, nullptr); }
}
