#include "harness/plan/case.hpp"

#include <iomanip>

#include "harness/plan/checkpoint.hpp"
#include "harness/plan/fault_catalog.hpp"
#include "harness/plan/key_reader.hpp"
#include "harness/plan/token_file.hpp"
#include "harness/plan/workload_keys.hpp"
#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"

namespace isograd {
namespace {

using Words = std::vector<std::string>;

bool among(const std::string& word, const Words& words) { return std::ranges::count(words, word) > 0; }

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
  c.engine = engine_names()[keys.choice("engine", engine_names())];
  for (const auto& [key, option] : {std::pair("compile", &c.compile), {"compiled_autograd", &c.compiled_autograd}}) {
    if (!c.is_native()) {
      *option = keys.boolean(key, false);
    } else if (keys.has(key)) {
      refuse(key, " is given, but only the pytorch engine has it; add --engine pytorch, or remove ", key);
    }
  }
  if (!keys.has("kernels")) return;
  if (!c.is_native()) refuse("kernels is given, but only the native engine has its own; remove kernels");
  c.plain_kernels = keys.choice("kernels", {"fused", "plain"}) == 1;
}

void read_layouts(KeyReader& keys, Case& c) {
  const auto world = static_cast<int>(keys.integer("world", 0, 1, largest_world));
  c.layout = parse_layout(layout_text(keys, "layout"), world > 0 ? std::optional(world) : std::nullopt);
  keys.record("layout", c.layout.text(), false);
  keys.record("world", c.layout.world_size(), true);
  if (!keys.has("resume_from")) {
    if (keys.has("resume_step")) refuse("resume_step is given, but nothing is resumed; add resume_from with a layout");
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
  c.steps = static_cast<int>(keys.integer("steps", std::max(3, c.resume_step + 2), 1, 100000));
  if (c.resume_from && c.resume_step >= c.steps) {
    refuse("resume_step is ", c.resume_step, ", but the run ends after ", count_of(c.steps, "step"),
           ", so nothing would be resumed; use steps=", c.resume_step + 1, " or more");
  }
  c.warmup_steps = static_cast<int>(keys.integer("warmup_steps", 1, 0, 100000));
  c.timed_steps = static_cast<int>(keys.integer("timed_steps", 3, 0, 100000));
  read_sketching(keys, c);
  c.gate_balance = keys.boolean("gate_balance", false);
  // Compiling is one long wait with nothing to show for it.
  c.timeout = keys.real("timeout", c.compile || c.compiled_autograd ? 900 : 120, 0.1, 1e6);
}

Expectation read_expectation(const Json& given) {
  require_keys(given, {"status", "finding", "reason"}, "\"expect\"");
  KeyReader keys(given);
  const Words statuses = {"pass", "fail", "error", "unsupported"};
  if (!keys.has("status")) refuse("\"expect\" has no status; add \"status\" with ", join(statuses, ", ", " or "));
  Expectation expect{statuses[keys.choice("status", statuses)], keys.texts("finding"), keys.text("reason", "")};
  for (std::string& code : expect.findings) code = lower(trim(code));
  if (expect.status != "pass" && trim(expect.reason).empty()) {
    refuse("\"expect\" says ", quote(expect.status),
           " with no reason; add \"reason\", so that readers of the report know why");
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
  std::string text = value.is_array() ? join(value.get<Words>(), "+") : dump(value);
  if (key == "data" || key == "tokens") text = fs::path(value.get<std::string>()).filename().string();
  std::erase_if(text, [](char c) { return c == '"' || c == '*'; });
  std::ranges::replace_if(text, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-' && c != '+'; }, '_');
  return cat(key, value.is_number() ? "" : "-", text);
}

std::string make_id(const Case& c) {
  Words parts = {c.engine, c.workload.model.name, c.config["precision"].get<std::string>(), c.layout.slug()};
  if (c.resume_from) parts.push_back("from-" + c.resume_from->slug());
  const auto name = c.config["name"].get<std::string>();
  // How long a case runs and how it is supervised do not make it another case.
  const Words silent = {"engine",       "model",       "precision",    "layout",  "resume_from", "name", "steps",
                        "warmup_steps", "timed_steps", "gate_balance", "timeout", "expect",      "whole"};
  for (const std::string& key : case_keys()) {
    if (name.empty() && among(key, c.chosen) && !among(key, silent)) parts.push_back(id_part(key, c.config[key]));
  }
  if (!name.empty()) parts.push_back(name);
  return join(parts, ".");
}

}  // namespace

bool Case::sketches(const ParameterSpec& parameter) const {
  // A sketch has 4096 values. Copies that tp ranks each compute may differ by rounding, which no digest could tell.
  return sketch && workload.trains(parameter) && parameter.shape.size() == 2 && elements(parameter.shape) > 4096 &&
         parameter.split_dim >= 0 &&
         std::ranges::none_of(whole, [&](const std::string& glob) { return glob_matches(glob, parameter.name); });
}

const std::vector<std::string>& case_keys() {
  static const Words keys = [] {
    Words all = {"layout", "world", "engine", "compile", "compiled_autograd", "kernels", "name"};
    all.insert(all.end(), workload_keys().begin(), workload_keys().end());
    all.insert(all.end(), {"resume_from", "resume_step", "steps", "warmup_steps", "timed_steps", "sketch", "whole",
                           "gate_balance", "timeout", "inject", "expect"});
    return all;
  }();
  return keys;
}

const std::vector<std::string>& engine_names() {
  static const Words names = {"native", "pytorch"};
  return names;
}

std::vector<Json> with_overrides(const Json& keys, const Json& overrides) {
  std::vector<Json> results;
  for (const std::string& engine : split(overrides.value("engine", ""), ',')) {
    Json& result = results.emplace_back(keys);
    if (overrides.contains("engine") && keys.contains("engine") &&
        lower(trim(keys["engine"].is_string() ? keys["engine"].get<std::string>() : "")) != lower(trim(engine))) {
      for (const char* key : {"compile", "compiled_autograd", "kernels", "expect"}) result.erase(key);
    }
    result.update(overrides);
    if (overrides.contains("engine")) result["engine"] = engine;
  }
  return results;
}

Case resolve_case(const Json& keys) {
  require_keys(keys, case_keys(), "a case");
  KeyReader reader(keys);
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
  if (reader.has("expect")) {
    c.expect = blaming("expect", [&] { return read_expectation(reader.raw("expect")); });
    reader.record("expect", reader.raw("expect"), false);
  }
  c.config = reader.resolved();
  c.chosen = reader.chosen();
  c.id = make_id(c);
  return c;
}

Case resolve_traced_case(const fs::path& trace, Json keys) {
  require_keys(keys, case_keys(), "a case");
  if (!keys.contains("timed_steps") && !fs::exists(trace / "timed")) keys["timed_steps"] = 0;
  if (keys["engine"] != "pytorch") keys.erase("engine");
  return resolve_case(keys);
}

Json subject_config(const Case& c) {
  Json config = c.config;
  for (const char* key : {"inject", "expect", "name"}) config.erase(key);
  return config;
}

std::string workload_hash(const Case& c) {
  Json identity;
  for (const std::string& key : workload_keys()) identity[key] = c.config.value(key, Json());
  // Newer keys count only where they are used, so that older hashes hold.
  for (const char* key : {"comm_precision", "tokens"}) {
    if (!among(key, c.chosen)) identity.erase(key);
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
  }
  return hash_name(hash_text(dump(identity)));
}

std::vector<std::string> reproduce_arguments(const Case& c) {
  Words arguments = {"--model", c.config["model"].get<std::string>(), "--layout", c.layout.text()};
  for (const std::string& key : c.chosen) {
    if (among(key, {"model", "layout", "expect"})) continue;
    const Json& value = c.config[key];
    const std::string text = value.is_string() ? value.get<std::string>() : dump(value);
    if (among(key, {"engine", "precision", "inject", "steps", "seed", "timeout"})) {
      arguments.insert(arguments.end(), {"--" + key, text});
    } else {
      arguments.insert(arguments.end(), {"--set", cat(key, '=', text)});
    }
  }
  return arguments;
}

}  // namespace isograd
