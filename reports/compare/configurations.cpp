#include <set>

#include "reports/compare/history.hpp"

namespace isograd {
namespace {

/// An id has the engine, model, precision, layout and other keys between its dots, and the layout's between dashes.
int likeness(const std::string& a, const std::string& b) {
  const auto words = [](std::string id) {
    Strings all = split(id, '.');
    std::ranges::replace_if(id, [](unsigned char c) { return std::isalpha(c) == 0; }, '.');
    append(all, split(id, '.'));
    return std::set(all.begin(), all.end());
  };
  const std::set<std::string> ours = words(a);
  const std::set<std::string> theirs = words(b);
  const auto common = std::ranges::count_if(ours, [&](const std::string& word) { return theirs.contains(word); });
  return static_cast<int>(2 * common - std::ssize(ours) - std::ssize(theirs));
}

std::set<std::string> ids_of(const Night& night) {
  std::set<std::string> ids;
  for (const Observed& c : night.cases) ids.insert(c.id);
  return ids;
}

/// Gives the night a case for each of the judged run's that it has in another configuration. Returns their own ids.
Strings pair_cases(const Night& judged, Night& night) {
  const std::set<std::string> wanted = ids_of(judged);
  const std::set<std::string> had = ids_of(night);
  std::vector<Observed> partners;
  Strings ids;
  for (const Observed& c : judged.cases) {
    if (had.contains(c.id)) continue;
    std::multimap<int, const Observed*, std::greater<>> candidates;
    for (const Observed& other : night.cases) {
      if (other.figures.workload == c.figures.workload && !wanted.contains(other.id))
        candidates.emplace(likeness(c.id, other.id), &other);
    }
    if (candidates.empty()) continue;
    Observed& partner = partners.emplace_back(*candidates.begin()->second);
    partner.figures.id = ids.emplace_back(std::exchange(partner.id, c.id));
  }
  // Runs that share cases are of one suite, and a case that was replaced there has vanished all the same.
  if (std::ranges::none_of(had, [&](const std::string& id) { return wanted.contains(id); }))
    std::erase_if(night.cases, [&](const Observed& c) { return contains(ids, c.id); });
  append(night.cases, partners);
  return ids;
}

}  // namespace

void pair_configurations(History& history) {
  Strings first;
  for (size_t index = 0; index < history.nights.size(); ++index) {
    const Strings ids = pair_cases(history.judged, history.nights[index]);
    if (index == 0) first = ids;
    history.is_aside[index] = ids != first;
  }
}

}  // namespace isograd
