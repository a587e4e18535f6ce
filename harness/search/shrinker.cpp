#include "harness/search/shrinker.hpp"

#include <ranges>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

/// How much longer the smallest case must stand still than a trial, to count as hung.
constexpr double full_patience = 5;

std::string identity_of(const Case& c) { return join(reproduce_arguments(c), " "); }

std::string outcome_without(const CaseResult& result) {
  const Finding* cause = result.verdict.cause();
  if (cause == nullptr) return "passes";
  if (result.verdict.status == Status::Unsupported) return fmt::format("gets no verdict ({})", cause->code.text());
  return fmt::format("gives {} instead", cause->code.text());
}

/// These seldom are what a fault lacks, and each would spoil a leap.
bool is_premise(const CasePart& part) { return part.key == "inject" || part.key == "engine"; }

}  // namespace

const Finding* first_finding(const Verdict& verdict) {
  return verdict.cause() != nullptr || verdict.findings.empty() ? verdict.cause() : &verdict.findings.front();
}

Shrinker::Shrinker(const Case& original, FindingCode finding, int repeats, Trials trials)
    : original_(Draft(original).resolve()),
      smallest_(original_),
      finding_(std::move(finding)),
      repeats_(repeats),
      trials_(std::move(trials)),
      is_impatient_(finding_ == Code::Hang || finding_ == Code::CollectiveMismatch),
      result_{original.id, original.world_size(), finding_.text()} {}

bool Shrinker::run() {
  if (!reproduce()) return false;
  drop_model();
  drop_axes();
  leap();
  while (take_parts() || measure_rate()) continue;
  result_.is_minimal = true;
  return true;
}

ShrinkResult Shrinker::progress() const {
  ShrinkResult result = result_;
  const std::vector<CasePart> left = parts_of(smallest_);
  for (const CasePart& part : parts_of(original_)) {
    const auto kept = std::ranges::find(left, part.key, &CasePart::key);
    if (kept == left.end()) result.removed.push_back(part.name());
  }
  return result;
}

bool Shrinker::reproduce() {
  trials_.say(fmt::format("running it again on {}", count_of(original_.world_size(), "rank")));
  Candidates same = {{original_}};
  const int before = result_.trials;
  if (!attempt(same, repeats_)) {
    instead_ = same.front().latest.value_or(CaseResult{});
    result_.runs = result_.trials - before;
    return false;
  }
  assume_rate(1.0 / (result_.trials - before));
  accept(same.front());
  return true;
}

void Shrinker::drop_model() {
  if (is_tiny(smallest_)) return;
  const std::vector<CasePart> parts = parts_of(smallest_);
  const auto model = std::ranges::find(parts, "model", &CasePart::key);
  Candidates models;
  for (const Edit& edit : model == parts.end() ? std::vector<Edit>{} : model->edits) {
    Draft draft(smallest_);
    if (const std::optional<Case> c = edited(draft, edit); c && c->workload.model.is_preset) models.push_back({*c});
  }
  if (!models.empty()) trials_.say("trying tiny models");
  if (attempt(models, 1)) accept(*std::ranges::find(models, true, &Candidate::fails));
}

void Shrinker::drop_axes() {
  // Few ranks start quickest, and most faults need one axis or two.
  std::map<int, Candidates> by_size;
  for (const Edit& edit : fewer_axes(smallest_.layout)) {
    Draft draft(smallest_);
    if (const std::optional<Case> c = edited(draft, edit)) by_size[c->layout.world_size()].push_back({*c});
  }
  for (auto& [ranks, candidates] : by_size) {
    trials_.say(fmt::format("trying {} of {}", count_of(std::ssize(candidates), "layout"), count_of(ranks, "rank")));
    if (attempt(candidates, result_.tries)) return accept(*std::ranges::find(candidates, true, &Candidate::fails));
  }
}

void Shrinker::leap() {
  // Where the finding ends the job, each part that can go would cost a launch of its own.
  if (finding_.severity() != Severity::Error) return;
  Draft draft(smallest_);
  Candidates all;
  for (const CasePart& part : parts_of(smallest_)) {
    if (is_premise(part) || std::ranges::count(axis_table(), part.key, &AxisSpec::name) > 0) continue;
    for (const Edit& edit : part.edits) {
      const std::optional<Case> c = edited(draft, edit);
      if (!c) continue;
      all = {{*c}};
      break;
    }
  }
  if (!all.empty()) trials_.say("trying it with no features");
  if (attempt(all, 1)) accept(all.front());
}

