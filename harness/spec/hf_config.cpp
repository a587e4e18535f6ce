#include "harness/spec/hf_config.hpp"

#include <cmath>

#include "harness/spec/document.hpp"
#include "harness/spec/key_reader.hpp"

namespace isograd {
namespace {

[[noreturn]] void refuse_option(const std::string& key, const Json& value, const std::string& computed) {
  refuse("{} is {}, which isograd does not compute; it computes {}", key,
         quote(value.is_string() ? value.get<std::string>() : dump(value)), computed);
}

/// An option may be absent, or have one of the values that mean what isograd computes.
void require_option(const KeyReader& keys, const std::string& key, const std::vector<Json>& computed) {
  if (!keys.has(key) || contains(computed, keys.raw(key))) return;
  Strings values;
  for (const Json& value : computed) values.push_back(dump(value));
  refuse_option(key, keys.raw(key), values.empty() ? "only models without it" : join(values, ", ", " and "));
}

int64_t size(KeyReader& keys, const std::string& key, int64_t fallback) {
  return keys.integer(key, fallback, 1, 1 << 30);
}

double positive(KeyReader& keys, const std::string& key, double fallback) {
  return keys.real(key, fallback, 1e-30, 1e30);
}

void read_yarn(KeyReader& keys, RopeSettings& rope) {
  rope.fast_turns = positive(keys, "beta_fast", 32);
  rope.slow_turns = positive(keys, "beta_slow", 1);
  rope.whole_pairs = keys.boolean("truncate", true);
  const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(rope.factor, 1.0)); };
  const double own = keys.real("mscale", 0, 0, 1e6);
  const double common = keys.real("mscale_all_dim", 0, 0, 1e6);
  rope.gain = positive(keys, "attention_factor", own > 0 && common > 0 ? gain(own) / gain(common) : gain(1));
}

RopeSettings read_rope(KeyReader& config, double positions, double theta) {
  // transformers 5 writes the second name, with rope_theta inside it.
  const char* key = config.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const Json given = config.has(key) ? config.raw(key) : Json::object();
  if (!given.is_object()) refuse("{} is {}, but must be an object", key, quote(dump(given)));
  KeyReader keys(given);
  RopeSettings rope;
  rope.theta = positive(keys, "rope_theta", positive(config, "rope_theta", theta));
  const char* type_key = keys.has("rope_type") ? "rope_type" : "type";
  require_option(keys, type_key, {"default", "linear", "dynamic", "llama3", "yarn"});
  require_option(keys, "partial_rotary_factor", {1});
  rope.scaling = keys.text(type_key, rope.scaling);
  const auto needed = [&](const char* name) {
    if (!keys.has(name)) refuse("{} has no {}, which {} scaling needs", key, name, rope.scaling);
    return positive(keys, name, 1);
  };
  if (rope.scaling != "default") rope.factor = needed("factor");
  const char* original = "original_max_position_embeddings";
  const double before_scaling = positive(config, original, positive(keys, original, positions));
  rope.trained_positions = rope.scaling == "dynamic" ? positions : before_scaling;
  if (rope.scaling == "yarn") read_yarn(keys, rope);
  if (rope.scaling == "llama3") {
    rope.slow_turns = needed("low_freq_factor");
    rope.fast_turns = needed("high_freq_factor");
    if (rope.fast_turns <= rope.slow_turns) refuse("{} must have a high_freq_factor over its low_freq_factor", key);
  }
  for (const auto& item : given.items()) {
    const bool known = keys.resolved().contains(item.key()) || item.value().is_null() ||
                       contains(Strings{"type", "factor", "partial_rotary_factor"}, item.key());
    if (!known)
      refuse_option(fmt::format("{}.{}", key, printable(item.key())), item.value(), rope.scaling + " RoPE without it");
  }
  return rope;
}

/// A model type of Llama's kind, with the defaults of its config class in transformers.
struct Relative {
  const char* type;
  Strings classes;
  int64_t layers, hidden, heads, kv_heads, ffn, vocab, positions;  ///< A kv_heads of 0 is that of heads.
  double norm_epsilon = 1e-6;
  double theta = 10000;
  int64_t head_dim = 0;
};

