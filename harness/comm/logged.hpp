#pragma once

#include "harness/comm/communicator.hpp"

namespace isograd {

struct GroupLabel {
  std::string name;
  std::vector<int> ranks;
};

class CallObserver {
 public:
  virtual ~CallObserver() = default;

  virtual void joining(const GroupLabel& group) = 0;
  /// Returns the number under which `awaiting` names this call.
  virtual int64_t issuing(const GroupLabel& group, const Call& call) = 0;
  virtual void awaiting(int64_t call) = 0;
  /// These two bracket all the time that the rank spends in communication.
  virtual void enter() = 0;
  virtual void leave() = 0;
};

/// Tells `observer`, which must outlive the result, about every call on `world` and on its subgroups.
CommunicatorPtr logged(CommunicatorPtr world, CallObserver& observer);

}  // namespace isograd
