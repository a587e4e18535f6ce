#pragma once

#include "harness/protocol/job.hpp"

// What `isograd triage` and its ranks tell each other. It gives orders one at a time, and each rank that an order names
// answers by itself. No call spans all ranks, since one dead link would then hang them all.

namespace isograd {

/// The worker's first argument.
constexpr const char* triage_option = "--triage";

struct PlantedFault {
  enum class Kind { OfEngine, Hang, SlowLink, CutLink, CorruptLink };

  Kind kind = Kind::OfEngine;
  std::string name;
  int rank = 0;
  std::optional<int> peer = {};  ///< A link's fault with none is in all links of the rank.

  bool strikes(int own, int other) const {
    return (own == rank && peer.value_or(other) == other) || (other == rank && peer.value_or(own) == own);
  }
  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(kind, name, rank, peer); }
};

struct TriageJob {
  Job job;                 ///< With the one case, whose trace is a folder for all ranks' traces.
  std::vector<int> ranks;  ///< The number under which orders name each rank of this launch.
  std::vector<PlantedFault> faults;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(job, ranks, faults); }
};

struct Order {
  enum class Task { Train, Trace, Connect, Pair, Leave };

  Task task = Task::Leave;
  std::vector<int> ranks = {};  ///< For Pair, two by two.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(task, ranks); }
};

inline fs::path order_path(const LaunchFolder& launch, int order) {
  return launch.path / fmt::format("order-{}.json", order);
}
inline std::string answer_name(int order, int rank) { return fmt::format("{}-{}", order, rank); }
inline fs::path trace_of_rank(const fs::path& folder, int rank) { return folder / fmt::format("rank-{}", rank); }

struct Training {
  std::string digest;  ///< Of every step's gradients and parameters.
  // Of the quickest step.
  double seconds = 0;
  double cpu_seconds = 0;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(digest, seconds, cpu_seconds); }
};

/// The quickest of a pair's exchanges of its largest size.
struct PairExchange {
  bool is_right = true;
  int64_t bytes = 0;
  double seconds = 0;
  /// The lesser of the two ranks'. They spin while they wait, so it is far below `seconds` only if one lost its core.
  double cpu_seconds = 0;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(is_right, bytes, seconds, cpu_seconds); }
};

}  // namespace isograd
