#include "harness/parallel/sharded_optimizer.hpp"

namespace isograd {

ShardedOptimizer::ShardedOptimizer(const Context& context, ParameterStore& parameters, const GradientStore& gradients)
    : context_(context),
      parameters_(parameters),
      gradients_(gradients),
      first_(context.buckets.size()),
      second_(first_.size()) {
  for (int i = 0; i < std::ssize(first_); ++i) {
    if (!context.buckets[i]->trainable) continue;
    if (context.workload.optimizer.state_tensors() > 0) first_[i] = at::zeros_like(parameters.master(i));
    if (context.workload.optimizer.kind == OptimizerKind::AdamW) second_[i] = at::zeros_like(parameters.master(i));
  }
}

at::Tensor ShardedOptimizer::global_norm() const {
  const at::TensorOptions wide = context_.master().dtype(at::kDouble);
  std::vector<at::Tensor> counted;
  for (int i = 0; i < std::ssize(first_); ++i) {
    if (context_.buckets[i]->trainable && context_.buckets[i]->in_norm) counted.push_back(gradients_.shard(i));
  }
  const at::Tensor squares =
      counted.empty() ? at::zeros({1}, wide) : context_.kernels.sum_of_squares(counted).view({1});
  // Gathered and then summed, so that every replica adds in the same order and clips by the very same number.
  Communicator& group = context_.group(context_.plan.norm);
  const at::Tensor all = at::empty({group.size()}, wide);
  group.all_gather(all, squares)->wait();
  return all.sum().sqrt();
}

void ShardedOptimizer::step(double lr) {
  const OptimizerSettings& settings = context_.workload.optimizer;
  norm_ = global_norm();
  std::optional<at::Tensor> divisor;
  if (settings.clip_norm > 0) divisor = ((norm_ + 1e-6) / settings.clip_norm).clamp_min(1).to(context_.dtypes.master);
  // The fused kernels divide the gradients on their way, but only by an fp32 number.
  const bool fuses = context_.dtypes.master == at::kFloat;
  const at::Tensor count = at::full({}, ++updates_, context_.master().dtype(at::kFloat));
  for (int i = 0; i < std::ssize(first_); ++i) {
    if (!context_.buckets[i]->trainable) continue;
    if (divisor && !fuses) gradients_.shard(i).div_(*divisor);
    for (const bool decays : {true, false}) update(i, decays, lr, count, fuses ? divisor : std::nullopt);
    parameters_.publish(i);
    context_.world->progress();
  }
  parameters_.wait_all();
}

void ShardedOptimizer::update(int bucket, bool decays, double lr, const at::Tensor& count,
                              const std::optional<at::Tensor>& divisor) {
  std::vector<Range> ranges;
  for_each_owned(*context_.buckets[bucket], [&](const Slot& slot, Range /*of_slot*/, Range of_shard) {
    if (slot.decays == decays) ranges.push_back(of_shard);
  });
  if (ranges.empty()) return;
  const auto parts = [&](const at::Tensor& shard) {
    std::vector<at::Tensor> views(ranges.size());
    std::ranges::transform(ranges, views.begin(), [&](const Range& range) { return cut(shard, range); });
    return views;
  };
  const OptimizerSettings& settings = context_.workload.optimizer;
  const double decay = decays ? settings.weight_decay : 0;
  const std::vector<at::Tensor> weights = parts(parameters_.master(bucket));
  const std::vector<at::Tensor> gradients = parts(gradients_.shard(bucket));
  if (settings.kind == OptimizerKind::AdamW) {
    at::_fused_adamw_(weights, gradients, parts(first_[bucket]), parts(second_[bucket]), /*max_exp_avg_sqs=*/{},
                      std::vector(ranges.size(), count), lr, OptimizerSettings::beta1, OptimizerSettings::beta2, decay,
                      OptimizerSettings::epsilon, /*amsgrad=*/false, /*maximize=*/false, /*grad_scale=*/divisor);
  } else {
    // The buffer starts at zero, so the first step needs no rule of its own.
    at::_fused_sgd_(weights, gradients, settings.momentum > 0 ? parts(first_[bucket]) : std::vector<at::Tensor>{},
                    decay, settings.momentum, lr, /*dampening=*/0, /*nesterov=*/false, /*maximize=*/false,
                    /*is_first_step=*/false, /*grad_scale=*/divisor);
  }
}

}  // namespace isograd
