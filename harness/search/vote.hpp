#pragma once

#include "reports/model/triage_result.hpp"

// Which devices are wrong or slow, from the same training on each. Only devices of one kind are compared.

namespace isograd {

using Devices = std::vector<TriagedDevice>;

/// One rank for each of a kind's commonest results, the commonest first. The oracle is asked about these.
std::vector<int> representatives(const Devices& devices);

/// What more is known of such a rank.
struct Hearing {
  bool fails = false;   ///< Against the oracle.
  bool repeats = true;  ///< A second training has the first one's bits.
};

struct Vote {
  std::vector<int> outvoted;
  std::vector<int> overruled;  ///< By the oracle, or by their own second training.
  std::vector<int> undecided;
};
Vote count_votes(const Devices& devices, const std::map<int, Hearing>& hearings);

struct Lag {
  int rank;
  double seconds;
  double usual;
};
/// For each device that has this figure, and a like one to be set against.
std::vector<Lag> lags_of(const Devices& devices,
                         const std::function<std::optional<double>(const TriagedDevice&)>& time);

}  // namespace isograd
