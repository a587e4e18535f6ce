#include "harness/judge/script/judge.hpp"

#include <set>

#include "harness/judge/checks.hpp"
#include "harness/judge/replicas.hpp"
#include "harness/judge/script/checks.hpp"

namespace isograd::judge::script {
namespace {

using Relation = Samples::Relation;

/// Why the two runs' parameters cannot be paired, if they cannot.
std::optional<std::string> why_unpaired(const Step& step) {
  for (const std::string& name : step.plain.names(update_kind)) {
    if (!step.parallel.has(trace::parameter_kind, name))
      return cat("no rank has the one-process run's parameter ", printable(name));
  }
  for (const std::string& name : step.parallel.names(trace::parameter_kind)) {
    if (!step.plain.has(update_kind, name)) return cat("the one-process run has no parameter ", printable(name));
    const std::string key = piece_key(trace::parameter_kind, name);
    const Shape& shape = step.parallel.pieces.entries().at(key).shape;
    const Shape& right = step.plain.pieces.entries().at(piece_key(update_kind, name)).shape;
    if (shape != right)
      return cat(printable(name), " has the shape [", join(shape), "] on a rank, but [", join(right),
                 "] in one process");
    step.parallel.pieces.require_whole(key, shape, step.parallel.pieces.dtype(key));
  }
  return std::nullopt;
}

/// Whether gradients that pass cannot be those of other samples.
bool is_sharp(const GradientTolerances& tolerances) { return k * tolerances.baseline_error <= 1e-3; }

class Trial {
 public:
  explicit Trial(const Script& script) : script_(script), ledger_({"samples"}) {
    ledger_.note("init", "the one-process run takes the parallel run's parameters");
    ledger_.note("loss", "scripts scale a rank's loss in many ways, so it is judged through the gradients");
    ledger_.note("curve", "no one-process run trains on its own");
    ledger_.note("memory", "a script's memory is not measured");
  }

  Verdict run() {
    int index = 0;
    try {
      for (; index < script_.run.steps && !ledger_.failed(); ++index) judge_step(Step(script_, index));
    } catch (const trace::ShapesDiffer& error) {
      abstain_unpaired(error.what(), index);
    } catch (const trace::Damaged& error) {
      ledger_.reject(
          "coverage",
          {.code = "incomplete-trace", .message = cat("at step ", index, ", ", error.what(), '.'), .step = index});
    }
    if (!ledger_.failed()) {
      if (!clips_) ledger_.note("grad_norm", "no clipping that both runs do was seen");
      check_balance(timings_, {stages_, {}, true, false}, ledger_);
    }
    ledger_.verdict.metrics.explain_gaps("a script is judged, not measured");
    return ledger_.close();
  }

 private:
  void notice(const std::string& code, const std::string& message) {
    if (noticed_.insert(code).second)
      ledger_.verdict.findings.push_back({.code = code, .message = message, .warning = true});
  }

  void abstain_unpaired(const std::string& why, int step) {
    ledger_.abstain(
        {.code = "not-comparable",
         .message = cat(why,
                        ". The hooks cannot follow parameters that are cut or renamed by hand; describe them with "
                        "isograd.name, isograd.split or isograd.flat."),
         .step = step});
  }

  void give_notices(const Step& step) {
    if (step.any(&Record::dropout))
      notice("dropout-off", "dropout was switched off in both runs, so its masks are not judged.");
    if (script_.accepts("batchnorm") && !step.parallel.records.front().batchnorms.empty())
      notice("batchnorm-frozen",
             "BatchNorm used its running statistics in both runs, so its batch statistics are not judged.");
    if (step.plain.records.front().rescaled) {
      notice("rescaled-by-hand",
             "the script changes its gradients between backward and the step. If it clips them, a wrong scale "
             "is hidden; call isograd.gradients() just before it does.");
    }
  }

  void judge_step(const Step& step) {
    if (step.index == 0) describe_ranks(step.parallel, ledger_.verdict);
    give_notices(step);
    if (const std::optional<std::string> why = why_unpaired(step)) {
      abstain_unpaired(*why, step.index);
      return;
    }
    ledger_.score("coverage", 0);
    const Samples samples(step);
    if (samples.relation == Relation::Same || samples.relation == Relation::Repeated) ledger_.score("samples", 0);
    if (samples.relation == Relation::Partial) {
      ledger_.reject("samples", samples.finding);
    } else if (judge_arithmetic(step, samples)) {
      check_ranks(step, samples, ledger_);
    }
    stages_ = step.stages;
    for (trace::Manifest& manifest : timings_.emplace_back(step.parallel.pieces.manifests())) manifest.pieces = {};
  }

  /// With gradients this close, other digests are no other samples: padding or a rounding in preparing them explains
  /// it.
  bool settle_samples(const Samples& samples, const GradientTolerances& tolerances) {
    if (samples.relation == Relation::Same || samples.relation == Relation::Repeated) return true;

    if (samples.relation == Relation::Other && !is_sharp(tolerances)) return ledger_.abstain(samples.finding);
    ledger_.note("samples", "they could not be paired one by one, but the gradients show that they are the same");
    return true;
  }

