// Device memory is address space of the host. Without values nothing writes it, so a rank of any size takes no RAM.
#include <cuda.h>
#include <sys/mman.h>

#include "order.h"

struct Range {
  size_t size;
  cudaMemoryType type;
  int device;
};

// Never destroyed, since torch frees memory while the process exits.
static auto& ranges = *new std::map<const char*, Range>;
static auto& pages = *new std::map<CUmemGenericAllocationHandle, size_t>;
static size_t used_bytes = 0;

static Range range_of(const void* pointer) {
  auto held = lock();
  auto address = static_cast<const char*>(pointer);
  auto found = ranges.upper_bound(address);
  if (found != ranges.begin() && (--found, address < found->first + found->second.size)) return found->second;
  return {0, cudaMemoryTypeUnregistered, 0};
}

bool is_pinned(const void* pointer) { return range_of(pointer).type != cudaMemoryTypeUnregistered; }

static void* map(size_t size, cudaMemoryType type) {
  auto held = lock();
  void* start = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) abort();
  ranges[static_cast<char*>(start)] = {size, type, current_device()};
  return start;
}

// As on a card, memory goes back only once the device has ended its work.
static void unmap(void* start) {
  host_waits_for(clock_of_device());
  auto held = lock();
  munmap(start, range_of(start).size + 1);
  ranges.erase(static_cast<char*>(start));
}

static bool take(size_t size) {
  auto held = lock();
  bool fits = used_bytes + size <= device_bytes();
  if (fits) used_bytes += size;
  trace("%s\t%zu\t%zu", fits ? "allocation" : "refused_allocation", size, used_bytes);
  return fits;
}

static void give_back(size_t size) {
  auto held = lock();
  used_bytes -= size;
  trace("release\t%zu\t%zu", size, used_bytes);
}

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) {
  if (!take(size)) return fail(cudaErrorMemoryAllocation);
  *pointer = map(size, cudaMemoryTypeDevice);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  give_back(range_of(pointer).size);
  unmap(pointer);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  *pointer = map(size, cudaMemoryTypeHost);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  unmap(pointer);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  auto held = lock();
  ranges[static_cast<char*>(pointer)] = {size, cudaMemoryTypeHost, current_device()};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  host_waits_for(clock_of_device());
  auto held = lock();
  ranges.erase(static_cast<char*>(pointer));
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = device_bytes();
  *free = *total - used_bytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Range range = range_of(pointer);
  *attributes = {};
  attributes->type = range.type;
  attributes->device = range.device;
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(value) = pointer;
  bool is_known = range_of(reinterpret_cast<void*>(pointer)).type != cudaMemoryTypeUnregistered;
  return is_known ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// An expandable segment reserves addresses once, and then takes memory page by page.

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *size = 2 << 20;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr, unsigned long long) {
  *start = reinterpret_cast<CUdeviceptr>(map(size, cudaMemoryTypeDevice));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  unmap(reinterpret_cast<void*>(start));
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* page, size_t size, const CUmemAllocationProp*, unsigned long long) {
  auto held = lock();
  if (!take(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  pages[*page = new_handle<CUmemGenericAllocationHandle>()] = size;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle page) {
  auto held = lock();
  give_back(pages.extract(page).mapped());
  return CUDA_SUCCESS;
}
}
