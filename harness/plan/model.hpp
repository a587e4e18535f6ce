#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "harness/plan/rope.hpp"
#include "harness/support/range.hpp"

namespace isograd {

enum class Family { Llama, Gpt2, Mlp };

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

  // What only a Hugging Face config sets.
  bool is_preset = true;
  int64_t head_size = 0;  ///< 0 for hidden / heads.
  double norm_epsilon = 1e-5;
  RopeSettings rope = {};
  bool qkv_bias = false;  ///< This and the next two are a Llama's. The other families have all biases.
  bool out_bias = false;  ///< Of attention's output projection.
  bool mlp_bias = false;

  bool has_attention() const { return family != Family::Mlp; }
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

enum class Role { Matrix, Embedding, NormWeight, Bias };

struct ParameterSpec {
  std::string name;
  Shape shape;  ///< Matrices are [outputs, inputs].
  Role role;
  int split_dim;  ///< The dim that tensor parallelism cuts; -1 if every rank holds a copy.
  double init_std;

  bool decays() const { return shape.size() == 2; }
  Box tensor_parallel_box(int index, int degree) const;
};

enum class SegmentKind { Embedding, Attention, FeedForward, Head };

/// The model is a chain of segments that hand one [tokens, hidden] tensor on: the embedding, an attention and a
/// feed-forward segment for each layer, and the head. Stages and FSDP units are runs of segments.
struct SegmentSpec {
  SegmentKind kind;
  int layer;           ///< The embedding counts to the first layer, and the head to the last.
  std::string prefix;  ///< Of its parameters' names.
  /// Projections that feed the segment's parameter-free core, in the core's order. `prefix.out` follows the core.
  std::vector<std::string> inputs;
  std::vector<int> parameters;  ///< Indices into Architecture::parameters.
};

struct Architecture {
  explicit Architecture(const ModelDims& dims);

  int64_t parameter_count() const;
  /// Forward and backward, for one token: 6 a weight, and 12·heads·head_dim·seq_len for attention.
  double flops_per_token(int segment, int64_t seq_len) const;
  double flops_per_token(int64_t seq_len) const;
  const char* head_weight() const { return dims.tied ? "embed.weight" : "head.weight"; }

  ModelDims dims;
  std::vector<ParameterSpec> parameters;
  std::vector<SegmentSpec> segments;
};

}  // namespace isograd
