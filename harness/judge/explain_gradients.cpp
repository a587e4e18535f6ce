#include <cmath>
#include <set>

#include "harness/judge/diagnosis.hpp"
#include "harness/plan/rank_plan.hpp"
#include "harness/support/statistics.hpp"

namespace isograd::judge {
namespace {

using Names = std::vector<std::string>;

bool near(double a, double b) { return std::abs(a - b) <= 0.02 * std::abs(b); }

std::string factor_text(double factor) {
  return std::abs(factor - 1) < 0.01 || std::abs(factor) < 0.01 ? significant(factor, 7) : fixed(factor, 3);
}

/// The best multiple of a candidate, and what is left over.
struct Fit {
  double factor = 0;
  double residual = INFINITY;
  double size = 0;  ///< Of that multiple.
};

Fit fit(const Tensors& subject, const Tensors& candidate, const Names& names) {
  double along = 0;
  double squares = 0;
  for (const std::string& name : names) {
    along += inner_product(subject.at(name), candidate.at(name));
    squares += inner_product(candidate.at(name), candidate.at(name));
  }
  Fit result{along / squares, 0, std::abs(along) / std::sqrt(squares)};
  for (const std::string& name : names)
    result.residual = std::hypot(result.residual, l2(subject.at(name) - candidate.at(name) * result.factor));
  return result;
}

std::string cause_of_factor(const Layout& layout, double factor) {
  if (const auto degree = degree_named(layout, factor)) {
    return cat(' ', fixed(factor, 0), " is ", *degree, ", so they were probably summed over it, not averaged.");
  }
  if (const auto degree = degree_named(layout, 1 / factor)) {
    return cat(' ', fixed(1 / factor, 0), " is ", *degree, ", so they were probably divided by it once too often.");
  }
  return " That factor is no degree of the layout.";
}

class Explainer {
 public:
  Explainer(const Evidence& evidence, const GradientTolerances& tolerances, const Names& failing)
      : evidence_(evidence),
        tolerances_(tolerances),
        all_(evidence.subject.names(trace::gradient_kind)),
        failing_(failing.empty() ? all_ : failing) {}

  Finding explain() const {
    if (auto finding = non_finite()) return *finding;
    if (auto finding = whole_model()) return *finding;
    if (auto finding = scaled_tensors()) return *finding;
    return facts();
  }

 private:
  Finding found(const std::string& code, const std::string& message, std::vector<int> ranks = {}) const {
    return {code, message, std::move(ranks), failing_, evidence_.step};
  }

  at::Tensor error_of(const std::string& name) const {
    return evidence_.gradients.at(name) - evidence_.oracle.gradients.at(name);
  }

  template <class Mark>
  std::vector<int> ranks_where(Mark mark) const {
    std::set<int> ranks;
    for (const std::string& name : failing_) {
      for (const int rank : ranks_holding(evidence_.pieces, piece_key(trace::gradient_kind, name), mark(name)))
        ranks.insert(rank);
    }
    return {ranks.begin(), ranks.end()};
  }

  std::optional<Finding> non_finite() const {
    const auto mark = [&](const std::string& name) { return evidence_.gradients.at(name).isfinite().logical_not(); };
    Names names;
    std::ranges::copy_if(failing_, std::back_inserter(names),
                         [&](const std::string& name) { return mark(name).any().item<bool>(); });
    if (names.empty()) return std::nullopt;
    const std::vector<int> ranks = ranks_where(mark);
    return Finding{"non-finite",
                   cat(names.size(), " of ", all_.size(), " gradients hold NaN or infinity at step ", evidence_.step,
                       " (", some_of(names), "), on ", numbered("rank", ranks), ", where one device's are finite."),
                   ranks, names, evidence_.step};
  }

