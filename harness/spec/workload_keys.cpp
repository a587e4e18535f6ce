#include "harness/spec/workload_keys.hpp"

#include <unistd.h>

#include <bit>
#include <limits>

#include "harness/spec/model_source.hpp"
#include "harness/spec/token_file.hpp"
#include "harness/support/error.hpp"

namespace isograd {
namespace {

ModelSource read_source(KeyReader& keys) {
  const std::string& usual = model_presets().front().dims.name;
  const bool is_text = keys.has("model") && keys.raw("model").is_string();
  ModelSource source = find_model(is_text ? keys.raw("model").get<std::string>() : keys.text("model", usual));
  keys.record("model", source.key, source.key == usual);
  return source;
}

/// What a config or a checkpoint rules out, though a preset would allow it.
void check_source(const KeyReader& keys, const ModelSource& source, const Workload& workload) {
  const ModelDims& own = source.preset.dims;
  if (source.window > 0 && workload.seq_len > source.window) {
    blame("seq_len",
          "seq_len is {}, but {} has a sliding_window of {}, which isograd does not compute; use seq_len={} or less",
          workload.seq_len, own.name, source.window, source.window);
  }
  if (!source.checkpoint) return;
  if (workload.model.positions > own.positions)
    blame("seq_len", "seq_len is {}, but {} has {} positions; use no more", workload.seq_len, own.name, own.positions);
  if (workload.model.layers > own.layers)
    blame("layers", "layers is {}, but {} has weights for {}; use no more", workload.model.layers, own.name,
          own.layers);
  for (const char* key : {"hidden", "heads", "kv_heads", "ffn", "vocab", "tied", "experts", "shared_ffn"}) {
    if (!contains(keys.chosen(), key)) continue;
    blame(key,
          "{} is {}, which the weights of {} do not fit; remove {}, or give its config.json as the model, for seeded "
          "weights",
          key, dump(keys.resolved()[key]), own.name, key);
  }
}

bool read_comm_precision(KeyReader& keys, Precision precision) {
  if (!keys.has("comm_precision") || keys.choice("comm_precision", {"fp32", "bf16"}) == 0) return false;
  if (!works_in_bf16(precision))
    blame("comm_precision", "comm_precision is bf16, which only a bf16 or fp8 case can use; add precision=bf16");
  return true;
}

std::shared_ptr<const TokenFile> read_tokens(KeyReader& keys, const Workload& workload) {
  if (!keys.has("tokens")) return nullptr;
  const std::string given = keys.text("tokens", "");
  if (!workload.text_file.empty()) blame("tokens", "tokens and data are both given; keep one");
  try {
    const fs::path path = fs::absolute(expand_home(given)).lexically_normal();
    if (!fs::is_regular_file(path)) refuse("there is no such file");
    std::shared_ptr<const TokenFile> file = TokenFile::open(path);
    file->require_fits(workload.model.vocab, workload.seq_len);
    keys.record("tokens", path.string(), false);
    return file;
  } catch (const std::runtime_error& error) {
    blame("tokens", "tokens {}: {}", quote(given), error.what());
  }
}

void read_attention(KeyReader& keys, ModelDims& dims) {
  if (!dims.has_attention()) {
    if (keys.has("heads") || keys.has("kv_heads"))
      refuse("{} has no attention, so it has no heads; remove heads and kv_heads", dims.name);
    return;
  }
  dims.heads = keys.integer("heads", dims.heads, 1, 4096);
  dims.kv_heads = keys.integer("kv_heads", dims.is_llama() ? dims.kv_heads : dims.heads, 1, 4096);
  if (dims.head_size == 0 && dims.hidden % dims.heads != 0) {
    blame("hidden", "hidden is {}, which {} heads do not divide; use a multiple of {}", dims.hidden, dims.heads,
          dims.heads);
  }
  if (dims.heads % dims.kv_heads != 0) {
    blame("kv_heads", "kv_heads is {}, which does not divide the {} heads; use a divisor of {}", dims.kv_heads,
          dims.heads, dims.heads);
  }
  if (dims.is_llama() && dims.head_dim() % 2 != 0) {
    blame("hidden", "hidden {} over {} heads is {} a head, but RoPE turns pairs; use a multiple of {} for hidden",
          dims.hidden, dims.heads, dims.head_dim(), 2 * dims.heads);
  }
}

void read_experts(KeyReader& keys, ModelDims& dims) {
  ExpertDims& experts = dims.experts;
  if (!dims.has_experts()) {
    for (const char* key : {"experts", "top_k", "shared_ffn", "balance", "idle_experts"}) {
      if (keys.has(key))
        blame(key, "{} is given, but {} has no experts; remove it, or use a model such as moe-tiny", key, dims.name);
    }
    return;
  }
  experts.count = keys.integer("experts", experts.count, 2, 1024);
  experts.top_k = keys.integer("top_k", experts.top_k, 1, 1024);
  if (experts.top_k > experts.count)
    blame("top_k", "top_k is {}, but there are {} experts; use no more", experts.top_k, experts.count);
  experts.shared_ffn = keys.integer("shared_ffn", experts.shared_ffn, 0, 1 << 20);
  experts.balance = keys.real("balance", experts.balance, 0, 100);
  experts.idles = keys.boolean("idle_experts", experts.idles);
  // Fewer layers than the config has may leave none with experts.
  if (std::ranges::count_if(experts.dense_layers, [&](int64_t layer) { return layer < dims.layers; }) == dims.layers)
    blame("layers", "none of the first {} of {} has experts; use more", count_of(dims.layers, "layer"), dims.name);
}

void read_scaler(KeyReader& keys, Workload& workload) {
  if (workload.precision != Precision::Fp16) {
    for (const char* key : {"loss_scale", "growth_interval", "overflow_step"}) {
      if (keys.has(key))
        blame(key, "{} is given, but only fp16 scales its loss; add precision=fp16, or remove it", key);
    }
    return;
  }
  // GradScaler's 65536 would have a small batch skip all the steps that are judged.
  const auto tokens = static_cast<uint64_t>(workload.batch * workload.seq_len);
  const auto usual = static_cast<int64_t>(std::min<uint64_t>(std::bit_ceil(16 * tokens), 65536));
  const int64_t scale = keys.integer("loss_scale", usual, 1, int64_t{1} << 40);
  if (!std::has_single_bit(static_cast<uint64_t>(scale)))
    blame("loss_scale", "loss_scale is {}, but only a power of two scales without rounding; use {}", scale,
          std::bit_floor(static_cast<uint64_t>(scale)));
  workload.scaler = {static_cast<double>(scale), static_cast<int>(keys.integer("growth_interval", 2000, 1, 1 << 30))};
  workload.overflow_step = static_cast<int>(keys.integer("overflow_step", 1, -1, 100000));
}

ModelDims read_dims(KeyReader& keys, ModelDims dims, int64_t seq_len) {
  dims.layers = keys.integer("layers", dims.layers, 1, 1024);
  // A norm over fewer values leaves too little of its input for a gradient to be judged.
  dims.hidden = keys.integer("hidden", dims.hidden, 8, 1 << 17);
  read_attention(keys, dims);
  dims.ffn = keys.integer("ffn", dims.ffn, 1, 1 << 20);
  read_experts(keys, dims);
  dims.vocab = keys.integer("vocab", dims.vocab, 2, 1 << 22);
  dims.tied = keys.boolean("tied", dims.tied);
  if (dims.positions > 0) dims.positions = std::max(dims.positions, seq_len);
  return dims;
}

OptimizerSettings read_optimizer(KeyReader& keys, double adamw_lr) {
  OptimizerSettings settings;
  settings.kind = static_cast<OptimizerKind>(keys.choice("optimizer", {"adamw", "sgd", "muon"}));
  const bool sgd = settings.kind == OptimizerKind::Sgd;
  settings.lr = keys.real("lr", sgd ? 0.1 : adamw_lr, 1e-9, 100);
  // With lr × decay much below 3e-4, a wrong decay would hide in the update's rounding.
  settings.weight_decay = keys.real("weight_decay", std::stod(significant(3e-4 / settings.lr)), 0, 1e6);
  if (sgd) {
    settings.momentum = keys.real("momentum", 0.9, 0, 0.999);
  } else if (keys.has("momentum")) {
    blame("momentum", "momentum is given, but only SGD's can be set; add optimizer=sgd, or remove momentum");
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
    blame("data", R"(data is {}, which is not a readable file; give a text file, or "synthetic")", quote(given));
  }
  if (size <= workload.seq_len) {
    blame("data", "data {} has {}, but one row takes {}; use a longer file or a smaller seq_len", quote(given),
          count_of(size, "byte"), workload.seq_len + 1);
  }
  if (workload.model.vocab < 256) {
    blame("vocab", "vocab is {}, but a text file is read as bytes; use a vocab of 256 or more", workload.model.vocab);
  }
  std::string path = fs::absolute(given).lexically_normal().string();
  keys.record("data", path, false);
  return path;
}

void check_freeze(const Workload& workload) {
  const Architecture model(workload.model);
  for (const std::string& glob : workload.freeze) {
    if (std::ranges::none_of(model.parameters, [&](const ParameterSpec& p) { return glob_matches(glob, p.name); })) {
      blame("freeze", R"(freeze {} matches no parameter of {}; use a glob such as "embed.*" or "layers.0.*")",
            quote(glob), workload.model.name);
    }
  }
  if (std::ranges::none_of(model.parameters, [&](const ParameterSpec& p) { return workload.trains(p); })) {
    blame("freeze", "freeze {} leaves nothing to train; freeze fewer parameters", quote(join(workload.freeze)));
  }
}

}  // namespace

const Strings& workload_keys() {
  static const Strings keys = {
      "model",      "layers",          "hidden",       "heads",      "kv_heads",     "ffn",          "vocab",
      "tied",       "precision",       "optimizer",    "lr",         "weight_decay", "momentum",     "clip_norm",
      "batch",      "seq_len",         "seed",         "data",       "dropout",      "freeze",       "comm_precision",
      "tokens",     "experts",         "top_k",        "shared_ffn", "balance",      "idle_experts", "packing",
      "loss_scale", "growth_interval", "overflow_step"};
  return keys;
}

bool is_synthetic(const std::string& data) { return lower(trim(data)) == "synthetic"; }

Workload read_workload(KeyReader& keys, int64_t least_rows) {
  Workload workload;
  const ModelSource source = read_source(keys);
  const ModelPreset& preset = source.preset;
  workload.checkpoint = source.checkpoint;
  workload.precision = static_cast<Precision>(keys.choice("precision", {"fp64", "fp32", "bf16", "fp16", "fp8"}, 1));
  workload.bf16_messages = read_comm_precision(keys, workload.precision);
  constexpr int64_t largest_batch = 1 << 24;
  workload.batch = keys.integer("batch", std::clamp(least_rows, preset.batch, largest_batch), 1, largest_batch);
  workload.seq_len = keys.integer("seq_len", preset.seq_len, 2, 1 << 20);
  workload.model = read_dims(keys, preset.dims, workload.seq_len);
  check_source(keys, source, workload);
  workload.optimizer = read_optimizer(keys, preset.adamw_lr);
  workload.seed = static_cast<uint64_t>(keys.integer("seed", 0, 0, std::numeric_limits<int64_t>::max()));
  workload.text_file = read_data(keys, workload);
  workload.token_file = read_tokens(keys, workload);
  workload.packing = keys.has("packing") && keys.boolean("packing", false);
  read_scaler(keys, workload);
  workload.dropout = keys.real("dropout", 0, 0, 0.9);
  workload.freeze = keys.texts("freeze");
  check_freeze(workload);
  return workload;
}

}  // namespace isograd
