// NCCL. Nothing is exchanged, so one rank can run without the others.
#include <nccl.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "stand_in.h"

struct ncclComm {
  int number, size, rank;
};

std::atomic<bool> has_gathered{false};

static const char* variable(const char* name) { return getenv(name) ? getenv(name) : "unset"; }

static ncclResult_t collective(const char* kind, ncclComm_t comm, size_t count) {
  trace("collective\t%s\t%d\t%zu", kind, comm->number, count);
  return ncclSuccess;
}

static ncclResult_t message(const char* kind, ncclComm_t comm, size_t count, int peer) {
  trace("message\t%s\t%d\t%zu\t%d", kind, comm->number, count, peer);
  return peer < comm->size ? ncclSuccess : ncclInvalidArgument;
}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  memset(id, 1, sizeof *id);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId, int rank) {
  static std::atomic<int> count{0};
  *comm = new ncclComm{count++, size, rank};
  trace("communicator\t%d\t%s\t%s", size, variable("NCCL_LAUNCH_ORDER_IMPLICIT"), variable("NCCL_RUNTIME_CONNECT"));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int, ncclUniqueId* ids, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, ids[0], rank);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void*, void*, size_t count, ncclDataType_t, ncclComm_t comm, cudaStream_t) {
  has_gathered = true;
  return collective("all_gather", comm, count);
}

ncclResult_t ncclAllReduce(const void*, void*, size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t comm, cudaStream_t) {
  return collective("all_reduce", comm, count);
}

ncclResult_t ncclReduceScatter(const void*, void*, size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t comm,
                               cudaStream_t) {
  return collective("reduce_scatter", comm, count);
}

ncclResult_t ncclSend(const void*, size_t count, ncclDataType_t, int peer, ncclComm_t comm, cudaStream_t) {
  return message("send", comm, count, peer);
}

ncclResult_t ncclRecv(void*, size_t count, ncclDataType_t, int peer, ncclComm_t comm, cudaStream_t) {
  return message("receive", comm, count, peer);
}
}
