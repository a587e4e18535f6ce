#include "harness/judge/reference/model/reference.hpp"

#include <ATen/Parallel.h>

#include <future>

#include "harness/bench/summary.hpp"
#include "harness/judge/checks/checks.hpp"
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
    copies.readers.push_back(mesh.part(rank, Splits::Rows));
  return copies;
}

class ModelStep : public StepReference {
 public:
  ModelStep(const Subject& subject, const Rerun& rerun, reference::Optimizer& optimizer, int index,
            const trace::PieceReader& pieces, const trace::PieceReader& after)
      : step_(subject, rerun, index, pieces), optimizer_(optimizer), after_(after) {}

  const Evidence& evidence() const override { return step_.evidence; }
  at::Tensor parameter(const std::string& name, Range span) const override {
    return step_.parameters(step_.subject.parameter(name), span).to(at::kDouble);
  }
  const trace::PieceReader& after() override { return after_; }

  bool check_parameters(Ledger& ledger) override { return step_.index > 0 || check_init(step_, ledger); }

  Gradients gradients(bool with_reruns) override {
    return [this, with_reruns](const Visit& visit) {
      Walk oracle(step_.rerun.oracle, step_.parameters, step_.index);
      if (!with_reruns) {
        walk_back({&oracle}, visit);
        return;
      }
      Walk baseline(step_.rerun.baseline, step_.parameters, step_.index);
      step_.oracle = oracle.losses();
      step_.baseline = baseline.losses();
      walk_back({&oracle, &baseline}, visit);
    };
  }

  GradientTolerances::Rounding rounding() const override {
    const Precision precision = step_.precision();
    const Layout& layout = step_.layout();
    const Workload& workload = step_.subject.c.workload;
    return {yardstick_scale(precision),
            gradient_floor(precision == Precision::Bf16 ? bf16_eps : master_eps(precision),
                           static_cast<double>(layout.world_size()) / layout.parts(Splits::Layers) * layout.passes()),
            master_eps(precision),
            /*zeros_cancel=*/true,
            precision == Precision::Bf16,
            workload.checkpoint ? workload.model.hidden : 0};
  }

  bool check_forward(const GradientTolerances& tolerances, Ledger& ledger) override {
    return check_baseline(step_, tolerances, ledger) && check_loss(step_, ledger);
  }

  std::optional<GradientTolerances> redrawn(const GradientTolerances& tolerances) override {
    // An fp64 yardstick has room for this already.
    if (step_.precision() == Precision::Fp64) return std::nullopt;
    GradientTolerances farthest = tolerances;
    for (int draw = 1; draw <= further_baselines; ++draw) {
      // Other last bits give other roundings. The oracle gets them too, so the nudge itself is no part of the distance.
      const Parameters moved = [exact = nudged(step_.parameters, baseline_eps(step_.precision()), draw)](
                                   const ParameterSpec& spec, Range span) { return exact(spec, span).to(at::kFloat); };
      const auto walk = [&](const Visit& visit) {
        Walk oracle(step_.rerun.oracle, moved, step_.index);
        Walk baseline(step_.rerun.baseline, moved, step_.index);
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
  Step step_;
  reference::Optimizer& optimizer_;
  const trace::PieceReader& after_;
};

class ModelReference : public Reference {
 public:
  ModelReference(const fs::path& folder, const trace::Header& header, const Workplace& workplace)
      : subject_(folder, header), workplace_(workplace) {}

  Ledger begin() override {
    Ledger ledger;
    if (!check_coverage(subject_, ledger)) return ledger;
    const Workload& workload = subject_.c.workload;
    // A small workload gains nothing from threads within a kernel, so one device trains on its own beside the checks. A
    // large one's reruns take turns, to save memory.
    const bool is_small =
        subject_.model.parameter_count() < 2'000'000 &&
        subject_.model.flops_per_token(workload.seq_len) * static_cast<double>(workload.batch * workload.seq_len) < 2e9;
    static const int all_threads = at::get_num_threads();
    at::set_num_threads(is_small ? 1 : all_threads);
    reference::configure_kernels(/*deterministic=*/true);
    rerun_ = std::make_unique<Rerun>(subject_, workplace_, fit_to_machine(subject_, workplace_.scratch));
    optimizer_ = std::make_unique<reference::Optimizer>(workload.optimizer, rerun_->oracle.setting.spill);
    free_run_ = std::async(is_small ? std::launch::async : std::launch::deferred, [this] {
      at::init_num_threads();
      return run_freely(subject_.c, *rerun_);
    });
    return ledger;
  }

  int steps() const override { return subject_.c.steps; }

  std::unique_ptr<StepReference> open(int step, Ledger& ledger) override {
    pieces_ = step == 0 ? std::make_unique<trace::PieceReader>(subject_.read(0)) : std::move(after_);
    after_ = std::make_unique<trace::PieceReader>(subject_.read(step + 1));
    const Rerun& rerun = softmax_.rerun_for(Step(subject_, *rerun_, step, *pieces_), ledger);
    return std::make_unique<ModelStep>(subject_, rerun, *optimizer_, step, *pieces_, *after_);
  }

  void end(Ledger& ledger) override {
    if (!rerun_) {
      ledger.verdict.metrics.explain_gaps("the trace is incomplete");
      return;
    }
    // Its disk is free before one device's own training takes more.
    optimizer_.reset();
    // After a failure the curve is only recorded, which is not worth minutes.
    if (!ledger.failed() || subject_.model.parameter_count() < 20'000'000)
      check_curve(subject_, free_run_.get(), *rerun_, ledger);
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
  std::future<FreeRun> free_run_;  ///< Last, so that it has ended before what it uses is destroyed.
};

}  // namespace

Parameters traced_parameters(const Subject& subject, int step, const trace::PieceReader& pieces) {
  if (step == 0) return reference::initial_parameters(subject.c.workload);
  return [&pieces](const ParameterSpec& spec, Range span) { return pieces.read(parameter_key(spec.name), span); };
}

Step::Step(const Subject& subject, const Rerun& rerun, int index, const trace::PieceReader& pieces)
    : subject(subject),
      rerun(rerun),
      index(index),
      pieces(pieces),
      parameters(traced_parameters(subject, index, pieces)),
      evidence{index,
               pieces,
               subject.names(trace::parameter_kind),
               subject.names(trace::gradient_kind),
               trace::gradient_kind,
               {subject.c.workload, layout()},
               copies_at(subject, index),
               copies_at(subject, index + 1),
               subject.c.workload.seed,
               /*loss_is_right=*/true} {}

std::unique_ptr<Reference> make_reference(const fs::path& folder, const trace::Header& header,
                                          const Workplace& workplace) {
  return std::make_unique<ModelReference>(folder, header, workplace);
}

}  // namespace isograd::judge::model
