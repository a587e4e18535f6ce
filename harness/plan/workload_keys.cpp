#include "harness/plan/workload_keys.hpp"

#include <unistd.h>

#include <limits>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

const ModelPreset& read_preset(KeyReader& keys) {
  std::vector<std::string> names;
  for (const ModelPreset& preset : model_presets()) names.push_back(preset.dims.name);
  return model_presets()[keys.choice("model", names)];
}

void read_attention(KeyReader& keys, ModelDims& dims) {
  if (!dims.has_attention()) {
    if (keys.has("heads") || keys.has("kv_heads"))
      refuse(dims.name, " has no attention, so it has no heads; remove heads and kv_heads");
    return;
  }
  dims.heads = keys.integer("heads", dims.heads, 1, 4096);
  dims.kv_heads = keys.integer("kv_heads", dims.is_llama() ? dims.kv_heads : dims.heads, 1, 4096);
  if (dims.hidden % dims.heads != 0) {
    refuse("hidden is ", dims.hidden, ", which ", dims.heads, " heads do not divide; use a multiple of ", dims.heads);
  }
  if (dims.heads % dims.kv_heads != 0) {
    refuse("kv_heads is ", dims.kv_heads, ", which does not divide the ", dims.heads, " heads; use a divisor of ",
           dims.heads);
  }
  if (dims.is_llama() && dims.head_dim() % 2 != 0) {
    refuse("hidden ", dims.hidden, " over ", dims.heads, " heads is ", dims.head_dim(),
           " a head, but RoPE turns pairs; ", "use a multiple of ", 2 * dims.heads, " for hidden");
  }
}

ModelDims read_dims(KeyReader& keys, ModelDims dims, int64_t seq_len) {
  dims.layers = keys.integer("layers", dims.layers, 1, 1024);
  // A norm over fewer values leaves too little of its input for a gradient to be judged.
  dims.hidden = keys.integer("hidden", dims.hidden, 8, 1 << 17);
  read_attention(keys, dims);
  dims.ffn = keys.integer("ffn", dims.ffn, 1, 1 << 20);
  dims.vocab = keys.integer("vocab", dims.vocab, 2, 1 << 22);
  dims.tied = keys.boolean("tied", dims.tied);
  if (dims.positions > 0) dims.positions = std::max(dims.positions, seq_len);
  return dims;
}

OptimizerSettings read_optimizer(KeyReader& keys, double adamw_lr) {
  OptimizerSettings settings;
  settings.kind = static_cast<OptimizerKind>(keys.choice("optimizer", {"adamw", "sgd"}));
  const bool sgd = settings.kind == OptimizerKind::Sgd;
  settings.lr = keys.real("lr", sgd ? 0.1 : adamw_lr, 1e-9, 100);
  // With lr × decay much below 3e-4, a wrong decay would hide in the update's rounding.
  settings.weight_decay = keys.real("weight_decay", std::stod(significant(3e-4 / settings.lr)), 0, 1e6);
  if (sgd) {
    settings.momentum = keys.real("momentum", 0.9, 0, 0.999);
  } else if (keys.has("momentum")) {
    refuse("momentum is given, but only SGD has one; add optimizer=sgd, or remove momentum");
  }
  settings.clip_norm = keys.real("clip_norm", 0.25, 0, 1e9);
  return settings;
}

std::string read_data(KeyReader& keys, const Workload& workload) {
  const std::string given = keys.text("data", "synthetic");
  if (is_synthetic(given)) {
    keys.record("data", "synthetic", true);
    return {};
  }
  std::error_code error;
  const auto size = static_cast<int64_t>(fs::file_size(given, error));
  if (error || access(given.c_str(), R_OK) != 0) {
    refuse("data is ", quote(given), ", which is not a readable file; give a text file, or \"synthetic\"");
  }
  if (size <= workload.seq_len) {
    refuse("data ", quote(given), " has ", count_of(size, "byte"), ", but one row takes ", workload.seq_len + 1,
           "; use a longer file or a smaller seq_len");
  }
  if (workload.model.vocab < 256) {
    refuse("vocab is ", workload.model.vocab, ", but a text file is read as bytes; use a vocab of 256 or more");
  }
  std::string path = fs::absolute(given).lexically_normal().string();
  keys.record("data", path, false);
  return path;
}

void check_freeze(const Workload& workload) {
  const Architecture model(workload.model);
  for (const std::string& glob : workload.freeze) {
    if (std::ranges::none_of(model.parameters, [&](const ParameterSpec& p) { return glob_matches(glob, p.name); })) {
      refuse("freeze ", quote(glob), " matches no parameter of ", workload.model.name,
             R"(; use a glob such as "embed.*" or "layers.0.*")");
    }
  }
  if (std::ranges::none_of(model.parameters, [&](const ParameterSpec& p) { return workload.trains(p); })) {
    refuse("freeze ", quote(join(workload.freeze)), " leaves nothing to train; freeze fewer parameters");
  }
}

}  // namespace

const std::vector<std::string>& workload_keys() {
  static const std::vector<std::string> keys = {"model",   "layers",       "hidden",   "heads",     "kv_heads",
                                                "ffn",     "vocab",        "tied",     "precision", "optimizer",
                                                "lr",      "weight_decay", "momentum", "clip_norm", "batch",
                                                "seq_len", "seed",         "data",     "dropout",   "freeze"};
  return keys;
}

bool is_synthetic(const std::string& data) { return lower(trim(data)) == "synthetic"; }

Workload read_workload(KeyReader& keys, int64_t least_rows) {
  Workload workload;
  const ModelPreset& preset = read_preset(keys);
  workload.precision = static_cast<Precision>(keys.choice("precision", {"fp64", "fp32", "bf16"}, 1));
  constexpr int64_t largest_batch = 1 << 24;
  workload.batch = keys.integer("batch", std::clamp(least_rows, preset.batch, largest_batch), 1, largest_batch);
  workload.seq_len = keys.integer("seq_len", preset.seq_len, 2, 1 << 20);
  workload.model = read_dims(keys, preset.dims, workload.seq_len);
  workload.optimizer = read_optimizer(keys, preset.adamw_lr);
  workload.seed = static_cast<uint64_t>(keys.integer("seed", 0, 0, std::numeric_limits<int64_t>::max()));
  workload.text_file = read_data(keys, workload);
  workload.dropout = keys.real("dropout", 0, 0, 0.9);
  workload.freeze = keys.texts("freeze");
  check_freeze(workload);
  return workload;
}

}  // namespace isograd
