// What a script keeps beside its parameters: buffers and moving averages.

#include "harness/judge/reference/script/checks.hpp"

namespace isograd::judge::script {
namespace {

/// The share of the way to the new parameters that fits its move best.
double rate_of(const Average& average) { return average.way > 0 ? average.along / average.way : 0; }

/// How far its move is from that rate's, over what rounding can explain.
double used_at(const Average& average, double rate) {
  const double squares = average.moved - 2 * rate * average.along + rate * rate * average.way;
  const double tolerance = k * average.eps * (std::sqrt(average.size) + std::sqrt(average.way));
  // The sums themselves cancel to a few units of fp64.
  double beyond = 0;
  raise_to(beyond, squares - 64 * fp64_eps * average.moved);
  return share(std::sqrt(beyond), tolerance);
}

bool is_batch_statistic(const Record& record, const std::string& buffer) {
  return std::ranges::any_of(record.batchnorms, [&](const std::string& module) { return buffer.starts_with(module); });
}

double squares_of(const RunStep& run, const std::string& buffer) {
  const std::vector<Sums>& all = run.records.front().buffers;
  const auto found = std::ranges::find(all, buffer, &Sums::name);
  return found == all.end() ? NAN : found->squares;
}

/// By rank. Of several with its name, the nearest counts.
std::map<int, const Average*> counterparts(const Step& step, const Average& right) {
  std::map<int, const Average*> ranks;
  for (int rank = 0; rank < std::ssize(step.readers); ++rank) {
    for (const Average& own : step.parallel.records[rank].averages) {
      if (own.name != right.name) continue;
      const Average*& best = ranks.try_emplace(rank, &own).first->second;
      if (used_at(own, rate_of(right)) < used_at(*best, rate_of(right))) best = &own;
    }
  }
  return ranks;
}

std::string describe_move(const Average& average) {
  if (average.moved == 0) return "does not move";
  if (!std::isfinite(average.moved)) return "holds NaN or infinity";
  if (used_at(average, rate_of(average)) > 1) return "moves toward other values";
  return fmt::format("goes {} of the way", significant(rate_of(average)));
}

bool check_average(const Step& step, const Average& right, Ledger& ledger) {
  const std::map<int, const Average*> ranks = counterparts(step, right);
  const bool has_moved = std::ranges::any_of(ranks, [](const auto& rank) { return rank.second->moved > 0; });
  for (const auto& [rank, own] : ranks) {
    // Many scripts keep it up on one rank only, and some fit its rate to the batch size.
    if (has_moved && own->moved == 0 && !own->is_shard) continue;
    const double rate = step.plain.records.front().replay.grown && own->moved > 0 ? rate_of(*own) : rate_of(right);
    if (ledger.score("update", used_at(*own, rate), step.index, right.name)) continue;
    return ledger.reject(
        "update", finding_of({Code::AverageMismatch, step.index, {rank}},
                             "at step {}, the moving average {} goes {} of the way to the new parameters in one "
                             "process, but on rank {} it {}. Check that it reads the parameters that are trained, by "
                             "their names under the wrapper, and that its rate does not depend on the ranks.",
                             step.index, quote(right.name), significant(rate_of(right)), rank, describe_move(*own)));
  }
  return true;
}

}  // namespace

bool check_averages(const Step& step, Ledger& ledger) {
  return std::ranges::all_of(step.plain.records.front().averages, [&](const Average& right) {
    // One process shows that it is an average of the usual kind, and that this step should move it.
    const bool tells = used_at(right, rate_of(right)) <= 1 && used_at(right, 0) > k;
    return !tells || check_average(step, right, ledger);
  });
}

std::optional<std::pair<std::string, int>> find_differing_buffer(const Step& step, int ranks) {
  const std::vector<Sums>& rights = step.plain.records.front().buffers;
  for (int rank = 0; rank < ranks; ++rank) {
    const Record& record = step.parallel.records[rank];
    for (const Sums& own : record.buffers) {
      const auto right = std::ranges::find(rights, own.name, &Sums::name);
      if (right == rights.end() || right->elements != own.elements) continue;
      if (step.index > 0 && is_batch_statistic(record, own.name)) continue;
      double yardstick = step.script.working_eps() * right->squares;
      for (const RunStep& run : step.nudged)
        yardstick = std::max(yardstick, std::abs(squares_of(run, own.name) - right->squares));
      if (std::abs(own.squares - right->squares) > k * yardstick) return std::pair(own.name, rank);
    }
  }
  return std::nullopt;
}

}  // namespace isograd::judge::script
