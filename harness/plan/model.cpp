#include "harness/plan/model.hpp"

#include <cmath>

#include "harness/support/text.hpp"

namespace isograd {
namespace {

double inverse_root(int64_t n) { return 1 / std::sqrt(static_cast<double>(n)); }

/// Appends parameters to the architecture's newest segment.
class Builder {
 public:
  explicit Builder(Architecture& model) : model_(model), dims_(model.dims) {}

  void segment(SegmentKind kind, int64_t layer, std::string prefix) {
    model_.segments.push_back({kind, static_cast<int>(layer), std::move(prefix), {}, {}});
  }

  void table(const std::string& name, int64_t rows, Role role, int split_dim) {
    add({name, {rows, dims_.hidden}, role, split_dim, inverse_root(dims_.hidden)});
  }

  void norm() {
    add({name("norm.weight"), {dims_.hidden}, Role::NormWeight, -1, 0.1});
    if (!dims_.is_llama()) add({name("norm.bias"), {dims_.hidden}, Role::Bias, -1, bias_std});
  }

  /// Column-parallel: each rank computes some of the outputs.
  void input(const std::string& leaf, int64_t outputs) {
    model_.segments.back().inputs.push_back(name(leaf));
    add({name(leaf + ".weight"), {outputs, dims_.hidden}, Role::Projection, 0, inverse_root(dims_.hidden)});
    if (has_bias(dims_.qkv_bias)) add({name(leaf + ".bias"), {outputs}, Role::Bias, 0, bias_std});
  }

  /// Row-parallel: each rank computes a partial sum of all outputs.
  void output(int64_t inputs) {
    add({name("out.weight"), {dims_.hidden, inputs}, Role::Projection, 1, output_std(inputs)});
    if (has_bias(dims_.out_bias)) add({name("out.bias"), {dims_.hidden}, Role::Bias, -1, bias_std});
  }

  void head_norm(const std::string& leaf) {
    add({name(leaf + "_norm.weight"), {dims_.head_dim()}, Role::NormWeight, -1, 0.1, -1, /*is_inside=*/true});
  }

  void mixture() {
    const ExpertDims& experts = dims_.experts;
    router("router", experts.count);
    for (int64_t index = 0; index < experts.count; ++index) expert(fmt::format("experts.{}", index), dims_.ffn, index);
    if (experts.shared_ffn == 0) return;
    router("shared_router", 1);
    expert("shared", experts.shared_ffn, -1);
  }

 private:
  double output_std(int64_t inputs) const { return inverse_root(inputs * 2 * dims_.layers); }

  void router(const std::string& leaf, int64_t outputs) {
    add({name(leaf + ".weight"),
         {outputs, dims_.hidden},
         Role::Router,
         -1,
         inverse_root(dims_.hidden),
         -1,
         /*is_inside=*/true});
  }

  void expert(const std::string& leaf, int64_t width, int64_t index) {
    model_.segments.back().experts.push_back(name(leaf));
    for (const char* input : {".gate.weight", ".up.weight"})
      add({name(leaf + input), {width, dims_.hidden}, Role::Projection, 0, inverse_root(dims_.hidden), index});
    add({name(leaf + ".out.weight"), {dims_.hidden, width}, Role::Projection, 1, output_std(width), index});
  }

  // Not zero, or a bias added twice would be invisible at the first step.
  static constexpr double bias_std = 0.02;

  std::string name(const std::string& leaf) const { return fmt::format("{}.{}", model_.segments.back().prefix, leaf); }

  bool has_bias(bool in_attention) const {
    return !dims_.is_llama() || (model_.segments.back().kind == SegmentKind::Attention ? in_attention : dims_.mlp_bias);
  }

  void add(ParameterSpec spec) {
    model_.segments.back().parameters.push_back(static_cast<int>(model_.parameters.size()));
    model_.parameters.push_back(std::move(spec));
  }

