// Each message is a file, which its sender writes at once and its receiver removes when the bytes are needed.
//
// Messages between two ranks of a communicator are matched by their order, as NCCL matches them. A file's first
// line says what the sender called, so ranks that disagree get a fault where NCCL would hang or mix up bytes.
#include "transfer.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {
    uint32_t wide = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to the nearest, ties to even
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// As in NCCL's ring, the running result is rounded to the type at each rank.
template <class Number>
static void reduce_as(char* totals, const char* terms, size_t count, ncclRedOp_t op, int divisor) {
  for (size_t index = 0; index < count; index++) {
    Number& total = reinterpret_cast<Number*>(totals)[index];
    Number term = reinterpret_cast<const Number*>(terms)[index];
    if (op == ncclSum || op == ncclAvg) total = Number(total + term) / divisor;
    if (op == ncclProd) total = total * term;
    if (op == ncclMax && (term > total || total != total)) total = term;
    if (op == ncclMin && (term < total || total != total)) total = term;
  }
}

struct Type {
  size_t size;
  const char* name;
  decltype(&reduce_as<float>) reduce;
};

static Type type_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt8: return {1, "int8", reduce_as<int8_t>};
    case ncclUint8: return {1, "uint8", reduce_as<uint8_t>};
    case ncclInt32: return {4, "int32", reduce_as<int32_t>};
    case ncclUint32: return {4, "uint32", reduce_as<uint32_t>};
    case ncclInt64: return {8, "int64", reduce_as<int64_t>};
    case ncclUint64: return {8, "uint64", reduce_as<uint64_t>};
    case ncclFloat16: return {2, "fp16", reduce_as<_Float16>};
    case ncclBfloat16: return {2, "bf16", reduce_as<BFloat16>};
    case ncclFloat32: return {4, "fp32", reduce_as<float>};
    case ncclFloat64: return {8, "fp64", reduce_as<double>};
    default: return {1, "fp8", nullptr};
  }
}

size_t element_size(ncclDataType_t type) { return type_of(type).size; }

static std::string heading_of(const Transfer& transfer) {
  std::string call = transfer.is_collective ? transfer.kind : "message";
  return call + " of " + std::to_string(transfer.count) + " x " + type_of(transfer.type).name;
}

static std::string next_file(ncclComm_t comm, const Transfer& transfer, int from, int to, const char* side) {
  auto held = lock();
  std::string channel = std::to_string(from) + (transfer.is_collective ? "-with-" : "-to-") + std::to_string(to);
  std::string name = "stand-in-nccl-" + comm->id + "-" + channel;
  return std::filesystem::temp_directory_path() / (name + "-" + std::to_string(comm->num_passed[side + channel]++));
}

static void send(const std::string& file, const std::string& heading, Span span) {
  std::ofstream draft(file + ".draft", std::ios::binary);
  (draft << heading << '\n').write(span.start, span.size);
  draft.close();
  if (!draft || rename((file + ".draft").c_str(), file.c_str())) fault("no way to write " + file + ".");
}

static void receive(ncclComm_t comm, const std::string& file, const std::string& heading, Span span) {
  for (int pause_us = 50; access(file.c_str(), F_OK); pause_us = std::min(2 * pause_us, 5000)) {
    if (comm->is_aborted) return;
    usleep(pause_us);
  }
  std::ifstream message(file, std::ios::binary);
  unlink(file.c_str());
  std::string sent;
  std::getline(message, sent);
  if (sent != heading) return fault("ranks that disagree: one's " + heading + " meets another's " + sent + ".");
  message.read(span.start, span.size);
}

static void run(ncclComm_t comm, cudaStream_t stream, const Transfer& transfer) {
  std::string label = "NCCL's " + transfer.kind, heading = heading_of(transfer);
  size_t size = transfer.count * element_size(transfer.type);
  begin_work(stream);
  for (auto [peer, start] : transfer.sends) {
    access(stream, label, {start, size}, false);
    send(next_file(comm, transfer, comm->rank, peer, "sent"), heading, {start, size});
  }
  if (transfer.receives.empty()) return;

  std::vector<std::string> files;
  for (auto [peer, _] : transfer.receives) files.push_back(next_file(comm, transfer, peer, comm->rank, "received"));
  Span output(transfer.receives[0].start, transfer.reduction ? size : size * files.size());
  access(stream, label, output, true);
  fill_with_nan(output);
  finish_late(stream, Late::on_device, output, [=] {
    for (size_t index = 0; index < files.size(); index++) {
      if (index == 0 || !transfer.reduction) {
        receive(comm, files[index], heading, {transfer.receives[index].start, size});
        continue;
      }
      std::vector<char> terms(size);
      receive(comm, files[index], heading, {terms.data(), size});
      int divisor = transfer.reduction == ncclAvg && index + 1 == files.size() ? files.size() : 1;
      type_of(transfer.type).reduce(output.start, terms.data(), transfer.count, *transfer.reduction, divisor);
    }
  });
}

ncclResult_t start(ncclComm_t comm, cudaStream_t stream, const Transfer& transfer) {
  if (!has_values()) return ncclSuccess;
  if (transfer.reduction && (*transfer.reduction > ncclAvg || !type_of(transfer.type).reduce)) {
    fault("a reduction that it cannot compute, in NCCL's " + heading_of(transfer) + ".");
    return ncclInvalidArgument;
  }
  enqueue(stream, [=] { run(comm, stream, transfer); });
  return ncclSuccess;
}
