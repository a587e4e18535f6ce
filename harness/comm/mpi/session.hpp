#pragma once

#include "harness/comm/communicator.hpp"

namespace isograd {

/// MPI, from start to finish. It starts every job, whichever backend then carries the tensors.
class MpiSession {
 public:
  /// With `Pairs`, no message is sent until a subgroup is made, and there is no local rank.
  enum class Use { World, Pairs };

  explicit MpiSession(Use use = Use::World);
  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;
  /// Leaves MPI running while an exception unwinds, since finishing would wait for the other ranks.
  ~MpiSession();

  /// Carries CPU tensors, and others through host memory.
  const CommunicatorPtr& world() const { return world_; }
  int local_rank() const { return local_rank_; }
  /// Sleeps while it waits, so that the judge has the cores.
  void barrier() const;

  static std::string library_version();

 private:
  CommunicatorPtr world_;
  int local_rank_ = 0;
};

}  // namespace isograd
