// How NCCL's calls move bytes between the ranks of one machine, on a stand-in that computes.
#pragma once

#include <nccl.h>

#include <atomic>
#include <optional>
#include <vector>

#include "order.h"

struct ncclComm {
  int number, size, rank;
  std::string id;                          // the same on each of its ranks
  std::map<std::string, long> num_passed;  // messages, by channel
  int num_splits = 0;
  std::atomic<bool> is_aborted = false;
};

// One rank's share of a call. Each part has `count` elements.
struct Transfer {
  struct Part {
    int peer;
    const void* start;
  };

  std::string kind;
  size_t count;
  ncclDataType_t type;
  std::vector<Part> sends, receives;
  std::optional<ncclRedOp_t> reduction;  // of the receives, which then all have one place
  bool is_collective = true;
};

size_t element_size(ncclDataType_t type);
ncclResult_t start(ncclComm_t comm, cudaStream_t stream, const Transfer& transfer);
