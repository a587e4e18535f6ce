#include "harness/parallel/sharded_optimizer.hpp"

#include "reference/muon.hpp"

namespace isograd {

ShardedOptimizer::ShardedOptimizer(const Context& context, ParameterStore& parameters, const GradientStore& gradients)
    : progress{0, context.workload.scaler},
      context_(context),
      parameters_(parameters),
      gradients_(gradients),
      first_(context.buckets.size()),
      second_(first_.size()) {
  for (int i = 0; i < std::ssize(first_); ++i) {
    if (!context.buckets[i]->trainable) continue;
    const int moments = context.workload.optimizer.state_tensors(context.buckets[i]->is_orthogonalised);
    if (moments > 0) first_[i] = at::zeros_like(parameters.master(i));
    if (moments > 1) second_[i] = at::zeros_like(parameters.master(i));
  }
}

at::Tensor ShardedOptimizer::own_squares() const {
  at::Tensor squares = at::zeros({1}, context_.master().dtype(at::kDouble));
  for (const bool of_experts : {false, true}) {
    std::vector<at::Tensor> counted;
    for (int i = 0; i < std::ssize(first_); ++i) {
      const Bucket& bucket = *context_.buckets[i];
      if (bucket.trainable && bucket.in_norm && bucket.of_experts == of_experts) counted.push_back(gradients_.shard(i));
    }
    if (counted.empty()) continue;
    const at::Tensor sum = context_.kernels.sum_of_squares(counted);
    squares.add_(of_experts ? context_.policies->expert_squares(sum) : sum);
  }
  return squares;
}

at::Tensor ShardedOptimizer::global_norm(const at::Tensor& squares) const {
  // Gathered and then summed, so that every replica adds in the same order and clips by the very same number.
  Communicator& group = context_.group(context_.plan.norm);
  const at::Tensor all = squares.new_empty({group.size()});
  group.all_gather(all, squares)->wait();
  return all.sum().sqrt();
}

bool ShardedOptimizer::step(double lr) {
  const OptimizerSettings& settings = context_.workload.optimizer;
  const at::Tensor squares = own_squares();
  norm_ = context_.policies->norm_to_clip_by(global_norm(squares), progress.scaler.scale);
  const bool is_skipped = progress.scaler.is_on() && context_.policies->overflows(squares, norm_);
  progress.scaler.advance(is_skipped);
  progress.updates += int{!is_skipped};
  std::optional<at::Tensor> divisor;
  if (settings.clip_norm > 0) divisor = ((norm_ + 1e-6) / settings.clip_norm).clamp_min(1).to(context_.dtypes.master);
  const at::Tensor count = at::full({}, progress.updates, context_.master().dtype(at::kFloat));
  std::vector<int> in_fp8;
  for (int i = 0; i < std::ssize(first_); ++i) {
    const Bucket& bucket = *context_.buckets[i];
    if (!bucket.trainable) continue;
    // The fused kernels divide the gradients on their way, but only by an fp32 number.
    const bool fuses = context_.dtypes.master == at::kFloat && !bucket.is_orthogonalised;
    if (divisor && !fuses) gradients_.shard(i).div_(*divisor);
    if (!is_skipped && bucket.is_orthogonalised) {
      update_by_muon(i, lr);
    } else if (!is_skipped) {
      for (const bool decays : {true, false}) update(i, decays, lr, count, fuses ? divisor : std::nullopt);
    }
    bucket.format == Format::Fp8 ? in_fp8.push_back(i) : parameters_.publish(i);
    context_.world->progress();
  }
  parameters_.rescale();
  for (const int bucket : in_fp8) parameters_.publish(bucket);
  parameters_.wait_all();
  return !is_skipped;
}

at::Tensor ShardedOptimizer::whole_matrix(const at::Tensor& block, const ParameterSpec& spec) const {
  Communicator& group = context_.group(context_.plan.tp);
  if (group.size() == 1) return block;
  const at::Tensor all = block.new_zeros({group.size(), elements(spec.tensor_parallel_box(0, group.size()).extent)});
  cut(all[group.rank()], Range{0, block.numel()}).copy_(block.flatten());
  group.all_gather(all, all[group.rank()])->wait();
  std::vector<at::Tensor> blocks;
  for (int index = 0; index < group.size(); ++index) {
    const Shape extent = spec.tensor_parallel_box(index, group.size()).extent;
    blocks.push_back(cut(all[index], Range{0, elements(extent)}).view(extent));
  }
  return at::cat(blocks, spec.split_dim);
}

void ShardedOptimizer::update_by_muon(int bucket, double lr) {
  const Bucket& plan = *context_.buckets[bucket];
  const Workload& workload = context_.workload;
  reference::advance_momentum(first_[bucket], gradients_.shard(bucket));
  const at::Tensor directions = at::empty({plan.size}, context_.master());
  context_.group(plan.shards)
      .all_gather(directions, reference::muon_direction(first_[bucket], gradients_.shard(bucket)))
      ->wait();
  // All gathers come first, so that the shards then work side by side.
  std::map<const Slot*, at::Tensor> matrices;
  for (const Slot& slot : plan.slots)
    matrices[&slot] = whole_matrix(Context::view(directions, slot), context_.model.parameters[slot.parameter]);
  for_each_owned(plan, [&](const Slot& slot, Range of_slot, Range of_shard) {
    const at::Tensor move =
        reference::orthogonalise(context_.policies->muon_input(matrices.at(&slot), slot.box, of_slot),
                                 is_mixed(workload.precision) ? Precision::Bf16 : workload.precision);
    cut(parameters_.master(bucket), of_shard)
        .mul_(1 - lr * workload.optimizer.weight_decay)
        .sub_(cut(cut(move, slot.box).flatten(), of_slot), lr);
  });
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
  if (settings.kind != OptimizerKind::Sgd) {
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
