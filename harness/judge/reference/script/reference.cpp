#include "harness/judge/reference/script/reference.hpp"

#include "harness/judge/checks/checks.hpp"
#include "harness/judge/reference/script/checks.hpp"

namespace isograd::judge::script {
namespace {

using Relation = Samples::Relation;

/// Why the two runs' parameters cannot be paired, if they cannot.
std::optional<std::string> why_unpaired(const Step& step) {
  for (const std::string& name : step.plain.names(update_kind)) {
    if (!step.parallel.has(trace::parameter_kind, name))
      return fmt::format("no rank has the one-process run's parameter {}", printable(name));
  }
  for (const std::string& name : step.parallel.names(trace::parameter_kind)) {
    if (!step.plain.has(update_kind, name))
      return fmt::format("the one-process run has no parameter {}", printable(name));
    const std::string key = piece_key(trace::parameter_kind, name);
    const Shape& shape = step.parallel.pieces.entries().at(key).shape;
    const Shape& right = step.plain.pieces.entries().at(piece_key(update_kind, name)).shape;
    if (shape != right)
      return fmt::format("{} has the shape [{}] on a rank, but [{}] in one process", printable(name), join(shape),
                         join(right));
    step.parallel.pieces.require_whole(key, shape, step.parallel.pieces.dtype(key));
  }
  return std::nullopt;
}

bool is_sharp(const GradientTolerances& tolerances) { return tolerances.baseline_error <= sharp_baseline; }

/// A nudged run has measured it itself, a part at a time.
Distance distance_of(const RunStep& nudged, const std::string& name, const TensorGaps& oracle) {
  const std::vector<Distance> parts = nudged.summaries<Distance>(trace::gradient_kind, name);
  const auto squares = static_cast<double>(oracle.oracle_squares);
  if (parts.empty() && squares > 0) throw trace::Damaged("a nudged run has no gradient of {}", printable(name));
  Distance whole;
  for (const Distance& part : parts) {
    whole.squares += part.squares;
    whole.along += part.along;
    raise_to(whole.element, part.element);
  }
  return whole;
}

Evidence evidence_of(const Step& step) {
  // Where only the parallel run's clipping was seen, one process gives what is left after it.
  const bool is_applied = step.plain.names(applied_kind).empty() && !step.parallel.names(applied_kind).empty();
  const char* kind = is_applied ? applied_kind : trace::gradient_kind;
  const auto is_empty = [&](const std::string& name) { return elements(step.parallel.shape(name)) == 0; };
  Names parameters = step.parallel.names(trace::parameter_kind);
  // Ranks may start such an average from their own first weights, which changes no training.
  const Names& averages = step.parallel.records.front().unused_averages;
  std::erase_if(parameters, [&](const std::string& name) { return is_empty(name) || contains(averages, name); });
  Names names = step.plain.names(update_kind);
  std::erase_if(names, [&](const std::string& name) {
    return is_empty(name) || !(step.parallel.has(kind, name) || step.plain.has(trace::gradient_kind, name));
  });
  return {step.index, step.parallel.pieces, parameters,         names,
          kind,       step.partitioning(),  {{}, step.readers}, {{}, step.readers}};
}

class ScriptStep : public StepReference {
 public:
  ScriptStep(Step step, Samples samples, const Names& unjudged_updates)
      : step_(std::move(step)),
        samples_(std::move(samples)),
        evidence_(evidence_of(step_)),
        unjudged_updates_(unjudged_updates) {}

  const Evidence& evidence() const override { return evidence_; }
  at::Tensor parameter(const std::string& name, Range span) const override {
    return step_.parallel.read(trace::parameter_kind, name, span);
  }
  const trace::PieceReader& after() override { return next().pieces; }

  bool check_parameters(Ledger& ledger) override {
    return check_ties(trace::parameter_kind, evidence_.parameters, "values", ledger);
  }

  Gradients gradients(bool with_reruns) override {
    std::vector<const RunStep*> runs = {&step_.plain};
    if (with_reruns) append(runs, {&step_.nudged.front(), &step_.nudged.back()});
    return [this, runs](const Visit& visit) { read_gradients(runs, evidence_.names, visit); };
  }

  Gaps measure_gaps() override {
    if (step_.script.header.version == 1) return StepReference::measure_gaps();
    Gaps gaps = measure(gradients(/*with_reruns=*/false), &evidence_);
    for (auto& [name, tensor] : gaps) {
      for (const RunStep& run : step_.nudged) tensor.reruns.push_back(distance_of(run, name, tensor));
    }
    return gaps;
  }

  GradientTolerances::Rounding rounding() const override {
    const double eps = step_.script.working_eps();
    const size_t passes = std::max<size_t>(1, step_.parallel.records.front().passes.size());
    return {1,
            gradient_floor(eps, static_cast<double>(step_.readers.size() * passes)),
            std::min(eps, fp32_eps),
            /*zeros_cancel=*/false,
            /*is_coarse=*/false,
            0,
            /*rounds_unseen=*/true};
  }