bool Shrinker::take_parts() {
  const std::vector<CasePart> parts = parts_of(smallest_);
  Candidates candidates;
  for (size_t part = 0; part < parts.size(); ++part) {
    for (const Edit& edit : parts[part].edits) {
      Draft draft(smallest_);
      if (const std::optional<Case> c = edited(draft, edit)) candidates.push_back({*c, part, edit});
    }
  }
  trials_.say(
      fmt::format("trying {} of {}", count_of(std::ssize(candidates), "smaller form"), smallest_.layout.text()));
  if (attempt(candidates, result_.tries)) {
    std::erase_if(candidates, [](const Candidate& candidate) { return !candidate.fails; });
    candidates.erase(std::ranges::unique(candidates, {}, &Candidate::part).begin(), candidates.end());
    combine(candidates);
    return true;
  }
  result_.needed.clear();
  controls_.clear();
  std::ranges::stable_partition(
      candidates, [](const Candidate& one) { return one.latest && one.latest->verdict.status != Status::Unsupported; });
  for (size_t part = 0; part < parts.size(); ++part) {
    const auto tried = std::ranges::find(candidates, part, &Candidate::part);
    const CaseResult* latest = tried != candidates.end() && tried->latest ? &*tried->latest : nullptr;
    Draft sound(smallest_);
    sound.keys.erase("inject");
    const char* obstacle =
        edited(sound, parts[part].edits.front()) ? "has no place for the planted fault" : "is not valid";
    result_.needed.push_back({parts[part].name(), latest != nullptr ? outcome_without(*latest) : obstacle});
    if (latest != nullptr && latest->verdict.status == Status::Pass && tried->c.engine == smallest_.engine)
      controls_.emplace_back(parts[part].name(), tried->c);
  }
  // The nearest say the most.
  std::ranges::stable_partition(controls_,
                                [&](const auto& one) { return one.second.world_size() == smallest_.world_size(); });
  return false;
}

void Shrinker::combine(const Candidates& failing) {
  Draft draft(smallest_);
  Candidates more_and_more;
  for (const Candidate& candidate : failing) {
    if (const std::optional<Case> c = edited(draft, candidate.edit)) more_and_more.push_back({*c});
  }
  accept(failing.front());
  if (more_and_more.size() < 2) return;
  trials_.say(fmt::format("trying {} at once", count_of(std::ssize(more_and_more), "reduction")));
  Candidates all = {more_and_more.back()};
  if (attempt(all, result_.tries)) return accept(all.front());
  Candidates some(more_and_more.begin() + 1, more_and_more.end() - 1);
  if (attempt(some, 1)) accept(*std::ranges::find(some | std::views::reverse, true, &Candidate::fails));
}

bool Shrinker::measure_rate() {
  if (result_.runs > 0) return false;
  trials_.say("repeating the smallest case");
  const int least_runs = std::min(repeats_, 5);
  while (result_.runs < (result_.failures == result_.runs ? least_runs : 2 * repeats_)) {
    const bool is_last = result_.runs + 1 == least_runs;
    Candidates same = {{smallest_}};
    const bool fails = attempt(same, 1, is_last ? full_patience : 1);
    if (!fails && is_last && is_impatient_ && result_.failures == result_.runs) {
      // It was only slow, so nothing that the search found holds.
      is_impatient_ = false;
      smallest_ = original_;
      visited_.clear();
      result_.runs = result_.failures = 0;
      return true;
    }
    ++result_.runs;
    result_.failures += static_cast<int>(fails);
    if (fails && result_.runs >= least_runs) trials_.keep(same.front().latest.value_or(CaseResult{}));
  }
  const int assumed = result_.tries;
  assume_rate(static_cast<double>(std::max(result_.failures, 1)) / result_.runs);
  return result_.tries > assumed;
}

void Shrinker::assume_rate(double rate) {
  // A smaller case that fails as often then shows it 19 times in 20.
  const double tries = rate < 1 ? std::ceil(std::log(0.05) / std::log(1 - rate)) : 1;
  result_.tries = std::max(result_.tries, std::min(static_cast<int>(tries), repeats_));
}

std::optional<Case> Shrinker::edited(Draft& draft, const Edit& edit) const {
  Draft next = draft;
  edit(next);
  try {
    Case c = next.resolve();
    if (visited_.contains(identity_of(c))) return std::nullopt;
    draft = std::move(next);
    return c;
  } catch (const UsageError&) {
    return std::nullopt;
  }
}

Case Shrinker::as_tried(const Case& c, double patience) const {
  if (!is_impatient_ || !is_tiny(c) || c.engine->compiles || is_compiled(c.config)) return c;
  // A tiny model's step takes milliseconds, but Python sets a case up for seconds.
  Draft draft(c);
  draft.keys["timeout"] = std::min(c.timeout, (c.engine->needs_python() ? 10 : 3) * patience);
  return draft.resolve();
}

bool Shrinker::attempt(Candidates& candidates, int tries, double patience) {
  std::vector<Case> cases;
  for (const Candidate& candidate : candidates) cases.push_back(as_tried(candidate.c, patience));
  bool any = false;
  for (int done = 0; done < tries && !any && !cases.empty(); ++done) {
    std::vector<CaseResult> results = trials_.run(cases);
    result_.trials += static_cast<int>(results.size());
    for (size_t i = 0; i < candidates.size(); ++i) {
      const Finding* first = first_finding(results.at(i).verdict);
      candidates[i].fails = first != nullptr && first->code == finding_;
      candidates[i].latest = std::move(results[i]);
      any = any || candidates[i].fails;
    }
  }
  return any;
}

void Shrinker::accept(const Candidate& candidate) {
  smallest_ = candidate.c;
  visited_.insert(identity_of(smallest_));
  result_.runs = result_.failures = 0;
  result_.needed.clear();
  trials_.keep(candidate.latest.value_or(CaseResult{}));
}

}  // namespace isograd
