#include "reports/compare/origins.hpp"

#include "harness/support/error.hpp"

namespace isograd {

Origins::Origins(const History& history) {
  for (size_t index = 0; index < history.nights.size(); ++index) {
    if (!history.is_aside[index]) nights_.push_back(&history.nights[index]);
  }
  nights_.push_back(&history.judged);
  absent_.resize(nights_.size());
  for (size_t index = 0; index < nights_.size(); ++index) {
    for (const Observed& c : nights_[index]->cases) rows_.try_emplace(c.id, absent_).first->second[index] = &c;
  }
}

const Origins::Row& Origins::row(const std::string& id) const {
  const auto found = rows_.find(id);
  return found == rows_.end() ? absent_ : found->second;
}

std::string Origins::onset_at(size_t night) const {
  const Night& first = *nights_[night];
  if (night == 0) return fmt::format(" It began by {}, and the nights before that are gone.", first.started);
  if (nights_.size() == 2) return "";
  const Night& before = *nights_[night - 1];
  const Strings changes = environment_changes(before.facts, first.facts);
  const char* unchanged = before.facts.empty() || first.facts.empty() ? "" : ", with no change in the environment";
  return fmt::format(" The first bad night is {} ({}){}.", first.started, first.source,
                     changes.empty() ? unchanged : ", which changed " + some_of(changes, 5));
}

std::string Origins::onset(int64_t time) const {
  if (time == nights_.back()->time) return onset_at(nights_.size() - 1);
  const auto first = std::ranges::find_if(nights_, [&](const Night* night) { return night->time >= time; });
  return onset_at(std::min<size_t>(first - nights_.begin(), nights_.size() - 1));
}

std::string Origins::onset(const Row& row, const std::function<bool(const Observed*)>& is_so) const {
  size_t night = row.size() - 1;
  while (night > 0 && is_so(row[night - 1])) --night;
  return onset_at(night);
}

const Origins::Details& Origins::details(size_t night, const std::string& id) {
  const auto [known, is_new] = details_.try_emplace(night);
  try {
    if (is_new && !nights_[night]->files.empty()) {
      for (CaseResult& result : read_run(nights_[night]->files).cases) {
        const Finding* cause = result.verdict.cause();
        known->second[result.id] = {result.reproduce, std::move(result.config), cause == nullptr ? "" : cause->message};
      }
    }
  } catch (const UsageError&) {
    // It was a pipe. Its figures are all that the verdict needs.
    known->second.clear();
  }
  return known->second[id];
}

}  // namespace isograd
