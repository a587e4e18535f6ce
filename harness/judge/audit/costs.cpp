#include "harness/judge/audit/costs.hpp"

#include "harness/support/statistics.hpp"

namespace isograd::judge::audit {
namespace {

constexpr size_t most_stretches = 128;
constexpr size_t most_floors = 16;
/// A shorter delay in a step is not worth a word.
constexpr double least_delay = 0.02;

/// In each stretch of the job's later half, and by much in all.
bool grows(const std::vector<double>& floors) {
  if (floors.size() < most_floors / 2) return false;
  const std::span later = std::span(floors).subspan(floors.size() / 2 - 1, floors.size() - floors.size() / 2);
  const double growth = later.back() - later.front();
  const auto stalls = [&](double a, double b) { return !(b - a > growth / static_cast<double>(later.size()) / 4); };
  return growth > std::max(64e6, later.front() / 20) && std::ranges::adjacent_find(later, stalls) == later.end();
}

}  // namespace

void Timeline::Stretch::include(const Stretch& other) {
  seconds += other.seconds;
  steps += other.steps;
  memory = std::max(memory, other.memory);
  for (const auto& [check, used] : other.shares) shares[check] = std::max(shares[check], used);
}

void Timeline::include(int step, const Stretch& stretch) {
  for (; std::cmp_greater_equal(step / width_, most_stretches); width_ *= 2) {
    std::vector<Stretch> halved((stretches_.size() + 1) / 2);
    for (size_t i = 0; i < stretches_.size(); ++i) halved[i / 2].include(stretches_[i]);
    stretches_ = std::move(halved);
  }
  stretches_.resize(std::max<size_t>(stretches_.size(), step / width_ + 1));
  stretches_[step / width_].include(stretch);
}

void Timeline::add(int step, const Pulse& pulse) {
  include(step, {pulse.step_seconds * pulse.steps, static_cast<double>(pulse.steps), pulse.memory, {}});
}

void Timeline::add(int step, const std::map<std::string, double>& shares) { include(step, {.shares = shares}); }

std::vector<AuditPoint> Timeline::points() const {
  std::vector<AuditPoint> points;
  for (const Stretch& stretch : stretches_) {
    AuditPoint& point = points.emplace_back(static_cast<int>(points.size()) * width_);
    // JSON has no infinity.
    for (const auto& [check, used] : stretch.shares) point.tolerance_used[check] = std::min(used, 1e9);
    if (stretch.steps == 0) continue;
    point.step_seconds = stretch.seconds / stretch.steps;
    point.memory_bytes = stretch.memory;
  }
  return points;
}

std::optional<StepSeconds> Timeline::step_seconds() const {
  std::vector<std::pair<double, double>> times;
  double steps = 0;
  for (const Stretch& stretch : stretches_) {
    if (stretch.steps > 0 && stretch.seconds > 0)
      steps += times.emplace_back(stretch.seconds / stretch.steps, stretch.steps).second;
  }
  if (times.empty()) return std::nullopt;
  std::ranges::sort(times);
  const auto at = [&](double share) {
    double below = 0;
    return std::ranges::find_if(times, [&](const auto& time) { return (below += time.second) >= share * steps; })
        ->first;
  };
  StepSeconds result{at(0.5), {}, static_cast<int>(times.size())};
  if (times.size() > 1) result.spread = (at(0.75) - at(0.25)) / result.median;
  return result;
}

void Costs::add(int rank, const Pulse& pulse) {
  Rank& own = ranks_[rank];
  constexpr double fading = 0.9;
  for (const auto& [sum, kept] : {std::pair(&own.total, 1.0), std::pair(&own.recent, fading)}) {
    for (double Pulse::* figure : {&Pulse::seconds, &Pulse::data, &Pulse::spent})
      sum->*figure = kept * sum->*figure + pulse.*figure;
    if (pulse.wait) sum->wait = kept * sum->wait.value_or(0) + *pulse.wait;
    if (pulse.work_seconds)
      sum->work_seconds = kept * sum->work_seconds.value_or(0) + *pulse.work_seconds * pulse.steps;
  }
  own.recent_steps = fading * own.recent_steps + pulse.steps;
  own.total.steps += pulse.steps;
  own.total.step = pulse.step;
  own.total.memory = pulse.memory;
  own.total.peak = std::max(own.total.peak, pulse.peak);
  for (; std::cmp_greater_equal(pulse.step / own.width, most_floors); own.width *= 2) {
    std::vector<double> halved((own.floors.size() + 1) / 2, NAN);
    for (size_t i = 0; i < own.floors.size(); ++i) halved[i / 2] = std::fmin(halved[i / 2], own.floors[i]);
    own.floors = std::move(halved);
  }
  own.floors.resize(pulse.step / own.width + 1, NAN);
  own.floors.back() = std::fmin(own.floors.back(), pulse.memory);
}

void Costs::describe(const Sender& sender, const StepRecord& record) {
  Rank& own = ranks_[sender.rank];
  own.result.host = sender.host;
  own.result.device = record.device;
  own.result.device_uuid = record.device_uuid;
  own.result.tokens = record.samples;
  own.gpus = record.gpus;
}

void Costs::check_waits(const Layout& layout, Book& book) const {
  constexpr int fewest_steps = 10;
  std::map<int, std::vector<double>> works;
  std::vector<int> starved;
  for (const auto& [rank, own] : ranks_) {
    if (own.total.steps < fewest_steps) return;
    if (own.recent.work_seconds) works[layout.stage_of(rank)].push_back(*own.recent.work_seconds / own.recent_steps);
    if (own.total.data > own.total.seconds / 2 && own.total.data > least_delay * own.total.steps)
      starved.push_back(rank);
  }
  if (!starved.empty()) {
    const Pulse& total = ranks_.at(starved.front()).total;
    book.report(
        "cost",
        finding_of(
            {Code::WaitsForData, total.step, starved},
            "the data loader takes {} of the time on {}, or {} a step. Give it more workers, or cheaper samples.",
            format_percent(total.data / total.seconds), numbered("rank", starved),
            format_seconds(total.data / total.steps)));
  }
  std::map<int, double> usual;
  for (const auto& [stage, seconds] : works) usual[stage] = quantile(seconds, seconds.size() > 2 ? 0.5 : 0);
  for (const auto& [rank, own] : ranks_) {
    const double work = own.recent.work_seconds.value_or(0) / own.recent_steps;
    const double others = usual[layout.stage_of(rank)];
    if (work < 2 * others + least_delay) continue;
    const double data = own.recent.data / own.recent_steps;
    book.report("cost",
                finding_of({Code::Straggler, own.total.step, {rank}},
                           "rank {} takes {} for its own part of a step, and the others {}, so they wait for it. {}",
                           rank, format_seconds(work), format_seconds(others),
                           data > (work - others) / 2 ? "It waits for its data loader."
                                                      : "Look at its device, its CPU and its share of the work."));
  }
}

void Costs::check_gpus(Book& book) const {
  std::map<std::string, std::vector<int>> users;
  std::map<std::string, std::pair<int, std::set<std::string>>> hosts;
  for (const auto& [rank, own] : ranks_) {
    if (!own.result.device_uuid) continue;
    users[*own.result.device_uuid].push_back(rank);
    auto& [visible, used] = hosts[own.result.host];
    visible = std::max(visible, own.gpus);
    used.insert(*own.result.device_uuid);
  }
  for (const auto& [uuid, ranks] : users) {
    if (ranks.size() > 1)
      book.report("cost", finding_of({Code::SharedDevice, {}, ranks},
                                     "{} all use the GPU {}. Set each rank's device from LOCAL_RANK.",
                                     numbered("rank", ranks), printable(uuid)));
  }
  for (const auto& [host, gpus] : hosts) {
    if (std::ssize(gpus.second) >= gpus.first) continue;
    Finding finding = finding_of({Code::IdleGpus},
                                 "on {}, the job can see {} GPUs, and has ranks on {}. Check its number of processes.",
                                 printable(host), gpus.first, gpus.second.size());
    finding.warning = true;
    book.report("cost", finding);
  }
}

void Costs::check(const Layout& layout, bool has_all, Book& book) const {
  book.explain("cost", "the job made too few steps to time");
  if (ranks_.empty()) return;
  check_waits(layout, book);
  if (has_all) check_gpus(book);
  for (const auto& [rank, own] : ranks_) {
    if (own.total.steps > 0) book.score("cost", 0, 0);
    std::vector<double> floors;
    std::ranges::copy_if(own.floors, std::back_inserter(floors), [](double floor) { return !std::isnan(floor); });
    if (!grows(floors)) continue;
    Finding finding = finding_of({Code::MemoryGrowth, own.total.step, {rank}},
                                 "the memory of rank {} keeps growing, from {} to {} by step {}. Detach what is kept "
                                 "across steps, such as logged losses.",
                                 rank, format_bytes(floors.front()), format_bytes(floors.back()), own.total.step);
    // A CPU's figure has the script's caches in it too.
    finding.warning = !own.result.device_uuid;
    book.report("cost", finding);
  }
}

void Costs::add_figures(Verdict& verdict, AuditResult& audit) const {
  for (const auto& [rank, own] : ranks_) {
    RankResult& result = verdict.ranks.emplace_back(own.result);
    result.rank = rank;
    const Pulse& total = own.total;
    audit.data_wait_shares.push_back(total.seconds > 0 ? std::optional(total.data / total.seconds) : std::nullopt);
    if (total.steps == 0) continue;
    audit.overhead = std::max(audit.overhead.value_or(0), total.spent / total.seconds);
    result.peak_memory_bytes = std::max(total.peak, total.memory);
    result.resting_memory_bytes = total.memory;
    verdict.metrics.peak_memory_bytes = std::max(verdict.metrics.peak_memory_bytes, result.peak_memory_bytes);
    if (!total.wait) {
      for (const char* key : {"wait_seconds", "wait_share", "compute_seconds", "compute_share"})
        result.unmeasured[key] = "a rank cannot tell its GPU's waits from its work";
      continue;
    }
    const double work = std::max(0.0, total.seconds - *total.wait - total.data);
    result.wait_seconds = *total.wait / total.steps;
    result.wait_share = std::min(1.0, *total.wait / total.seconds);
    result.compute_seconds = work / total.steps;
    result.compute_share = work / total.seconds;
  }
}

}  // namespace isograd::judge::audit
