#include <cmath>
#include <set>

#include "harness/judge/diagnosis.hpp"
#include "harness/plan/mesh.hpp"

namespace isograd::judge {
namespace {

/// The squared norm of the gradient pieces that the chosen ranks hold, with each piece counted once or once a copy.
template <class Chosen>
double held_squares(const Evidence& evidence, Chosen chosen, bool each_copy) {
  double squares = 0;
  for (const auto& [name, gradient] : evidence.gradients) {
    for (const trace::Part& part : evidence.pieces.entries().at(piece_key(trace::gradient_kind, name)).parts) {
      const auto copies = std::ranges::count_if(part.holders, chosen, &trace::Part::Holder::rank);
      if (copies > 0)
        squares +=
            std::pow(l2(trace::extract(gradient, part.region)), 2) * (each_copy ? static_cast<double>(copies) : 1);
    }
  }
  return squares;
}

std::string cause_of_norm(const Evidence& evidence, const std::map<std::string, double>& squares, double total,
                          int rank, double reported) {
  const Layout& layout = evidence.layout();
  const Mesh mesh(layout);
  const Spread spread = evidence.spread();
  const auto fits = [&](double candidate) { return std::abs(std::sqrt(candidate) / reported - 1) < 1e-4; };
  if (layout.pp > 1) {
    double own_stage = 0;
    for (const auto& [name, square] : squares) {
      if (spread.part_of.at(name) % layout.pp == mesh.index(rank, Axis::Pp)) own_stage += square;
    }
    if (fits(own_stage))
      return "That is the norm of its own stage's gradients, so the norm is never summed over pp, and each stage clips "
             "differently.";
  }
  const double ratio = reported * reported / total;
  if (const auto degree = spread.degree_named(ratio); degree && fits(total * std::round(ratio))) {
    return cat("Its square is ", fixed(ratio, 0), " times too large, and ", fixed(ratio, 0), " is ", *degree,
               ", so copies probably enter the norm repeatedly.");
  }
  if (fits(held_squares(evidence, [](int) { return true; }, true)))
    return "That counts every copy of a gradient, not one of them.";
  if (fits(held_squares(evidence, [&](int holder) { return holder == rank; }, false)))
    return "That is the norm of its own pieces, so the norm is never reduced.";
  return "No known pattern fits: it is not one rank's or one stage's norm, nor one that counts copies.";
}

struct Hypothesis {
  UpdateVariant variant;
  std::string cause;
};

std::vector<Hypothesis> update_hypotheses(const Evidence& evidence, const Names& failing) {
  const Case& c = evidence.subject.c;
  const bool vectors = evidence.parameters.at(failing.front()).dim() == 1;
  const std::string when = c.resume_from && evidence.step == c.resume_step
                               ? " This is the first step after the load, so the checkpoint probably loses it."
                               : "";
  std::vector<Hypothesis> hypotheses = {
      {{.decay_swapped = true},
       vectors ? "They match an update with weight decay, which norms and biases must not get; a flat buffer probably "
                 "lost the parameter groups."
               : "They match an update without weight decay."},
      {{.lr_shift = 1},
       "They match an update with the next step's learning rate, so the schedule runs one step ahead."},
      {{.lr_shift = -1},
       "They match an update with the previous step's learning rate, so the schedule runs one step behind."}};
  for (const int shift : std::set{-evidence.step, -1, 1}) {
    if (shift == 0 || evidence.step + shift < 0) continue;
    hypotheses.push_back({{.count_shift = shift},
                          cat("They match Adam with a step count of ", evidence.step + 1 + shift, ", not ",
                              evidence.step + 1, '.', when)});
  }
  return hypotheses;
}

}  // namespace

Finding explain_norm(const Evidence& evidence, const std::map<std::string, double>& squares,
                     const std::vector<int>& ranks) {
  double total = 0;
  for (const auto& [name, square] : squares) total += square;
  const double reported = evidence.pieces.manifests()[ranks.front()].clipping.value_or(trace::Clipping{}).norm;
  const std::string message =
      cat(numbered("rank", ranks), " clipped by the wrong norm at step ", evidence.step, ": the gradients' is ",
          significant(std::sqrt(total), 8), ", but rank ", ranks.front(), " used ", significant(reported, 8), ". ",
          cause_of_norm(evidence, squares, total, ranks.front(), reported));
  return {"clip-norm", message, ranks, {}, evidence.step};
}

Finding explain_update(const Evidence& evidence, const trace::PieceReader& next,
                       const std::vector<std::string>& failing) {
  const double lr = evidence.subject.c.workload.optimizer.lr_at(evidence.step);
  const auto after = [&](const std::string& name) { return next.assemble(piece_key(trace::parameter_kind, name)); };
  const auto off = [&](const std::string& name, const UpdateVariant& variant) {
    const at::Tensor& before = evidence.parameters.at(name);
    if (!evidence.gradients.contains(name)) return after(name).ne(before);
    const at::Tensor error = (evidence.rerun.updated(name, before, evidence.step, variant) - after(name)).abs();
    return error.le(update_tolerance(evidence.precision(), before, lr)).logical_not();
  };
  const auto all_failing = [&](auto holds) { return std::ranges::all_of(failing, holds); };

  std::set<int> holders;
  for (const std::string& name : failing) {
    for (const int rank : ranks_holding(next, piece_key(trace::parameter_kind, name), off(name, {})))
      holders.insert(rank);
  }
  const std::vector<int> ranks(holders.begin(), holders.end());

  std::string cause = "No other weight decay, learning rate or step count fits.";
  const Case& c = evidence.subject.c;
  if (c.resume_from && evidence.step + 1 == c.resume_step)
    cause += " These values came out of the checkpoint, so suspect saving and loading too.";
  if (c.resume_from && evidence.step == c.resume_step)
    cause += " This is the first step after the load, so suspect the optimizer's restored state.";
  for (const Hypothesis& hypothesis : update_hypotheses(evidence, failing)) {
    if (all_failing([&](const std::string& name) { return !off(name, hypothesis.variant).any().item<bool>(); }))
      cause = hypothesis.cause;
  }
  if (all_failing([&](const std::string& name) { return after(name).equal(evidence.parameters.at(name)); }))
    cause = "They did not change at all.";
  if (all_failing([&](const std::string& name) { return !evidence.gradients.contains(name); }))
    cause = "They are frozen, and must not change.";
  const std::string message =
      cat(failing.size(), " of ", evidence.parameters.size(), " parameters (", some_of(failing),
          ") are not what the reference optimizer makes of the ", "subject's own gradients at step ", evidence.step,
          ", on ", numbered("rank", ranks), ". ", cause);
  return {"update-mismatch", message, ranks, failing, evidence.step};
}

}  // namespace isograd::judge
