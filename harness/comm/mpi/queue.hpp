#pragma once

#include <mpi.h>

#include <deque>

#include "harness/comm/communicator.hpp"

namespace isograd {

void check_mpi(int code, const char* function);

/// Runs the calls of one MPI communicator one after another, as a stream would.
class MpiQueue {
 public:
  explicit MpiQueue(MPI_Comm comm);

  MPI_Comm comm() const { return comm_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  /// The call is over once `finished()` reaches the returned count.
  int64_t push(const Call& call);
  int64_t finished() const { return finished_; }
  void progress();

 private:
  void start(const Call& call);
  void start_collective(const Call& call);
  /// A host tensor for MPI to write, which is copied to `destination` afterwards unless it is that tensor.
  at::Tensor landing(const at::Tensor& destination, at::ScalarType dtype, bool separate = false);

  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 0;
  std::deque<Call> calls_;
  int64_t finished_ = 0;
  // Of the oldest call, once it has started.
  bool started_ = false;
  std::vector<MPI_Request> requests_;
  std::vector<at::Tensor> sources_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;  ///< Destination and host tensor.
};

}  // namespace isograd
