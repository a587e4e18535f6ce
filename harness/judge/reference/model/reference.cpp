#include "harness/judge/reference/model/reference.hpp"

#include <ATen/Parallel.h>

#include <future>

#include "harness/bench/summary.hpp"
#include "harness/judge/checks/checks.hpp"
#include "harness/judge/reference/model/operands.hpp"
#include "harness/judge/reference/model/softmax.hpp"
#include "harness/judge/reference/model/update.hpp"

namespace isograd::judge::model {
namespace {

using reference::Walk;

Copies copies_at(const Subject& subject, int step) {
  const Layout& layout = subject.c.layout_at(step);
  const Mesh mesh(layout);
  Copies copies{mesh, {}};
  for (int rank = 0;
       rank < layout.world_size() && !subject.c.engine->exact_copies && layout.parts(Splits::Features) > 1; ++rank)
    copies.readers.push_back(mesh.part(rank, Splits::Rows) * layout.cp + mesh.part(rank, Splits::Positions));
  return copies;
}

/// Each with its layer's weight of the values, if that has a gradient.
std::map<std::string, std::string> queries_and_keys(const Subject& subject) {
  std::map<std::string, std::string> names;
  for (const SegmentSpec& segment : subject.model.segments) {
    if (segment.kind != SegmentKind::Attention) continue;
    const std::string values = segment.inputs[2] + ".weight";
    if (!subject.c.workload.trains(subject.parameter(values))) continue;
    for (const int index : segment.parameters) {
      const std::string& name = subject.model.parameters[index].name;
      if (name.starts_with(segment.inputs[0]) || name.starts_with(segment.inputs[1])) names[name] = values;
    }
  }
  return names;
}

class ModelStep : public StepReference {
 public:
  ModelStep(Step step, reference::Optimizer& optimizer, const trace::PieceReader& after, double right_scale)
      : step_(std::move(step)), optimizer_(optimizer), after_(after), right_scale_(right_scale) {
    if (step_.precision() == Precision::Fp8) step_.anchors.operands = operands_.quantiser(nullptr);
  }

  const Evidence& evidence() const override { return step_.evidence; }
  at::Tensor parameter(const std::string& name, Range span) const override {
    return step_.parameters(step_.subject.parameter(name), span).to(at::kDouble);
  }
  const trace::PieceReader& after() override { return after_; }

  bool check_parameters(Ledger& ledger) override {
    const Case& c = step_.subject.c;
    if (c.workload.optimizer.kind == OptimizerKind::Muon && is_mixed(c.orthogonalises_in()))
      ledger.note("update", "Muon orthogonalises in bf16, and its yardstick is measured there");
    if (step_.index == 0 && !check_init(step_, ledger)) return false;
    if (c.workload.scaler.is_on() && !check_scaling(step_, right_scale_, ledger)) return false;
    return step_.precision() != Precision::Fp8 || check_fp8_weights(step_, ledger);
  }

  bool is_skipped() const override { return step_.anchors.is_skipped; }
  bool check_skip(Ledger& ledger) override {
    step_.oracle = Walk::losses_of(step_.rerun.oracle, step_.parameters, step_.index, step_.anchors);
    step_.baseline = Walk::losses_of(step_.rerun.baseline, step_.parameters, step_.index, step_.anchors);
    return check_loss(step_, ledger) && check_routing(step_, ledger) && check_skipped_step(step_, after_, ledger);
  }

  Gradients gradients(bool with_reruns) override {
    return [this, with_reruns](const Visit& visit) {
      if (!with_reruns) {
        Walk oracle(step_.rerun.oracle, step_.parameters, step_.index, step_.anchors);
        walk_back({&oracle}, visit);
        return;
      }
      Walk oracle(step_.rerun.oracle, step_.parameters, step_.index, noting(notes_[0]));
      Walk baseline(step_.rerun.baseline, step_.parameters, step_.index, noting(notes_[1]));
      step_.oracle = oracle.losses();
      step_.baseline = baseline.losses();
      walk_back({&oracle, &baseline}, visit);
    };
  }

  Gaps measure_gaps() override {
    Gaps gaps = StepReference::measure_gaps();
    const auto overflows = [](const auto& entry) { return !std::isfinite(entry.second.reruns.front().squares); };
    while (std::ranges::any_of(gaps, overflows) && step_.anchors.make_room()) gaps = StepReference::measure_gaps();
    if (!step_.anchors.operands) return gaps;
    operand_ = operands_.compare(notes_[0], notes_[1]);
    if (!has_wrong_operand()) return gaps;
    // The step has failed. Wrong operands would hide the cause, so one device looks for it with its own.
    step_.anchors.operands = {};
    return StepReference::measure_gaps();
  }

