#include <cmath>

#include "harness/judge/diagnosis.hpp"
#include "harness/plan/mesh.hpp"

namespace isograd::judge {
namespace {

/// Whether a rank's loss on its own rows is this outcome's.
bool reproduces(const Evidence& evidence, const trace::Manifest& manifest, const Outcome& outcome) {
  double sum = 0;
  for (const Range& rows : manifest.rows) sum += outcome.loss_sum(rows);
  const auto tokens = static_cast<double>(manifest.loss_tokens);
  // Fewer tokens average less rounding away.
  const double tolerance = loss_tolerance(evidence) * std::sqrt(static_cast<double>(outcome.tokens()) / tokens);
  return std::abs(manifest.loss_sum - sum) / tokens <= tolerance;
}

/// The previous step's parameters, except for the pieces that this rank's data-parallel group updates itself.
Tensors with_foreign_shards_stale(const Evidence& evidence, Tensors stale, int rank) {
  const Mesh mesh(evidence.layout());
  for (auto& [name, tensor] : stale) {
    tensor = tensor.clone();
    const std::string key = piece_key(trace::parameter_kind, name);
    for (const trace::Part& part : evidence.pieces.entries().at(key).parts) {
      const auto is_own = [&](const trace::Part::Holder& holder) {
        return mesh.dp_index(holder.rank) == mesh.dp_index(rank);
      };
      if (std::ranges::any_of(part.holders, is_own)) evidence.pieces.paint(tensor, 0, key, part);
    }
  }
  return stale;
}

std::optional<std::string> test_other_weights(const Evidence& evidence, const trace::Manifest& witness) {
  const auto fits = [&](const Tensors& parameters) {
    return reproduces(evidence, witness, evidence.rerun.oracle_losses(parameters, evidence.step));
  };
  const int tp = evidence.layout().tp;
  if (tp > 1 && !evidence.subject.model.dims.is_llama()) {
    Tensors repeated = evidence.parameters;
    for (auto& [name, tensor] : repeated) {
      if (name.ends_with(".out.bias")) tensor = tensor * tp;
    }
    if (fits(repeated)) {
      return cat("It is what one device gets with each row-parallel bias times ", tp,
                 ", the tp degree, so every rank probably adds the bias before the sum.");
    }
  }
  if (evidence.step == 0) return std::nullopt;
  const Tensors stale = evidence.subject.assemble(evidence.subject.read(evidence.step - 1), trace::parameter_kind);
  if (fits(stale))
    return "It is what one device gets with the previous step's weights, so forward reads a stale copy of them.";
  if (evidence.layout().shard > 1 && fits(with_foreign_shards_stale(evidence, stale, witness.rank))) {
    return "It is what one device gets if the other ranks' shards are the previous step's, so the gather after the "
           "update is late or missing.";
  }
  return std::nullopt;
}

}  // namespace

Finding explain_loss(const Evidence& evidence) {
  const double loss = global_loss(evidence.pieces.manifests());
  const double expected = evidence.oracle.loss();
  Finding finding{.code = "forward-mismatch", .message = {}, .step = evidence.step};
  const trace::Manifest* witness = nullptr;
  size_t reporters = 0;
  for (const trace::Manifest& manifest : evidence.pieces.manifests()) {
    if (manifest.loss_tokens == 0 || manifest.rows.empty()) continue;
    ++reporters;
    int64_t tokens = 0;
    for (const Range& rows : manifest.rows) tokens += evidence.oracle.tokens(rows);
    if (tokens != manifest.loss_tokens) {
      return {"loss-weighting",
              cat("rank ", manifest.rank, " counts ", manifest.loss_tokens, " tokens at step ", evidence.step,
                  ", but its rows hold ", tokens, ". Check which targets it ignores."),
              {manifest.rank},
              {},
              evidence.step};
    }
    if (reproduces(evidence, manifest, evidence.oracle)) continue;
    finding.ranks.push_back(manifest.rank);
    if (witness == nullptr) witness = &manifest;
  }
  const std::string where = finding.ranks.empty() ? "" : cat(", on ", numbered("rank", finding.ranks));
  if (!std::isfinite(loss)) {
    finding.code = "non-finite";
    finding.message = cat("the loss is not finite at step ", evidence.step, where, ", while one device gets ",
                          significant(expected, 6), " from the same parameters.");
    return finding;
  }
  finding.message = cat("the loss at step ", evidence.step, " is ", significant(loss, 10), ", but one device gets ",
                        significant(expected, 10), " from the same parameters, and rounding explains ",
                        significant(loss_tolerance(evidence), 2), " at most. ");
  if (witness != nullptr && finding.ranks.size() < reporters)
    finding.message += cat("Only the rows of ", numbered("rank", finding.ranks), " are off. ");
  if (const auto cause = witness != nullptr ? test_other_weights(evidence, *witness) : std::nullopt) {
    finding.message += *cause;
    return finding;
  }
  finding.message +=
      "The weights and the rows are right, and no known pattern fits, so the fault is in the forward pass";
  finding.message += evidence.subject.c.workload.dropout > 0
                         ? ". Dropout is on: if the case passes without it, the masks are wrong."
                         : " or in its collectives.";
  return finding;
}

}  // namespace isograd::judge