  bool check_yardstick(const Step& step, const Samples& samples, const GradientTolerances& tolerances) {
    // Inputs that a model made move with the nudges, but only by rounding.
    if (samples.relation == Relation::Unseeded && !is_sharp(tolerances)) return ledger_.abstain(samples.finding);
    const auto abstain = [&](const char* code, const std::string& message) {
      return ledger_.abstain({.code = code, .message = message, .step = step.index});
    };
    if (!std::isfinite(tolerances.norm))
      return abstain("non-finite", cat("one process gets NaN or infinity at step ", step.index,
                                       ", so there is nothing to compare with."));
    if (tolerances.norm == 0)
      return abstain("not-comparable", cat("one process has no gradient but zero at step ", step.index,
                                           ", so there is nothing to compare with."));
    // Noise that is not seeded would pass for rounding, and widen every tolerance.
    const double cap = step.any(&Record::random)
                           ? baseline_cap(script_.working_eps() > fp32_eps ? Precision::Bf16 : Precision::Fp32) * k
                           : 1;
    const double used = tolerances.baseline_error / std::min(cap, 0.5 / k);
    if (used <= 1) return ledger_.score("baseline", used, step.index);
    return abstain("ill-conditioned",
                   cat("the one-process runs differ among themselves by ", format_percent(tolerances.baseline_error),
                       " of the gradient at step ", step.index,
                       ", so a bug could not be told from that. Seed all that is random, such as labels, noise and "
                       "buffers. If they are "
                       "seeded, the model amplifies rounding: use a larger batch or a finer precision."));
  }

  /// A weight that one process ties may be two tensors in the parallel run, which must then be kept equal.
  bool check_ties(const Step& step, const Tensors& tensors, const char* what) {
    for (const Names& names : step.plain.records.front().tied) {
      const auto differs = [&](const std::string& name) {
        return tensors.contains(name) && tensors.contains(names.front()) &&
               !at::allclose(tensors.at(name), tensors.at(names.front()), 0, 0, /*equal_nan=*/true);
      };
      if (std::ranges::none_of(names, differs)) continue;
      return ledger_.reject(
          "replicas",
          {"replicas-differ",
           cat(printable(join(names, ", ", " and ")), " are one tensor in one process, but their ", what,
               " differ at step ", step.index,
               ". The tie was probably lost when the model was split, or the stages never sum its gradient."),
           {},
           names,
           step.index});
    }
    return true;
  }

  bool compare_gradients(const Step& step, const Samples& samples, const GradientEvidence& evidence,
                         const GradientTolerances& tolerances) {
    // Apart, since a difference is no failure if the runs turn out not to be comparable.
    Ledger trial = ledger_;
    if (check_gradients(evidence, GradientErrors(evidence), tolerances, trial)) {
      ledger_ = trial;
      return settle_samples(samples, tolerances);
    }
    Finding& finding = trial.verdict.findings.back();
    finding = explain_mismatch(step, samples, finding);
    if (finding.code == "not-comparable") return ledger_.abstain(finding);
    ledger_ = trial;
    return false;
  }

  bool judge_arithmetic(const Step& step, const Samples& samples) {
    const Names all = step.parallel.names(trace::parameter_kind);
    const Replicas::Ranks ranks{{}, step.readers};
    const Tensors parameters = step.parallel.tensors(trace::parameter_kind, all);
    if (step.index == 0 && !replicas_.check_parameters(step.parallel.pieces, all, ranks, {}, 0, ledger_)) return false;
    if (!check_ties(step, parameters, "values")) return false;
    // Where only the parallel run's clipping was seen, one process gives what is left after it.
    const bool clips = !step.plain.names(applied_kind).empty();
    const char* kind = !clips && !step.parallel.names(applied_kind).empty() ? applied_kind : trace::gradient_kind;
    clips_ = clips_ || clips;
    Names names;
    std::ranges::copy_if(step.plain.names(update_kind), std::back_inserter(names), [&](const std::string& name) {
      return step.parallel.has(kind, name) || step.plain.has(trace::gradient_kind, name);
    });
    const Tensors oracle = step.plain.tensors(trace::gradient_kind, names);
    const GradientTolerances tolerances = [&] {
      const Tensors up = step.nudged.front().tensors(trace::gradient_kind, names);
      const Tensors down = step.nudged.back().tensors(trace::gradient_kind, names);
      const double eps = script_.working_eps();
      const auto pieces =
          static_cast<double>(step.readers.size() * std::max<size_t>(1, step.parallel.records.front().passes.size()));
      return GradientTolerances(oracle, {&up, &down}, {1, gradient_floor(eps, pieces), std::min(eps, fp32_eps)});
    }();
    const Tensors gradients = step.parallel.tensors(kind, names);
    const GradientEvidence evidence{step.index,    step.parallel.pieces,
                                    kind,          names,
                                    gradients,     oracle,
                                    step.spread(), [&] { return rivals_of(step, names); },
                                    false};
    const RunStep next = script_.parallel(step.index + 1);
    return check_yardstick(step, samples, tolerances) &&
           replicas_.check_gradients(step.parallel.pieces, kind, names, ranks, tolerances, step.index, ledger_) &&
           check_ties(step, gradients, "gradients") && compare_gradients(step, samples, evidence, tolerances) &&
           check_clipping(step, gradients, ledger_) &&
           replicas_.check_parameters(next.pieces, all, ranks, parameters, step.index + 1, ledger_) &&
           check_update(step, parameters, next, ledger_);
  }

  const Script& script_;
  Ledger ledger_;
  Replicas replicas_;
  std::set<std::string> noticed_;
  bool clips_ = false;
  std::vector<int> stages_;
  std::vector<std::vector<trace::Manifest>> timings_;
};

}  // namespace

Verdict judge_script(const fs::path& folder, const trace::Header& header) {
  return Trial(Script(folder, header)).run();
}

}  // namespace isograd::judge::script
