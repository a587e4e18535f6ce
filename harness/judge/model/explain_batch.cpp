// What the manifests say about who computed which rows, and the hypotheses that follow from it.

#include <set>

#include "harness/judge/model/step.hpp"

namespace isograd::judge::model {
namespace {

using Pieces = std::vector<Range>;

/// A way of weighing the batch's rows other than by their tokens.
struct RowHypothesis {
  std::string code;
  std::string message;
  std::vector<double> weights;
};

/// Each data-parallel replica's passes.
std::vector<Pieces> replicas_of(const Step& step) {
  std::vector<Pieces> replicas;
  for (const trace::Manifest& manifest : step.pieces.manifests()) {
    if (manifest.loss_tokens > 0 && !manifest.rows.empty() && std::ranges::count(replicas, manifest.rows) == 0)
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

RowHypothesis equal_weights(const Step& step, const std::vector<Pieces>& groups, const std::string& noun) {
  RowHypothesis hypothesis{"loss-weighting", {}, std::vector<double>(step.oracle.row_tokens.size())};
  std::set<int64_t> counts;
  for (const Pieces& group : groups) {
    const int64_t tokens = tokens_of(step, group);
    counts.insert(tokens);
    weigh(hypothesis.weights, group, 1 / static_cast<double>(tokens * std::ssize(groups)));
  }
  hypothesis.message = cat("a mean of means: each of ", groups.size(), ' ', noun,
                           " weighs the same, though they hold from ", *counts.begin(), " to ", *counts.rbegin(),
                           " tokens. Divide the summed loss by the global batch's token count instead");
  return hypothesis;
}

RowHypothesis only(const Step& step, const Pieces& pieces, const std::string& which, const std::string& cause) {
  RowHypothesis hypothesis{"partial-batch", {}, std::vector<double>(step.oracle.row_tokens.size())};
  weigh(hypothesis.weights, pieces, 1 / static_cast<double>(step.oracle.tokens()));
  const auto rows = std::ranges::count_if(hypothesis.weights, [](double weight) { return weight > 0; });
  hypothesis.message = cat(which, " alone, ", rows, " of the batch's ", hypothesis.weights.size(), " rows. ", cause);
  return hypothesis;
}

std::vector<RowHypothesis> equal_weight_hypotheses(const Step& step) {
  const std::vector<Pieces> replicas = replicas_of(step);
  std::vector<Pieces> passes;
  for (const Pieces& replica : replicas) {
    for (const Range& rows : replica) passes.push_back({rows});
  }
  std::vector<RowHypothesis> hypotheses;
  if (replicas.size() > 1) hypotheses.push_back(equal_weights(step, replicas, "replicas"));
  if (passes.size() > replicas.size()) hypotheses.push_back(equal_weights(step, passes, "micro-batches"));
  return hypotheses;
}

std::vector<RowHypothesis> partial_batch_hypotheses(const Step& step) {
  const std::vector<Pieces> replicas = replicas_of(step);
  std::vector<RowHypothesis> hypotheses;
  if (!replicas.empty() && replicas.front().size() > 1) {
    Pieces first;
    Pieces last;
    for (const Pieces& replica : replicas) {
      first.push_back(replica.front());
      last.push_back(replica.back());
    }
    hypotheses.push_back(
        only(step, last, "the last micro-batch", "Accumulation probably overwrites instead of adding"));
    hypotheses.push_back(only(step, first, "the first micro-batch", "Later ones are probably never added"));
  }
  // Each costs a backward pass, so only the ends are tried.
  if (replicas.size() > 1) {
    hypotheses.push_back(
        only(step, replicas.front(), "the first replica's rows", "The reduction probably copies instead of summing"));
    hypotheses.push_back(
        only(step, replicas.back(), "the last replica's rows", "The reduction probably copies instead of summing"));
  }
  return hypotheses;
}

}  // namespace

std::optional<Finding> explain_rows(const Step& step) {
  std::vector<int> visits(step.oracle.row_tokens.size());
  std::vector<int> ranks;
  for (const trace::Manifest& manifest : step.pieces.manifests()) {
    if (manifest.loss_tokens == 0 || manifest.rows.empty()) continue;
    ranks.push_back(manifest.rank);
    for (const Range& rows : manifest.rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) ++visits[row];
    }
  }
  const auto [fewest, most] = std::ranges::minmax(visits);
  if (fewest == most) return std::nullopt;
  std::vector<int> slighted;
  for (int row = 0; row < std::ssize(visits); ++row) {
    if (visits[row] == fewest) slighted.push_back(row);
  }
  const bool all_alike = step.layout().dp() > 1 && replicas_of(step).size() == 1;
  const std::string message =
      cat(numbered("row", slighted), " of the batch's ", visits.size(),
          fewest == 0 ? " reached no rank" : " reached fewer ranks than the others", " at step ", step.index, ". ",
          all_alike ? cat("All ", step.layout().dp(),
                          " data-parallel ranks read the same rows, so the sampler probably ignores the rank.")
                    : "Check how the batch is split.");
  return Finding{"partial-batch", message, ranks, {}, step.index};
}

std::vector<Rival> rivals_of(const Step& step) {
  std::vector<RowHypothesis> hypotheses = equal_weight_hypotheses(step);
  std::ranges::copy(partial_batch_hypotheses(step), std::back_inserter(hypotheses));
  std::vector<Rival> rivals;
  for (const RowHypothesis& hypothesis : hypotheses) {
    rivals.push_back({hypothesis.code, hypothesis.message, [&step, weights = hypothesis.weights](const Visit& visit) {
                        reference::Walk oracle(step.rerun.oracle, step.parameters, step.index, weights);
                        walk_back({&oracle}, visit);
                      }});
  }
  return rivals;
}

}  // namespace isograd::judge::model
