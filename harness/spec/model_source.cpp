#include "harness/spec/model_source.hpp"

#include <map>
#include <mutex>

#include "harness/spec/checkpoint.hpp"
#include "harness/spec/hf_config.hpp"
#include "harness/spec/key_reader.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

const ModelPreset* find_preset(const std::string& given) {
  const auto named = [&](const ModelPreset& preset) { return preset.dims.name == lower(trim(given)); };
  const auto found = std::ranges::find_if(model_presets(), named);
  return found == model_presets().end() ? nullptr : &*found;
}

/// As huggingface_hub chooses it.
fs::path hub_cache() {
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (const auto folder = environment_variable(name)) return expand_home(*folder);
  }
  const fs::path cache = environment_variable("XDG_CACHE_HOME").value_or("~/.cache");
  return expand_home(environment_variable("HF_HOME").value_or(cache / "huggingface")) / "hub";
}

fs::path find_snapshot(const std::string& name) {
  const bool is_hub_name =
      glob_matches("?([[:alnum:]]*([[:alnum:]._-])/)[[:alnum:]]*([[:alnum:]._-])", name) && !name.ends_with(".json");
  const fs::path repository = hub_cache() / ("models--" + join(split(name, '/'), "--"));
  std::error_code error;
  if (is_hub_name && fs::exists(repository / "refs" / "main", error)) {
    fs::path snapshot = repository / "snapshots" / trim(read_file(repository / "refs" / "main"));
    if (fs::exists(snapshot / "config.json") && !Checkpoint::files_in(snapshot).empty()) return snapshot;
  }
  const std::string download = fmt::format("hf download {} --include '*.json' --include '*.safetensors'", name);
  if (is_hub_name && (name.find('/') != std::string::npos || fs::exists(repository, error))) {
    refuse("it is no folder, and its weights are not in the Hugging Face cache, {}; run: {}",
           printable(hub_cache().string()), download);
  }
  if (!is_hub_name) refuse("there is no such folder or file");
  Strings names;
  for (const ModelPreset& preset : model_presets()) names.push_back(preset.dims.name);
  const std::string fix = suggest(name, names);
  refuse("it is no built-in model, folder or cached hub model; {}{} For a hub model, run: {}", fix,
         fix.ends_with('?') ? "" : ".", download);
}

/// For case ids. A cache's folders are named after commits, which say nothing.
std::string name_of(const fs::path& config) {
  const fs::path folder = config.parent_path();
  std::string name = (config.filename() == "config.json" ? folder.filename() : config.stem()).string();
  if (folder.parent_path().filename() == "snapshots") {
    name = folder.parent_path().parent_path().filename().string();
    if (const size_t dashes = name.rfind("--"); dashes != std::string::npos) name.erase(0, dashes + 2);
  }
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-'; }, '_');
  return name;
}

ModelSource read_model(const std::string& key) {
  std::error_code error;
  const fs::path place = fs::exists(key, error) ? fs::path(key) : find_snapshot(key);
  const bool is_folder = fs::is_directory(place);
  const fs::path path = is_folder ? place / "config.json" : place;
  if (!fs::exists(path)) refuse("the folder has no config.json; give the one that save_pretrained() wrote");
  if (path.extension() != ".json") refuse("give the folder that holds it and config.json");
  HfConfig config = read_hf_config(path);
  config.dims.name = name_of(path);
  config.dims.is_preset = false;
  const std::vector<fs::path> files = is_folder ? Checkpoint::files_in(place) : std::vector<fs::path>{};
  int64_t seq_len = 128;
  for (const int64_t most : {config.window, config.dims.positions})
    seq_len = most > 1 ? std::min(seq_len, most) : seq_len;
  // Trained weights get a fine-tuning rate.
  ModelSource source{key, {config.dims, 4, seq_len, files.empty() ? 3e-4 : 1e-4}, config.window};
  if (!files.empty()) source.checkpoint = std::make_shared<Checkpoint>(files, config.dims);
  return source;
}

}  // namespace

ModelSource find_model(const std::string& given) {
  static std::mutex mutex;
  static std::map<std::string, ModelSource> known;
  const std::scoped_lock lock(mutex);
  if (const ModelPreset* preset = find_preset(given))
    return known.try_emplace(preset->dims.name, ModelSource{preset->dims.name, *preset}).first->second;
  try {
    std::string key = trim(given);
    if (std::error_code error; fs::exists(expand_home(key), error)) {
      key = fs::absolute(expand_home(key)).lexically_normal().string();
      if (key.ends_with('/')) key.pop_back();
    }
    if (!known.contains(key)) known.emplace(key, read_model(key));
    return known.at(key);
  } catch (const std::runtime_error& error) {
    blame("model", "model {}: {}", quote(given), error.what());
  }
}

std::string model_from(const fs::path& folder, const std::string& given) {
  std::error_code error;
  const bool is_path = find_preset(given) == nullptr && !trim(given).empty() && fs::exists(folder / trim(given), error);
  return is_path ? (folder / trim(given)).string() : given;
}

}  // namespace isograd
