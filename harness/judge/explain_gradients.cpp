#include <cmath>
#include <set>

#include "harness/judge/diagnosis.hpp"
#include "harness/support/statistics.hpp"

namespace isograd::judge {
namespace {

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

std::string cause_of_factor(const Spread& spread, double factor) {
  if (const auto degree = spread.degree_named(factor)) {
    return cat(' ', fixed(factor, 0), " is ", *degree, ", so they were probably summed over it, not averaged.");
  }
  if (const auto degree = spread.degree_named(1 / factor)) {
    return cat(' ', fixed(1 / factor, 0), " is ", *degree, ", so they were probably divided by it once too often.");
  }
  return " That factor is no degree of the layout.";
}

class Explainer {
 public:
  Explainer(const GradientEvidence& evidence, const GradientTolerances& tolerances, const Names& failing)
      : evidence_(evidence),
        tolerances_(tolerances),
        all_(evidence.names),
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
    return evidence_.gradients.at(name) - evidence_.oracle.at(name);
  }

  template <class Mark>
  std::vector<int> ranks_where(Mark mark) const {
    std::set<int> ranks;
    for (const std::string& name : failing_) {
      for (const int rank : ranks_holding(evidence_.pieces, piece_key(evidence_.kind, name), mark(name)))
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
    if (const Fit plain = fit(evidence_.gradients, evidence_.oracle, all_); wins(plain) && plain.factor != 0) {
      best = found("gradient-scale", cat("all ", all_.size(), " gradients are ", factor_text(plain.factor),
                                         " times the reference's at step ", evidence_.step, '.',
                                         cause_of_factor(evidence_.spread, plain.factor)));
      best->tensors = all_;
    }
    for (const Rival& rival : evidence_.rivals()) {
      const Fit other = fit(evidence_.gradients, rival.gradients(), all_);
      if (!wins(other)) continue;
      best = found(rival.code, cat("the gradients at step ", evidence_.step, " are",
                                   near(other.factor, 1) ? "" : cat(' ', factor_text(other.factor), " times"),
                                   " those of ", rival.message, '.'));
    }
    return best;
  }

  /// Each failing tensor is right but for a factor of its own.
  std::optional<Finding> scaled_tensors() const {
    const Spread& spread = evidence_.spread;
    Names scaled;
    std::vector<double> factors;
    std::map<int, std::vector<double>> by_chunk;
    for (const std::string& name : failing_) {
      const GradientTolerances::Entry& tolerance = tolerances_.tensors.at(name);
      const Fit own = fit(evidence_.gradients, evidence_.oracle, {name});
      const bool pure = own.factor != 0 && own.residual <= tolerance.l2 * std::abs(own.factor) &&
                        own.residual < l2(error_of(name)) / 2;
      // A weight that two stages share is the sum of two parts, which can have different factors.
      const bool mixed = spread.shared.contains(name);
      if (!pure && (mixed || !tolerance.judged())) continue;
      if (!pure) return std::nullopt;
      scaled.push_back(name);
      factors.push_back(own.factor);
      by_chunk[spread.part_of.at(name)].push_back(own.factor);
    }
    if (scaled.empty()) return std::nullopt;
    if (2 * scaled.size() > all_.size() / static_cast<size_t>(spread.parts)) {
      if (auto finding = scaled_stages(by_chunk)) return finding;
    }
    const auto [least, most] = std::ranges::minmax(factors);
    const bool alike = near(least, most);
    return found("gradient-scale",
                 cat(scaled.size(), " of ", all_.size(), " gradients (", some_of(scaled),
                     ") have the right direction at step ", evidence_.step, ", but ",
                     alike ? factor_text(most) : cat("from ", factor_text(least), " to ", factor_text(most)),
                     " times the reference's size.", alike ? cause_of_factor(spread, most) : ""));
  }

  std::optional<Finding> scaled_stages(const std::map<int, std::vector<double>>& by_chunk) const {
    const Spread& spread = evidence_.spread;
    if (spread.parts == 1) return std::nullopt;
    std::vector<double> factors(spread.parts, 1);
    for (const auto& [chunk, own] : by_chunk) {
      if (!near(std::ranges::min(own), std::ranges::max(own))) return std::nullopt;
      factors[chunk] = median(own);
    }
    const std::string& noun = spread.part_noun;
    const double ratio = factors[1] / factors[0];
    Names parts;
    bool compounds = true;
    for (size_t chunk = 0; chunk < factors.size(); ++chunk) {
      parts.push_back(cat(factor_text(factors[chunk]), " on ", noun, ' ', chunk));
      compounds = compounds && (chunk == 0 || near(factors[chunk] / factors[chunk - 1], ratio));
    }
    // The micro-batch count is the likelier divisor, whatever other degree equals it.
    const auto degree = near(ratio, spread.microbatches) && ratio > 1.5
                            ? std::optional<std::string>("the micro-batch count")
                            : spread.degree_named(ratio);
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
                     significant(evidence_.oracle.at(worst).flatten()[index].item<double>(), 6),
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
    } else if (!evidence_.loss_is_right) {
      message += "The samples are the same, so the fault is in the loss, in backward or in the reduction.";
    } else if (failing_.back() != all_.back()) {
      message +=
          cat("The loss and all gradients after ", failing_.back(), " are right, so backward first goes wrong there.");
    } else {
      message += "The loss is right, so the fault is in backward or in the reduction.";
    }
    return found("gradient-mismatch", message, ranks);
  }

  const GradientEvidence& evidence_;
  const GradientTolerances& tolerances_;
  Names all_;
  Names failing_;
};

}  // namespace

Finding explain_gradients(const GradientEvidence& evidence, const GradientTolerances& tolerances,
                          const std::vector<std::string>& failing) {
  return Explainer(evidence, tolerances, failing).explain();
}

}  // namespace isograd::judge
