#include "harness/spec/case.hpp"
#include "harness/spec/key_reader.hpp"

namespace isograd {
namespace {

template <class... Values>
[[noreturn]] void reject(const Layout& layout, fmt::format_string<Values...> message, Values&&... values) {
  blame("layout", "layout {}: {}", quote(layout.text()), fmt::format(message, std::forward<Values>(values)...));
}

void check_tensor_parallel(const Layout& layout, const ModelDims& dims) {
  if (dims.has_attention() && dims.kv_heads % layout.tp != 0) {
    Strings sound;
    for (int64_t degree = dims.kv_heads > 1 ? 2 : 1; degree <= dims.kv_heads; ++degree) {
      if (dims.kv_heads % degree == 0) sound.push_back(fmt::format("tp={}", degree));
    }
    const bool heads = dims.heads % layout.tp != 0;
    reject(layout, "{} has {}, which {} does not divide; use {}", dims.name,
           count_of(heads ? dims.heads : dims.kv_heads, heads ? "attention head" : "key-value head"), layout.tp,
           join(sound, ", ", " or "));
  }
  const std::map<int64_t, const char*> widths = {{dims.vocab, "vocab"},
                                                 {dims.ffn, "ffn"},
                                                 {dims.experts.shared_ffn, "shared_ffn"},
                                                 {dims.experts.dense_ffn, "intermediate_size"}};
  if (const auto [narrowest, key] = *widths.upper_bound(0); narrowest < layout.tp) {
    reject(layout, "{} is {}, too few for each of {} ranks to hold a part; use tp={} or less", key, narrowest,
           layout.tp, narrowest);
  }
}

void check_experts(const Layout& layout, const ModelDims& dims) {
  if (layout.ep > 1 && !dims.has_experts())
    reject(layout, "{} has no experts; remove ep, or use a model such as moe-tiny", dims.name);
  if (dims.experts.count % layout.ep != 0) {
    reject(layout, "{} has {} experts, which {} does not divide; use a divisor of {} for ep", dims.name,
           dims.experts.count, layout.ep, dims.experts.count);
  }
}

void check_context(const Layout& layout, const Workload& workload) {
  const ModelDims& dims = workload.model;
  if (const int pieces = 2 * layout.cp; layout.cp > 1 && workload.seq_len % pieces != 0) {
    reject(layout,
           "seq_len is {}, but {} ranks take two equal pieces each; use a multiple of {}, such as --set seq_len={}",
           workload.seq_len, layout.cp, pieces, round_up(workload.seq_len, pieces));
  }
  if (!layout.ring && dims.has_attention() && dims.kv_heads / layout.tp % layout.cp != 0) {
    reject(layout,
           "all-to-all attention divides each rank's {} among {} ranks, which does not come out even; use "
           "attention=ring, or a smaller cp",
           count_of(dims.kv_heads / layout.tp, "key-value head"), layout.cp);
  }
}

void check_pipeline(const Layout& layout, const ModelDims& dims) {
  const int64_t chunks = int64_t{layout.pp} * layout.chunks;
  // Each attention part, each feed-forward part and the head can be a balanced chunk.
  const int64_t parts = dims.layers * (dims.has_attention() ? 2 : 1) + 1;
  if (chunks <= (layout.balanced ? parts : dims.layers)) return;
  const std::string cut = layout.chunks > 1 ? fmt::format("{} stages x {} chunks", layout.pp, layout.chunks)
                                            : fmt::format("{} stages", layout.pp);
  const int64_t most = (layout.balanced ? parts : dims.layers) / layout.chunks;
  reject(layout, "{} has {}, but {} need one each; use {}--set layers={}", dims.name,
         layout.balanced ? fmt::format("{} parts, its head included", parts) : count_of(dims.layers, "layer"), cut,
         most > 0 ? fmt::format("pp={} or less, or ", most) : "", chunks);
}

}  // namespace

void fit_layout(Layout& layout, const Workload& workload) {
  check_tensor_parallel(layout, workload.model);
  check_pipeline(layout, workload.model);
  check_experts(layout, workload.model);
  check_context(layout, workload);
  if (layout.microbatches == 0) {
    const int64_t affordable = workload.batch / layout.dp() / layout.accumulate;
    layout.microbatches =
        layout.pp > 1 ? static_cast<int>(std::clamp<int64_t>(affordable, 1, int64_t{2} * layout.pp)) : 1;
  }
  const int64_t pieces = int64_t{layout.dp()} * layout.passes();
  if (pieces > workload.batch) {
    reject(layout,
           "the batch has {}, but {} data-parallel x {} accumulate x {} micro-batches = {} need one each; use --set "
           "batch={} or more",
           count_of(workload.batch, "row"), layout.dp(), layout.accumulate, layout.microbatches, pieces, pieces);
  }
  constexpr int64_t longest_step = 1 << 18;
  if (layout.passes() * workload.model.layers > longest_step) {
    reject(layout,
           "{} passes through {} layers are over the limit of {} a step; use fewer micro-batches or less accumulation",
           layout.passes(), workload.model.layers, longest_step);
  }
}

}  // namespace isograd
