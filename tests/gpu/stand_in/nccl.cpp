// NCCL. Without values nothing is exchanged, so one rank can run without the others.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <random>

#include "transfer.h"

using Parts = std::vector<Transfer::Part>;

std::atomic<bool> has_gathered{false};

static const char* variable(const char* name) { return getenv(name) ? getenv(name) : "unset"; }

// The same buffer for each rank.
static Parts for_all(ncclComm_t comm, const void* start) {
  Parts parts;
  for (int peer = 0; peer < comm->size; peer++) parts.push_back({peer, start});
  return parts;
}

// A buffer that is cut into one part for each rank.
static Parts for_each(ncclComm_t comm, const void* start, size_t count, ncclDataType_t type) {
  Parts parts = for_all(comm, start);
  for (auto& part : parts) part.start = static_cast<const char*>(start) + part.peer * count * element_size(type);
  return parts;
}

static Parts at_root(ncclComm_t comm, int root, const Parts& parts) { return comm->rank == root ? parts : Parts{}; }

static ncclResult_t collective(ncclComm_t comm, cudaStream_t stream, const Transfer& transfer) {
  trace("collective\t%s\t%d\t%zu", transfer.kind.c_str(), comm->number, transfer.count);
  return start(comm, stream, transfer);
}

static ncclResult_t message(ncclComm_t comm, cudaStream_t stream, int peer, Transfer transfer) {
  trace("message\t%s\t%d\t%zu\t%d", transfer.kind.c_str(), comm->number, transfer.count, peer);
  transfer.is_collective = false;
  return peer < comm->size ? start(comm, stream, transfer) : ncclInvalidArgument;
}

static ncclComm_t new_communicator(int size, int rank, const std::string& id) {
  static std::atomic<int> count{0};
  trace("communicator\t%d\t%s\t%s", size, variable("NCCL_LAUNCH_ORDER_IMPLICIT"), variable("NCCL_RUNTIME_CONNECT"));
  return new ncclComm{count++, size, rank, id};
}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  *comm = new_communicator(size, rank, {id.internal, strnlen(id.internal, sizeof id.internal)});
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int, ncclUniqueId* ids, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, ids[0], rank);
}

// Ranks of one color form a communicator, in the order of their keys. Only with values do they know of each other.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* split, ncclConfig_t*) {
  if (!has_values()) return ncclInvalidUsage;
  using Choice = std::array<int, 3>;
  Choice own = {color, key, comm->rank};
  std::vector<Choice> all(comm->size);
  auto stream = new_handle<cudaStream_t>();
  start(comm, stream, {"split", 3, ncclInt32, for_all(comm, &own), for_each(comm, all.data(), 3, ncclInt32)});
  host_waits_for(clock_of(stream));

  std::erase_if(all, [&](const Choice& choice) { return choice[0] != color; });
  int rank = std::ranges::count_if(all, [&](const Choice& choice) { return choice < own; });
  std::string id = comm->id + "." + std::to_string(comm->num_splits++) + "." + std::to_string(color);
  *split = color == NCCL_SPLIT_NOCOLOR ? nullptr : new_communicator(all.size(), rank, id);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) {
  host_waits_for(clock_of_device());
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->is_aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclMemAlloc(void** pointer, size_t size) {
  return cudaMalloc(pointer, size) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void* pointer) {
  return cudaFree(pointer) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void*, size_t size, ncclWindow_t* window, int flags) {
  trace("window\t%d\t%zu\t%d", comm->number, size, flags);
  *window = new_handle<ncclWindow_t>();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  has_gathered = true;
  return collective(comm, stream, {"all_gather", count, type, for_all(comm, in), for_each(comm, out, count, type)});
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, {"all_reduce", count, type, for_all(comm, in), for_all(comm, out), op});
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  Parts sends = for_each(comm, in, count, type);
  return collective(comm, stream, {"reduce_scatter", count, type, sends, for_all(comm, out), op});
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  Parts sends = for_each(comm, in, count, type);
  return collective(comm, stream, {"all_to_all", count, type, sends, for_each(comm, out, count, type)});
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return collective(comm, stream, {"broadcast", count, type, at_root(comm, root, for_all(comm, in)), {{root, out}}});
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, {"reduce", count, type, {{root, in}}, at_root(comm, root, for_all(comm, out)), op});
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  Parts receives = at_root(comm, root, for_each(comm, out, count, type));
  return collective(comm, stream, {"gather", count, type, {{root, in}}, receives});
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return message(comm, stream, peer, {"send", count, type, {{peer, in}}, {}});
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return message(comm, stream, peer, {"receive", count, type, {}, {{peer, out}}});
}
}