  GradientTolerances::Rounding rounding() const override {
    const Precision precision = step_.precision();
    const Layout& layout = step_.layout();
    const Workload& workload = step_.subject.c.workload;
    return {yardstick_scale(precision),
            gradient_floor(is_mixed(precision) ? baseline_eps(precision) : master_eps(precision),
                           static_cast<double>(layout.world_size()) / layout.parts(Splits::Layers) * layout.passes()),
            master_eps(precision),
            /*zeros_cancel=*/true,
            is_mixed(precision),
            workload.checkpoint ? workload.model.hidden : 0,
            /*rounds_unseen=*/false,
            unused_experts(step_),
            queries_and_keys(step_.subject)};
  }

  bool check_forward(const GradientTolerances& tolerances, Ledger& ledger) override {
    if (!has_wrong_operand() && !check_baseline(step_, tolerances, ledger)) return false;
    return check_loss(step_, ledger) && check_routing(step_, ledger) && check_reduction_type(step_, ledger);
  }

  Finding refine(const Finding& general) const override {
    return general.code == Code::GradientMismatch && has_wrong_operand() ? explain_operand(operand_, step_.index)
                                                                         : locate_in_backward(step_, general);
  }

  bool check_agreement(const GradientTolerances& /*tolerances*/, Ledger& ledger) override {
    return step_.precision() != Precision::Fp8 || ledger.score("fp8", operand_.used, step_.index, operand_.site) ||
           ledger.reject("fp8", explain_operand(operand_, step_.index));
  }

  std::optional<GradientTolerances> redrawn(const GradientTolerances& tolerances) override {
    // An fp64 yardstick has room for this already.
    if (step_.precision() == Precision::Fp64 || has_wrong_operand()) return std::nullopt;
    GradientTolerances farthest = tolerances;
    // Five draws of one random number can all be small, and fp32's floor is too low to cover that.
    const int draws = is_mixed(step_.precision()) ? further_baselines : 4 * further_baselines;
    for (int draw = 1; draw <= draws; ++draw) {
      const Parameters moved = step_.redrawn_parameters(draw);
      const auto walk = [&](const Visit& visit) {
        Walk oracle(step_.rerun.oracle, moved, step_.index, step_.anchors);
        Walk baseline(step_.rerun.baseline, moved, step_.index, step_.anchors);
        walk_back({&oracle, &baseline}, visit);
      };
      const GradientTolerances again(measure(walk, nullptr), rounding());
      if (again.baseline_error <= baseline_limit(step_, again.baseline_error)) farthest.include(again);
    }
    return farthest;
  }

  std::vector<Hypothesis> hypotheses() override { return hypotheses_of(step_); }

  std::optional<ClipRule> clip_rule(const Gaps& gaps, Ledger& ledger) const override {
    if (std::ranges::none_of(step_.pieces.manifests(),
                             [](const trace::Manifest& own) { return own.clipping.has_value(); })) {
      ledger.note("grad_norm", "the trace has no clipping norm");
      return std::nullopt;
    }
    const double allowance = step_.subject.c.engine->lossy_sums ? norm_allowance(step_.evidence, step_.precision()) : 0;
    return ClipRule{subject_norm(gaps), norm_tolerance(master_eps(step_.precision())) + allowance};
  }

  UpdateError update_error(const std::string& name, double norm) override {
    step_.rerun.oracle.setting.progress(fmt::format("step {}, the update of {}", step_.index, name));
    return Update(step_, after_, optimizer_, norm).check(name);
  }

  std::pair<std::string, std::string> explain_update(const Names& failing, double norm) override {
    return {"the reference optimizer makes of the subject's own gradients",
            Update(step_, after_, optimizer_, norm).cause(failing)};
  }

 private:
  bool has_wrong_operand() const { return operand_.used > 1; }
  reference::Anchors noting(Operands::Notes& notes) {
    reference::Anchors anchors = step_.anchors;
    if (anchors.operands) anchors.operands = operands_.quantiser(&notes);
    return anchors;
  }

  Step step_;
  reference::Optimizer& optimizer_;
  const trace::PieceReader& after_;
  double right_scale_;
  Operands operands_{step_.subject.c.workload, step_.choices};
  std::array<Operands::Notes, 2> notes_;  ///< The oracle's and the baseline's.
  Operands::Worst operand_;
};

class ModelReference : public Reference {
 public:
  ModelReference(const fs::path& folder, const trace::Header& header, const Workplace& workplace)
      : subject_(folder, header), workplace_(workplace) {}

  Ledger begin() override {
    const Workload& workload = subject_.c.workload;
    Strings own;
    if (workload.model.has_experts()) own.emplace_back("routing");
    if (workload.scaler.is_on()) own.emplace_back("scaling");
    if (workload.precision == Precision::Fp8) own.emplace_back("fp8");
    Ledger ledger(own);
    if (!check_coverage(subject_, ledger)) return ledger;
    // A small workload gains nothing from threads within a kernel, so one device trains on its own beside the checks. A
    // large one's reruns take turns, to save memory.
    const bool is_small =
        subject_.model.parameter_count() < 2'000'000 &&
        subject_.model.flops_per_token(workload.seq_len) * static_cast<double>(workload.batch * workload.seq_len) < 2e9;
    static const int all_threads = at::get_num_threads();
    at::set_num_threads(is_small ? 1 : all_threads);
    reference::configure_kernels(/*deterministic=*/true);
    rerun_ = std::make_unique<Rerun>(subject_, workplace_, fit_to_machine(subject_, workplace_.scratch));
    optimizer_ =
        std::make_unique<reference::Optimizer>(workload.optimizer, rerun_->oracle.setting.spill, Precision::Fp64);
    free_run_ = std::async(is_small ? std::launch::async : std::launch::deferred, [this] {
      at::init_num_threads();
      return run_freely(subject_, *rerun_);
    });
    return ledger;
  }

