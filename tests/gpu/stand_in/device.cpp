// The devices, as the runtime and the driver describe them.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

#include "stand_in.h"

static thread_local int device = 0;
static thread_local cudaError_t last_error = cudaSuccess;
static bool has_context[64];

// A figure of the card, from cards.py.
static int card(const char* figure) { return setting(figure, 0); }

int current_device() { return device; }
size_t device_bytes() { return size_t(card("MIB")) << 20; }
cudaError_t fail(cudaError_t error) { return last_error = error; }

// The runtime and the driver number their attributes alike.
int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return card("CAPABILITY") / 10;
    case cudaDevAttrComputeCapabilityMinor: return card("CAPABILITY") % 10;
    case cudaDevAttrMultiProcessorCount: return card("MULTIPROCESSORS");
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card("SHARED_KIB") << 10;
    // From the A100 on, the system takes 1 KiB for each block.
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return (card("SHARED_KIB") + (card("CAPABILITY") >= 80)) << 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 1 << 16;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card("THREADS");
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED: return card("CAPABILITY") == 90 || card("CAPABILITY") == 100;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return UINT16_MAX;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

static int succeed() { return 0; }

extern "C" {

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int index) {
  *gpu = {};
  strncpy(gpu->name, getenv("STAND_IN_NAME"), sizeof gpu->name - 1);
  gpu->pciBusID = index;
  gpu->totalGlobalMem = device_bytes();
  gpu->l2CacheSize = 50 << 20;
  gpu->unifiedAddressing = 1;
  gpu->maxBlocksPerMultiProcessor = 32;
  gpu->major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  gpu->minor = device_attribute(cudaDevAttrComputeCapabilityMinor);
  gpu->multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount);
  gpu->sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  gpu->sharedMemPerBlockOptin = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  gpu->sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  gpu->regsPerBlock = gpu->regsPerMultiprocessor = device_attribute(cudaDevAttrMaxRegistersPerBlock);
  gpu->maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  gpu->maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  gpu->maxThreadsDim[0] = gpu->maxThreadsDim[1] = gpu->maxThreadsPerBlock;
  gpu->maxThreadsDim[2] = 64;
  gpu->maxGridSize[0] = device_attribute(cudaDevAttrMaxGridDimX);
  gpu->maxGridSize[1] = gpu->maxGridSize[2] = device_attribute(cudaDevAttrMaxGridDimY);
  gpu->warpSize = device_attribute(cudaDevAttrWarpSize);
  gpu->memoryBusWidth = device_attribute(cudaDevAttrGlobalMemoryBusWidth);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = setting("GPUS", 8);
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* index) {
  *index = device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  if (index >= setting("GPUS", 8)) return fail(cudaErrorInvalidDevice);
  has_context[device = index] = true;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = device_attribute(attribute);
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

// torch asks for the driver's functions by their plain names, and means the newest of each.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  static void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(driver, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(driver, name);
  if (!*function) *function = reinterpret_cast<void*>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuCtxGetDevice(CUdevice* index) { return CUresult(cudaGetDevice(index)); }

CUresult cuDeviceGet(CUdevice* handle, int index) {
  *handle = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = device_attribute(attribute);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static CUcontext only = new_handle<CUcontext>();
  *context = only;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = has_context[index];
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "an error of the stand-in GPU";
  return CUDA_SUCCESS;
}

// A library with its own copy of the runtime starts from these. It must get an error, or it would crash.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetProcAddress(const char*, void**, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
}
