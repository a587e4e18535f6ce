#include "harness/search/ingredients.hpp"

#include <bit>
#include <map>

#include "harness/spec/fault_catalog.hpp"
#include "harness/support/text.hpp"

namespace isograd {
namespace {

constexpr int64_t most_tiny_parameters = 1'000'000;

std::string spelled_value(const Json& value) { return value.is_string() ? value.get<std::string>() : dump(value); }

/// From `least` upwards. Halving finds a large threshold in few rounds, and the last one shows that it is exact.
std::vector<int64_t> values_below(int64_t value, int64_t least) {
  std::vector<int64_t> values;
  for (const int64_t lower : {least, least + 1, value / 2, value * 3 / 4, value - 1}) {
    if (lower < value && lower >= (values.empty() ? least : values.back() + 1)) values.push_back(lower);
  }
  return values;
}

Edit setting(const std::string& key, const Json& value) {
  return [key, value](Draft& draft) { draft.keys[key] = value; };
}

Edit erasing(const Strings& keys) {
  return [keys](Draft& draft) {
    for (const std::string& key : keys) draft.keys.erase(key);
  };
}

class Parts {
 public:
  explicit Parts(const Case& c) : c_(c) {}

  std::vector<CasePart> list() {
    add_axes();
    add_layout_options();
    add_procedure();
    add_training();
    add_sizes();
    add_model();
    // All else that is not at its default.
    for (const std::string& key : c_.chosen) {
      const bool is_aside = contains(Strings{"layout", "name", "expect", "optional", "timeout", "resume_step"}, key);
      if (is_aside || contains(handled_, key)) continue;
      Strings keys = {key};
      if (key == "engine") append(keys, engine_keys());
      if (key == "resume_from") keys.emplace_back("resume_step");
      if (key == "precision") append(keys, {"loss_scale", "growth_interval", "overflow_step", "comm_precision"});
      add_key(key, {erasing(keys)});
      if (key == "resume_from" && c_.resume_from && c_.resume_from->text() != c_.layout.text()) add_earlier_layouts();
    }
    return std::move(all_);
  }

 private:
  void add_key(const std::string& key, std::vector<Edit> edits) {
    handled_.push_back(key);
    if (!edits.empty()) all_.push_back({key, spelled_value(c_.config.at(key)), std::move(edits)});
  }

  void add_count(const std::string& key, int64_t least) {
    std::vector<Edit> edits;
    for (const int64_t value : values_below(c_.config.value(key, least), least)) edits.push_back(setting(key, value));
    add_key(key, edits);
  }

  /// For a feature that is on by default.
  void add_switch(const std::string& key, const Json& off) {
    add_key(key, c_.config.value(key, off) == off ? std::vector<Edit>{} : std::vector{setting(key, off)});
  }

  void add_layout_count(const std::string& key, int Layout::* field, int least = 1) {
    std::vector<Edit> edits;
    for (const int64_t value : values_below(c_.layout.*field, least))
      edits.emplace_back([field, value](Draft& draft) { draft.layout.*field = static_cast<int>(value); });
    if (!edits.empty()) all_.push_back({key, fmt::to_string(c_.layout.*field), edits});
  }

  void add_axes() {
    for (const AxisSpec& spec : axis_table()) add_layout_count(spec.name, spec.degree);
    add_layout_count(expert_key, &Layout::ep);
    add_layout_count("zero", &Layout::zero, 0);
  }

  void add_layout_options() {
    const Layout plain;
    const std::map<std::string, Edit> resets = {
        {"wrap", [plain](Draft& draft) { draft.layout.wrap = plain.wrap; }},
        {"attention", [](Draft& draft) { draft.layout.ring = true; }},
        {"sp", [](Draft& draft) { draft.layout.sp = false; }},
        {"schedule", [plain](Draft& draft) { draft.layout.schedule = plain.schedule; }},
        {"stages", [](Draft& draft) { draft.layout.balanced = false; }},
        {"recompute", [](Draft& draft) { draft.layout.recompute = false; }},
        {"order", [](Draft& draft) { draft.layout.order.clear(); }}};
    for (const auto& [key, value] : parse_layout(spell_layout(c_.layout)).entries) {
      if (resets.contains(key)) all_.push_back({key, value, {resets.at(key)}});
      // An engine may refuse 1F1B so few micro-batches.
      if (key == "schedule" && c_.layout.schedule != ScheduleKind::GPipe)
        all_.back().edits.emplace_back([](Draft& draft) { draft.layout.schedule = ScheduleKind::GPipe; });
    }
    add_layout_count("chunks", &Layout::chunks);
    add_layout_count("microbatches", &Layout::microbatches);
    add_layout_count("accumulate", &Layout::accumulate);
  }

  void add_earlier_layouts() {
    const Layout earlier = c_.resume_from.value_or(Layout{});
    for (const Edit& edit : fewer_axes(earlier)) {
      Draft other(c_);
      other.layout = earlier;
      edit(other);
      all_.back().edits.push_back(setting("resume_from", spell_layout(other.layout)));
    }
  }

  void add_procedure() {
    add_count("resume_step", 1);
    add_count("steps", 1);
    add_count("timed_steps", 0);
  }

