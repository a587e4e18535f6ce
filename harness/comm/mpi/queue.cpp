#include "harness/comm/mpi/queue.hpp"

#include <array>
#include <limits>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

int count_of_elements(const at::Tensor& tensor) {
  if (tensor.numel() > std::numeric_limits<int>::max()) {
    fail("MPI counts in int, and cannot carry {} elements in one call; use smaller units (wrap) or NCCL",
         tensor.numel());
  }
  return static_cast<int>(tensor.numel());
}

MPI_Datatype datatype(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kDouble:
      return MPI_DOUBLE;
    case at::kFloat:
      return MPI_FLOAT;
    case at::kLong:
      return MPI_INT64_T;
    case at::kByte:
      return MPI_UINT8_T;
    case at::kHalf:
    case at::kBFloat16:  // Only ever moved: MPI has no such types, so sums go through fp32.
      return MPI_UINT16_T;
    default:
      fail("the MPI backend does not carry {}", at::toString(tensor.scalar_type()));
  }
}

}  // namespace

void check_mpi(int code, const char* function) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail("{} failed: {}", function, text.data());
}

MpiQueue::MpiQueue(MPI_Comm comm) : comm_(comm) {
  check_mpi(MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  check_mpi(MPI_Comm_rank(comm, &rank_), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(comm, &size_), "MPI_Comm_size");
}

int64_t MpiQueue::push(const Call& call) {
  calls_.push_back(call);
  return finished_ + std::ssize(calls_);
}

void MpiQueue::progress() {
  while (!calls_.empty()) {
    if (!std::exchange(started_, true)) start(calls_.front());
    int done = 0;
    check_mpi(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE),
              operation_name(calls_.front().operation));
    if (done == 0) return;
    for (const auto& [destination, host] : copies_) destination.copy_(host);
    copies_.clear();
    sources_.clear();
    requests_.clear();
    calls_.pop_front();
    started_ = false;
    ++finished_;
  }
}

at::Tensor MpiQueue::landing(const at::Tensor& destination, at::ScalarType dtype, bool separate) {
  if (destination.is_cpu() && destination.scalar_type() == dtype && !separate) return destination;
  return copies_.emplace_back(destination, at::empty(destination.sizes(), dtype)).second;
}

void MpiQueue::start(const Call& call) {
  if (!call.is_pairwise()) {
    start_collective(call);
    return;
  }
  constexpr int only_tag = 0;
  for (const auto& [send, peer, tensor] : call.transfers) {
    const at::Tensor host = send ? sources_.emplace_back(tensor.cpu()) : landing(tensor, tensor.scalar_type());
    const int count = count_of_elements(host);
    MPI_Request* request = &requests_.emplace_back();
    // A buffered send would hide the deadlocks that NCCL has.
    check_mpi(send ? MPI_Issend(host.data_ptr(), count, datatype(host), peer, only_tag, comm_, request)
                   : MPI_Irecv(host.data_ptr(), count, datatype(host), peer, only_tag, comm_, request),
              send ? "MPI_Issend" : "MPI_Irecv");
  }
}

void MpiQueue::start_collective(const Call& call) {
  const bool widens = call.operation != Operation::AllGather && at::isReducedFloatingType(call.input.scalar_type());
  const at::ScalarType dtype = widens ? at::kFloat : call.input.scalar_type();
  const at::Tensor source = sources_.emplace_back(call.input.to(at::kCPU, dtype));
  MPI_Datatype type = datatype(source);
  MPI_Op op = call.reduction == Reduction::Sum ? MPI_SUM : MPI_MAX;
  MPI_Request* request = &requests_.emplace_back();
  int code = MPI_SUCCESS;
  if (call.operation == Operation::AllReduce) {
    if (!source.is_same(call.output)) copies_.emplace_back(call.output, source);
    code = MPI_Iallreduce(MPI_IN_PLACE, source.data_ptr(), count_of_elements(source), type, op, comm_, request);
  } else if (call.operation == Operation::AllGather) {
    const at::Tensor whole = landing(call.output, dtype);
    const int count = count_of_elements(source);
    code = MPI_Iallgather(whole.is_alias_of(source) ? MPI_IN_PLACE : source.data_ptr(), count, type, whole.data_ptr(),
                          count, type, comm_, request);
  } else {
    // MPI's own in-place form would put the result at the start of the input, not in this rank's part of it.
    const at::Tensor shard = landing(call.output, dtype, call.output.is_alias_of(source));
    code = MPI_Ireduce_scatter_block(source.data_ptr(), shard.data_ptr(), count_of_elements(shard), type, op, comm_,
                                     request);
  }
  check_mpi(code, operation_name(call.operation));
}

}  // namespace isograd
