// What the parts of the stand-in GPU share. `__init__.py` says what it is for, and lists its settings.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>

// Held by every call that touches shared state.
std::unique_lock<std::recursive_mutex> lock();

// The environment's STAND_IN_<name>, as a number.
long setting(const char* name, long otherwise);

// Add a line to this process's trace: the kind of event, then its fields, between tabs.
void trace(const char* format, ...) __attribute__((format(printf, 1, 2)));

// A value for a stream, an event or a module, which nobody may look into.
template <class Handle>
Handle new_handle() {
  void* new_address();
  return reinterpret_cast<Handle>(new_address());
}

int current_device();
size_t device_bytes();
int device_attribute(int attribute);
bool is_pinned(const void* pointer);

// Remember an error for cudaGetLastError, and return it.
cudaError_t fail(cudaError_t error);

// With values, Python computes each kernel. One that is launched without its knowledge is a fault.
void check_is_computed(const char* kernel);

void note_host_wait(const char* what, cudaStream_t stream);