  /// One factor for the whole model, of the right gradient or of another weighing of the rows. The closest wins.
  std::optional<Finding> whole_model() const {
    double unexplained = 0;
    for (const std::string& name : all_) unexplained = std::hypot(unexplained, l2(error_of(name)));
    std::optional<Finding> best;
    double to_beat = unexplained * 0.8;
    const auto wins = [&](const Fit& candidate) {
      const bool better = candidate.residual <= k * tolerances_.scale * candidate.size && candidate.residual < to_beat;
      if (better) to_beat = candidate.residual * 0.8;
      return better;
    };
    if (const Fit plain = fit(evidence_.gradients, evidence_.oracle.gradients, all_);
        wins(plain) && plain.factor != 0) {
      best = found("gradient-scale", cat("all ", all_.size(), " gradients are ", factor_text(plain.factor),
                                         " times the reference's at step ", evidence_.step, '.',
                                         cause_of_factor(evidence_.layout(), plain.factor)));
      best->tensors = all_;
    }
    std::vector<RowHypothesis> hypotheses = equal_weight_hypotheses(evidence_);
    std::ranges::copy(partial_batch_hypotheses(evidence_), std::back_inserter(hypotheses));
    for (const RowHypothesis& hypothesis : hypotheses) {
      const Fit other =
          fit(evidence_.gradients,
              evidence_.rerun.oracle(evidence_.parameters, evidence_.step, hypothesis.weights).gradients, all_);
      if (!wins(other)) continue;
      best = found(hypothesis.code, cat("the gradients at step ", evidence_.step, " are",
                                        near(other.factor, 1) ? "" : cat(' ', factor_text(other.factor), " times"),
                                        " those of ", hypothesis.message, '.'));
    }
    return best;
  }

  /// Each failing tensor is right but for a factor of its own.
  std::optional<Finding> scaled_tensors() const {
    const Layout& layout = evidence_.layout();
    const Architecture& model = evidence_.subject.model;
    Names scaled;
    std::vector<double> factors;
    std::map<int, std::vector<double>> by_chunk;
    for (const std::string& name : failing_) {
      const GradientTolerances::Entry& tolerance = tolerances_.tensors.at(name);
      const Fit own = fit(evidence_.gradients, evidence_.oracle.gradients, {name});
      const bool pure = own.factor != 0 && own.residual <= tolerance.l2 * std::abs(own.factor) &&
                        own.residual < l2(error_of(name)) / 2;
      // A weight that two stages share is the sum of two parts, which can have different factors.
      const bool mixed = layout.pp > 1 && model.dims.tied && name == model.head_weight();
      if (!pure && (mixed || !tolerance.judged())) continue;
      if (!pure) return std::nullopt;
      scaled.push_back(name);
      factors.push_back(own.factor);
      by_chunk[chunk_of(model, layout, name)].push_back(own.factor);
    }
    if (scaled.empty()) return std::nullopt;
    if (2 * scaled.size() > all_.size() / static_cast<size_t>(layout.pp * layout.chunks)) {
      if (auto finding = scaled_stages(by_chunk)) return finding;
    }
    const auto [least, most] = std::ranges::minmax(factors);
    const bool alike = near(least, most);
    return found("gradient-scale",
                 cat(scaled.size(), " of ", all_.size(), " gradients (", some_of(scaled),
                     ") have the right direction at step ", evidence_.step, ", but ",
                     alike ? factor_text(most) : cat("from ", factor_text(least), " to ", factor_text(most)),
                     " times the reference's size.", alike ? cause_of_factor(layout, most) : ""));
  }

  std::optional<Finding> scaled_stages(const std::map<int, std::vector<double>>& by_chunk) const {
    const Layout& layout = evidence_.layout();
    if (layout.pp == 1) return std::nullopt;
    std::vector<double> factors(static_cast<size_t>(layout.pp) * layout.chunks, 1);
    for (const auto& [chunk, own] : by_chunk) {
      if (!near(std::ranges::min(own), std::ranges::max(own))) return std::nullopt;
      factors[chunk] = median(own);
    }
    const char* noun = layout.chunks > 1 ? "chunk" : "stage";
    const double ratio = factors[1] / factors[0];
    Names parts;
    bool compounds = true;
    for (size_t chunk = 0; chunk < factors.size(); ++chunk) {
      parts.push_back(cat(factor_text(factors[chunk]), " on ", noun, ' ', chunk));
      compounds = compounds && (chunk == 0 || near(factors[chunk] / factors[chunk - 1], ratio));
    }
    // The micro-batch count is the likelier divisor, whatever other degree equals it.
    const auto degree = near(ratio, layout.microbatches) && ratio > 1.5
                            ? std::optional<std::string>("the micro-batch count")
                            : degree_named(layout, ratio);
    return found(
        "gradient-scale",
        cat("the gradients at step ", evidence_.step, " are the reference's times a factor for each ", noun, ": ",
            some_of(parts, 8), '.',
            compounds && degree ? cat(" Each has 1/", fixed(ratio, 0), " of the next one's, and ", fixed(ratio, 0),
                                      " is ", *degree, ", so each probably divides by it again.")
                                : ""));
  }

