// Kernel launches, from torch through the runtime and from Triton through the driver. None does anything.
#include <cuda.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>

#include "stand_in.h"

static auto& names() {
  static auto& known = *new std::map<const void*, const char*>;
  return known;
}

// Behind a collective that never ends the queue fills up, and the next launch spins for ever.
static void block_if_queue_is_full() {
  static long room = setting("QUEUE", -1);
  static std::atomic<long> num_queued{0};
  extern std::atomic<bool> has_gathered;
  if (room >= 0 && has_gathered && ++num_queued > room) {
    for (volatile bool is_full = true; is_full;) continue;
  }
}

static void launch(const void* kernel, dim3 grid) {
  block_if_queue_is_full();
  auto held = lock();
  auto found = names().find(kernel);
  const char* name = found == names().end() ? "?" : found->second;
  trace("kernel\t%zu\t%s", size_t(grid.x) * grid.y * grid.z, name);
  check_is_computed(name);
}

// What stands between <<< and >>>, on its way from the caller to the kernel's stub.
static thread_local struct {
  dim3 grid;
  cudaStream_t stream;
} pushed;

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, void*, void*, void*, void*, int*) {
  auto held = lock();
  names()[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3, size_t, cudaStream_t stream) {
  pushed = {grid, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3*, size_t*, cudaStream_t* stream) {
  *grid = pushed.grid;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3, void**, size_t, cudaStream_t) {
  launch(kernel, grid);
  bool is_valid = grid.x && grid.y && grid.z && grid.y <= UINT16_MAX && grid.z <= UINT16_MAX;
  return is_valid ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t, cudaStream_t) {
  return cudaLaunchKernel(kernel, grid, block, nullptr, 0, nullptr);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, nullptr, 0, nullptr);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->numRegs = 32;
  attributes->maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  attributes->maxDynamicSharedSizeBytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  attributes->ptxVersion = attributes->binaryVersion = setting("CAPABILITY", 0);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int, size_t, unsigned) {
  *count = 2;
  return cudaSuccess;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = new_handle<CUmodule>();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* file) {
  return access(file, R_OK) ? CUDA_ERROR_FILE_NOT_FOUND : cuModuleLoadData(module, nullptr);
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  auto held = lock();
  names()[*kernel = new_handle<CUfunction>()] = strdup(name);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = 0;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned,
                        CUstream, void**, void**) {
  launch(kernel, {x, y, z});
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void**, void**) {
  launch(kernel, {config->gridDimX, config->gridDimY, config->gridDimZ});
  return CUDA_SUCCESS;
}
}
