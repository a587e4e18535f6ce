#include <cmath>
#include <set>

#include "harness/judge/diagnosis/diagnosis.hpp"
#include "harness/support/statistics.hpp"

namespace isograd::judge {
namespace {

std::string factor_text(double factor) {
  return std::abs(factor - 1) < 0.01 || std::abs(factor) < 0.01 ? significant(factor, 7) : fixed(factor, 3);
}

Fit fit_of(const Pairing::Pair& pair) { return Fit::of(pair.subject, pair.oracle); }

/// Where one gradient is off.
struct Damage {
  std::set<int> non_finite;  ///< Ranks.
  std::set<int> ranks;
  int64_t elements = 0;
  std::string first;  ///< The first such element and its values, in words.
};

/// Fits each of the subject's gradients. `look` also gets each slice's elements.
template <class Look>
std::map<std::string, Fit> fit_each(const Evidence& evidence, const Gradients& candidate, Look look) {
  std::map<std::string, Fit> fits;
  std::optional<Pairing> pairing;
  candidate([&](const Slice& slice) {
    if (slice.span.begin == 0 || !pairing) pairing.emplace(evidence, slice.name);
    const Pairing::Pair elements = pairing->elements(slice);
    look(slice, *pairing, elements);
    if (!pairing->is_sketched()) fits[slice.name].add(fit_of(elements));
    if (pairing->is_sketched() && slice.span.end == slice.size) fits[slice.name] = fit_of(pairing->sketches());
  });
  return fits;
}

Fit sum_of(const std::map<std::string, Fit>& fits) {
  Fit sum;
  for (const auto& [name, fit] : fits) sum.add(fit);
  return sum;
}

std::string cause_of_factor(const Partitioning& partitioning, double factor) {
  if (const auto degree = partitioning.degree_named(factor)) {
    return fmt::format(" {} is {}, so they were probably summed over it, not averaged.", fixed(factor, 0), *degree);
  }
  if (const auto degree = partitioning.degree_named(1 / factor)) {
    return fmt::format(" {} is {}, so they were probably divided by it once too often.", fixed(1 / factor, 0), *degree);
  }
  return " That factor is no degree of the layout.";
}

class Explainer {
 public:
  Explainer(StepReference& reference, const Gaps& gaps, const GradientTolerances& tolerances, const Names& failing)
      : reference_(reference),
        evidence_(reference.evidence()),
        gaps_(gaps),
        tolerances_(tolerances),
        all_(evidence_.names),
        failing_(failing.empty() ? all_ : failing) {
    for (const std::string& name : failing_) damage_[name];
    fits_ = fit_each(evidence_, reference.gradients(/*with_reruns=*/false),
                     [&](const Slice& slice, const Pairing& pairing, const Pairing::Pair& elements) {
                       if (!damage_.contains(slice.name)) return;
                       pairing.is_sketched() ? locate_in_sketches(slice, pairing) : locate(slice, elements);
                     });
  }

  Finding explain() const {
    if (auto finding = non_finite()) return *finding;
    if (auto finding = whole_model()) return *finding;
    if (auto finding = scaled_tensors()) return *finding;
    return facts();
  }

 private:
  Finding found(Code code, const std::string& message, std::vector<int> ranks = {}) const {
    return {code, message, std::move(ranks), failing_, evidence_.step};
  }

  double error_of(const std::string& name) const { return gaps_.at(name).subject.l2(); }

  void locate(const Slice& slice, const Pairing::Pair& elements) {
    Damage& damage = damage_.at(slice.name);
    const std::string key = evidence_.key(slice.name);
    add_holders(damage.non_finite, evidence_.pieces, key, elements.subject.isfinite().logical_not(), slice.span.begin);
    const at::Tensor errors = (elements.subject - elements.oracle).abs_();
    const at::Tensor off = errors.gt(tolerances_.tensors.at(slice.name).element);
    add_holders(damage.ranks, evidence_.pieces, key, off, slice.span.begin);
    const auto count = off.sum().item<int64_t>();
    if (std::exchange(damage.elements, damage.elements + count) > 0 || count == 0) return;
    const auto index = errors.argmax().item<int64_t>();
    damage.first = fmt::format(
        "number {} on {}: {} for {}", slice.span.begin + index, numbered("rank", listed(damage.ranks)),
        significant(elements.subject[index].item<double>(), 6), significant(elements.oracle[index].item<double>(), 6));
  }

