#pragma once

#include "harness/judge/audit/book.hpp"
#include "harness/judge/audit/copies.hpp"

namespace isograd::judge::audit {

/// The ranks' records of one checked step.
struct Step {
  int index;
  const Records& records;
  int world_size;
  bool has_all;  ///< Of the ranks that train.
  const Layout& layout;
  std::vector<Spread> tensors;
  double working_eps = 0;  ///< Of the coarsest arithmetic of any rank.

  const StepRecord& first() const { return records.begin()->second; }
  bool any(const auto& holds) const {
    return std::ranges::any_of(records, [&](const auto& entry) { return bool(std::invoke(holds, entry.second)); });
  }
  std::vector<int> ranks_with(const auto& holds) const {
    std::vector<int> ranks;
    for (const auto& [rank, record] : records) {
      if (std::invoke(holds, record)) ranks.push_back(rank);
    }
    return ranks;
  }
};

/// What bounds how far the copies of a weight may drift apart.
struct Drift {
  double gradient_gap = 0;  ///< The most by which rounding has parted their gradients, relative to those.
  double path = 0;          ///< That the weight has moved, from checked step to checked step.
  Sums latest;
};

/// What a launch's checks keep from one step for the next.
struct Recollection {
  std::map<std::string, Drift> drifts;                                  ///< By the copies' key.
  std::map<int, std::pair<int, std::map<std::string, double>>> counts;  ///< By rank: a step, and some step counts.
  std::optional<double> factor;                                         ///< Of the reduction.
  int shared_noises = 0;
};

// Each returns whether the checks that build on it may go on.
bool check_finite(const Step& step, Book& book);
bool check_skips(const Step& step, Book& book);
bool check_replicas(const Step& step, Recollection& past, Book& book);
bool check_reduction(const Step& step, Recollection& past, Book& book);
void check_clipping(const Step& step, Book& book);
/// How the script uses them.
void check_optimizers(const Step& step, Book& book);
/// What they do.
void check_updates(const Step& step, Recollection& past, Book& book);
void check_data(const Step& step, Recollection& past, Book& book);
void check_devices(const Step& step, Book& book);

/// The first holder that has these sums, or null.
const Held* holder_with(const Copies& copies, Sums Piece::* moment);
/// How far the copies of a gradient are apart, over what rounding can explain.
double copies_apart(const Step& step, const Copies& copies, Sums Piece::* moment, double largest);
/// Of any part's gradient at that moment.
double largest_norm(const Step& step, Sums Piece::* moment);

}  // namespace isograd::judge::audit
