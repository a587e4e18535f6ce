#include "harness/cluster/hosts.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "harness/spec/document.hpp"
#include "harness/support/error.hpp"
#include "harness/support/range.hpp"

namespace isograd {
namespace {

constexpr size_t most_hosts = 16384;

/// At commas and spaces, but not inside brackets, nor at the spaces around "=" and ":".
Strings items_of(std::string_view text) {
  Strings items(1);
  bool inside = false;
  while (!text.empty()) {
    const char c = text.front();
    const size_t blank = blank_length(text);
    text.remove_prefix(std::max<size_t>(blank, 1));
    inside = c == '[' || (inside && c != ']');
    if (blank > 0 && (inside || items.back().ends_with('=') || items.back().ends_with(':'))) continue;
    if ((c == '=' || c == ':') && items.size() > 1 && items.back().empty()) items.pop_back();
    if (inside || (c != ',' && blank == 0)) {
      items.back() += c;
    } else if (!items.back().empty()) {
      items.emplace_back();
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

/// Open MPI's words for a host's ranks.
bool is_slots_key(const std::string& word) {
  return contains(std::array{"slots", "slot", "cpu", "count"}, lower(word));
}

void add_hosts(const std::string& item, std::vector<HostEntry>& hosts) {
  const size_t colon = item.find(':');
  const int slots = colon == std::string::npos ? 0 : slots_of(item.substr(colon + 1));
  for (const std::string& name : expand_brackets(item.substr(0, colon))) {
    // A name goes on to ssh, which would take a leading dash for an option, and a number for an address.
    const auto allowed = [](unsigned char c) {
      return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_' || c == '@';
    };
    if (name.empty() || name.starts_with('-') || name.size() > 255 || !std::ranges::all_of(name, allowed) ||
        parse_integer(name))
      refuse("{} is neither a host's name nor a file; write node1,node2 or node[1-4]:8", quote(name));
    hosts.push_back({name, slots});
  }
  if (hosts.size() > most_hosts) refuse("there are over {} hosts, the limit", most_hosts);
}

/// A host's ranks may follow it as ":8", "slots=8" or "8".
void add_items(const std::string& text, std::vector<HostEntry>& hosts) {
  std::optional<size_t> last;  // Where the hosts of the last name or range begin.
  bool after_number = false;
  for (const std::string& item : items_of(text)) {
    const size_t sign = item.find_first_of("=:");
    const bool is_number = parse_integer(item).has_value();
    if (lower(item) == "slots") refuse("{} has no number after an equals sign; write node1 slots=8", quote(item));
    if (last && (is_number || (sign != std::string::npos && is_slots_key(item.substr(0, sign)) &&
                               (item[sign] == '=' || lower(item).starts_with("slot"))))) {
      const int slots = slots_of(is_number ? item : item.substr(sign + 1));
      if (hosts.back().slots > 0 && hosts.back().slots != slots)
        refuse("{} has two numbers of ranks; keep one", quote(hosts.back().address));
      for (size_t host = *last; host < hosts.size(); ++host) hosts[host].slots = slots;
      after_number = is_number;
    } else if (!last || item.find('=') == std::string::npos) {
      // Grid Engine's lines go on with a queue.
      if (after_number)
        refuse("{} follows a host and a number, and may be no host; write node1:8,node2:8", quote(item));
      last = hosts.size();
      add_hosts(item, hosts);
    }
  }
}

bool looks_like_a_file(const std::string& given) {
  const fs::path path = lower(trim(given));
  const std::string stem = path.stem();
  return given.find_first_of(":,") == std::string::npos &&
         (contains(std::array{".txt", ".list", ".lst", ".cfg", ".conf", ".csv", ".hosts", ".hostfile", ".mpi"},
                   path.extension()) ||
          contains(std::array{"hosts", "nodes", "machines", "hostlist", "nodelist"}, stem) ||
          stem.ends_with("_hosts") ||
          std::ranges::any_of(std::array{"hostfile", "host_file", "machinefile", "nodefile"},
                              [&](const char* word) { return stem.find(word) != std::string::npos; }));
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
    } else if (looks_like_a_file(given)) {
      refuse("there is no such file. If it is a host, write its ranks after it, as in node1:8");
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
