#include "harness/spec/case.hpp"

#include "harness/spec/checkpoint.hpp"
#include "harness/spec/fault_catalog.hpp"
#include "harness/spec/key_reader.hpp"
#include "harness/spec/token_file.hpp"
#include "harness/spec/workload_keys.hpp"
#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"

namespace isograd {
namespace {

/// For a value with parts, whose messages do not start with its key.
template <class Read>
auto blaming(const char* key, Read read) {
  try {
    return read();
  } catch (const UsageError& error) {
    throw KeyError(key, error.what());
  }
}

/// A layout from the command line of another system may end in a carriage return, which is no reason to refuse it.
std::string layout_text(KeyReader& keys, const char* key) {
  return keys.has(key) && keys.raw(key).is_string() ? keys.raw(key).get<std::string>() : keys.text(key, "single");
}

void read_engine(KeyReader& keys, Case& c) {
  c.engine = &engines()[keys.choice("engine", engine_names())];
  for (const EngineSpec& engine : engines()) {
    for (const auto& [key, choices, compiles] : engine.options) {
      if (&engine != c.engine && keys.has(key))
        blame(key, "{0} is given, but only the {1} engine has it; add --engine {1}, or remove {0}", key, engine.name);
      if (&engine == c.engine && choices.empty()) keys.boolean(key, false);
      if (keys.has(key) && !choices.empty()) keys.choice(key, choices);
    }
  }
}

void read_layouts(KeyReader& keys, Case& c) {
  const auto world = static_cast<int>(keys.integer("world", 0, 1, largest_world));
  c.layout = parse_layout(layout_text(keys, "layout"), world > 0 ? std::optional(world) : std::nullopt);
  keys.record("layout", c.layout.text(), false);
  keys.record("world", c.layout.world_size(), true);
  if (!keys.has("resume_from")) {
    if (keys.has("resume_step"))
      blame("resume_step", "resume_step is given, but nothing is resumed; add resume_from with a layout");
    return;
  }
  const std::string text = layout_text(keys, "resume_from");
  const bool is_open = join(layout_items(text)).find("-1") != std::string::npos;
  c.resume_from = blaming(
      "resume_from", [&] { return parse_layout(text, is_open ? std::optional(c.layout.world_size()) : std::nullopt); });
  keys.record("resume_from", c.resume_from->text(), false);
  c.resume_step = static_cast<int>(keys.integer("resume_step", 1, 1, 100000));
}

/// The fewest rows with which the layout has its default micro-batches.
int64_t rows_wanted(const Layout& layout) {
  const int open = layout.pp > 1 ? 2 * layout.pp : 1;
  return int64_t{layout.dp()} * layout.accumulate * (layout.microbatches > 0 ? layout.microbatches : open);
}

void read_sketching(KeyReader& keys, Case& c) {
  // Whole gradients show more, so they are written for as long as that is cheap.
  constexpr int64_t most_whole_parameters = 250'000'000;
  if (keys.has("sketch") && keys.raw("sketch") != "auto") {
    c.sketch = keys.boolean("sketch", false);
    keys.record("sketch", c.sketch, false);
  } else {
    c.sketch = Architecture(c.workload.model).parameter_count() > most_whole_parameters;
  }
  if (keys.has("whole")) c.whole = keys.texts("whole");
}

void read_procedure(KeyReader& keys, Case& c) {
  c.steps = static_cast<int>(
      keys.integer("steps", std::max(3, c.resume_step + 2) + int{c.workload.overflow_step >= 0}, 1, 100000));
  if (c.resume_from && c.resume_step >= c.steps) {
    blame("resume_step",
          "resume_step is {}, but the run ends after {}, so nothing would be resumed; use steps={} or more",
          c.resume_step, count_of(c.steps, "step"), c.resume_step + 1);
  }
  c.warmup_steps = static_cast<int>(keys.integer("warmup_steps", 1, 0, 100000));
  c.timed_steps = static_cast<int>(keys.integer("timed_steps", 3, 0, 100000));
  read_sketching(keys, c);
  c.gate_balance = keys.boolean("gate_balance", false);
  // Compiling is one long wait with nothing to show for it.
  c.timeout = keys.real("timeout", c.engine->compiles || is_compiled(keys.resolved()) ? 900 : 120, 0.1, 1e6);
}

Expectation read_expectation(const Json& given) {
  require_keys(given, {"status", "finding", "reason"}, "\"expect\"");
  KeyReader keys(given);
  const Strings statuses = {"pass", "fail", "error", "unsupported"};
  if (!keys.has("status")) refuse(R"("expect" has no status; add "status" with {})", join(statuses, ", ", " or "));
  Expectation expect{statuses[keys.choice("status", statuses)], keys.texts("finding"),
                     join(split(keys.prose("reason"), '\n'), " ")};
  for (std::string& code : expect.findings) code = lower(trim(code));
  if (expect.status != "pass" && trim(expect.reason).empty()) {
    refuse(R"("expect" says {} with no reason; add "reason", so that readers of the report know why)",
           quote(expect.status));
  }
  if (expect.status == "pass" && !expect.findings.empty()) {
    refuse("\"expect\" names a finding, but a pass has none; use the status fail or error, or remove \"finding\"");
  }
  return expect;
}

std::string id_part(const std::string& key, const Json& value) {
  if (key == "optimizer") return value.get<std::string>();
  if (key == "inject") return "inject-" + value.get<std::string>();
  if (value.is_boolean()) return value.get<bool>() ? key : "un" + key;
  std::string text = value.is_array() ? join(value.get<Strings>(), "+") : dump(value);
  if (key == "data" || key == "tokens") text = fs::path(value.get<std::string>()).filename().string();
  std::erase_if(text, [](char c) { return c == '"' || c == '*'; });
  std::ranges::replace_if(text, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-' && c != '+'; }, '_');
  return fmt::format("{}{}{}", key, value.is_number() ? "" : "-", text);
}

std::string make_id(const Case& c) {
  Strings parts = {c.engine->name, c.workload.model.name, c.config["precision"].get<std::string>(), c.layout.slug()};
  if (c.resume_from) parts.push_back("from-" + c.resume_from->slug());
  const auto name = c.config["name"].get<std::string>();
  // How long a case runs and how it is supervised do not make it another case.
  const Strings silent = {"engine",       "model",       "precision",    "layout",  "resume_from", "name",  "steps",
                          "warmup_steps", "timed_steps", "gate_balance", "timeout", "expect",      "whole", "optional"};
  for (const std::string& key : case_keys()) {
    if (name.empty() && contains(c.chosen, key) && !contains(silent, key)) parts.push_back(id_part(key, c.config[key]));
  }
  if (!name.empty()) parts.push_back(name);
  return join(parts, ".");
}

void add_expectation(KeyReader& keys, Case& c) {
  if (!keys.has("expect")) return;
  c.expect = blaming("expect", [&] { return read_expectation(keys.raw("expect")); });
  keys.record("expect", keys.raw("expect"), false);
}

Case resolve_command(KeyReader& keys) {
  static const EngineSpec engine{.name = script_engine, .cpu_backend = "gloo"};
  Case c;
  c.engine = &engine;
  const std::string name = keys.text("name", "");
  const Script& script = c.script.emplace(read_command(keys));
  add_expectation(keys, c);
  c.optional = keys.has("optional") && keys.boolean("optional", false);
  c.config = keys.resolved();
  c.chosen = keys.chosen();
  c.id = script.id();
  for (const char* key : {"world", "args", "at", "baseline_ranks"}) {
    if (name.empty() && contains(c.chosen, key)) c.id += '.' + id_part(key, c.config[key]);
  }
  if (!name.empty()) c.id += '.' + name;
  return c;
}

}  // namespace

bool takes_key(const Json& keys, const std::string& key) {
  const bool is_shared = contains(Strings{"name", "expect", "optional", "world", "steps", "timeout", "precision"}, key);
  return is_shared || contains(command_keys(), key) == !keys.value("command", Json()).is_null();
}

bool Case::sketches(const ParameterSpec& parameter) const {
  // A sketch has 4096 values. Copies that tp ranks each compute may differ by rounding, which no digest could tell.
  // Muon's update cannot be judged from a sample.
  return sketch && workload.trains(parameter) && !workload.optimizer.orthogonalises(parameter) &&
         parameter.shape.size() == 2 && elements(parameter.shape) > 4096 && parameter.split_dim >= 0 &&
         std::ranges::none_of(whole, [&](const std::string& glob) { return glob_matches(glob, parameter.name); });
}

const Strings& case_keys() {
  static const Strings keys = [] {
    Strings all = {"layout", "world", "engine", "name"};
    append(all, engine_keys());
    append(all, workload_keys());
    append(all, {"resume_from", "resume_step", "steps", "warmup_steps", "timed_steps", "sketch", "whole",
                 "gate_balance", "timeout", "inject", "expect", "optional"});
    std::ranges::copy_if(command_keys(), std::back_inserter(all),
                         [known = all](const std::string& key) { return !contains(known, key); });
    return all;
  }();
  return keys;
}

std::vector<Json> with_overrides(const Json& keys, const Json& overrides) {
  std::vector<Json> results;
  // Such a command stands beside an engine's cases, and cannot follow them to another model or layout.
  if (keys.contains("command") && KeyReader(keys).boolean("optional", false) &&
      overrides.size() > overrides.count("steps") + overrides.count("timeout"))
    return results;
  for (const std::string& engine : split(overrides.value("engine", ""), ',')) {
    Json& result = results.emplace_back(keys);
    if (overrides.contains("engine") && keys.contains("engine") &&
        lower(trim(keys["engine"].is_string() ? keys["engine"].get<std::string>() : "")) != lower(trim(engine))) {
      if (KeyReader(keys).boolean("optional", false)) {
        results.pop_back();
        continue;
      }
      for (const std::string& key : engine_keys()) result.erase(key);
      result.erase("expect");
    }
    if (overrides.contains("engine")) result.erase("optional");
    result.update(overrides);
    if (overrides.contains("engine")) result["engine"] = engine;
  }
  return results;
}

Case resolve_case(const Json& keys) {
  require_keys(keys, case_keys(), "a case");
  KeyReader reader(keys);
  for (const auto& [key, value] : keys.items()) {
    if (value.is_null() || takes_key(keys, key)) continue;
    blame(key, "{} is given, but only a case with {} command has it; remove it", key,
          reader.has("command") ? "no" : "a");
  }
  if (reader.has("command")) return resolve_command(reader);
  Case c;
  read_engine(reader, c);
  reader.text("name", "");
  read_layouts(reader, c);
  c.workload = read_workload(reader, std::max(rows_wanted(c.layout), c.resume_from ? rows_wanted(*c.resume_from) : 1));
  fit_layout(c.layout, c.workload);
  if (Layout* earlier = c.resume_from ? &*c.resume_from : nullptr)
    blaming("resume_from", [&] { fit_layout(*earlier, c.workload); });
  read_procedure(reader, c);
  if (reader.has("inject")) {
    c.inject = fault_names()[reader.choice("inject", fault_names())];
    reader.record("inject", c.inject, false);
  }
  add_expectation(reader, c);
  c.optional = reader.has("optional") && reader.boolean("optional", false);
  c.config = reader.resolved();
  c.chosen = reader.chosen();
  c.id = make_id(c);
  return c;
}

Case resolve_traced_case(const fs::path& trace, Json keys) {
  require_keys(keys, case_keys(), "a case");
  if (!keys.contains("timed_steps") && !fs::exists(trace / "timed")) keys["timed_steps"] = 0;
  const EngineSpec& engine = engine_named(keys["engine"].is_string() ? keys["engine"].get<std::string>() : "");
  if (!contains(engine_names(), engine.name)) keys.erase("engine");
  Case c = resolve_case(keys);
  c.engine = &engine;
  return c;
}

Json subject_config(const Case& c) {
  Json config = c.config;
  for (const char* key : {"inject", "expect", "optional", "name"}) config.erase(key);
  return config;
}

Json portable_config(const Case& c) {
  Json config = subject_config(c);
  config.erase("engine");
  for (const std::string& key : engine_keys()) config.erase(key);
  return config;
}

std::string workload_hash(const Case& c) {
  Json identity;
  for (const std::string& key : workload_keys()) identity[key] = c.config.value(key, Json());
  // Newer keys count only where they are used, so that older hashes hold.
  for (auto key = std::ranges::find(workload_keys(), "comm_precision"); key != workload_keys().end(); ++key) {
    if (!contains(c.chosen, *key)) identity.erase(*key);
  }
  // Files count by what they hold, not by where they lie.
  const Workload& workload = c.workload;
  if (!workload.text_file.empty()) identity["data"] = hash_text(read_file(workload.text_file));
  if (workload.token_file) identity["tokens"] = workload.token_file->identity();
  if (const ModelDims& dims = workload.model; !dims.is_preset) {
    const RopeSettings& rope = dims.rope;
    identity["model"] = {dims.is_llama(),
                         dims.positions,
                         dims.head_dim(),
                         dims.norm_epsilon,
                         dims.qkv_bias,
                         dims.out_bias,
                         dims.mlp_bias,
                         rope.theta,
                         rope.scaling,
                         rope.factor,
                         rope.scaling == "default" ? 0 : rope.trained_positions,
                         rope.slow_turns,
                         rope.fast_turns,
                         rope.whole_pairs,
                         rope.gain,
                         workload.checkpoint ? workload.checkpoint->identity() : 0};
    const ExpertDims& experts = dims.experts;
    if (dims.head_norms) identity["head_norms"] = true;
    if (dims.has_experts()) {
      identity["mixture"] = {experts.count,   experts.top_k,        experts.shared_ffn, experts.normalised,
                             experts.balance, experts.dense_layers, experts.dense_ffn};
    }
  }
  return hash_name(hash_text(dump(identity)));
}

Strings reproduce_arguments(const Case& c) {
  Strings arguments = {"--model", c.config["model"].get<std::string>(), "--layout", c.layout.text()};
  for (const std::string& key : c.chosen) {
    if (contains(Strings{"model", "layout", "expect", "optional"}, key)) continue;
    const Json& value = c.config[key];
    const std::string text = value.is_string() ? value.get<std::string>() : dump(value);
    if (contains(Strings{"engine", "precision", "inject", "steps", "seed", "timeout"}, key)) {
      append(arguments, {"--" + key, text});
    } else {
      append(arguments, {"--set", fmt::format("{}={}", key, text)});
    }
  }
  return arguments;
}

}  // namespace isograd
