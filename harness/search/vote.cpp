#include "harness/search/vote.hpp"

#include <ranges>

namespace isograd {
namespace {

using Camp = std::vector<int>;

/// For each kind, the ranks with equal bits, the most first.
std::vector<std::vector<Camp>> camps_of(const Devices& devices) {
  std::map<std::string, std::map<std::string, Camp>> by_kind;
  for (const TriagedDevice& device : devices) {
    if (device.digest) by_kind[device.kind][*device.digest].push_back(device.rank);
  }
  std::vector<std::vector<Camp>> kinds;
  for (const auto& by_digest : std::views::values(by_kind)) {
    std::vector<Camp>& camps = kinds.emplace_back();
    for (const Camp& camp : std::views::values(by_digest)) camps.push_back(camp);
    std::ranges::sort(camps, {}, [](const Camp& camp) { return std::pair(-std::ssize(camp), camp.front()); });
  }
  return kinds;
}

bool has_majority(const std::vector<Camp>& camps) {
  size_t voters = 0;
  for (const Camp& camp : camps) voters += camp.size();
  return 2 * camps.front().size() > voters;
}

}  // namespace

std::vector<int> representatives(const Devices& devices) {
  constexpr int most_of_a_kind = 8;
  std::vector<int> ranks;
  for (const std::vector<Camp>& camps : camps_of(devices)) {
    for (const Camp& camp : camps | std::views::take(most_of_a_kind)) ranks.push_back(camp.front());
  }
  return ranks;
}

Vote count_votes(const Devices& devices, const std::map<int, Hearing>& hearings) {
  Vote vote;
  const auto heard = [&](const Camp& camp) { return hearings.contains(camp[0]) ? hearings.at(camp[0]) : Hearing{}; };
  for (std::vector<Camp>& camps : camps_of(devices)) {
    if (has_majority(camps) && !heard(camps.front()).fails) {
      for (const Camp& camp : camps | std::views::drop(1)) append(vote.outvoted, camp);
      continue;
    }
    const auto overrule = [&](const auto& is_wrong) {
      for (const Camp& camp : camps) append(vote.overruled, is_wrong(camp) ? camp : Camp{});
      std::erase_if(camps, is_wrong);
    };
    overrule([&](const Camp& camp) { return heard(camp).fails; });
    // If none repeats itself, the kernels are not deterministic.
    if (std::ranges::any_of(camps, [&](const Camp& camp) { return hearings.contains(camp[0]) && heard(camp).repeats; }))
      overrule([&](const Camp& camp) { return !heard(camp).repeats; });
    for (const Camp& camp : camps) append(vote.undecided, camps.size() > 1 ? camp : Camp{});
  }
  return vote;
}

std::vector<Lag> lags_of(const Devices& devices,
                         const std::function<std::optional<double>(const TriagedDevice&)>& time) {
  std::map<std::string, std::vector<double>> by_kind;
  for (const TriagedDevice& device : devices) {
    if (const std::optional<double> seconds = time(device)) by_kind[device.kind].push_back(*seconds);
  }
  std::map<std::string, double> usual;
  for (auto& [kind, all] : by_kind) {
    // The lower median, so that one of two devices is set against the other.
    std::ranges::sort(all);
    if (all.size() > 1) usual[kind] = all[(all.size() - 1) / 2];
  }
  std::vector<Lag> lags;
  for (const TriagedDevice& device : devices) {
    const std::optional<double> seconds = time(device);
    if (seconds && usual.contains(device.kind)) lags.push_back({device.rank, *seconds, usual[device.kind]});
  }
  return lags;
}

}  // namespace isograd
