// Each reduced gradient is one factor times the sum of all ranks' own.

#include <functional>

#include "harness/judge/audit/checks.hpp"
#include "harness/judge/tolerance.hpp"
#include "harness/support/statistics.hpp"

namespace isograd::judge::audit {
namespace {

/// One parameter's gradient, and what it should be a multiple of.
struct Row {
  const Spread* tensor;
  int optimizer = 0;
  Sums own = {};
  Sums last = {};
  double tolerance = 0;  ///< On the scale of `own`.
  Sums reduced = {};

  double factor_of(const Sums& sums) const {
    double along = 0;
    double squares = 0;
    for (size_t i = 0; i < signs; ++i) {
      along += reduced[i] * sums[i];
      squares += sums[i] * sums[i];
    }
    return squares > 0 ? along / squares : 0;
  }
  double used_at(double factor, Sums Row::* sums = &Row::own) const {
    return share(distance(reduced, this->*sums, factor), std::abs(factor) * tolerance);
  }
  bool tells() const { return distance(own, own, 0) > 2 * tolerance; }
};

/// Ranks that split a model may each compute the same gradient, which then counts once.
void add_sources(const Step& step, Row& row) {
  std::map<std::pair<std::string, double>, int> exact;
  std::map<std::pair<std::string, std::vector<int64_t>>, std::vector<const Source*>> by_inputs;
  double eps = 0;
  double terms = 0;
  for (const auto& [rank, source] : row.tensor->sources) {
    const StepRecord& record = step.records.at(rank);
    if (record.splits_model()) {
      if (exact[{source->part, source->sums.front()}]++ > 0) continue;
      std::vector<const Source*>& alike = by_inputs[{source->part, record.inputs}];
      const auto gap = [&](const Source* other) { return distance(other->sums, source->sums); };
      const auto twin = std::ranges::min_element(alike, {}, gap);
      if (twin != alike.end() && gap(*twin) <= k * eps_of(record.precision) * source->sums.at(signs)) {
        row.tolerance += gap(*twin);
        continue;
      }
      alike.push_back(source);
    }
    add_to(row.own, source->sums);
    add_to(row.last, record.backward_calls > 1 ? source->last : source->sums);
    eps = std::max({eps, source->eps, record.reduction_eps});
    terms += source->count;
  }
  for (const Copies& copies : row.tensor->parts) eps = std::max(eps, copies.holders.front().piece->gradient_eps);
  row.tolerance += sum_tolerance(eps, terms) * row.own.at(signs);
  // Under 2^-14, fp16 has a fixed step of 2^-24.
  if (eps == fp16_eps) row.tolerance += terms * 0x1p-24 * std::sqrt(row.tensor->sources.front().second->whole);
}

std::vector<Row> rows_of(const Step& step) {
  std::vector<Row> rows;
  double largest = 0;
  for (const Spread& tensor : step.tensors) {
    std::optional<int> optimizer;
    bool is_followed = !tensor.sources.empty();
    for (const Copies& copies : tensor.parts) {
      for (const Held& held : copies.holders) {
        optimizer = optimizer ? optimizer : held.piece->optimizer;
        is_followed = is_followed && !held.piece->is_unfollowed;
      }
    }
    if (!optimizer || !is_followed) continue;
    add_sources(step, rows.emplace_back(&tensor, *optimizer));
    largest = std::max(largest, rows.back().own.at(signs));
  }
  // A gradient that is all rounding is not the same on ranks that both compute it.
  if (step.any(&StepRecord::splits_model))
    std::erase_if(rows, [&](const Row& row) { return row.own.at(signs) < step.working_eps * largest; });
  return rows;
}

/// Empty if a part is missing, or its copies differ.
Sums whole_gradient(const Step& step, const Spread& tensor, Sums Piece::* moment, double largest) {
  for (const bool of_shards : {false, true}) {
    Sums total;
    int64_t elements = 0;
    for (const Copies& copies : tensor.parts) {
      const Held* held = holder_with(copies, moment);
      if (held == nullptr || held->piece->is_shard != of_shards) continue;
      if (copies_apart(step, copies, moment, largest) > 1) return {};
      add_to(total, held->piece->*moment);
      elements += held->piece->part.empty() ? 0 : held->piece->elements;
    }
    if (!total.empty()) return elements % tensor.parts.front().holders.front().piece->whole == 0 ? total : Sums{};
  }
  return {};
}

/// Of the tensors that are large beside their rounding.
std::optional<double> common_factor(const std::vector<Row>& rows, Sums Row::* sums = &Row::own) {
  std::vector<double> factors;
  for (const Row& row : rows) {
    if (row.tells()) factors.push_back(row.factor_of(row.*sums));
  }
  if (factors.empty()) return std::nullopt;
  std::ranges::sort(factors);
  return factors[(factors.size() - 1) / 2];
}

bool hold_at(const std::vector<Row>& rows, double factor, Sums Row::* sums = &Row::own) {
  return std::ranges::all_of(rows, [&](const Row& row) { return row.used_at(factor, sums) <= 1; });
}

Finding explain(const Step& step, const std::vector<Row>& rows, double factor) {
  Sighting seen{Code::GradientMismatch, step.index};
  std::set<int> ranks;
  const Row* example = nullptr;
  bool are_multiples = true;
  for (const Row& row : rows) {
    if (row.used_at(factor) <= 1) continue;
    seen.tensors.push_back(row.tensor->name);
    for (const auto& [rank, source] : row.tensor->sources) ranks.insert(rank);
    are_multiples = are_multiples && row.used_at(row.factor_of(row.own)) <= 1;
    if (example == nullptr || row.used_at(factor) > example->used_at(factor)) example = &row;
  }
  seen.ranks.assign(ranks.begin(), ranks.end());
  const std::string which =
      fmt::format("{} of {} gradients ({})", seen.tensors.size(), rows.size(), printable(some_of(seen.tensors)));
  const auto as = [&](Code code) { return Sighting{code, seen.step, seen.ranks, seen.tensors}; };
  if (const std::optional<double> of_last = common_factor(rows, &Row::last);
      of_last && hold_at(rows, *of_last, &Row::last))
    return finding_of(as(Code::PartialBatch),
                      "at step {}, the gradients are those of the last backward pass alone, so accumulation overwrites "
                      "the earlier ones.",
                      step.index);
  if (const std::vector<int> fading = step.ranks_with(&StepRecord::faded); !fading.empty())
    return finding_of(as(Code::AccumulationRescaled),
                      "at step {}, the stored gradients are divided by {} between backward passes, so earlier passes "
                      "weigh less. A pipeline's schedule does that unless it has scale_grads=False.",
                      step.index, significant(step.records.at(fading.front()).faded.value_or(0)));
  // Under a sharded optimizer only one rank has each gradient, so no copies show that.
  const auto is_one_ranks = [](const Row& row) {
    const auto is_it = [&](const auto& source) { return distance(row.reduced, source.second->sums) <= row.tolerance; };
    return row.tensor->sources.size() > 1 && std::ranges::any_of(row.tensor->sources, is_it);
  };
  if (std::ranges::all_of(rows, is_one_ranks))
    return finding_of(as(Code::PartialBatch),
                      "at step {}, each gradient is one rank's own, so none was reduced. Forward probably bypasses the "
                      "wrapper, or backward always runs under no_sync().",
                      step.index);
  if (are_multiples && example != nullptr)
    return finding_of(as(Code::GradientScale),
                      "at step {}, {} are {} times the sum of the ranks' own, and the others {} times. Some are not "
                      "averaged as the rest are, as experts often are not, or ranks clip by different factors.",
                      step.index, which, significant(example->factor_of(example->own)), significant(factor));
  if (const std::optional<std::string>& hook = step.first().compression) {
    Finding finding = finding_of(as(Code::CompressedGradients),
                                 "with the communication hook {}, the gradients are no multiple of the ranks' own at "
                                 "step {}, so their reduction cannot be judged.",
                                 quote(*hook), step.index);
    finding.warning = true;
    return finding;
  }
  return finding_of(seen,
                    "at step {}, {} are no multiple of the sum of the ranks' own. The reduction loses, adds or "
                    "misplaces values, or the script changes them by hand before it calls isograd.gradients().",
                    step.index, which);
}

/// With the gradients of that moment. Empty unless it has them all.
std::vector<Row> at_backwards_end(const Step& step, std::vector<Row> rows) {
  const double largest = largest_norm(step, &Piece::reduced);
  for (Row& row : rows) {
    row.reduced = whole_gradient(step, *row.tensor, &Piece::reduced, largest);
    if (row.reduced.empty()) return {};
  }
  return rows;
}

std::map<int, std::vector<Row>> as_optimizers_get(const Step& step, std::vector<Row> rows) {
  const double given = largest_norm(step, &Piece::given);
  const double applied = largest_norm(step, &Piece::applied);
  std::map<int, std::vector<Row>> by_optimizer;
  for (Row& row : rows) {
    const bool is_clipped = std::ranges::any_of(
        row.tensor->parts, [](const Copies& c) { return holder_with(c, &Piece::given) != nullptr; });
    row.reduced =
        whole_gradient(step, *row.tensor, is_clipped ? &Piece::given : &Piece::applied, is_clipped ? given : applied);
    // A loss scaler may have come between the clipping of some and the update of others.
    if (!row.reduced.empty()) by_optimizer[2 * row.optimizer + int{is_clipped}].push_back(std::move(row));
  }
  return by_optimizer;
}

bool is_wiped(const StepRecord& record) {
  const auto has_own = [](const Source& source) { return source.sums.at(signs) > 0; };
  const auto is_trained = [](const Piece& piece) { return piece.group && !piece.is_unfollowed && !piece.is_frozen; };
  return std::ranges::any_of(record.sources, has_own) && std::ranges::any_of(record.pieces, is_trained) &&
         !record.unused_by_model && std::ranges::none_of(record.pieces, &Piece::has_gradient);
}

bool check_passes(const Step& step, Book& book) {
  const std::vector<int> wiped = step.ranks_with(is_wiped);
  if (book.persists("wiped", wiped.size() == step.records.size()))
    return book.report("reduction", finding_of({Code::PartialBatch, step.index, wiped},
                                               "at step {}, backward makes gradients, but the optimizer gets none. "
                                               "zero_grad() is probably called between the two.",
                                               step.index));
  const std::vector<int> ranks = step.ranks_with(&StepRecord::lost_passes);
  if (!book.persists("lost", !ranks.empty())) return wiped.empty();
  return book.report("reduction",
                     finding_of({Code::PartialBatch, step.index, ranks},
                                "at step {}, the gradients of {} are zeroed before any optimizer gets them. Call "
                                "zero_grad() once a step, not once a micro-batch.",
                                step.index, count_of(step.records.at(ranks.front()).lost_passes, "forward pass")));
}

}  // namespace

bool check_reduction(const Step& step, Recollection& past, Book& book) {
  if (!check_passes(step, book)) return false;
  book.explain("reduction", step.has_all ? "no gradient could be followed from backward to an optimizer"
                                         : "it needs the records of all ranks");
  if (!step.has_all) return true;
  const std::vector<Row> rows = rows_of(step);
  // A wrapper has reduced them by the end of backward, and the script may then do with them what it likes.
  std::map<int, std::vector<Row>> sets = {{0, at_backwards_end(step, rows)}};
  if (const std::optional<double> factor = common_factor(sets[0]); !factor || !hold_at(sets[0], *factor))
    sets = as_optimizers_get(step, rows);
  for (const auto& [optimizer, set] : sets) {
    const std::optional<double> factor = common_factor(set);
    if (!factor) continue;
    if (!hold_at(set, *factor)) return book.report("reduction", explain(step, set, *factor));
    for (const Row& row : set) book.score("reduction", row.used_at(*factor), step.index, row.tensor->name);
    past.factor = past.factor.value_or(*factor);
  }
  return true;
}

}  // namespace isograd::judge::audit
