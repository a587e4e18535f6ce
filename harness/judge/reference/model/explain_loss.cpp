#include <cmath>

#include "harness/judge/reference/model/step.hpp"
#include "harness/plan/mesh.hpp"

namespace isograd::judge::model {
namespace {

/// Whether a rank's loss on its own rows is one of these.
bool reproduces(const Step& step, const trace::Manifest& manifest, const Losses& losses) {
  const double sum = share_of(losses, manifest).sum;
  const auto tokens = static_cast<double>(manifest.loss_tokens);
  // Fewer tokens average less rounding away.
  const double tolerance = step.loss_tolerance() * std::sqrt(static_cast<double>(losses.tokens()) / tokens);
  return std::abs(manifest.loss_sum - sum) / tokens <= tolerance;
}

/// The previous step's parameters, except for the pieces that this rank's data-parallel group updates itself.
Parameters with_foreign_shards_stale(const Step& step, const Parameters& stale, int rank) {
  return [&step, stale, rank, mesh = Mesh(step.layout())](const ParameterSpec& spec, Range span) {
    at::Tensor values = stale(spec, span).to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
    const std::string key = parameter_key(spec.name);
    const auto is_own = [&](const trace::Part::Holder& holder) {
      return mesh.part(holder.rank, Splits::Rows) == mesh.part(rank, Splits::Rows);
    };
    for (const trace::Part& part : step.pieces.entries().at(key).parts) {
      if (std::ranges::any_of(part.holders, is_own)) step.pieces.paint(values, span.begin, key, part);
    }
    return values;
  };
}

std::optional<std::string> test_other_weights(const Step& step, const trace::Manifest& witness) {
  const auto fits = [&](const Parameters& parameters) {
    return reproduces(step, witness,
                      reference::Walk::losses_of(step.rerun.oracle, parameters, step.index, step.anchors));
  };
  const int tp = step.layout().tp;
  const auto is_summed = [](const ParameterSpec& spec) { return spec.name.ends_with(".out.bias"); };
  const auto repeated = [&](const ParameterSpec& spec, Range span) {
    return is_summed(spec) ? step.parameters(spec, span) * tp : step.parameters(spec, span);
  };
  if (tp > 1 && std::ranges::any_of(step.subject.model.parameters, is_summed) && fits(repeated)) {
    return fmt::format(
        "It is what one device gets with each row-parallel bias times {}, the tp degree, so every rank probably adds "
        "the bias before the sum.",
        tp);
  }
  if (step.index == 0) return std::nullopt;
  const trace::PieceReader earlier = step.subject.read(step.index - 1);
  const Parameters stale = traced_parameters(step.subject, step.index - 1, earlier);
  if (fits(stale))
    return "It is what one device gets with the previous step's weights, so forward reads a stale copy of them.";
  if (step.layout().shard > 1 && fits(with_foreign_shards_stale(step, stale, witness.rank))) {
    return "It is what one device gets if the other ranks' shards are the previous step's, so the gather after the "
           "update is late or missing.";
  }
  return std::nullopt;
}

/// For a rank that counts other tokens than the `tokens` that it has.
Finding explain_count(const Step& step, const trace::Manifest& manifest, int64_t tokens) {
  trace::Manifest ends = manifest;
  for (Range& piece : ends.positions) piece.begin = piece.end - 1;
  if (!ends.positions.empty() && tokens - share_of(step.oracle, ends).tokens == manifest.loss_tokens) {
    return finding_of(
        {Code::LostTargets, step.index, {manifest.rank}},
        "rank {} counts {} tokens at step {}, but its pieces of the rows hold {}. The difference is the last "
        "target of each piece, so the labels are probably shifted after the {} ranks cut the sequence.",
        manifest.rank, manifest.loss_tokens, step.index, tokens, spec_of(Axis::Cp).name);
  }
  return finding_of({Code::LossWeighting, step.index, {manifest.rank}},
                    "rank {} counts {} tokens at step {}, but its rows hold {}. Check which targets it ignores.",
                    manifest.rank, manifest.loss_tokens, step.index, tokens);
}

}  // namespace

Finding explain_loss(const Step& step) {
  const double loss = global_loss(step.pieces.manifests());
  const double expected = step.oracle.mean();
  Finding finding{.code = Code::ForwardMismatch, .message = {}, .step = step.index};
  const trace::Manifest* witness = nullptr;
  size_t reporters = 0;
  for (const trace::Manifest& manifest : step.pieces.manifests()) {
    if (manifest.loss_tokens == 0 || manifest.rows.empty()) continue;
    ++reporters;
    if (const int64_t tokens = share_of(step.oracle, manifest).tokens; tokens != manifest.loss_tokens)
      return explain_count(step, manifest, tokens);
    if (reproduces(step, manifest, step.oracle)) continue;
    finding.ranks.push_back(manifest.rank);
    if (witness == nullptr) witness = &manifest;
  }
  const std::string where = finding.ranks.empty() ? "" : fmt::format(", on {}", numbered("rank", finding.ranks));
  if (!std::isfinite(loss)) {
    finding.code = Code::NonFinite;
    finding.message =
        fmt::format("the loss is not finite at step {}{}, while one device gets {} from the same parameters.",
                    step.index, where, significant(expected, 6));
    return finding;
  }
  finding.message = fmt::format(
      "the loss at step {} is {}, but one device gets {} from the same parameters, and rounding explains {} at most. ",
      step.index, significant(loss, 10), significant(expected, 10), significant(step.loss_tolerance(), 2));
  if (witness != nullptr && finding.ranks.size() < reporters)
    finding.message += fmt::format("Only the rows of {} are off. ", numbered("rank", finding.ranks));
  for (const Mistake& mistake : witness != nullptr ? forward_mistakes(step) : std::vector<Mistake>{}) {
    if (!reproduces(step, *witness,
                    reference::Walk::losses_of(step.rerun.oracle, step.parameters, step.index, mistake.anchors)))
      continue;
    return {mistake.code,
            fmt::format("{}It is what one device gets with {}.", finding.message, mistake.message),
            finding.ranks,
            {},
            step.index};
  }
  if (const auto cause = witness != nullptr ? test_other_weights(step, *witness) : std::nullopt) {
    finding.message += *cause;
    return finding;
  }
  finding.message +=
      "The weights and the rows are right, and no known pattern fits, so the fault is in the forward pass";
  finding.message += step.subject.c.workload.dropout > 0
                         ? ". Dropout is on: if the case passes without it, the masks are wrong."
                         : " or in its collectives.";
  return finding;
}

}  // namespace isograd::judge::model
