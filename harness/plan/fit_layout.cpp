#include "harness/plan/case.hpp"
#include "harness/support/error.hpp"

namespace isograd {
namespace {

template <class... Parts>
[[noreturn]] void reject(const Layout& layout, const Parts&... parts) {
  refuse("layout ", quote(layout.text()), ": ", parts...);
}

void check_tensor_parallel(const Layout& layout, const ModelDims& dims) {
  if (dims.has_attention() && dims.kv_heads % layout.tp != 0) {
    std::vector<std::string> sound;
    for (int64_t degree = dims.kv_heads > 1 ? 2 : 1; degree <= dims.kv_heads; ++degree) {
      if (dims.kv_heads % degree == 0) sound.push_back(cat("tp=", degree));
    }
    const bool heads = dims.heads % layout.tp != 0;
    reject(layout, dims.name, " has ",
           count_of(heads ? dims.heads : dims.kv_heads, heads ? "attention head" : "key-value head"), ", which ",
           layout.tp, " does not divide; use ", join(sound, ", ", " or "));
  }
  const int64_t narrowest = std::min(dims.ffn, dims.vocab);
  if (narrowest < layout.tp) {
    reject(layout, dims.ffn < dims.vocab ? "ffn" : "vocab", " is ", narrowest, ", too few for each of ", layout.tp,
           " ranks to hold a part; use tp=", narrowest, " or less");
  }
}

void check_pipeline(const Layout& layout, const ModelDims& dims) {
  const int64_t chunks = int64_t{layout.pp} * layout.chunks;
  // Each attention part, each feed-forward part and the head can be a balanced chunk.
  const int64_t parts = dims.layers * (dims.has_attention() ? 2 : 1) + 1;
  if (chunks <= (layout.balanced ? parts : dims.layers)) return;
  const std::string cut =
      layout.chunks > 1 ? cat(layout.pp, " stages x ", layout.chunks, " chunks") : cat(layout.pp, " stages");
  const int64_t most = (layout.balanced ? parts : dims.layers) / layout.chunks;
  reject(layout, dims.name, " has ",
         layout.balanced ? cat(parts, " parts, its head included") : count_of(dims.layers, "layer"), ", but ", cut,
         " need one each; use ", most > 0 ? cat("pp=", most, " or less, or ") : "", "--set layers=", chunks);
}

}  // namespace

void fit_layout(Layout& layout, const Workload& workload) {
  check_tensor_parallel(layout, workload.model);
  check_pipeline(layout, workload.model);
  if (layout.microbatches == 0) {
    const int64_t affordable = workload.batch / layout.dp() / layout.accumulate;
    layout.microbatches =
        layout.pp > 1 ? static_cast<int>(std::clamp<int64_t>(affordable, 1, int64_t{2} * layout.pp)) : 1;
  }
  const int64_t pieces = int64_t{layout.dp()} * layout.passes();
  if (pieces > workload.batch) {
    reject(layout, "the batch has ", count_of(workload.batch, "row"), ", but ", layout.dp(), " data-parallel x ",
           layout.accumulate, " accumulate x ", layout.microbatches, " micro-batches = ", pieces,
           " need one each; use --set batch=", pieces, " or more");
  }
  constexpr int64_t longest_step = 1 << 18;
  if (layout.passes() * workload.model.layers > longest_step) {
    reject(layout, layout.passes(), " passes through ", workload.model.layers, " layers are over the limit of ",
           longest_step, " a step; use fewer micro-batches or less accumulation");
  }
}

}  // namespace isograd
