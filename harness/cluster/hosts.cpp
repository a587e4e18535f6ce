#include "harness/cluster/hosts.hpp"

#include <algorithm>
#include <map>

#include "harness/spec/document.hpp"
#include "harness/support/error.hpp"
#include "harness/support/range.hpp"

namespace isograd {
namespace {

constexpr size_t most_hosts = 16384;

/// At commas and spaces, but not inside brackets.
Strings items_of(const std::string& text) {
  Strings items(1);
  bool inside = false;
  for (const char c : text) {
    inside = c == '[' || (inside && c != ']');
    if (!inside && (c == ',' || blank_length({&c, 1}) > 0)) {
      items.emplace_back();
    } else {
      items.back() += c;
    }
  }
  std::erase(items, "");
  return items;
}

/// The numbers of Slurm's "01-03,7", with their zeros.
Strings numbers_of(const std::string& ranges) {
  Strings numbers;
  for (const std::string& range : split(ranges, ',')) {
    const Strings ends = split(range, '-');
    const int64_t first = parse_integer(ends.front()).value_or(-1);
    const int64_t last = parse_integer(ends.back()).value_or(-1);
    if (ends.size() > 2 || first < 0 || last < first) refuse("{} is not a range; write node[01-04]", quote(range));
    for (int64_t offset = 0; offset <= last - first && numbers.size() <= most_hosts; ++offset)
      numbers.push_back(fmt::format("{:0{}}", first + offset, trim(ends.front()).size()));
  }
  return numbers;
}

Strings expand_brackets(std::string pattern) {
  Strings names = {""};
  for (size_t open = pattern.find('['); open < pattern.find(']') && pattern.find(']') != std::string::npos;
       open = pattern.find('[')) {
    const size_t close = pattern.find(']');
    const Strings numbers = numbers_of(pattern.substr(open + 1, close - open - 1));
    if (names.size() * numbers.size() > most_hosts) refuse("there are over {} hosts, the limit", most_hosts);
    for (const std::string& start : std::exchange(names, {})) {
      for (const std::string& number : numbers) names.push_back(start + pattern.substr(0, open) + number);
    }
    pattern.erase(0, close + 1);
  }
  for (std::string& name : names) name += pattern;
  return names;
}

int slots_of(const std::string& text) {
  const int64_t slots = parse_integer(text).value_or(0);
  if (slots < 1 || slots > 65536) refuse("{} is not a number of ranks; write node1:8", quote(text));
  return static_cast<int>(slots);
}

void add_items(const std::string& text, std::vector<HostEntry>& hosts) {
  const size_t before = hosts.size();
  for (const std::string& item : items_of(text)) {
    if (hosts.size() > before && item.find('=') != std::string::npos) {
      if (lower(item).starts_with("slots=")) hosts.back().slots = slots_of(item.substr(6));
      continue;
    }
    const size_t colon = item.find(':');
    const int slots = colon == std::string::npos ? 0 : slots_of(item.substr(colon + 1));
    for (const std::string& name : expand_brackets(item.substr(0, colon))) {
      // A name goes on to ssh, which would take a leading dash for an option.
      const auto allowed = [](unsigned char c) {
        return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_' || c == '@';
      };
      if (name.empty() || name.starts_with('-') || name.size() > 255 || !std::ranges::all_of(name, allowed))
        refuse("{} is neither a host's name nor a file; write node1,node2 or node[1-4]:8", quote(name));
      hosts.push_back({name, slots});
    }
    if (hosts.size() > most_hosts) refuse("there are over {} hosts, the limit", most_hosts);
  }
}

std::vector<HostEntry> read_host_file(const fs::path& path) {
  std::vector<HostEntry> hosts;
  int number = 0;
  for (const std::string& line : split(plain_text(read_file(path, largest_document)), '\n')) {
    try {
      ++number;
      add_items(line.substr(0, line.find('#')), hosts);
    } catch (const UsageError& error) {
      refuse("line {}: {}", number, error.what());
    }
  }
  return hosts;
}

}  // namespace

std::vector<HostEntry> parse_hosts(const std::string& given) {
  std::vector<HostEntry> listed;
  try {
    std::error_code error;
    if (fs::is_regular_file(given, error) || fs::is_fifo(given, error)) {
      listed = read_host_file(given);
    } else {
      add_items(given, listed);
    }
    if (listed.empty()) refuse("it names no host; write node1,node2");
  } catch (const std::runtime_error& error) {
    refuse("hosts {}: {}", quote(given), error.what());
  }
  // PBS and LSF name a host once for each of its slots.
  std::vector<HostEntry> hosts;
  std::map<std::string, size_t> places;
  for (const HostEntry& entry : listed) {
    const auto [place, is_new] = places.try_emplace(entry.address, hosts.size());
    if (is_new) hosts.push_back(entry);
    if (!is_new) hosts[place->second].slots = std::max(hosts[place->second].slots, 1) + std::max(entry.slots, 1);
  }
  return hosts;
}

std::vector<int> spread_ranks(const std::vector<int>& slots, int world_size) {
  std::vector<int> counts;
  for (const int room : slots) world_size -= counts.emplace_back(std::min(room, world_size));
  for (int host = 0; host < std::ssize(slots); ++host)
    counts[host] += static_cast<int>(Range{0, world_size}.part(host, std::ssize(slots)).size());
  return counts;
}

}  // namespace isograd