  int steps() const override { return subject_.c.steps; }

  std::unique_ptr<StepReference> open(int step, Ledger& ledger) override {
    pieces_ = step == 0 ? std::make_unique<trace::PieceReader>(subject_.read(0)) : std::move(after_);
    after_ = std::make_unique<trace::PieceReader>(subject_.read(step + 1));
    choices_ = std::make_unique<Choices>(subject_, step, pieces_->manifests());
    Step current(subject_, softmax_.rerun_for(Step(subject_, *rerun_, step, *pieces_, *choices_), ledger), step,
                 *pieces_, *choices_);
    const double right_scale = scaler_.scale;
    current.skipped = std::exchange(skipped_, skipped_ + int{choices_->anchors.is_skipped});
    scaler_.advance(choices_->anchors.is_skipped);
    return std::make_unique<ModelStep>(std::move(current), *optimizer_, *after_, right_scale);
  }

  void end(Ledger& ledger) override {
    if (!rerun_) {
      ledger.verdict.metrics.explain_gaps("the trace is incomplete");
      return;
    }
    // Its disk is free before one device's own training takes more.
    optimizer_.reset();
    if (!ledger.failed() && skipped_ == steps()) {
      ledger.abstain(finding_of(
          {Code::IllConditioned},
          "the loss scaler skipped all {}, so no gradient was judged. Use a lower loss_scale, or more steps.",
          count_of(steps(), "step")));
    }
    try {
      // After a failure the curve is only recorded, which is not worth minutes.
      if (!ledger.failed() || subject_.model.parameter_count() < 20'000'000)
        check_curve(subject_, free_run_.get(), *rerun_, ledger);
    } catch (const trace::Damaged& error) {
      if (!ledger.failed()) reject_damaged(error, std::nullopt, ledger);
    }
    check_participation(subject_, ledger);
    check_balance(subject_, ledger);
    check_memory(subject_, ledger);
    check_traffic(subject_, ledger);
    const Case& c = subject_.c;
    std::vector<Round> rounds;
    if (c.timed_steps > 0) rounds.emplace_back(subject_.folder, c);
    summarise({c, subject_.header.device == "cpu", subject_.header.goes_by_cpu_time(), rounds,
               subject_.manifests(c.steps - 1)},
              ledger.verdict);
  }

 private:
  Subject subject_;
  const Workplace& workplace_;
  std::unique_ptr<Rerun> rerun_;
  SoftmaxChoice softmax_{subject_, workplace_};
  std::unique_ptr<reference::Optimizer> optimizer_;
  std::unique_ptr<trace::PieceReader> pieces_;
  std::unique_ptr<trace::PieceReader> after_;
  std::unique_ptr<Choices> choices_;
  LossScaler scaler_ = subject_.c.workload.scaler;  ///< As the subject's skips make it.
  int skipped_ = 0;
  std::future<FreeRuns> free_run_;  ///< Last, so that it has ended before what it uses is destroyed.
};

}  // namespace

Parameters traced_parameters(const Subject& subject, int step, const trace::PieceReader& pieces) {
  if (step == 0) return reference::initial_parameters(subject.c.workload);
  return [&pieces](const ParameterSpec& spec, Range span) { return pieces.read(parameter_key(spec.name), span); };
}

Parameters Step::redrawn_parameters(int draw) const {
  return [exact = nudged(parameters, baseline_eps(precision()), draw)](const ParameterSpec& spec, Range span) {
    return exact(spec, span).to(at::kFloat);
  };
}

Step::Step(const Subject& subject, const Rerun& rerun, int index, const trace::PieceReader& pieces,
           const Choices& choices)
    : subject(subject),
      rerun(rerun),
      index(index),
      pieces(pieces),
      choices(choices),
      parameters(traced_parameters(subject, index, pieces)),
      anchors(choices.anchors),
      evidence{index,
               pieces,
               subject.names(trace::parameter_kind),
               subject.names(trace::gradient_kind),
               trace::gradient_kind,
               {subject.c.workload, layout()},
               copies_at(subject, index),
               copies_at(subject, index + 1),
               subject.c.workload.seed,
               /*loss_is_right=*/true,
               anchors.loss_scale} {}

std::unique_ptr<Reference> make_reference(const fs::path& folder, const trace::Header& header,
                                          const Workplace& workplace) {
  return std::make_unique<ModelReference>(folder, header, workplace);
}

}  // namespace isograd::judge::model