  Architecture& model_;
  const ModelDims& dims_;
};

}  // namespace

const std::vector<ModelPreset>& model_presets() {
  // Sizes that do not divide evenly (259, 250, 1027) are there to expose padding bugs.
  static const std::vector<ModelPreset> presets = {
      // name, family, layers, hidden, heads, kv_heads, ffn, vocab, positions, tied; batch, seq_len, lr
      {{"llama-tiny", Family::Llama, 4, 64, 8, 4, 250, 259, 0, false}, 16, 32, 3e-3},
      {{"gpt2-tiny", Family::Gpt2, 4, 64, 4, 4, 250, 259, 64, true}, 16, 32, 3e-3},
      {{"mlp-tiny", Family::Mlp, 4, 64, 1, 1, 250, 259, 0, false}, 16, 32, 3e-3},
      {{"llama-small", Family::Llama, 6, 256, 8, 4, 704, 1027, 0, false}, 16, 128, 1e-3},
      // Then the experts: count, top_k, shared_ffn, normalised, balance, idles.
      {{"moe-tiny", Family::Llama, 4, 64, 8, 4, 50, 259, 0, false, {8, 2, 70, true, 0.01, true}}, 16, 32, 3e-3},
      {{"moe-small", Family::Llama, 6, 256, 8, 4, 256, 1027, 0, false, {8, 2, 256, true, 0.01}}, 16, 128, 1e-3},
      {{"gpt2-124m", Family::Gpt2, 12, 768, 12, 12, 3072, 50257, 1024, true}, 4, 128, 3e-4},
      {{"llama-1b", Family::Llama, 16, 2048, 32, 8, 8192, 128256, 0, true}, 8, 2048, 3e-4},
      {{"llama-8b", Family::Llama, 32, 4096, 32, 8, 14336, 128256, 0, false}, 8, 8192, 3e-4},
  };
  return presets;
}

Box ParameterSpec::tensor_parallel_box(int index, int degree) const {
  Box box = Box::whole(shape);
  if (split_dim >= 0) {
    const Range part = Range{0, shape[split_dim]}.part(index, degree);
    box.offset[split_dim] = part.begin;
    box.extent[split_dim] = part.size();
  }
  return box;
}

Architecture::Architecture(const ModelDims& dims) : dims(dims) {
  Builder add(*this);
  add.segment(SegmentKind::Embedding, 0, "embed");
  add.table("embed.weight", dims.vocab, Role::Embedding, 0);
  if (dims.positions > 0) add.table("position.weight", dims.positions, Role::Embedding, -1);
  for (int64_t layer = 0; layer < dims.layers; ++layer) {
    if (dims.has_attention()) {
      add.segment(SegmentKind::Attention, layer, fmt::format("layers.{}.attn", layer));
      add.norm();
      add.input("q", dims.attention_width());
      add.input("k", dims.kv_heads * dims.head_dim());
      add.input("v", dims.kv_heads * dims.head_dim());
      for (const char* leaf : {"q", "k"}) {
        if (dims.head_norms) add.head_norm(leaf);
      }
      add.output(dims.attention_width());
    }
    if (dims.has_experts() && !contains(dims.experts.dense_layers, layer)) {
      add.segment(SegmentKind::Experts, layer, fmt::format("layers.{}.moe", layer));
      add.norm();
      add.mixture();
      continue;
    }
    const int64_t ffn = dims.has_experts() ? dims.experts.dense_ffn : dims.ffn;
    add.segment(SegmentKind::FeedForward, layer, fmt::format("layers.{}.mlp", layer));
    add.norm();
    if (dims.is_llama()) add.input("gate", ffn);
    add.input("up", ffn);
    add.output(ffn);
  }
  add.segment(SegmentKind::Head, dims.layers - 1, "head");
  add.norm();
  if (dims.tied) {
    segments.back().parameters.push_back(0);
  } else {
    add.table("head.weight", dims.vocab, Role::Head, 0);
  }
}

int64_t Architecture::parameter_count() const {
  int64_t count = 0;
  for (const ParameterSpec& spec : parameters) count += elements(spec.shape);
  return count;
}

double Architecture::flops_per_token(int segment, int64_t seq_len) const {
  const SegmentSpec& spec = segments[segment];
  if (spec.kind == SegmentKind::Embedding) return 0;
  int64_t flops = spec.kind == SegmentKind::Attention ? 12 * dims.attention_width() * seq_len : 0;
  for (const int index : spec.parameters) {
    // The first expert stands for each of a token's.
    const int64_t expert = parameters[index].expert;
    if (expert <= 0) flops += 6 * elements(parameters[index].shape) * (expert == 0 ? dims.experts.top_k : 1);
  }
  return static_cast<double>(flops);
}

double Architecture::flops_per_token(int64_t seq_len) const {
  double flops = 0;
  for (size_t segment = 0; segment < segments.size(); ++segment) {
    flops += flops_per_token(static_cast<int>(segment), seq_len);
  }
  return flops;
}

}  // namespace isograd
