#include "harness/telemetry/sampler.hpp"

#include "harness/support/system.hpp"
#include "harness/support/text.hpp"

namespace isograd {

Sampler::Sampler() {
  try {
    nvml_.emplace();
  } catch (const std::runtime_error& error) {
    missing_["gpus"] = error.what();
  }
  try {
    rapl_.emplace(environment_variable("ISOGRAD_POWERCAP").value_or("/sys/class/powercap"));
  } catch (const std::runtime_error& error) {
    missing_["cpu_joules"] = error.what();
  }
}

Sample Sampler::take() {
  Sample sample{seconds_now(), {}, {}, missing_, host_name()};
  try {
    if (rapl_) sample.cpu_joules = rapl_->joules();
  } catch (const std::runtime_error& error) {
    sample.missing["cpu_joules"] = error.what();
  }
  if (!nvml_) return sample;
  for (const Nvml::Device& device : nvml_->devices()) sample.gpus.push_back(nvml_->read(device));
  return sample;
}

Strings assumed_gpus() {
  const std::string list = environment_variable("ISOGRAD_ASSUME_GPUS").value_or("");
  return list.empty() ? Strings{} : split(list, ',');
}

std::vector<int> visible_gpus(const Strings& uuids) {
  std::vector<int> indices(uuids.size());
  std::iota(indices.begin(), indices.end(), 0);
  const std::optional<std::string> list = environment_variable("CUDA_VISIBLE_DEVICES");
  if (!list) return indices;
  std::vector<int> visible;
  for (const std::string& word : split(*list, ',')) {
    const auto named = std::ranges::find_if(indices, [&](int index) {
      return parse_integer(trim(word)) == index ||
             (trim(word).starts_with("GPU-") && uuids[index].starts_with(trim(word)));
    });
    if (named == indices.end()) break;
    if (!contains(visible, *named)) visible.push_back(*named);
  }
  return visible;
}

}  // namespace isograd