  bool check_forward(const GradientTolerances& tolerances, Ledger& ledger) override {
    return check_yardstick(tolerances, ledger) && check_ties(evidence_.kind, evidence_.names, "gradients", ledger);
  }

  std::vector<Hypothesis> hypotheses() override { return hypotheses_of(step_, evidence_.names); }
  Finding refine(const Finding& general) const override { return explain_mismatch(step_, samples_, general); }

  /// With gradients this close, other digests are no other samples: padding or a rounding in preparing them explains
  /// it.
  bool check_agreement(const GradientTolerances& tolerances, Ledger& ledger) override {
    if (const std::optional<Finding> hidden = find_hidden_scale(step_)) return ledger.reject("gradients", *hidden);
    if (samples_.relation == Relation::Same || samples_.relation == Relation::Repeated) return true;
    if (samples_.relation == Relation::Other && !is_sharp(tolerances)) return ledger.abstain(samples_.finding);
    ledger.note("samples", "they could not be paired one by one, but the gradients show that they are the same");
    return true;
  }

  std::optional<ClipRule> clip_rule(const Gaps& /*gaps*/, Ledger& /*ledger*/) const override {
    return script::clip_rule(step_, evidence_);
  }
  std::map<int, double> misclipped(double norm, double tolerance, Ledger& ledger) const override {
    return script::misclipped(step_, norm, tolerance, ledger);
  }

  UpdateError update_error(const std::string& name, double /*norm*/) override {
    return contains(unjudged_updates_, name) ? UpdateError{.is_judged = false}
                                             : script::update_error(step_, next(), name);
  }
  std::pair<std::string, std::string> explain_update(const Names& failing, double /*norm*/) override {
    return {"one process makes of the same gradients", cause_of_update(step_, next(), failing.front())};
  }

  bool check_ranks(Ledger& ledger) override {
    if (check_averages(step_, ledger)) script::check_ranks(step_, samples_, ledger);
    // Last, since a rank that really has no gradient has shown a better cause by now.
    if (!ledger.failed()) require_gradients(evidence_.pieces, evidence_.kind, /*may_be_partitioned=*/true);
    return !ledger.failed();
  }

 private:
  const RunStep& next() {
    if (!next_) next_ = std::make_unique<RunStep>(step_.script.parallel(step_.index + 1));
    return *next_;
  }

  /// An optimizer that has gradients of its own to go by would still move the weights, if its rate lets it.
  bool is_never_trained() {
    const Record& first = step_.parallel.records.front();
    const auto rests = [](const auto& entry) { return entry.second.value("lr", Json()) == 0; };
    const auto moves = [&](const std::string& name) {
      return !step_.parallel.tensor(trace::parameter_kind, name).equal(next().tensor(trace::parameter_kind, name));
    };
    return first.backward_calls > 0 && step_.parallel.names(trace::gradient_kind).empty() &&
           std::ranges::none_of(first.settings, rests) && std::ranges::none_of(evidence_.parameters, moves);
  }

  bool check_yardstick(const GradientTolerances& tolerances, Ledger& ledger) {
    // Inputs that a model made move with the nudges, but only by rounding.
    if (samples_.relation == Relation::Unseeded && !is_sharp(tolerances)) return ledger.abstain(samples_.finding);
    const auto abstain = [&](Code code, const std::string& message) {
      return ledger.abstain({.code = code, .message = message, .step = step_.index});
    };
    if (const std::optional<Finding> both = std::isfinite(tolerances.norm) ? std::nullopt : find_non_finite(evidence_))
      return ledger.reject("gradients", *both);
    if (!std::isfinite(tolerances.norm))
      return abstain(Code::NonFinite,
                     fmt::format("one process gets NaN or infinity at step {}, so there is nothing to compare with.",
                                 step_.index));
    if (tolerances.norm == 0 && is_never_trained())
      return ledger.reject(
          "gradients", finding_of({Code::PartialBatch, step_.index},
                                  "at step {}, backward runs, but the optimizer gets no gradient and no weight moves. "
                                  "zero_grad() is probably called between the two, or a wrapper keeps the gradients "
                                  "where only its own optimizer looks, as Megatron's does.",
                                  step_.index));
    if (tolerances.norm == 0)
      return abstain(
          Code::NotComparable,
          fmt::format("one process has no gradient but zero at step {}, so there is nothing to compare with.",
                      step_.index));
    const double used = tolerances.baseline_error / rerun_cap(step_.script.working_eps(), step_.any(&Record::random));
    if (used <= 1) return ledger.score("baseline", used, step_.index);
    return abstain(
        Code::IllConditioned,
        fmt::format("the one-process runs differ among themselves by {} of the gradient at step {}, so a bug could not "
                    "be told from that. Seed all that is random, such as labels, noise and buffers. If they are "
                    "seeded, the model amplifies rounding: use a larger batch or a finer precision.",
                    format_percent(tolerances.baseline_error), step_.index));
  }

