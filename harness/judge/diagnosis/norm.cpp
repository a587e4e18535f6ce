#include <cmath>

#include "harness/judge/diagnosis/alone.hpp"
#include "harness/judge/diagnosis/diagnosis.hpp"

namespace isograd::judge {
namespace {

/// The squared norm of the gradient pieces that a rank holds, or with no rank, of every copy of every piece.
double held_squares(const Evidence& evidence, std::optional<int> rank) {
  double squares = 0;
  for (const std::string& name : evidence.names) {
    const auto entry = evidence.pieces.entries().find(evidence.key(name));
    if (entry == evidence.pieces.entries().end()) continue;
    for (const trace::Part& part : entry->second.parts) {
      const auto copies =
          rank ? std::ranges::count(part.holders, *rank, &trace::Part::Holder::rank) : std::ssize(part.holders);
      if (copies > 0) squares += evidence.pieces.squares(entry->first, part) * static_cast<double>(copies);
    }
  }
  return squares;
}

std::string cause_of_norm(const Evidence& evidence, const Gaps& gaps, double right, int rank, double used) {
  const Partitioning& partitioning = evidence.partitioning;
  const auto fits = [&](double squares) { return explains_norm(std::sqrt(squares), used, right); };
  const int stages = std::ranges::max(partitioning.stage_of_rank) + 1;
  double own_stage = 0;
  double of_experts = 0;
  for (const auto& [name, tensor] : gaps) {
    if (partitioning.experts.contains(name)) of_experts += static_cast<double>(tensor.subject_squares);
    if (partitioning.part_of.at(name) % stages == partitioning.stage_of_rank[rank])
      own_stage += static_cast<double>(tensor.subject_squares);
  }
  if (partitioning.ep > 1 && fits(right * right - of_experts + of_experts / partitioning.ep)) {
    return fmt::format(
        "That has the mean of the {} {} ranks' squares for the experts. They own different experts, so it needs the "
        "sum.",
        partitioning.ep, expert_key);
  }
  const bool own_pieces = fits(held_squares(evidence, rank));
  if (stages > 1 && (fits(own_stage) || (own_pieces && stages == std::ssize(partitioning.stage_of_rank)))) {
    return "That is the norm of its own stage's gradients, so the norm is never summed over the stages, and each clips "
           "differently.";
  }
  const double ratio = used * used / (right * right);
  if (const auto degree = partitioning.degree_named(ratio); degree && fits(right * right * std::round(ratio))) {
    return fmt::format("Its square is {} times too large, and {} is {}, so copies probably enter the norm repeatedly.",
                       fixed(ratio, 0), fixed(ratio, 0), *degree);
  }
  if (fits(held_squares(evidence, std::nullopt))) return "That counts every copy of a gradient, not one of them.";
  if (own_pieces) return "That is the norm of its own pieces, so the norm is never reduced.";
  return "No known pattern fits: it is not one rank's or one stage's norm, nor one that counts copies.";
}

}  // namespace

Finding explain_norm(const Evidence& evidence, const Gaps& gaps, double right, const std::map<int, double>& used) {
  std::vector<int> ranks;
  for (const auto& [rank, norm] : used) ranks.push_back(rank);
  const auto [rank, norm] = *used.begin();
  if (evidence.loss_scale > 1 && near(norm, right * evidence.loss_scale))
    return clipped_before_unscaling(evidence.step, ranks, evidence.loss_scale);
  const std::string message =
      fmt::format("{} clipped by the wrong norm at step {}: the gradients' is {}, but rank {} used {}. {}",
                  numbered("rank", ranks), evidence.step, significant(right, 8), rank, significant(norm, 8),
                  cause_of_norm(evidence, gaps, right, rank, norm));
  return {Code::ClipNorm, message, ranks, {}, evidence.step};
}

}  // namespace isograd::judge
