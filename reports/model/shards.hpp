#pragma once

#include <set>

#include "reports/model/report.hpp"

// The shards of one run. A `Run` is a RunHead with `cases` that have an `id`.

namespace isograd {

/// Index and count; zeros for a report that is no shard, or does not say.
std::pair<int64_t, int64_t> shard_of(const RunHead& run);
/// `unmarked` lets reports that name no shard be shards, as those of one folder with no case in common are.
bool are_siblings(const RunHead& first, const RunHead& other, bool unmarked);
/// In the order of their indices. A run that lacks a shard is not whole.
RunHead merge_heads(const std::vector<const RunHead*>& shards);

template <class Run>
bool completes(const std::vector<Run>& shards, const Run& run, bool unmarked) {
  if (!std::ranges::all_of(shards, [&](const Run& shard) { return are_siblings(shard, run, unmarked); })) return false;
  std::set<std::string_view> ids;
  for (const auto& c : run.cases) ids.insert(c.id);
  const auto has_one = [&](const Run& shard) {
    return std::ranges::any_of(shard.cases, [&](const auto& c) { return ids.contains(c.id); });
  };
  return std::ranges::none_of(shards, has_one);
}

/// From the reports that each of the user's paths has. Shards are joined within one folder, and among single reports
/// that are named in a row.
template <class Run>
std::vector<std::vector<Run>> group_shards(std::vector<std::vector<Run>> by_path) {
  std::vector<std::vector<Run>> runs;
  size_t first_open = 0;
  bool after_folder = false;
  for (std::vector<Run>& reports : by_path) {
    std::ranges::stable_sort(reports, {}, &RunHead::started);
    const bool is_folder = reports.size() > 1;
    if (std::exchange(after_folder, is_folder) || is_folder) first_open = runs.size();
    for (Run& report : reports) {
      size_t run = runs.size();
      while (run > first_open && !completes(runs[run - 1], report, is_folder)) --run;
      (run > first_open ? runs[run - 1] : runs.emplace_back()).push_back(std::move(report));
    }
  }
  return runs;
}

template <class Run>
Run merge_shards(std::vector<Run> shards) {
  std::ranges::stable_sort(shards, {}, shard_of);
  std::vector<const RunHead*> heads;
  for (const Run& shard : shards) heads.push_back(&shard);
  RunHead head = merge_heads(heads);
  Run whole = std::move(shards.front());
  static_cast<RunHead&>(whole) = std::move(head);
  for (size_t i = 1; i < shards.size(); ++i) std::ranges::move(shards[i].cases, std::back_inserter(whole.cases));
  return whole;
}

}  // namespace isograd