  void locate_in_sketches(const Slice& slice, const Pairing& pairing) {
    if (slice.span.end < slice.size) return;
    Damage& damage = damage_.at(slice.name);
    const std::vector<trace::Part>& parts = evidence_.pieces.entries().at(evidence_.key(slice.name)).parts;
    const double tolerance = tolerances_.tensors.at(slice.name).l2;
    for (size_t i = 0; i < parts.size(); ++i) {
      const double error = l2(pairing.part_sketches()[i].subject - pairing.part_sketches()[i].oracle);
      if (!std::isfinite(error + parts[i].sketched().squares)) add_holders(damage.non_finite, parts[i]);
      if (error > tolerance / std::sqrt(parts.size())) add_holders(damage.ranks, parts[i]);
    }
    // One wrong element enters every entry of a sketch, with one sign or the other.
    const at::Tensor sizes = (pairing.sketches().subject - pairing.sketches().oracle).abs_();
    const double size = l2(sizes);
    const bool is_one = size > k * tolerance && l2(sizes - sizes.mean()) <= std::max(tolerance, 1e-9 * size);
    damage.elements = is_one ? 1 : slice.size;
    damage.first = fmt::format("on {}, by {}", numbered("rank", listed(damage.ranks)), significant(size, 3));
  }

  std::vector<int> ranks_with(std::set<int> Damage::* kind) const {
    std::set<int> ranks;
    for (const auto& [name, damage] : damage_) ranks.insert((damage.*kind).begin(), (damage.*kind).end());
    return listed(ranks);
  }

  std::optional<Finding> non_finite() const {
    Names names;
    std::ranges::copy_if(failing_, std::back_inserter(names),
                         [&](const std::string& name) { return !damage_.at(name).non_finite.empty(); });
    if (names.empty()) return std::nullopt;
    const std::vector<int> ranks = ranks_with(&Damage::non_finite);
    return finding_of({Code::NonFinite, evidence_.step, ranks, names},
                      "{} of {} gradients hold NaN or infinity at step {} ({}), on {}, where one device's are finite.",
                      names.size(), all_.size(), evidence_.step, some_of(names), numbered("rank", ranks));
  }

  /// One factor for the whole model, of the right gradient or of another weighing of the rows. The closest wins.
  std::optional<Finding> whole_model() const {
    double unexplained = 0;
    for (const std::string& name : all_) unexplained = std::hypot(unexplained, error_of(name));
    std::optional<Finding> best;
    double to_beat = unexplained * 0.8;
    const auto wins = [&](const Fit& candidate) {
      const bool better =
          candidate.residual <= k * tolerances_.scale * candidate.size() && candidate.residual < to_beat;
      if (better) to_beat = candidate.residual * 0.8;
      return better;
    };
    const Fit plain = sum_of(fits_);
    if (wins(plain) && plain.factor() != 0) {
      best = found(Code::GradientScale, fmt::format("all {} gradients are {} times the reference's at step {}.{}",
                                                    all_.size(), factor_text(plain.factor()), evidence_.step,
                                                    cause_of_factor(evidence_.partitioning, plain.factor())));
      best->tensors = all_;
    }
    for (const Hypothesis& hypothesis : reference_.hypotheses()) {
      const Fit other =
          hypothesis.fit ? *hypothesis.fit : sum_of(fit_each(evidence_, hypothesis.gradients, [](const auto&...) {}));
      // Rank by rank, one device also rounds as the ranks did, which is no coupling.
      if (hypothesis.code == Code::CoupledSamples && plain.residual <= tolerances_.scale * plain.size()) continue;
      if (!wins(other)) continue;
      best = found(hypothesis.code,
                   fmt::format("the gradients at step {} are{} those of {}.", evidence_.step,
                               near(other.factor(), 1) ? "" : fmt::format(" {} times", factor_text(other.factor())),
                               hypothesis.message));
    }
    return best;
  }

  /// Each failing tensor is right but for a factor of its own.
  std::optional<Finding> scaled_tensors() const {
    const Partitioning& partitioning = evidence_.partitioning;
    Names scaled;
    std::vector<double> factors;
    std::map<int, std::vector<double>> by_chunk;
    for (const std::string& name : failing_) {
      const GradientTolerances::Entry& tolerance = tolerances_.tensors.at(name);
      const Fit& own = fits_.at(name);
      const bool pure = own.factor() != 0 && own.residual <= tolerance.l2 * std::abs(own.factor()) &&
                        own.residual < error_of(name) / 2;
      // A weight that two stages share is the sum of two parts, which can have different factors.
      const bool mixed = partitioning.shared.contains(name);
      if (!pure && (mixed || !tolerance.judged())) continue;
      if (!pure) return std::nullopt;
      scaled.push_back(name);
      factors.push_back(own.factor());
      by_chunk[partitioning.part_of.at(name)].push_back(own.factor());
    }
    if (scaled.empty()) return std::nullopt;
    const bool of_experts =
        std::ranges::all_of(scaled, [&](const std::string& name) { return partitioning.experts.contains(name); });
    if (!of_experts && 2 * scaled.size() > all_.size() / static_cast<size_t>(partitioning.parts)) {
      if (auto finding = scaled_stages(by_chunk)) return finding;
    }
    const auto [least, most] = std::ranges::minmax(factors);
    const bool alike = near(least, most);
    const double usual = median(factors);
    const bool is_ep = partitioning.ep > 1 && (near(usual, partitioning.ep) || near(1 / usual, partitioning.ep));
    const std::string of_ep = fmt::format(
        " All are experts', and {} is the {} degree. An expert sees the tokens of so many ranks, and its gradient "
        "needs the same divisor as the others.",
        partitioning.ep, expert_key);
    return found(
        Code::GradientScale,
        fmt::format("{} of {} gradients ({}) have the right direction at step {}, but {} times the reference's size.{}",
                    scaled.size(), all_.size(), some_of(scaled), evidence_.step,
                    alike ? factor_text(most) : fmt::format("from {} to {}", factor_text(least), factor_text(most)),
                    of_experts && is_ep ? of_ep : (alike ? cause_of_factor(partitioning, most) : "")));
  }