const std::vector<Relative>& relatives() {
  static const std::vector<Relative> table = {
      {"llama", {"LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"}, 32, 4096, 32, 0, 11008, 32000, 2048},
      {"mistral", {"MistralForCausalLM", "MistralModel"}, 32, 4096, 32, 8, 14336, 32000, 131072},
      {"mixtral", {"MixtralForCausalLM", "MixtralModel"}, 32, 4096, 32, 8, 14336, 32000, 131072, 1e-5, 1e6},
      {"qwen2", {"Qwen2ForCausalLM", "Qwen2Model"}, 32, 4096, 32, 32, 22016, 151936, 32768},
      {"qwen2_moe", {"Qwen2MoeForCausalLM", "Qwen2MoeModel"}, 24, 2048, 16, 16, 5632, 151936, 32768},
      {"qwen3", {"Qwen3ForCausalLM", "Qwen3Model"}, 32, 4096, 32, 32, 22016, 151936, 32768, 1e-6, 10000, 128},
      {"qwen3_moe", {"Qwen3MoeForCausalLM", "Qwen3MoeModel"}, 24, 2048, 32, 4, 6144, 151936, 32768},
  };
  return table;
}

int64_t read_window(KeyReader& keys, const Json& json, const std::string& type, int64_t layers) {
  bool slides = type == "mistral" || (type == "mixtral" && keys.has("sliding_window"));
  if (type.starts_with("qwen") && keys.boolean("use_sliding_window", false))
    slides =
        type.ends_with("moe") || keys.has("layer_types") || keys.integer("max_window_layers", 28, 0, 1 << 30) < layers;
  for (const std::string& kind : keys.texts("layer_types")) {
    if (kind != "full_attention" && !(slides && kind == "sliding_attention"))
      refuse_option("layer_types", kind, "full_attention");
  }
  // Here null is not the default, but no window.
  const bool none = json.contains("sliding_window") && !keys.has("sliding_window");
  return slides && !none ? size(keys, "sliding_window", 4096) : 0;
}

void read_mixture(KeyReader& keys, const std::string& type, ModelDims& dims) {
  ExpertDims& experts = dims.experts;
  const bool is_qwen2 = type == "qwen2_moe";
  const auto by_type = [&](int64_t mixtral, int64_t qwen2, int64_t qwen3) {
    if (type == "mixtral") return mixtral;
    return is_qwen2 ? qwen2 : qwen3;
  };
  experts.count =
      keys.integer(keys.has("num_local_experts") ? "num_local_experts" : "num_experts", by_type(8, 60, 128), 2, 1024);
  experts.top_k = keys.integer("num_experts_per_tok", by_type(2, 4, 8), 1, experts.count);
  experts.balance = keys.real("router_aux_loss_coef", 0.001, 0, 100);
  require_option(keys, "router_jitter_noise", {0});
  if (type == "mixtral") return;
  experts.normalised = keys.boolean("norm_topk_prob", false);
  experts.shared_ffn = is_qwen2 ? size(keys, "shared_expert_intermediate_size", 5632) : 0;
  const Json dense = keys.has("mlp_only_layers") ? keys.raw("mlp_only_layers") : Json::array();
  if (!dense.is_array()) refuse("mlp_only_layers is {}, but must be a list", quote(dump(dense)));
  const int64_t every = size(keys, "decoder_sparse_step", 1);
  // No case may have more layers, and a config may claim billions.
  for (int64_t layer = 0; layer < std::min<int64_t>(dims.layers, 1024); ++layer) {
    if (contains(dense, Json(layer)) || (layer + 1) % every != 0) experts.dense_layers.push_back(layer);
  }
  if (!experts.dense_layers.empty()) experts.dense_ffn = dims.ffn;
  dims.ffn = size(keys, "moe_intermediate_size", is_qwen2 ? 1408 : 768);
}