  Finding facts() const {
    const auto off = [&](const std::string& name) {
      return error_of(name).abs().gt(tolerances_.tensors.at(name).element);
    };
    const std::vector<int> ranks = ranks_where(off);
    const std::vector<int> holders =
        ranks_where([&](const std::string& name) { return at::ones_like(evidence_.gradients.at(name), at::kBool); });
    int64_t wrong = 0;
    for (const std::string& name : failing_) wrong += off(name).sum().item<int64_t>();
    const std::string worst = std::ranges::max(
        failing_, {}, [&](const std::string& name) { return l2(error_of(name)) / tolerances_.tensors.at(name).l2; });
    const at::Tensor& subject = evidence_.gradients.at(worst);

    std::string message = cat(failing_.size(), " of ", all_.size(), " gradients differ from the reference's at step ",
                              evidence_.step, " (", some_of(failing_), "). ");
    if (wrong == 1) {
      const auto index = error_of(worst).abs().argmax().item<int64_t>();
      message += cat("A single element is off, number ", index, " on ", numbered("rank", ranks), ": ",
                     significant(subject.flatten()[index].item<double>(), 6), " for ",
                     significant(evidence_.oracle.gradients.at(worst).flatten()[index].item<double>(), 6),
                     ". Suspect corrupted memory or a link.");
      return found("gradient-mismatch", message, ranks);
    }
    message += l2(subject) == 0
                   ? cat(worst, " is all zero. ")
                   : cat("The worst, ", worst, ", is off by ",
                         significant(l2(error_of(worst)) / tolerances_.tensors.at(worst).norm, 2), " of its norm. ");
    message += "No constant factor, part of the batch or weighing of its pieces fits. ";
    if (!ranks.empty() && ranks.size() < holders.size()) {
      message += cat("The errors are only in the pieces of ", numbered("rank", ranks),
                     ", so suspect how gradients are sharded and reduced.");
    } else if (failing_.back() != all_.back()) {
      message +=
          cat("The loss and all gradients after ", failing_.back(), " are right, so backward first goes wrong there.");
    } else {
      message += "The loss is right, so the fault is in backward or in the reduction.";
    }
    return found("gradient-mismatch", message, ranks);
  }

  const Evidence& evidence_;
  const GradientTolerances& tolerances_;
  Names all_;
  Names failing_;
};

}  // namespace

Finding explain_gradients(const Evidence& evidence, const GradientTolerances& tolerances,
                          const std::vector<std::string>& failing) {
  return Explainer(evidence, tolerances, failing).explain();
}

std::optional<std::string> degree_named(const Layout& layout, double value) {
  const std::vector<std::pair<int, const char*>> degrees = {{layout.replicate, "the dp_replicate degree"},
                                                            {layout.shard, "the dp_shard degree"},
                                                            {layout.dp(), "the data-parallel degree"},
                                                            {layout.tp, "the tp degree"},
                                                            {layout.pp, "the pp degree"},
                                                            {layout.microbatches, "the micro-batch count"},
                                                            {layout.accumulate, "the accumulation count"},
                                                            {layout.passes(), "the number of passes"},
                                                            {layout.world_size(), "the world size"}};
  const auto matches = [&](const auto& degree) { return degree.first > 1 && near(value, degree.first); };
  const auto found = std::ranges::find_if(degrees, matches);
  return found == degrees.end() ? std::nullopt : std::optional<std::string>(found->second);
}

int chunk_of(const Architecture& model, const Layout& layout, const std::string& name) {
  const auto uses = [&](const SegmentSpec& segment) {
    return std::ranges::any_of(segment.parameters, [&](int index) { return model.parameters[index].name == name; });
  };
  const auto segment = std::ranges::find_if(model.segments, uses) - model.segments.begin();
  int chunk = 0;
  while (chunk_segments(model, chunk, layout.pp * layout.chunks).end <= segment) ++chunk;
  return chunk;
}

}  // namespace isograd::judge
