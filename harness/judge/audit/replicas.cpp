// What ranks must agree on.

#include "harness/judge/audit/checks.hpp"
#include "harness/judge/tolerance.hpp"

namespace isograd::judge::audit {
namespace {

/// The ranks outside the largest set of equal ones, or all if no set is the largest.
std::vector<int> odd_ranks(const std::map<int, std::string>& values) {
  std::map<std::string, size_t> counts;
  for (const auto& [rank, value] : values) ++counts[value];
  std::vector<int> ranks;
  for (const auto& [rank, value] : values) {
    if (2 * counts[value] <= values.size()) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<int> odd_holders(const Copies& copies, Sums Piece::* moment) {
  std::map<int, std::string> values;
  for (const Held& held : copies.holders) {
    if (const Sums& sums = held.piece->*moment; !sums.empty()) values[held.rank] = fmt::format("{:.9g}", sums.front());
  }
  return odd_ranks(values);
}

/// Between the first copy and any other, relative to the larger.
double widest_gap(const Copies& copies, Sums Piece::* moment) {
  const Sums& first = holder_with(copies, moment)->piece->*moment;
  double gap = 0;
  for (const Held& held : copies.holders) {
    const Sums& own = held.piece->*moment;
    if (!own.empty() && !are_equal(first, own))
      gap = std::max(gap, distance(first, own) / std::max(norm_of(first), norm_of(own)));
  }
  return gap;
}

/// Empty if they are the same.
std::string settings_difference(const Held& a, const Held& b) {
  const Json& ours = a.record->groups.at(a.piece->group.value_or(0));
  const Json& theirs = b.record->groups.at(b.piece->group.value_or(0));
  const auto said = [&](const std::string& key, const Json& one, const Json& other) {
    return printable(fmt::format("{} is {} on rank {} and {} on rank {}", key, dump(one), a.rank, dump(other), b.rank));
  };
  for (const auto& item : ours.items()) {
    if (theirs.value(item.key(), item.value()) == item.value()) continue;
    // A framework may keep a rank's own notes in a group, but those are not its settings.
    const bool is_setting = contains(Strings{"lr", "betas", "eps", "momentum", "weight_decay"}, item.key());
    if (is_setting) return said(item.key(), item.value(), theirs.at(item.key()));
  }
  const bool counts_differ = a.piece->count && b.piece->count && a.piece->count != b.piece->count;
  return counts_differ ? said("the step count", encode(a.piece->count), encode(b.piece->count)) : "";
}

bool check_settings(const Step& step, Book& book) {
  for (const Spread& tensor : step.tensors) {
    const Held* first = nullptr;
    for (const Copies& copies : tensor.parts) {
      // Whole tensors that are no copies have only their name in common.
      if (copies.holders.front().piece->part.empty()) first = nullptr;
      for (const Held& held : copies.holders) {
        if (!held.piece->group) continue;
        first = first == nullptr ? &held : first;
        const std::string difference = settings_difference(*first, held);
        if (!difference.empty()) {
          return book.report("replicas",
                             finding_of({Code::UpdateMismatch, step.index, {first->rank, held.rank}, {tensor.name}},
                                        "at step {}, ranks update {} by different settings: {}. A schedule "
                                        "or a group probably depends on the rank.",
                                        step.index, printable(tensor.name), difference));
        }
      }
    }
  }
  return true;
}

/// Whether each rank's gradient is still a multiple of its own.
bool is_unreduced(const Spread& tensor, const Copies& copies) {
  return std::ranges::all_of(copies.holders, [&](const Held& held) {
    const auto own = std::ranges::lower_bound(tensor.sources, held.rank, {}, &std::pair<int, const Source*>::first);
    const Sums& applied = held.piece->applied;
    if (own == tensor.sources.end() || own->first != held.rank || applied.empty()) return true;
    const double factor = applied.front() / own->second->sums.front();
    return distance(applied, own->second->sums, factor) < norm_of(applied) / 10;
  });
}

bool check_gradient_copies(const Step& step, Recollection& past, Book& book) {
  const double largest = largest_norm(step, &Piece::applied);
  const double largest_given = largest_norm(step, &Piece::given);
  Sighting seen{Code::ReplicasDiffer, step.index};
  bool were_never_reduced = true;
  // The clipping check names that cause.
  const auto are_clipped_apart = [&](const Copies& copies) {
    return copies_apart(step, copies, &Piece::clipped, largest) > 1 &&
           copies_apart(step, copies, &Piece::given, largest_given) <= 1;
  };
  for (const Spread& tensor : step.tensors) {
    for (const Copies& copies : tensor.parts) {
      if (copies.holders.size() < 2) continue;
      const double used = copies_apart(step, copies, &Piece::applied, largest);
      if (double& gap = past.drifts[copies.key].gradient_gap; used > 0 && used <= 1)
        gap = std::max(gap, widest_gap(copies, &Piece::applied));
      if (book.score("replicas", used, step.index, tensor.name) || are_clipped_apart(copies)) continue;
      if (seen.ranks.empty()) seen.ranks = odd_holders(copies, &Piece::applied);
      seen.tensors.push_back(tensor.name);
      were_never_reduced = were_never_reduced && is_unreduced(tensor, copies);
    }
  }
  if (seen.tensors.empty()) return true;
  seen.tensors.erase(std::ranges::unique(seen.tensors).begin(), seen.tensors.end());
  book.report(
      "replicas",
      finding_of(seen, "at step {}, the copies of {} differ ({}), as on {}. {}", step.index,
                 count_of(std::ssize(seen.tensors), "gradient"), printable(some_of(seen.tensors)),
                 numbered("rank", seen.ranks),
                 were_never_reduced ? "Each rank still has its own, so they are never reduced over these ranks. Check "
                                      "that forward goes through the wrapper, and that the last pass synchronises."
                                    : "They were reduced over some ranks only, or changed afterwards."));
  return false;
}

bool check_parameter_copies(const Step& step, Recollection& past, Book& book) {
  Sighting seen{Code::ReplicasDiffer, step.index};
  double worst = 0;
  bool starts_apart = false;
  for (const Spread& tensor : step.tensors) {
    for (const Copies& copies : tensor.parts) {
      const Sums& first = copies.holders.front().piece->parameter;
      if (copies.holders.size() < 2 || first.empty()) continue;
      Drift& drift = past.drifts[copies.key];
      if (const Sums earlier = std::exchange(drift.latest, first); !earlier.empty())
        drift.path += distance(earlier, first);
      const double gap = widest_gap(copies, &Piece::parameter);
      const double tolerance =
          copy_tolerance + share(copy_drift_tolerance(drift.gradient_gap) * drift.path, norm_of(first));
      if (book.score("replicas", gap / tolerance, step.index, tensor.name)) continue;
      if (seen.ranks.empty()) seen.ranks = odd_holders(copies, &Piece::parameter);
      seen.tensors.push_back(tensor.name);
      worst = std::max(worst, gap);
      starts_apart = starts_apart || tensor.starts_apart;
    }
  }
  seen.tensors.erase(std::ranges::unique(seen.tensors).begin(), seen.tensors.end());
  return seen.tensors.empty() ||
         book.report(
             "replicas",
             finding_of(seen, "before step {}, the copies of {} differ by up to {} of their norm ({}), as on {}. {}",
                        step.index, count_of(std::ssize(seen.tensors), "weight"), significant(worst, 2),
                        printable(some_of(seen.tensors)), numbered("rank", seen.ranks),
                        starts_apart
                            ? "They did from the start. Seed all ranks alike until the model is made, or broadcast it."
                            : "Their gradients agree now, so suspect an earlier step, a gather after the "
                              "update, or what changes weights on some ranks only."));
}

/// Of the values that several ranks have under one name and group.
void check_named_copies(const Step& step, std::vector<Values> StepRecord::* kind, const auto& on_pair) {
  std::map<std::tuple<std::string, int, int>, std::pair<int, const Values*>> firsts;
  for (const auto& [rank, record] : step.records) {
    for (const Values& own : record.*kind) {
      const auto [first_rank, first] =
          firsts.try_emplace({own.name, own.group, step.layout.stage_of(rank)}, rank, &own).first->second;
      const double gap = share(distance(first->sums, own.sums), std::max(norm_of(first->sums), norm_of(own.sums)));
      if (first != &own && !std::isnan(gap))
        on_pair(own.name, std::vector{first_rank, rank}, gap / repeat_tolerance(step.working_eps));
    }
  }
}

}  // namespace

const Held* holder_with(const Copies& copies, Sums Piece::* moment) {
  const auto found =
      std::ranges::find_if(copies.holders, [&](const Held& held) { return !(held.piece->*moment).empty(); });
  return found == copies.holders.end() ? nullptr : &*found;
}

double largest_norm(const Step& step, Sums Piece::* moment) {
  double largest = 0;
  for (const auto& [rank, record] : step.records) {
    for (const Piece& piece : record.pieces)
      largest = (piece.*moment).empty() ? largest : std::max(largest, norm_of(piece.*moment));
  }
  return largest;
}

double copies_apart(const Step& step, const Copies& copies, Sums Piece::* moment, double largest) {
  const Held* first = holder_with(copies, moment);
  if (first == nullptr) return 0;
  const Sums& right = first->piece->*moment;
  // A reduction gives all its ranks the same bits. Ranks that split a model may each compute a gradient themselves.
  const double eps = first->record->splits_model() ? step.working_eps : fp32_eps;
  const double tolerance = k * eps * norm_of(right) + (first->record->splits_model() ? eps * largest : 0);
  double used = 0;
  for (const Held& held : copies.holders) {
    const Sums& own = held.piece->*moment;
    if (!own.empty() && !are_equal(right, own)) used = std::max(used, share(distance(right, own), tolerance));
  }
  return used;
}

bool check_skips(const Step& step, Book& book) {
  std::map<int, std::string> states;
  for (const auto& [rank, record] : step.records) {
    if (record.loss_scale)
      states[rank] =
          fmt::format("{} it at a loss scale of {:g}", record.is_skipped ? "skips" : "takes", *record.loss_scale);
  }
  const std::vector<int> ranks = odd_ranks(states);
  if (ranks.empty()) return !book.has(Code::SkipsDiffer);
  const auto other =
      std::ranges::find_if(states, [&](const auto& state) { return state.second != states.at(ranks.front()); });
  return book.report("replicas",
                     finding_of({Code::SkipsDiffer, step.index, ranks},
                                "ranks have skipped different steps: at step {}, rank {} {}, and rank {} {}. "
                                "Each probably looks for overflow in its own gradients alone. Reduce that "
                                "flag over all ranks, as ShardedGradScaler does.",
                                step.index, ranks.front(), states.at(ranks.front()), other->first, other->second));
}

bool check_replicas(const Step& step, Recollection& past, Book& book) {
  book.explain("replicas",
               step.world_size == 1 ? "the job has one rank" : "no two ranks that were seen hold the same tensor");
  if (!check_settings(step, book)) return false;
  if (book.has(Code::ClipNorm)) return true;
  if (!check_gradient_copies(step, past, book) || !check_parameter_copies(step, past, book)) return false;
  const bool is_apart = step.has_all && step.records.size() > 1 && step.any(&StepRecord::is_taken) &&
                        step.layout.is_cut_by_hand() && !step.any(&StepRecord::communicates);
  if (book.persists("apart", is_apart)) {
    book.report("replicas",
                finding_of({Code::ReplicasDiffer, step.index, step.ranks_with(&StepRecord::is_taken)},
                           "the ranks have different weights, and send each other nothing in step {}, so "
                           "each trains a model of its own. Wrap the model, as with DistributedDataParallel.",
                           step.index));
    return false;
  }
  check_named_copies(
      step, &StepRecord::copies, [&](const std::string& name, const std::vector<int>& ranks, double used) {
        if (book.score("data", used, step.index, name)) return;
        book.report("data",
                    finding_of({Code::ForwardMismatch, step.index, ranks},
                               "at step {}, {} takes its input to be the same on {}, but it differs. Ranks that "
                               "split a layer need the same samples and dropout masks.",
                               step.index, quote(name), numbered("rank", ranks)));
      });
  if (step.any(&StepRecord::exchanges) || step.layout.is_cut_by_hand()) return true;
  check_named_copies(
      step, &StepRecord::buffers, [&](const std::string& name, const std::vector<int>& ranks, double used) {
        if (used > 1)
          book.report("replicas",
                      finding_of({Code::BuffersDiffer, step.index, ranks, {name}},
                                 "at step {}, the buffer {} has different values on {}. It is never filled, or "
                                 "is updated from each rank's own samples.",
                                 step.index, printable(name), numbered("rank", ranks)));
      });
  return true;
}

}  // namespace isograd::judge::audit