  /// A weight that one process ties may be two tensors in the parallel run, which must then be kept equal.
  bool check_ties(const char* kind, const Names& judged, const char* what, Ledger& ledger) const {
    for (const Names& names : step_.plain.records.front().tied) {
      const auto differs = [&](const std::string& name) {
        return name != names.front() && contains(judged, name) && contains(judged, names.front()) &&
               !at::allclose(step_.parallel.tensor(kind, name), step_.parallel.tensor(kind, names.front()), 0, 0,
                             /*equal_nan=*/true);
      };
      if (std::ranges::none_of(names, differs)) continue;
      return ledger.reject("replicas",
                           finding_of({Code::ReplicasDiffer, step_.index, {}, names},
                                      "{} are one tensor in one process, but their {} differ at step {}. The tie was "
                                      "probably lost when the model was split, or the stages never sum its gradient.",
                                      printable(join(names, ", ", " and ")), what, step_.index));
    }
    return true;
  }

  Step step_;
  Samples samples_;
  Evidence evidence_;
  const Names& unjudged_updates_;
  std::unique_ptr<RunStep> next_;
};

class ScriptReference : public Reference {
 public:
  ScriptReference(const fs::path& folder, const trace::Header& header) : script_(folder, header) {}

  Ledger begin() override {
    Ledger ledger({"samples"});
    ledger.note("init", "the one-process run takes the parallel run's parameters");
    ledger.note("loss", "scripts scale a rank's loss in many ways, so it is judged through the gradients");
    ledger.note("curve", "no one-process run trains on its own");
    ledger.note("memory", "a script's memory is measured, but not judged");
    return ledger;
  }

  int first_step() const override { return script_.run.at; }
  int steps() const override { return script_.run.steps; }

  std::unique_ptr<StepReference> open(int index, Ledger& ledger) override {
    try {
      return pair_runs(Step(script_, index), ledger);
    } catch (const trace::ShapesDiffer& error) {
      return abstain_unpaired(error.what(), index, ledger);
    }
  }

  void end(Ledger& ledger) override {
    if (!ledger.failed()) {
      if (!clips_) ledger.note("grad_norm", "no clipping that both runs do was seen");
      check_balance(timings_, {stages_, {}, true, false}, ledger);
    }
    // Last, since it is often meant, and all else was judged with the parallel run's rate.
    if (scaled_lr_ && (!ledger.failed() || scaled_lr_->warning)) ledger.reject("update", *scaled_lr_);
    if (!own_state_.empty()) {
      ledger.note("update", "the optimizer's state could not all be handed on");
      notice(ledger, Code::UpdateNotJudged,
             fmt::format("the optimizer's state of {} could not be handed to the one-process run, so their update is "
                         "not judged from step {} on.",
                         printable(some_of(own_state_)), script_.run.at));
    }
    add_figures(script_, samples_, ledger.verdict);
  }

 private:
  static std::nullptr_t abstain_unpaired(const std::string& why, int step, Ledger& ledger) {
    ledger.abstain(finding_of({Code::NotComparable, step},
                              "{}. The hooks cannot follow parameters that are cut or renamed by hand; "
                              "describe them with isograd.name, isograd.split or isograd.flat.",
                              why));
    return nullptr;
  }

  void note_own_state(int step) {
    std::set<std::string> names;
    for (const RunStep& run : {script_.parallel(step), script_.alone("plain", step)}) {
      for (const Record& record : run.records) names.insert(record.own_state.begin(), record.own_state.end());
    }
    own_state_.assign(names.begin(), names.end());
  }

  std::unique_ptr<StepReference> pair_runs(Step step, Ledger& ledger) {
    if (step.index == script_.run.at) {
      describe_ranks(step.parallel, ledger.verdict);
      if (step.index > 0) note_own_state(step.index - 1);
    }
    samples_.push_back(count_samples(step));
    give_notices(step, ledger);
    if (!scaled_lr_) scaled_lr_ = find_scaled_lr(step);
    if (!check_alone(step.parallel, step.index, ledger)) return nullptr;
    if (const std::optional<std::string> why = why_unpaired(step)) return abstain_unpaired(*why, step.index, ledger);
    ledger.score("coverage", 0);
    Samples samples(step);
    if (samples.relation == Relation::Same || samples.relation == Relation::Repeated) ledger.score("samples", 0);
    if (samples.relation == Relation::Partial) {
      ledger.reject("samples", samples.finding);
      return nullptr;
    }
    clips_ = clips_ || !step.plain.names(applied_kind).empty() || step.plain.pieces.manifests().back().clipping;
    stages_ = step.stages;
    for (trace::Manifest& manifest : timings_.emplace_back(step.parallel.pieces.manifests())) manifest.pieces = {};
    return std::make_unique<ScriptStep>(std::move(step), std::move(samples), own_state_);
  }

  Script script_;
  bool clips_ = false;
  Names own_state_;
  std::vector<double> samples_;  ///< Of each step.
  std::optional<Finding> scaled_lr_;
  std::vector<int> stages_;
  std::vector<std::vector<trace::Manifest>> timings_;
};

}  // namespace

std::unique_ptr<Reference> make_reference(const fs::path& folder, const trace::Header& header) {
  return std::make_unique<ScriptReference>(folder, header);
}

}  // namespace isograd::judge::script
