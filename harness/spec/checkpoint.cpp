#include "harness/spec/checkpoint.hpp"

#include <fcntl.h>

#include <set>

#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"
#include "harness/support/json.hpp"

namespace isograd {
namespace {

using Tensors = std::map<std::string, Checkpoint::Stored>;

constexpr const char* head_name = "lm_head.weight";

/// transformers' name for a parameter, without the prefix of the class that wraps the model.
std::string stored_name(const std::string& parameter, bool llama) {
  using Names = std::pair<const char*, const char*>;  // In Llama, and in GPT-2.
  static const std::map<std::string, Names> modules = {{"embed", {"embed_tokens", "wte"}},
                                                       {"position", {"", "wpe"}},
                                                       {"head.norm", {"norm", "ln_f"}},
                                                       {"head", {"lm_head", "lm_head"}},
                                                       {"attn.norm", {"input_layernorm", "ln_1"}},
                                                       {"attn.q", {"self_attn.q_proj", "attn.c_attn"}},
                                                       {"attn.k", {"self_attn.k_proj", "attn.c_attn"}},
                                                       {"attn.v", {"self_attn.v_proj", "attn.c_attn"}},
                                                       {"attn.out", {"self_attn.o_proj", "attn.c_proj"}},
                                                       {"attn.q_norm", {"self_attn.q_norm", ""}},
                                                       {"attn.k_norm", {"self_attn.k_norm", ""}},
                                                       {"moe.norm", {"post_attention_layernorm", ""}},
                                                       {"moe.router", {"mlp.gate", ""}},
                                                       {"moe.shared_router", {"mlp.shared_expert_gate", ""}},
                                                       {"moe.shared.gate", {"mlp.shared_expert.gate_proj", ""}},
                                                       {"moe.shared.up", {"mlp.shared_expert.up_proj", ""}},
                                                       {"moe.shared.out", {"mlp.shared_expert.down_proj", ""}},
                                                       {"mlp.norm", {"post_attention_layernorm", "ln_2"}},
                                                       {"mlp.gate", {"mlp.gate_proj", ""}},
                                                       {"mlp.up", {"mlp.up_proj", "mlp.c_fc"}},
                                                       {"mlp.out", {"mlp.down_proj", "mlp.c_proj"}}};
  Strings words = split(parameter, '.');
  const std::string leaf = words.back();
  words.pop_back();
  std::string layer;
  if (words.front() == "layers") {
    layer = fmt::format("{}{}.", llama ? "layers." : "h.", words[1]);
    words.erase(words.begin(), words.begin() + 2);
  }
  if (words.size() == 4)
    return fmt::format("{}mlp.experts.{}.{}_proj.weight", layer, words[2], words[3] == "out" ? "down" : words[3]);
  const Names& names = modules.at(join(words, "."));
  return fmt::format("{}{}.{}", layer, llama ? names.first : names.second, leaf);
}

/// Masks and tables that older releases of transformers saved, and that follow from the config.
bool is_buffer(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with("rotary_emb.inv_freq");
}

/// Mixtral has its own names for the experts, and transformers 5 can save each layer's as two stacks. This gives a
/// tensor, or each matrix of a stack, the name that Qwen has for it.
std::map<std::string, SafetensorsEntry> as_in_qwen(const std::string& name, const SafetensorsEntry& entry) {
  static const std::map<std::string, std::string> renamed = {
      {"block_sparse_moe", "mlp"}, {"w1", "gate_proj"}, {"w2", "down_proj"}, {"w3", "up_proj"}};
  Strings words = split(name, '.');
  for (std::string& word : words) word = renamed.contains(word) ? renamed.at(word) : word;
  const bool is_stack =
      entry.shape.size() == 3 && elements(entry.shape) > 0 && words.size() > 1 && words.end()[-2] == "experts";
  if (!is_stack) return {{join(words, "."), entry}};
  const Strings leaves = words.back() == "gate_up_proj" ? Strings{"gate_proj", "up_proj"} : Strings{words.back()};
  words.pop_back();
  const int64_t each = std::ssize(leaves);
  std::map<std::string, SafetensorsEntry> matrices;
  for (int64_t i = 0; i < std::min<int64_t>(entry.shape[0], 1025) * each; ++i) {
    SafetensorsEntry& matrix = matrices[fmt::format("{}.{}.{}.weight", join(words, "."), i / each, leaves[i % each])] =
        entry;
    matrix.shape = {entry.shape[1] / each, entry.shape[2]};
    matrix.bytes = entry.bytes.part(i, entry.shape[0] * each);
  }
  return matrices;
}

Tensors read_headers(const std::vector<fs::path>& files) {
  Tensors tensors;
  for (const fs::path& file : files) {
    std::map<std::string, SafetensorsEntry> entries;
    try {
      for (const auto& [name, entry] : read_safetensors_header(file)) entries.merge(as_in_qwen(name, entry));
    } catch (const std::exception& error) {
      refuse("{} cannot be read: {}. It may be cut short, or a Git LFS pointer; download it again",
             printable(file.filename().string()), printable(error.what()));
    }
    for (const auto& [name, entry] : entries) {
      const bool wrapped = name.starts_with("model.") || name.starts_with("transformer.");
      if (!is_buffer(name) &&
          !tensors.emplace(wrapped ? name.substr(name.find('.') + 1) : name, Checkpoint::Stored{file, entry}).second)
        refuse("its files hold {} twice; keep one set of them", quote(name));
    }
  }
  return tensors;
}

/// By a few stretches, since a head that was trained apart differs in all of them.
bool look_equal(const Checkpoint::Stored& a, const Checkpoint::Stored& b) {
  if (a.entry.dtype != b.entry.dtype || a.entry.shape != b.entry.shape) return false;
  const auto stretches = [](const Checkpoint::Stored& stored) {
    std::vector<uint32_t> digests;
    for (int part = 0; part < 16; ++part) {
      const Range bytes = stored.entry.bytes.part(part, 16);
      digests.push_back(file_crc32(stored.file, bytes.begin, std::min<int64_t>(bytes.size(), 4096)));
    }
    return digests;
  };
  return stretches(a) == stretches(b);
}

}  // namespace

std::vector<fs::path> Checkpoint::files_in(const fs::path& folder) {
  if (fs::exists(folder / "model.safetensors")) return {folder / "model.safetensors"};
  if (const fs::path index = folder / "model.safetensors.index.json"; fs::exists(index)) {
    std::set<fs::path> shards;
    try {
      const Json map = parse_json(read_file(index)).at("weight_map");
      for (const Json& file : map) shards.insert(folder / file.get<std::string>());
    } catch (const Json::exception& error) {
      refuse("model.safetensors.index.json is malformed: {}", printable(error.what()));
    }
    if (shards.empty()) refuse("model.safetensors.index.json lists no tensor");
    return {shards.begin(), shards.end()};
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (glob_matches("@(*.safetensors|*model*.bin|*.pt|*.pth|*.gguf|*.h5|*.msgpack)", name)) {
      refuse(
          "it has {}, but neither model.safetensors nor model.safetensors.index.json; save it with save_pretrained(), "
          "or give its config.json for seeded weights",
          quote(name));
    }
  }
  return {};
}

Checkpoint::Checkpoint(const std::vector<fs::path>& files, const ModelDims& dims) {
  Tensors tensors = read_headers(files);
  const std::string embedding = stored_name("embed.weight", dims.is_llama());
  if (dims.tied && tensors.contains(head_name)) {
    // safetensors drops either name of a shared tensor.
    if (!look_equal(tensors.try_emplace(embedding, tensors.at(head_name)).first->second, tensors.at(head_name)))
      refuse("tie_word_embeddings is true, but {} is not the embedding; set it to false in config.json", head_name);
    tensors.erase(head_name);
  }
  std::set<std::string> used;
  const Architecture model(dims);
  for (const ParameterSpec& spec : model.parameters) {
    const std::string name = *used.insert(stored_name(spec.name, dims.is_llama())).first;
    if (!tensors.contains(name)) refuse("its files have no {}, which config.json calls for", name);
    Stored& stored = parameters_[spec.name] = tensors.at(name);
    Shape shape = spec.shape;
    if (name.find(".c_attn.") != std::string::npos) {
      stored.first_output = shape[0] * static_cast<int64_t>(std::string("qkv").find(split(spec.name, '.')[3]));
      shape[0] *= 3;
    }
    stored.transposed = name.starts_with("h.") && shape.size() == 2;
    if (stored.transposed) std::swap(shape[0], shape[1]);
    if (stored.entry.shape != shape)
      refuse("{} has the shape [{}], but config.json calls for [{}]", name, join(stored.entry.shape), join(shape));
    if (stored.entry.dtype.find('F') == std::string::npos)
      refuse("{} is {}, but isograd computes with floating-point weights only", name, stored.entry.dtype);
  }
  for (const auto& [name, stored] : tensors) {
    if (!used.contains(name))
      refuse("its files have {}, which is no part of the model that isograd makes of config.json", quote(name));
  }
}

uint64_t Checkpoint::identity() const {
  std::call_once(hashed_, [&] {
    for (const auto& [name, stored] : parameters_) {
      if (stored.first_output > 0) continue;
      const Range bytes = stored.entry.bytes;
      identity_ = hash_text(fmt::format("{}{}{}{}", identity_, name, stored.entry.dtype,
                                        file_crc32(stored.file, bytes.begin, bytes.size())));
    }
  });
  return identity_;
}

}  // namespace isograd
