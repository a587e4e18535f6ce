#include "harness/judge/audit/saves.hpp"

#include "harness/judge/audit/copies.hpp"
#include "harness/judge/tolerance.hpp"

namespace isograd::judge::audit {
namespace {

constexpr size_t most_saves = 16;
constexpr const char* weights_state = "parameter";

using Totals = std::map<std::pair<std::string, std::string>, Total>;

/// Of the tensors that the ranks hold all of. Of copies, the first counts.
Totals totals_of(const States& ranks) {
  Totals totals;
  std::map<Totals::key_type, std::pair<std::set<std::string>, int64_t>> lacking;
  for (const auto& [rank, record] : ranks) {
    for (const StatePiece& piece : record.pieces) {
      auto& [parts, elements] =
          lacking.try_emplace({piece.name, piece.state}, std::set<std::string>{}, piece.whole).first->second;
      if (!parts.insert(piece.part).second) continue;
      elements -= piece.elements;
      Total& total = totals.try_emplace({piece.name, piece.state}, piece.name, piece.state).first->second;
      add_to(total.sums, piece.sums);
      total.count = piece.count;
    }
  }
  std::erase_if(totals, [&](const auto& entry) { return lacking.at(entry.first).second != 0; });
  return totals;
}

/// A save against what is there after a load.
struct Likeness {
  const Save* save = nullptr;
  int compared = 0;      ///< Weights.
  double gap = 0;        ///< The largest, relative.
  Strings weights = {};  ///< That differ.
  Strings states = {};
  std::string example = {};

  Likeness(const Save& saved, const Totals& loaded, bool has_all) : save(&saved) {
    for (const Total& total : saved.totals) {
      const auto own = loaded.find({total.name, total.state});
      const bool is_there = own != loaded.end();
      const bool is_same = is_there && are_equal(total.sums, own->second.sums);
      if (total.state == weights_state) {
        compared += int{is_there};
        if (!is_there || is_same) continue;
        weights.push_back(total.name);
        gap = std::max(gap, share(distance(total.sums, own->second.sums), norm_of(total.sums)));
      } else if (is_there ? !is_same || total.count != own->second.count
                          : has_all && loaded.contains({total.name, weights_state})) {
        if (!contains(states, total.name)) states.push_back(total.name);
        if (example.empty()) example = describe(total, is_there ? &own->second : nullptr);
      }
    }
  }

  static std::string describe(const Total& saved, const Total* own) {
    if (own == nullptr) return fmt::format("{} has no {}", saved.name, saved.state);
    if (own->count == saved.count) return fmt::format("the {} of {} has other values", saved.state, saved.name);
    return fmt::format("the step count of {} is {:g}, and was {:g}", saved.name, own->count.value_or(0),
                       saved.count.value_or(0));
  }
};

Finding other_weights(int step, const Likeness& nearest, bool has_others) {
  const bool is_partial = std::ssize(nearest.weights) < nearest.compared;
  const bool is_rounded = nearest.gap <= bf16_eps;
  const char* cause = "The job probably starts afresh, or loads another checkpoint.";
  if (is_partial) cause = "The others are right, so the load probably passes over keys that it does not know.";
  if (is_rounded) cause = "That is as if they were saved in 16 bits.";
  Finding finding =
      finding_of({Code::ResumeMismatch, step, {}, nearest.weights},
                 "the weights are not those of any save. Against that after {}, {} of {} differ by up to {} "
                 "of their norm ({}). {}",
                 count_of(nearest.save->step, "step"), nearest.weights.size(), nearest.compared,
                 significant(nearest.gap, 2), printable(some_of(nearest.weights)), cause);
  finding.warning = is_rounded || (has_others && !is_partial);
  return finding;
}

}  // namespace

Save* Saves::add(int step, const States& ranks) {
  ++count;
  Save save{step, static_cast<int>(ranks.size()), {}, ranks.begin()->second.batches > 0};
  for (auto& [key, total] : totals_of(ranks)) save.totals.push_back(std::move(total));
  has_others = has_others || save.totals.empty() || kept.size() == most_saves;
  if (save.totals.empty()) return nullptr;
  if (kept.size() == most_saves) kept.erase(kept.begin());
  return &kept.emplace_back(std::move(save));
}

const Save* Saves::check_load(int step, const States& ranks, bool continues, Book& book) const {
  if (continues) book.explain("resume", "the earlier run recorded no save that has these tensors");
  const Totals loaded = totals_of(ranks);
  std::optional<Likeness> nearest;
  const auto rank_of = [](const Likeness& one) { return std::tuple(one.weights.size(), one.gap, one.states.size()); };
  for (const Save& save : kept) {
    const Likeness likeness(save, loaded, std::ssize(ranks) >= save.ranks || step == 0);
    if (likeness.compared > 0 && (!nearest || rank_of(likeness) <= rank_of(*nearest))) nearest = likeness;
  }
  // A job may also load its best weights again, or another model's.
  if (!nearest || !(continues || (nearest->weights.empty() && ranks.begin()->second.has_optimizer))) return nullptr;
  if (!nearest->weights.empty()) {
    book.report("resume", other_weights(step, *nearest, has_others));
    return nullptr;
  }
  book.score("resume", 0, step);
  if (!nearest->states.empty()) {
    book.report("resume",
                finding_of({Code::ResumeMismatch, step, {}, nearest->states},
                           "the weights are those of the save after {}, but the optimizer's state is not: {}. Save "
                           "and load its state_dict() too.",
                           count_of(nearest->save->step, "step"), printable(nearest->example)));
  }
  return nearest->save;
}

}  // namespace isograd::judge::audit
