#include "harness/judge/rerun.hpp"
#include "reference/optimizer.hpp"

namespace isograd::judge {
namespace {

/// The CPU shares no silicon or library with a GPU, so it is the better oracle wherever it is quick enough.
at::Device oracle_device(const Workload& workload, at::Device subject) {
  const double flops = Architecture(workload.model).flops_per_token(workload.seq_len) *
                       static_cast<double>(workload.batch * workload.seq_len);
  return flops < 1e12 ? at::Device(at::kCPU) : subject;
}

class ReferenceRerun : public Rerun {
 public:
  ReferenceRerun(const Case& c, at::Device device)
      : workload_(c.workload),
        steps_(c.steps),
        identity_(cat(workload_hash(c), ' ', c.steps, ' ', device)),
        data_(workload_),
        oracle_(workload_, Precision::Fp64, oracle_device(workload_, device)),
        baseline_(workload_, workload_.precision == Precision::Fp64 ? Precision::Fp32 : workload_.precision, device),
        optimizer_(workload_.optimizer) {}

  Tensors initial_parameters() override { return reference::initial_parameters(workload_); }

  Outcome oracle(const Tensors& parameters, int step, const std::vector<double>& row_weights) override {
    return outcome(oracle_.differentiate(parameters, step, row_weights), step);
  }

  Outcome oracle_losses(const Tensors& parameters, int step) override {
    return outcome(oracle_.losses(parameters, step), step);
  }

  Outcome baseline(const Tensors& parameters, int step) override {
    return outcome(baseline_.differentiate(parameters, step), step);
  }

  FreeRun free_run(int steps, int gated) override {
    // It does not depend on the layout, so a suite's cases share it. An entry is a few numbers.
    static std::map<std::string, FreeRun> known;
    const std::string key = cat(identity_, ' ', steps, ' ', gated);
    if (!known.contains(key)) known[key] = train_freely(steps, gated);
    return known[key];
  }

  void absorb(const std::string& name, const at::Tensor& parameter, const at::Tensor& gradient, double norm) override {
    optimizer_.absorb(name, parameter.to(at::kDouble),
                      gradient.to(at::kDouble) * reference::clip_factor(workload_.optimizer, norm));
  }

  at::Tensor updated(const std::string& name, const at::Tensor& parameter, int step,
                     const UpdateVariant& variant) override {
    reference::UpdateRule rule = optimizer_.rule(parameter, step);
    rule.lr = workload_.optimizer.lr_at(step + variant.lr_shift);
    rule.count += variant.count_shift;
    rule.decays = rule.decays != variant.decay_swapped;
    return optimizer_.updated(name, parameter.to(at::kDouble), rule);
  }

 private:
  Outcome outcome(reference::Evaluation evaluation, int step) const {
    Outcome result{evaluation.token_losses, {}, std::move(evaluation.gradients)};
    for (int64_t row = 0; row < workload_.batch; ++row)
      result.row_tokens.push_back(data_.loss_tokens(step, {row, row + 1}));
    return result;
  }

  /// Calls `visit(step, evaluation, parameters after the step)`.
  template <class Visit>
  void train(const reference::Model& model, at::ScalarType master, int steps, Visit visit) const {
    Tensors parameters = reference::initial_parameters(workload_);
    for (auto& [name, tensor] : parameters) tensor = tensor.to(master);
    reference::Optimizer optimizer(workload_.optimizer);
    for (int step = 0; step < steps; ++step) {
      const bool only_loss = step + 1 == steps && step >= steps_;
      reference::Evaluation evaluation =
          only_loss ? model.losses(parameters, step) : model.differentiate(parameters, step);
      optimizer.step(parameters, std::exchange(evaluation.gradients, {}), step);
      visit(step, evaluation, parameters);
    }
  }

  FreeRun train_freely(int steps, int gated) const {
    FreeRun run;
    std::vector<at::Tensor> token_losses;
    train(oracle_, at::kDouble, steps,
          [&](int step, const reference::Evaluation& evaluation, const Tensors& parameters) {
            run.losses.push_back(evaluation.loss());
            if (step < gated) token_losses.push_back(evaluation.token_losses);
            if (step + 1 == steps_) run.first_batch_at_end = oracle_.losses(parameters, 0).loss();
          });
    train(baseline_, at::kFloat, gated,
          [&](int step, const reference::Evaluation& evaluation, const Tensors& /*parameters*/) {
            const auto squares = (evaluation.token_losses - token_losses[step]).square().sum().item<double>();
            run.token_gaps.push_back(std::sqrt(squares / static_cast<double>(evaluation.tokens)));
          });
    return run;
  }

  Workload workload_;
  int steps_;
  std::string identity_;
  reference::Dataset data_;
  reference::Model oracle_;
  reference::Model baseline_;
  reference::Optimizer optimizer_;
};

}  // namespace

std::unique_ptr<Rerun> make_reference_rerun(const Case& c, at::Device subject_device) {
  reference::configure_kernels(/*deterministic=*/true);
  return std::make_unique<ReferenceRerun>(c, subject_device);
}

}  // namespace isograd::judge
