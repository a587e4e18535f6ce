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
  return environment_facts(
      report, std::ranges::any_of(report.cases, [](const CaseResult& result) { return result.bench.has_value(); }));
}

Facts environment_facts(const RunHead& run, bool benched) {
  const Json& environment = run.environment;
  Facts facts = {
      {"suite", run.suite}, {"timed by", benched ? "bench" : "run"}, {"devices", counted(devices_of(environment))}};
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

std::string hardware_of(const RunHead& run) {
  std::string text;
  for (const auto& [name, count] : devices_of(run.environment)) text += name + ", ";
  const Json topology = member(run.environment, "topology");
  return fmt::format("{}{} {}", text, dump(member(topology, "hosts")), dump(member(topology, "gpus_per_host")));
}

std::vector<EnvironmentDifference> environment_differences(const std::vector<const Facts*>& runs) {
  std::vector<EnvironmentDifference> all;
  for (size_t run = 0; run < runs.size(); ++run) {
    for (const auto& [key, value] : *runs[run]) {
      auto known = std::ranges::find(all, key, &EnvironmentDifference::key);
      if (known == all.end()) known = all.insert(known, {key, std::vector<std::optional<std::string>>(runs.size())});
      known->values[run] = value;
    }
  }
  std::erase_if(
      all, [](const EnvironmentDifference& row) { return std::set(row.values.begin(), row.values.end()).size() == 1; });
  return all;
}

Strings environment_changes(const Facts& before, const Facts& after) {
  Strings changes;
  if (before.empty() || after.empty()) return changes;
  for (const auto& [key, values] : environment_differences({&before, &after}))
    changes.push_back(fmt::format("{} from {} to {}", key, values[0].value_or("(none)"), values[1].value_or("(none)")));
  return changes;
}

Capacity Capacity::of(const RunHead& run) {
  const auto number = [](const Json& json) { return json.is_number() ? json.get<int64_t>() : 0; };
  std::map<std::string, Capacity> by_host;
  for (const Json& device : member(run.environment, "devices")) {
    Capacity& host = by_host[text_of(member(device, "host"))];
    host.cores += number(member(device, "cores"));
    host.gpus += static_cast<int64_t>(member(device, "kind") != "cpu");
  }
  if (by_host.empty()) return {};
  // Shards may have run on different hosts, so the devices that are listed are not all one launch's.
  Capacity least = by_host.begin()->second;
  for (const auto& [name, host] : by_host)
    least = {0, std::min(least.gpus, host.gpus), std::min(least.cores, host.cores)};
  const int64_t hosts = std::max<int64_t>(1, number(member(member(run.environment, "topology"), "hosts")));
  return {hosts, hosts * least.gpus, hosts * least.cores};
}

std::string Capacity::text() const {
  return fmt::format("{} and {} on {}", gpus == 0 ? "no GPU" : count_of(gpus, "GPU"), count_of(cores, "core"),
                     count_of(hosts, "host"));
}

}  // namespace isograd