  void add_training() {
    add_switch("clip_norm", 0);
    add_switch("weight_decay", 0);
    add_switch("momentum", 0);
    if (c_.workload.optimizer.kind == OptimizerKind::Sgd) {
      handled_.emplace_back("optimizer");
    } else {
      const Edit plain_sgd = [](Draft& draft) { draft.keys.update({{"optimizer", "sgd"}, {"momentum", 0}}); };
      add_key("optimizer", {plain_sgd, setting("optimizer", "sgd")});
      if (c_.workload.optimizer.kind == OptimizerKind::Muon) all_.back().edits.push_back(erasing({"optimizer"}));
    }
    add_switch("overflow_step", -1);
  }

  /// Rows and widths shrink no further than the tiny models', below which rounding hides faults.
  void add_sizes() {
    add_count("layers", 1);
    add_switch("tied", false);
    add_switch("shared_ffn", 0);
    add_switch("balance", 0);
    add_switch("idle_experts", false);
    const Json usual = resolve_case(Json::object()).config;
    for (const char* key : {"batch", "seq_len", "hidden", "ffn", "vocab"}) {
      const auto value = c_.config.at(key).get<int64_t>();
      const auto least = usual.at(key).get<int64_t>();
      std::vector<Edit> edits;
      if (value > least) edits.push_back(setting(key, least));
      if (value / 2 > least) edits.push_back(setting(key, value / 2));
      if (value < least && contains(c_.chosen, key) && is_tiny(c_)) edits.push_back(erasing({key}));
      add_key(key, edits);
    }
  }

  void add_model() {
    const ModelDims& own = c_.workload.model;
    const auto plainness = [](const ModelDims& dims) {
      return std::tuple(dims.has_attention(), dims.has_experts(), dims.family == Family::Gpt2);
    };
    std::vector<ModelDims> tiny;
    for (const ModelPreset& preset : model_presets()) {
      if (Architecture(preset.dims).parameter_count() <= most_tiny_parameters) tiny.push_back(preset.dims);
    }
    std::ranges::stable_sort(tiny, {}, plainness);
    std::vector<Edit> edits;
    for (const ModelDims& dims : tiny) {
      if (dims.name == own.name || plainness(dims) > plainness(own)) break;
      edits.emplace_back([dims, own](Draft& draft) {
        erasing({"hidden", "heads", "kv_heads", "ffn", "vocab"})(draft);
        if (!dims.has_experts()) erasing({"experts", "top_k", "shared_ffn", "balance", "idle_experts"})(draft);
        if (!dims.has_experts()) draft.layout.ep = 1;
        draft.keys.update({{"model", dims.name},
                           {"layers", draft.keys.value("layers", own.layers)},
                           {"tied", draft.keys.value("tied", own.tied)}});
        // A real model's tokens do not fit a small vocabulary.
        if (own.vocab > dims.vocab) draft.keys.erase("tokens");
      });
    }
    const fs::path config = fs::path(c_.config.at("model").get<std::string>()) / "config.json";
    if (c_.workload.checkpoint && fs::exists(config)) edits.push_back(setting("model", config.string()));
    add_key("model", edits);
  }

  const Case& c_;
  std::vector<CasePart> all_;
  Strings handled_;
};

}  // namespace

Draft::Draft(const Case& c) : keys({{"model", c.config.at("model")}}), layout(c.layout) {
  for (const std::string& key : c.chosen) {
    if (!contains(Strings{"layout", "world", "name", "expect", "optional"}, key)) keys[key] = c.config.at(key);
  }
}

Case Draft::resolve() const {
  Layout own = layout;
  own.ep = std::gcd(own.ep, own.token_parts());
  const auto resolved = [&](const Layout& spelled) {
    Json all = keys;
    all["layout"] = spell_layout(spelled);
    return resolve_case(all);
  };
  Case c = resolved(own);
  require_fault_applies(c);
  if (own.pp == 1 || own.microbatches != 2 * own.pp) return c;
  // That is the default, so the text can do without it.
  own.microbatches = 0;
  return resolved(own);
}

std::vector<CasePart> parts_of(const Case& c) { return Parts(c).list(); }

std::vector<Edit> fewer_axes(const Layout& layout) {
  Axes used;
  for (const AxisSpec& spec : axis_table()) {
    if (layout.degree(spec.axis) > 1) used.push_back(spec.axis);
  }
  std::vector<Edit> edits;
  for (unsigned kept = 0; kept < 1U << used.size(); ++kept) {
    if (1 << std::popcount(kept) >= layout.world_size()) continue;
    edits.emplace_back([used, kept](Draft& draft) {
      for (size_t i = 0; i < used.size(); ++i) draft.layout.*spec_of(used[i]).degree = (kept >> i & 1U) != 0 ? 2 : 1;
      draft.layout.microbatches = std::min(draft.layout.microbatches, 4);
      draft.layout.ep = std::gcd(draft.layout.ep, draft.layout.token_parts());
    });
  }
  return edits;
}

bool is_tiny(const Case& c) {
  return Architecture(c.workload.model).parameter_count() <= 4 * most_tiny_parameters &&
         c.workload.batch * c.workload.seq_len <= 8192 && c.workload.model.hidden <= 128;
}

}  // namespace isograd
