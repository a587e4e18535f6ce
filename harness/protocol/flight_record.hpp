#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "harness/support/files.hpp"

namespace isograd {

template <size_t Size>
struct FixedText {
  std::array<char, Size> characters{};

  static FixedText of(std::string_view text) {
    FixedText result;
    std::ranges::copy(text.substr(0, Size), result.characters.begin());
    return result;
  }
  std::string text() const { return {characters.begin(), std::ranges::find(characters, '\0')}; }
};
using ShortText = FixedText<32>;

struct RecordedCall {
  uint64_t group = 0;    ///< Equal on all members, and different for every group.
  int64_t sequence = 0;  ///< Among the group's calls in this case, from 1.
  int64_t bytes = 0;
  ShortText group_name;
  ShortText operation;
  // Of an exchange, as ranks of the world; -1 for none.
  std::array<int32_t, 2> sends_to = {-1, -1};
  std::array<int32_t, 2> receives_from = {-1, -1};
};

/// What has run on a rank's cores since its keeper started.
struct CoreUse {
  uint64_t cores = 0;  ///< Equal for ranks that have the same cores of one host.
  int32_t count = 0;
  int32_t usable = 0;  ///< Fewer under a container's quota.
  double at = 0;       ///< On the host's monotonic clock.
  double seconds = 0;
  double busy_seconds = 0;  ///< Of all processes, and of the hypervisor.
  double own_seconds = 0;   ///< Of the keeper, the rank and its children.
};

/// What a rank is doing, and its latest calls. It lives in a mapped file: an update is a store, and outlives the rank.
/// harness/python/isograd/runtime/flight.py has the same layout.
struct FlightRecord {
  enum class Activity : int32_t { Starting, Computing, Connecting, Waiting, AtBarrier, WaitingForJudge };

  enum class Failure : int8_t { Unknown, DiskFull, MissingModule };
  struct GroupCount {
    uint64_t group = 0;
    int64_t issued = 0;
  };

  static constexpr int64_t kept_calls = 256;

  // The keeper's part.
  int32_t keeper_pid = 0;
  int32_t worker_pid = 0;
  int32_t wait_status = 0;
  // Only in the copy that a keeper makes of a remote rank's record.
  uint16_t beats = 0;  ///< Changes while the keeper is heard.
  bool stopped = false;
  bool moving = false;   ///< The calls are then out of date.
  int64_t ended_at = 0;  ///< Nanoseconds since 1970; 0 while the worker runs.
  CoreUse core_use;

  // The worker's part.
  uint64_t progress = 0;  ///< Changes whenever the rank gets anywhere.
  Activity activity = Activity::Starting;
  int32_t step = -1;
  bool timed = false;
  ShortText connecting_to;
  FixedText<200> place;                ///< Where a Python rank is in its code, while it makes no call.
  Failure failure = Failure::Unknown;  ///< Why it is about to exit, which it may have no room to print.
  /// One more than the number of the oldest call that a GPU has not finished; 0 if there is none, or it is not known.
  int32_t on_device = 0;
  int64_t call_count = 0;
  int64_t awaited = 0;  ///< A call's number, while Waiting.
  std::array<GroupCount, 32> groups{};
  std::array<RecordedCall, kept_calls> calls{};

  void begin_case();
  /// The group's entry, which is added if it is new.
  GroupCount& join(uint64_t group);
  /// Numbers the call within its group, and returns its number among all of this rank's.
  int64_t add(RecordedCall call);

  /// Empty if this rank is no member.
  std::optional<int64_t> issued_on(uint64_t group) const;
  /// Null if it is no longer kept.
  const RecordedCall* call(int64_t number) const;
  /// Oldest first.
  std::vector<RecordedCall> latest_calls() const;
};

class MappedRecord {
 public:
  enum class Mode { Create, Open };

  MappedRecord(const fs::path& path, Mode mode);
  MappedRecord(const MappedRecord&) = delete;
  MappedRecord& operator=(const MappedRecord&) = delete;
  ~MappedRecord();

  FlightRecord& get() const { return *record_; }

 private:
  FlightRecord* record_ = nullptr;
};

/// A copy of the record as it is now; empty if the rank has none yet.
std::optional<FlightRecord> read_record(const fs::path& path);

}  // namespace isograd
