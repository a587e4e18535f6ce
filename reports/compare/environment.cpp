#include "reports/compare/environment.hpp"

#include <set>

#include "harness/support/text.hpp"

namespace isograd {
namespace {

std::string text_of(const Json& value) {
  if (!value.is_array()) return value.is_string() ? value.get<std::string>() : dump(value);
  Strings items;
  for (const Json& item : value) items.push_back(text_of(item));
  return some_of(items, 8);
}

Json member(const Json& object, const char* key) { return object.contains(key) ? object[key] : Json(); }

std::string counted(const std::map<std::string, int>& counts) {
  Strings parts;
  for (const auto& [name, count] : counts) parts.push_back(count == 1 ? name : fmt::format("{} x {}", count, name));
  return join(parts);
}

std::map<std::string, int> devices_of(const Json& environment) {
  std::map<std::string, int> counts;
  for (const Json& device : member(environment, "devices")) {
    const Json cores = member(device, "cores");
    ++counts[fmt::format("{}{}", text_of(member(device, "name")),
                         cores.is_null() ? "" : fmt::format(" ({} cores)", dump(cores)))];
  }
  return counts;
}

/// UUIDs differ between any two hosts, so this counts the pairs of GPUs by their link.
std::string links_of(const Json& hosts) {
  std::map<std::string, int> counts;
  for (const Json& host : hosts) {
    std::ptrdiff_t row = 0;
    for (const Json& links : member(host, "links")) {
      for (auto link = links.begin(); link != links.end() && link - links.begin() < row; ++link)
        ++counts[text_of(*link)];
      ++row;
    }
  }
  return counted(counts);
}

}  // namespace

Facts environment_facts(const Report& report) {
  const Json& environment = report.environment;
  const bool benched =
      std::ranges::any_of(report.cases, [](const CaseResult& result) { return result.bench.has_value(); });
  Facts facts = {
      {"suite", report.suite}, {"timed by", benched ? "bench" : "run"}, {"devices", counted(devices_of(environment))}};
  for (const auto& [key, value] : environment.items()) {
    if (key == "devices") continue;
    if (!value.is_object()) {
      facts.emplace_back(key, text_of(value));
      continue;
    }
    for (const auto& [inner, item] : value.items())
      facts.emplace_back(fmt::format("{}.{}", key, inner), inner == "gpu_links" ? links_of(item) : text_of(item));
  }
  std::erase_if(facts, [](const auto& fact) { return fact.second.empty() && !fact.first.starts_with("variables."); });
  return facts;
}

std::string hardware_of(const Report& report) {
  std::string text;
  for (const auto& [name, count] : devices_of(report.environment)) text += name + ", ";
  const Json topology = member(report.environment, "topology");
  return fmt::format("{}{} {}", text, dump(member(topology, "hosts")), dump(member(topology, "gpus_per_host")));
}

std::vector<EnvironmentDifference> environment_differences(const std::vector<Report>& runs) {
  std::vector<EnvironmentDifference> all;
  for (size_t run = 0; run < runs.size(); ++run) {
    for (const auto& [key, value] : environment_facts(runs[run])) {
      auto known = std::ranges::find(all, key, &EnvironmentDifference::key);
      if (known == all.end()) known = all.insert(known, {key, std::vector<std::optional<std::string>>(runs.size())});
      known->values[run] = value;
    }
  }
  std::erase_if(
      all, [](const EnvironmentDifference& row) { return std::set(row.values.begin(), row.values.end()).size() == 1; });
  return all;
}

}  // namespace isograd
