#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "harness/plan/rope.hpp"
#include "harness/support/range.hpp"

namespace isograd {

enum class Family { Llama, Gpt2, Mlp };

/// A feed-forward part that sends each token to its `top_k` of `count` experts, each `ModelDims::ffn` wide.
struct ExpertDims {
  int64_t count = 0;  ///< 0 in a dense model.
  int64_t top_k = 0;
  int64_t shared_ffn = 0;  ///< Of an expert that all tokens pass, through a sigmoid gate; 0 if there is none.
  bool normalised = true;  ///< A token's weights add up to 1.
  double balance = 0;      ///< The coefficient of the balancing loss.
  /// At each step, one layer's router may choose among half of the experts only. The others, and with ep a whole rank,
  /// then get no token, which a small model would hardly ever show.
  bool idles = false;
  std::vector<int64_t> dense_layers = {};
  int64_t dense_ffn = 0;
};

struct ModelDims {
  std::string name;
  Family family = Family::Llama;
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t ffn = 0;
  int64_t vocab = 0;
  int64_t positions = 0;  ///< Rows of the learned position table; 0 if there is none.
  bool tied = false;      ///< The output head is the input embedding.

  ExpertDims experts = {};

  // What only a Hugging Face config sets.
  bool is_preset = true;
  int64_t head_size = 0;  ///< 0 for hidden / heads.
  double norm_epsilon = 1e-5;
  RopeSettings rope = {};
  bool qkv_bias = false;  ///< This and the next two are a Llama's. The other families have all biases.
  bool out_bias = false;  ///< Of attention's output projection.
  bool mlp_bias = false;
  bool head_norms = false;  ///< Each head of the queries and the keys has an RMSNorm.

  bool has_attention() const { return family != Family::Mlp; }
  bool has_experts() const { return experts.count > 0; }
  /// How many of the first experts a layer's router may choose from at a step.
  int64_t open_experts(int layer, int step) const {
    const bool halves = experts.idles && layer == step % std::max<int64_t>(layers, 2);
    return halves && experts.top_k <= experts.count / 2 ? experts.count / 2 : experts.count;
  }
  /// Llama has RMSNorm, RoPE and SwiGLU; the others LayerNorm and GELU.
  bool is_llama() const { return family == Family::Llama; }
  int64_t head_dim() const { return head_size > 0 ? head_size : hidden / heads; }
  /// Of the queries, and of attention's result.
  int64_t attention_width() const { return heads * head_dim(); }
};

/// A named model, with the defaults that suit its size.
struct ModelPreset {
  ModelDims dims;
  int64_t batch;
  int64_t seq_len;
  double adamw_lr;
};

const std::vector<ModelPreset>& model_presets();

/// A projection is a matrix of a layer. The head's is none.
enum class Role { Projection, Head, Embedding, Router, NormWeight, Bias };

struct ParameterSpec {
  std::string name;
  Shape shape;  ///< Matrices are [outputs, inputs].
  Role role;
  int split_dim;  ///< The dim that tensor parallelism cuts; -1 if every rank holds a copy.
  double init_std;
  int64_t expert = -1;  ///< The routed expert that it belongs to.
  bool is_inside =
      false;  ///< It acts where tensor parallelism has split the features, so a copy gets a partial gradient.

  bool decays() const { return shape.size() == 2; }
  Box tensor_parallel_box(int index, int degree) const;
};

enum class SegmentKind { Embedding, Attention, FeedForward, Experts, Head };

/// The model is a chain of segments that hand one [tokens, hidden] tensor on: the embedding, an attention and a
/// feed-forward segment for each layer, and the head. Stages and FSDP units are runs of segments.
struct SegmentSpec {
  SegmentKind kind;
  int layer;           ///< The embedding counts to the first layer, and the head to the last.
  std::string prefix;  ///< Of its parameters' names.
  /// Projections that feed the segment's parameter-free core, in the core's order. `prefix.out` follows the core.
  std::vector<std::string> inputs;
  std::vector<int> parameters;  ///< Indices into Architecture::parameters.
  /// The feed-forward networks of a mixture: the routed experts, and then the shared one. They list no parameters.
  std::vector<std::string> experts = {};

  SegmentSpec expert(int64_t index) const {
    const std::string& name = experts.at(index);
    return {SegmentKind::FeedForward, layer, name, {name + ".gate", name + ".up"}, {}};
  }
};

struct Architecture {
  explicit Architecture(const ModelDims& dims);

  int64_t parameter_count() const;
  int64_t expert_layers() const { return std::ranges::count(segments, SegmentKind::Experts, &SegmentSpec::kind); }
  /// The segments from this one on have no router.
  int64_t end_of_experts() const {
    return std::ranges::find(segments.rbegin(), segments.rend(), SegmentKind::Experts, &SegmentSpec::kind).base() -
           segments.begin();
  }
  /// Forward and backward, for one token: 6 a weight that it meets, and 12·heads·head_dim·seq_len for attention.
  double flops_per_token(int segment, int64_t seq_len) const;
  double flops_per_token(int64_t seq_len) const;
  const char* head_weight() const { return dims.tied ? "embed.weight" : "head.weight"; }

  ModelDims dims;
  std::vector<ParameterSpec> parameters;
  std::vector<SegmentSpec> segments;
};

}  // namespace isograd
