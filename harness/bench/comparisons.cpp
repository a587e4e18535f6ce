#include "harness/bench/comparisons.hpp"

#include "harness/spec/engines.hpp"
#include "harness/spec/workload_keys.hpp"

namespace isograd {
namespace {

bool trains_alike(const CaseResult& a, const CaseResult& b) {
  Strings keys = workload_keys();
  append(keys, engine_keys());
  return a.engine == b.engine && std::ranges::all_of(keys, [&](const std::string& key) {
           return key == "batch" || a.config.value(key, Json()) == b.config.value(key, Json());
         });
}

int64_t batch_of(const CaseResult& result) { return result.config.at("batch").get<int64_t>(); }

}  // namespace

void add_scaling(const std::vector<CaseResult*>& results) {
  for (CaseResult* result : results) {
    Metrics& metrics = result->verdict.metrics;
    if (!result->bench || !metrics.tokens_per_second) continue;
    const auto is_strong = [&](const CaseResult* other) { return batch_of(*other) == batch_of(*result); };
    const auto order = [&](const CaseResult* other) { return std::pair(other->world_size, !is_strong(other)); };
    const CaseResult* base = nullptr;
    for (const CaseResult* other : results) {
      if (!other->bench || !other->verdict.metrics.tokens_per_second || other->world_size >= result->world_size ||
          !trains_alike(*other, *result))
        continue;
      const bool weak = batch_of(*other) * result->world_size == batch_of(*result) * other->world_size;
      if ((weak || is_strong(other)) && (base == nullptr || order(other) < order(base))) base = other;
    }
    if (base == nullptr || result->oversubscribed) {
      metrics.unmeasured["scaling_efficiency"] =
          base == nullptr ? "no case trains the same with fewer ranks" : "ranks shared cores or GPUs";
      continue;
    }
    metrics.scaling_efficiency = metrics.tokens_per_second.value_or(0) / result->world_size /
                                 (base->verdict.metrics.tokens_per_second.value_or(0) / base->world_size);
    metrics.unmeasured.erase("scaling_efficiency");
    bench_of(*result).scaling = is_strong(base) ? "strong" : "weak";
    bench_of(*result).scaling_base = base->id;
  }
}

}  // namespace isograd