  std::optional<Finding> scaled_stages(const std::map<int, std::vector<double>>& by_chunk) const {
    const Partitioning& partitioning = evidence_.partitioning;
    if (partitioning.parts == 1) return std::nullopt;
    std::vector<double> factors(partitioning.parts, 1);
    for (const auto& [chunk, own] : by_chunk) {
      if (!near(std::ranges::min(own), std::ranges::max(own))) return std::nullopt;
      factors[chunk] = median(own);
    }
    const std::string& noun = partitioning.part_noun;
    const double ratio = factors[1] / factors[0];
    Names parts;
    bool compounds = true;
    for (size_t chunk = 0; chunk < factors.size(); ++chunk) {
      parts.push_back(fmt::format("{} on {} {}", factor_text(factors[chunk]), noun, chunk));
      compounds = compounds && (chunk == 0 || near(factors[chunk] / factors[chunk - 1], ratio));
    }
    // The micro-batch count is the likelier divisor, whatever other degree equals it.
    const auto degree = near(ratio, partitioning.microbatches) && ratio > 1.5
                            ? std::optional<std::string>("the micro-batch count")
                            : partitioning.degree_named(ratio);
    return found(
        Code::GradientScale,
        fmt::format(
            "the gradients at step {} are the reference's times a factor for each {}: {}.{}", evidence_.step, noun,
            some_of(parts, 8),
            compounds && degree
                ? fmt::format(" Each has 1/{} of the next one's, and {} is {}, so each probably divides by it again.",
                              fixed(ratio, 0), fixed(ratio, 0), *degree)
                : ""));
  }

  Finding facts() const {
    const std::vector<int> ranks = ranks_with(&Damage::ranks);
    std::set<int> holders;
    int64_t wrong = 0;
    for (const auto& [name, damage] : damage_) {
      add_holders(holders, evidence_.pieces, evidence_.key(name));
      wrong += damage.elements;
    }
    const std::string worst = std::ranges::max(
        failing_, {}, [&](const std::string& name) { return error_of(name) / tolerances_.tensors.at(name).l2; });

    std::string message = fmt::format("{} of {} gradients differ from the reference's at step {} ({}). ",
                                      failing_.size(), all_.size(), evidence_.step, some_of(failing_));
    if (wrong == 1) {
      const auto hit = std::ranges::find_if(damage_, [](const auto& entry) { return entry.second.elements > 0; });
      message += fmt::format("A single element is off, {}. Suspect corrupted memory or a link.", hit->second.first);
      return found(Code::GradientMismatch, message, ranks);
    }
    message += gaps_.at(worst).subject_squares == 0
                   ? fmt::format("{} is all zero. ", worst)
                   : fmt::format("The worst, {}, is off by {} of its norm. ", worst,
                                 significant(error_of(worst) / tolerances_.tensors.at(worst).norm, 2));
    message += "No constant factor, part of the batch or weighing of its pieces fits. ";
    if (!ranks.empty() && ranks.size() < holders.size()) {
      message +=
          fmt::format("The errors are only in the pieces of {}, so suspect how gradients are sharded and reduced.",
                      numbered("rank", ranks));
    } else if (!evidence_.loss_is_right) {
      message += "The samples are the same, so the fault is in the loss, in backward or in the reduction.";
    } else if (failing_.back() != all_.back()) {
      message += fmt::format("The loss and all gradients after {} are right, so backward first goes wrong there.",
                             failing_.back());
    } else {
      message += "The loss is right, so the fault is in backward or in the reduction.";
    }
    return found(Code::GradientMismatch, message, ranks);
  }

  StepReference& reference_;
  const Evidence& evidence_;
  const Gaps& gaps_;
  const GradientTolerances& tolerances_;
  Names all_;
  Names failing_;
  std::map<std::string, Damage> damage_;
  std::map<std::string, Fit> fits_;
};

}  // namespace

Finding explain_gradients(StepReference& reference, const Gaps& gaps, const GradientTolerances& tolerances,
                          const Names& failing) {
  return Explainer(reference, gaps, tolerances, failing).explain();
}

}  // namespace isograd::judge
