// What the manifests say about who computed which rows, and the hypotheses that follow from it.

#include <set>

#include "harness/judge/reference/model/step.hpp"

namespace isograd::judge::model {
namespace {

using Pieces = std::vector<Range>;

/// A way of weighing the batch's rows other than by their tokens.
struct Weighting {
  Code code;
  std::string message;
  std::vector<double> weights;
};

/// Each data-parallel replica's passes.
std::vector<Pieces> replicas_of(const Step& step) {
  std::vector<Pieces> replicas;
  for (const trace::Manifest& manifest : step.pieces.manifests()) {
    if (manifest.loss_tokens > 0 && !manifest.rows.empty() && !contains(replicas, manifest.rows))
      replicas.push_back(manifest.rows);
  }
  return replicas;
}

int64_t tokens_of(const Step& step, const Pieces& pieces) {
  int64_t tokens = 0;
  for (const Range& rows : pieces) tokens += step.oracle.tokens(rows);
  return tokens;
}

void weigh(std::vector<double>& weights, const Pieces& pieces, double weight) {
  for (const Range& rows : pieces) std::fill(weights.begin() + rows.begin, weights.begin() + rows.end, weight);
}

Weighting equal_weights(const Step& step, const std::vector<Pieces>& groups, const std::string& noun) {
  Weighting weighting{Code::LossWeighting, {}, std::vector<double>(step.oracle.row_tokens.size())};
  std::set<int64_t> counts;
  for (const Pieces& group : groups) {
    const int64_t tokens = tokens_of(step, group);
    counts.insert(tokens);
    weigh(weighting.weights, group, 1 / static_cast<double>(tokens * std::ssize(groups)));
  }
  weighting.message = fmt::format(
      "a mean of means: each of {} {} weighs the same, though they hold from {} to {} tokens. Divide the summed loss "
      "by the global batch's token count instead",
      groups.size(), noun, *counts.begin(), *counts.rbegin());
  return weighting;
}

Weighting only(const Step& step, const Pieces& pieces, const std::string& which, const std::string& cause) {
  Weighting weighting{Code::PartialBatch, {}, std::vector<double>(step.oracle.row_tokens.size())};
  weigh(weighting.weights, pieces, 1 / static_cast<double>(step.oracle.tokens()));
  const auto rows = std::ranges::count_if(weighting.weights, [](double weight) { return weight > 0; });
  weighting.message =
      fmt::format("{} alone, {} of the batch's {} rows. {}", which, rows, weighting.weights.size(), cause);
  return weighting;
}

std::vector<Weighting> equal_weightings(const Step& step) {
  const std::vector<Pieces> replicas = replicas_of(step);
  std::vector<Pieces> passes;
  for (const Pieces& replica : replicas) {
    for (const Range& rows : replica) passes.push_back({rows});
  }
  std::vector<Weighting> weightings;
  if (replicas.size() > 1) weightings.push_back(equal_weights(step, replicas, "replicas"));
  if (passes.size() > replicas.size()) weightings.push_back(equal_weights(step, passes, "micro-batches"));
  return weightings;
}

std::vector<Weighting> partial_batch_weightings(const Step& step) {
  const std::vector<Pieces> replicas = replicas_of(step);
  std::vector<Weighting> weightings;
  if (!replicas.empty() && replicas.front().size() > 1) {
    Pieces first;
    Pieces last;
    for (const Pieces& replica : replicas) {
      first.push_back(replica.front());
      last.push_back(replica.back());
    }
    weightings.push_back(
        only(step, last, "the last micro-batch", "Accumulation probably overwrites instead of adding"));
    weightings.push_back(only(step, first, "the first micro-batch", "Later ones are probably never added"));
  }
  // Each costs a backward pass, so only the ends are tried.
  if (replicas.size() > 1) {
    weightings.push_back(
        only(step, replicas.front(), "the first replica's rows", "The reduction probably copies instead of summing"));
    weightings.push_back(
        only(step, replicas.back(), "the last replica's rows", "The reduction probably copies instead of summing"));
  }
  return weightings;
}

}  // namespace

std::optional<Finding> explain_rows(const Step& step) {
  const at::Tensor& counted = step.oracle.counted;
  const at::Tensor visits = at::zeros(counted.sizes(), at::kLong);
  std::vector<int> ranks;
  for (const trace::Manifest& manifest : step.pieces.manifests()) {
    if (manifest.loss_tokens == 0 || manifest.rows.empty()) continue;
    ranks.push_back(manifest.rank);
    const at::Tensor own = at::bincount(positions_of(manifest, visits.size(1)), {}, visits.size(1));
    for (const Range& rows : manifest.rows) visits.narrow(0, rows.begin, rows.size()).add_(own);
  }
  const auto fewest = visits.masked_select(counted).min().item<int64_t>();
  if (fewest == visits.masked_select(counted).max().item<int64_t>()) return std::nullopt;
  const at::Tensor is_slighted = (visits.eq(fewest) & counted).any(1);
  std::vector<int> slighted;
  for (int row = 0; row < visits.size(0); ++row) {
    if (is_slighted[row].item<bool>()) slighted.push_back(row);
  }
  const bool all_alike = step.layout().dp() > 1 && replicas_of(step).size() == 1;
  const std::string message = fmt::format(
      "{} of the batch's {}{} at step {}. {}", numbered("row", slighted), visits.size(0),
      fewest == 0 ? " reached no rank" : " reached fewer ranks than the others", step.index,
      all_alike
          ? fmt::format("All {} data-parallel ranks read the same rows, so the sampler probably ignores the rank.",
                        step.layout().dp())
          : "Check how the batch is split.");
  return Finding{Code::PartialBatch, message, ranks, {}, step.index};
}

std::vector<Hypothesis> hypotheses_of(const Step& step) {
  std::vector<Weighting> weightings = equal_weightings(step);
  append(weightings, partial_batch_weightings(step));
  std::vector<Mistake> mistakes;
  for (const Weighting& weighting : weightings)
    mistakes.emplace_back(weighting.code, weighting.message, step.anchors).anchors.row_weights = weighting.weights;
  append(mistakes, forward_mistakes(step));
  append(mistakes, balance_mistakes(step));
  std::vector<Hypothesis> hypotheses;
  for (const Mistake& mistake : mistakes) {
    hypotheses.push_back({mistake.code, mistake.message, [&step, anchors = mistake.anchors](const Visit& visit) {
                            reference::Walk oracle(step.rerun.oracle, step.parameters, step.index, anchors);
                            walk_back({&oracle}, visit);
                          }});
  }
  return hypotheses;
}

}  // namespace isograd::judge::model