HfConfig read_llama(KeyReader& keys, const Json& json, const Relative& usual) {
  const std::string type = usual.type;
  require_option(keys, "hidden_act", {"silu", "swish"});
  require_option(keys, "partial_rotary_factor", {1});
  require_option(keys, "rope_interleaved", {false});
  ModelDims dims;
  dims.layers = size(keys, "num_hidden_layers", usual.layers);
  dims.hidden = size(keys, "hidden_size", usual.hidden);
  dims.heads = size(keys, "num_attention_heads", usual.heads);
  const char* kv_heads = "num_key_value_heads";
  dims.kv_heads = size(keys, kv_heads, json.contains(kv_heads) || usual.kv_heads == 0 ? dims.heads : usual.kv_heads);
  dims.ffn = size(keys, "intermediate_size", usual.ffn);
  dims.vocab = size(keys, "vocab_size", usual.vocab);
  dims.tied = keys.boolean("tie_word_embeddings", false);
  dims.head_size = keys.integer("head_dim", usual.head_dim, 2, 1 << 16);
  if (dims.head_size * dims.heads == dims.hidden) dims.head_size = 0;
  dims.norm_epsilon = positive(keys, "rms_norm_eps", usual.norm_epsilon);
  dims.head_norms = type.starts_with("qwen3");
  if (type != "llama") require_option(keys, "mlp_bias", {false});
  if (type == "mistral" || type == "mixtral") require_option(keys, "attention_bias", {false});
  dims.out_bias = (type == "llama" || dims.head_norms) && keys.boolean("attention_bias", false);
  dims.qkv_bias = dims.out_bias || type == "qwen2" || (type == "qwen2_moe" && keys.boolean("qkv_bias", true));
  dims.mlp_bias = keys.boolean("mlp_bias", false);
  dims.rope = read_rope(keys, static_cast<double>(size(keys, "max_position_embeddings", usual.positions)), usual.theta);
  if (type == "mixtral" || type.ends_with("moe")) read_mixture(keys, type, dims);
  return {dims, read_window(keys, json, type, dims.layers)};
}

HfConfig read_gpt2(KeyReader& keys) {
  require_option(keys, "activation_function", {"gelu_new", "gelu_pytorch_tanh"});
  require_option(keys, "scale_attn_weights", {true});
  for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention", "reorder_and_upcast_attn"})
    require_option(keys, key, {false});
  ModelDims dims{.name = {}, .family = Family::Gpt2};
  dims.layers = size(keys, "n_layer", size(keys, "num_hidden_layers", 12));
  dims.hidden = size(keys, "n_embd", size(keys, "hidden_size", 768));
  dims.heads = dims.kv_heads = size(keys, "n_head", size(keys, "num_attention_heads", 12));
  dims.ffn = size(keys, "n_inner", 4 * dims.hidden);
  dims.vocab = size(keys, "vocab_size", 50257);
  dims.positions = size(keys, "n_positions", size(keys, "max_position_embeddings", 1024));
  dims.tied = keys.boolean("tie_word_embeddings", true);
  dims.norm_epsilon = positive(keys, "layer_norm_epsilon", 1e-5);
  return {dims};
}

}  // namespace

HfConfig read_hf_config(const fs::path& path) {
  const Json json = parse_document(read_file(path, largest_document + 1)).root;
  KeyReader keys(json);
  if (!json.is_object() || !keys.has("model_type")) refuse("it has no model_type, so it is no Hugging Face config");
  std::vector<Json> types = {"gpt2"};
  for (const Relative& relative : relatives()) types.emplace_back(relative.type);
  require_option(keys, "model_type", types);
  for (const char* key : {"auto_map", "quantization_config"}) require_option(keys, key, {});
  require_option(keys, "pruned_heads", {Json::object()});
  require_option(keys, "is_causal", {true});
  const std::string type = keys.text("model_type", "");
  const auto relative = std::ranges::find(relatives(), type, &Relative::type);
  const Strings classes = type == "gpt2" ? Strings{"GPT2LMHeadModel", "GPT2Model"} : relative->classes;
  for (const std::string& name : keys.texts("architectures")) {
    if (!contains(classes, name)) refuse_option("architectures", name, classes.front());
  }
  return type == "gpt2" ? read_gpt2(keys) : read_llama(keys, json, *relative);
}

}  // namespace isograd
