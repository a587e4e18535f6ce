#pragma once

#include "harness/judge/audit/book.hpp"
#include "harness/judge/audit/records.hpp"

namespace isograd::judge::audit {

/// A tensor's sums over all its parts, which do not depend on the layout.
struct Total {
  std::string name;
  std::string state;
  Sums sums = {};
  std::optional<double> count = {};

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(name, state, sums, count); }
};

struct Save {
  int step = 0;
  int ranks = 0;  ///< That recorded it.
  std::vector<Total> totals;
  bool is_mid_epoch = false;
  std::optional<int64_t> order = {};   ///< Of its epoch.
  std::vector<int64_t> opening = {};   ///< The inputs of its launch's first step.
  std::optional<double> next_lr = {};  ///< Of the step that followed.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(step, ranks, totals, is_mid_epoch, order, opening, next_lr);
  }
};

using States = std::map<int, StateRecord>;  ///< By rank.

/// A job's latest saves, over its restarts and earlier audits.
struct Saves {
  std::vector<Save> kept;
  bool has_others = false;  ///< That were not recorded, or are no longer kept.
  int64_t count = 0;        ///< In this audit.

  /// Null if it was not recorded.
  Save* add(int step, const States& ranks);
  /// Returns the save that the ranks have loaded, if any. `continues` says that they are meant to have.
  const Save* check_load(int step, const States& ranks, bool continues, Book& book) const;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(kept, has_others); }
};

}  // namespace isograd::judge::audit
