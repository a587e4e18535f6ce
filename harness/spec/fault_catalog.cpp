#include "harness/spec/fault_catalog.hpp"

#include <algorithm>

#include "harness/plan/schedule.hpp"
#include "harness/support/error.hpp"

namespace isograd {
namespace {

struct Need {
  const char* text;
  const char* example;
  bool (*met)(const Case&);
};

bool trains_any(const Case& c, bool (*wanted)(const ParameterSpec&)) {
  const Architecture model(c.workload.model);
  return std::ranges::any_of(model.parameters,
                             [&](const ParameterSpec& p) { return wanted(p) && c.workload.trains(p); });
}

bool stages_swap_tensors(const Case& c) {
  const Schedule schedule = make_schedule(c.layout);
  return std::ranges::any_of(schedule.stages.front(), [](const ScheduleItem& item) {
    const auto* exchange = std::get_if<Exchange>(&item);
    if (exchange == nullptr) return false;
    const auto has = [&](bool send) {
      return std::ranges::any_of(*exchange, [&](const Transfer& t) { return t.send == send && t.peer == 1; });
    };
    return has(true) && has(false);
  });
}

constexpr Need replicas{"a data-parallel degree over 1", "--layout ddp=2",
                        [](const Case& c) { return c.layout.dp() > 1; }};
constexpr Need shards{"sharded state", "--layout fsdp=3", [](const Case& c) { return c.layout.shard > 1; }};
constexpr Need copies{"replicas that are not shards", "--layout hsdp=2x2",
                      [](const Case& c) { return c.layout.replicate > 1; }};
constexpr Need stages{"a pipeline", "--layout pp=2", [](const Case& c) { return c.layout.pp > 1; }};
constexpr Need microbatches{"several micro-batches", "--layout pp=2,microbatches=4",
                            [](const Case& c) { return c.layout.microbatches > 1; }};
constexpr Need passes{"several passes a step", "--layout ddp=2,accumulate=2",
                      [](const Case& c) { return c.layout.passes() > 1; }};
constexpr Need pieces{"a batch cut into pieces", "--layout ddp=2",
                      [](const Case& c) { return c.layout.dp() > 1 || c.layout.passes() > 1; }};
constexpr Need tensor_parallel{"tensor parallelism", "--layout tp=2", [](const Case& c) { return c.layout.tp > 1; }};
constexpr Need sequence_parallel{"sequence parallelism", "--layout tp=2,sp=on",
                                 [](const Case& c) { return c.layout.sp; }};
constexpr Need recompute{"recomputation", "--layout recompute=on", [](const Case& c) { return c.layout.recompute; }};
constexpr Need whole_gradients{"gradients that are not sharded", "--layout ddp=2,accumulate=2",
                               [](const Case& c) { return c.layout.zero == 0; }};
constexpr Need whole_parameters{"ZeRO 1 or 2", "--layout ddp=2,zero=1",
                                [](const Case& c) { return c.layout.zero == 1 || c.layout.zero == 2; }};
constexpr Need gathers{"ZeRO 3", "--layout fsdp=2", [](const Case& c) { return c.layout.zero == 3; }};
constexpr Need peers{"two ranks or more", "--layout ddp=2", [](const Case& c) { return c.layout.world_size() > 1; }};
constexpr Need swaps{"stages that send to each other at once", "--layout pp=2,schedule=1f1b,microbatches=4",
                     stages_swap_tensors};
constexpr Need dropout{"dropout", "--set dropout=0.1", [](const Case& c) { return c.workload.dropout > 0; }};
constexpr Need biases{"a model with biases", "--model gpt2-tiny", [](const Case& c) {
                        const ModelDims& dims = c.workload.model;
                        return !dims.is_llama() || dims.out_bias || dims.mlp_bias;
                      }};
constexpr Need tied{"tied embeddings that are trained", "--model gpt2-tiny", [](const Case& c) {
                      return c.workload.model.tied &&
                             trains_any(c, [](const ParameterSpec& p) { return p.name == "embed.weight"; });
                    }};
constexpr Need norms{"norms that are trained", "--set 'freeze=[]'", [](const Case& c) {
                       return trains_any(c, [](const ParameterSpec& p) { return p.role == Role::NormWeight; });
                     }};
constexpr Need clipping{"clipping", "--set clip_norm=0.25",
                        [](const Case& c) { return c.workload.optimizer.clip_norm > 0; }};
constexpr Need decay{"weight decay", "--set weight_decay=0.1",
                     [](const Case& c) { return c.workload.optimizer.weight_decay > 0; }};
constexpr Need adamw{"AdamW", "--set optimizer=adamw",
                     [](const Case& c) { return c.workload.optimizer.kind != OptimizerKind::Sgd; }};
constexpr Need resume{"a resume case", "--set resume_from=ddp=2",
                      [](const Case& c) { return c.resume_from.has_value(); }};
constexpr Need one_layout{"a case that does not resume", "no resume_from",
                          [](const Case& c) { return !c.resume_from; }};
constexpr Need fp32{"fp32", "--precision fp32", [](const Case& c) { return c.workload.precision == Precision::Fp32; }};
constexpr Need two_steps{"two steps under its layout", "--steps 3",
                         [](const Case& c) { return c.steps - c.resume_step >= 2; }};
constexpr Need three_steps{"three steps under its layout", "--steps 4",
                           [](const Case& c) { return c.steps - c.resume_step >= 3; }};

constexpr const char* with_experts = "--model moe-tiny --layout fsdp=2,ep=2";
constexpr Need expert_parallel{"expert parallelism", with_experts, [](const Case& c) { return c.layout.ep > 1; }};
constexpr Need experts{"experts that are trained", "--model moe-tiny", [](const Case& c) {
                         return trains_any(c, [](const ParameterSpec& p) { return p.expert >= 0; });
                       }};
constexpr Need routers{"routers that are trained", "--model moe-tiny", [](const Case& c) {
                         return trains_any(c, [](const ParameterSpec& p) { return p.role == Role::Router; });
                       }};
constexpr Need gates{"experts' weights that are not always 1", "--set top_k=2", [](const Case& c) {
                       return c.workload.model.experts.top_k > 1 || !c.workload.model.experts.normalised;
                     }};
constexpr Need idle_experts{"experts that get no token", "--model moe-tiny --set idle_experts=on", [](const Case& c) {
                              const ModelDims& dims = c.workload.model;
                              for (int step = c.resume_step; step < c.steps; ++step) {
                                const auto layer = static_cast<int>(step % dims.layers);
                                if (step != c.workload.overflow_step &&
                                    dims.open_experts(layer, step) < dims.experts.count &&
                                    !contains(dims.experts.dense_layers, layer))
                                  return true;
                              }
                              return false;
                            }};
constexpr Need balancing{"a balancing loss", "--model moe-tiny", [](const Case& c) { return c.workload.balances(); }};
constexpr Need other_tokens{"ranks with different tokens", "--layout ddp=2",
                            [](const Case& c) { return c.layout.token_parts() > 1; }};
constexpr Need context_parallel{"context parallelism", "--layout cp=2", [](const Case& c) { return c.layout.cp > 1; }};
constexpr Need attention{"a model with attention", "--model llama-tiny",
                         [](const Case& c) { return c.workload.model.has_attention(); }};
constexpr Need ring{"ring attention", "--layout cp=2,attention=ring", [](const Case& c) { return c.layout.ring; }};
constexpr Need packing{"packed documents", "--set packing=on", [](const Case& c) { return c.workload.packing; }};
constexpr Need fp16{"fp16", "--precision fp16", [](const Case& c) { return c.workload.precision == Precision::Fp16; }};
constexpr Need fp8{"fp8", "--precision fp8", [](const Case& c) { return c.workload.precision == Precision::Fp8; }};
constexpr Need overflow{"a step that overflows", "--set overflow_step=1 --steps 4", [](const Case& c) {
                          return c.workload.overflow_step >= c.resume_step && c.workload.overflow_step < c.steps;
                        }};
constexpr Need muon{"Muon", "--set optimizer=muon",
                    [](const Case& c) { return c.workload.optimizer.kind == OptimizerKind::Muon; }};

struct Entry {
  const char* name;
  std::vector<Need> needs;
};

const std::vector<Entry>& catalog() {
  static const std::vector<Entry> entries = {
      {"sum-not-mean", {replicas}},
      {"averaged-twice", {replicas}},
      {"scaled-per-stage", {stages, microbatches}},
      {"mean-of-means", {pieces}},
      {"last-microbatch-only", {passes}},
      {"same-batch", {replicas}},
      {"replicas-unsynced", {copies}},
      {"norm-grads-local", {sequence_parallel, norms}},
      {"tied-unsynced", {stages, tied}},
      {"bias-per-rank", {tensor_parallel, biases}},
      {"dropout-same-mask", {sequence_parallel, dropout}},
      {"recompute-new-mask", {recompute, dropout}},
      {"shard-padding", {shards}},
      {"clip-per-stage", {stages, clipping}},
      {"clip-counts-replicas", {copies, clipping}},
      {"decay-flattened", {shards, decay, norms}},
      {"stale-gather", {whole_parameters, two_steps}},
      {"resume-loses-step", {resume, adamw}},
      {"bit-flip", {}},
      {"coarse-matmul", {fp32}},
      {"dp-ignored", {replicas, one_layout}},
      {"slow-rank", {peers}},
      {"leak", {three_steps}},
      {"sync-every-microbatch", {copies, passes, whole_gradients}},
      {"skipped-collective", {gathers}},
      {"send-before-receive", {stages, swaps}},
      {"rank-dies", {}},
      {"experts-not-averaged", {expert_parallel, experts}},
      {"expert-norms-averaged", {expert_parallel, experts, clipping}},
      {"router-grads-local", {routers, tensor_parallel}},
      {"router-detached", {routers, gates}},
      {"dispatch-grads-sliced", {expert_parallel}},
      {"idle-expert-not-stepped", {experts, idle_experts, decay}},
      {"empty-rank-skips-backward", {expert_parallel, idle_experts}},
      {"balance-per-rank", {balancing, other_tokens}},
      {"ring-stale-kv", {context_parallel, attention, ring}},
      {"positions-local", {context_parallel, attention}},
      {"documents-merged", {context_parallel, attention, packing}},
      {"labels-shifted-after-cut", {context_parallel}},
      {"context-averaged-twice", {context_parallel}},
      {"overflow-seen-locally", {fp16, shards, overflow}},
      {"clip-before-unscale", {fp16, clipping}},
      {"amax-per-shard", {fp8, shards}},
      {"muon-on-shards", {muon, shards}},
      {"reduce-in-bf16", {replicas}},
  };
  return entries;
}

}  // namespace

const Strings& fault_names() {
  static const Strings names = [] {
    Strings all;
    for (const Entry& entry : catalog()) all.emplace_back(entry.name);
    return all;
  }();
  return names;
}

void require_fault_applies(const Case& c) {
  if (!c.inject.empty() && !c.engine->follows_plan && !contains(c.engine->faults, c.inject)) {
    refuse(
        "fault {0} can be planted only in the {1} engine; use --engine {1}, or put the mistake in a script for "
        "`isograd verify`",
        quote(c.inject), engines().front().name);
  }
  for (const Entry& entry : catalog()) {
    if (c.inject != entry.name) continue;
    for (const Need& need : entry.needs) {
      if (need.met(c)) continue;
      refuse("fault {} needs {}, and would do nothing to {} under {}; try {}", quote(c.inject), need.text,
             c.workload.model.name, quote(c.layout.text()), need.example);
    }
  }
}

}  // namespace isograd
