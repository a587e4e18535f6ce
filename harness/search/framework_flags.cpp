#include "harness/search/framework_flags.hpp"

namespace isograd {
namespace {

class Words {
 public:
  explicit Words(std::string framework) : result_{std::move(framework), {}} {}

  template <class Value = const char*>
  void add(bool is_needed, const std::string& flag, const Value& value = "") {
    if (is_needed) result_.flags += trim(fmt::format("{} {}", flag, value)) + ' ';
  }
  void note(bool applies, const std::string& text) {
    if (applies) result_.notes.push_back(text);
  }
  FrameworkFlags finish() const { return {result_.framework, trim(result_.flags), result_.notes}; }

 private:
  FrameworkFlags result_;
};

int64_t rows_of_a_pass(const Case& c) { return c.workload.batch / c.layout.dp() / c.layout.passes(); }

FrameworkFlags for_torchtitan(const Case& c) {
  const Layout& layout = c.layout;
  const std::string prefix = "--parallelism.";
  constexpr std::array schedules = {"GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble"};
  Words words("torchtitan");
  words.add(true, prefix + "data_parallel_replicate_degree", layout.replicate);
  words.add(true, prefix + "data_parallel_shard_degree", layout.shard);
  words.add(layout.zero == 1 || layout.zero == 2, prefix + "fsdp_reshard_after_forward", "never");
  words.add(layout.tp > 1, prefix + "tensor_parallel_degree", layout.tp);
  words.add(layout.tp > 1 && !layout.sp, prefix + "no_enable_sequence_parallel");
  words.add(layout.cp > 1, prefix + "context_parallel_degree", layout.cp);
  words.add(layout.ep > 1, prefix + "expert_parallel_degree", layout.ep);
  words.add(layout.pp > 1, prefix + "pipeline_parallel_degree", layout.pp);
  words.add(layout.pp > 1, prefix + "pipeline_parallel_schedule", schedules.at(static_cast<size_t>(layout.schedule)));
  words.add(layout.pp > 1, prefix + "pipeline_parallel_microbatch_size", rows_of_a_pass(c));
  words.add(true, "--training.local_batch_size", rows_of_a_pass(c) * (layout.pp > 1 ? layout.microbatches : 1));
  words.add(true, "--training.global_batch_size", c.workload.batch);
  words.add(true, "--training.seq_len", c.workload.seq_len);
  words.add(true, layout.recompute ? "activation-checkpoint:full" : "activation-checkpoint:none");
  words.note(layout.zero == 1, "It has no ZeRO-1, so these flags shard the gradients too.");
  words.note(layout.cp > 1 && layout.zero == 0, "It always shards the state over cp.");
  words.note(layout.cp > 1 && !layout.ring, "It has no flag for all-to-all attention.");
  words.note(layout.schedule == ScheduleKind::ZeroBubble && layout.pp > 1,
             "Its zero-bubble schedule has two chunks a stage.");
  words.note(layout.balanced, "It cuts the stages between whole layers.");
  return words.finish();
}

FrameworkFlags for_megatron(const Case& c) {
  const Layout& layout = c.layout;
  Words words("Megatron-LM");
  words.add(true, "--tensor-model-parallel-size", layout.tp);
  words.add(layout.sp, "--sequence-parallel");
  words.add(true, "--pipeline-model-parallel-size", layout.pp);
  words.add(layout.chunks > 1, "--num-virtual-stages-per-pipeline-rank", layout.chunks);
  words.add(layout.cp > 1, "--context-parallel-size", layout.cp);
  words.add(layout.cp > 1, "--cp-comm-type", layout.ring ? "p2p" : "a2a");
  words.add(layout.ep > 1, "--expert-model-parallel-size", layout.ep);
  words.add(layout.zero > 0, "--use-distributed-optimizer");
  words.add(layout.zero > 0 && layout.replicate > 1, "--num-distributed-optimizer-instances", layout.replicate);
  words.add(layout.zero > 1, "--use-megatron-fsdp --ckpt-format fsdp_dtensor --data-parallel-sharding-strategy",
            layout.zero == 2 ? "optim_grads" : "optim_grads_params");
  words.add(layout.recompute, "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1");
  words.add(true, "--micro-batch-size", rows_of_a_pass(c));
  words.add(true, "--global-batch-size", c.workload.batch);
  words.add(true, "--seq-length", c.workload.seq_len);
  const bool has_other_schedule = layout.schedule == ScheduleKind::ZeroBubble || layout.schedule == ScheduleKind::GPipe;
  words.note(layout.pp > 1 && has_other_schedule, "It has no such schedule, and runs 1F1B.");
  words.note(layout.balanced || c.workload.model.layers % (int64_t{layout.pp} * layout.chunks) != 0,
             "Stages of unequal layers need its --pipeline-model-parallel-layout.");
  return words.finish();
}

FrameworkFlags for_deepspeed(const Case& c) {
  const Layout& layout = c.layout;
  const std::string name = "DeepSpeed";
  if (layout.pp > 1 && layout.zero > 1) return {name, "", {"Its pipeline takes only ZeRO-1."}};
  Json config = {{"train_batch_size", c.workload.batch},
                 {"train_micro_batch_size_per_gpu", rows_of_a_pass(c)},
                 {"gradient_accumulation_steps", layout.passes()},
                 {"zero_optimization", {{"stage", layout.zero}}}};
  if (layout.tp > 1) config["tensor_parallel"] = {{"autotp_size", layout.tp}};
  Words words(name);
  words.add(true, dump(config));
  words.note(layout.zero > 0 && layout.replicate > 1, "It shards over all data-parallel ranks.");
  words.note(layout.pp > 1,
             fmt::format("Build the model as PipelineModule(num_stages={}), which runs 1F1B.", layout.pp));
  words.note(layout.ep > 1, fmt::format("Build the experts as MoE(ep_size={}).", layout.ep));
  words.note(layout.cp > 1, fmt::format("Set up Ulysses, which is all-to-all attention, on {} ranks.", layout.cp));
  words.note(layout.sp, "Its tensor parallelism has no sp.");
  words.note(layout.recompute, "The model must turn recomputation on itself.");
  return words.finish();
}

}  // namespace

std::vector<FrameworkFlags> framework_flags(const Case& c) {
  std::vector<FrameworkFlags> all = {for_torchtitan(c), for_megatron(c), for_deepspeed(c)};
  if (const int pieces = c.layout.dp() * c.layout.passes(); c.workload.batch % pieces != 0) {
    for (FrameworkFlags& one : all)
      one = {one.framework, "", {fmt::format("It needs a batch that its {} passes on all replicas divide.", pieces)}};
  }
  return all;
}

}  // namespace isograd
