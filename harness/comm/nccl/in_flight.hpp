#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>

#include "harness/comm/nccl/side_stream.hpp"

namespace isograd {

/// The calls that a rank has queued and its device has not finished.
///
/// It keeps a call's tensors until the computing stream has been made to wait for the call, since that stream is the
/// only one that reuses their memory. The allocator's recordStream would keep them until the device had caught up with
/// the host, and a host that runs layers ahead would then reserve a new buffer for each of them.
class InFlight {
 public:
  /// Before the call is queued, which can itself block until a peer connects.
  void begin(const SideStream* stream, int64_t number, const Call& call);
  /// After it. The work must not outlive this object.
  Handle end(SideStream* stream);
  /// Forgets the calls that the device has finished.
  void prune();
  /// The number of the oldest call that it has not. Any thread may ask.
  std::optional<int64_t> oldest();

 private:
  class Awaited;
  struct Entry {
    int64_t number;
    std::optional<Call> call;
    std::shared_ptr<Marker> marker;

    bool finished() const { return marker && marker->passed(); }
  };

  std::mutex mutex_;
  std::map<const SideStream*, std::deque<Entry>> streams_;
};

}  // namespace isograd
