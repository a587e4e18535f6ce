// How often the gate stops clean nights, and how soon it stops a drop or a drift, in simulated years.
//
//   gate-years FOLDER [YEARS [DAYS]]
//
// FOLDER holds real runs of one suite, with nothing changed between them. Each simulated night is one of those,
// with all its cases, so that noise keeps its tails and what the cases share. The history is pruned to 30 nights.

#include <fmt/chrono.h>

#include <future>
#include <iostream>

#include "harness/support/hash.hpp"
#include "harness/support/statistics.hpp"
#include "harness/support/system.hpp"
#include "reports/compare/gate.hpp"

namespace isograd {
namespace {

constexpr GateOptions options{.threshold = 0.1, .shown = 0};
constexpr size_t kept = 30;
constexpr size_t all_cases = SIZE_MAX;

class Year {
 public:
  Year(const std::vector<Night>& real, int seed) : real_(real), random_(seed, "nights") { history_.folder = "nights"; }

  /// The next night, with the speed of all cases, or of one, multiplied. Whether the gate stops it.
  bool is_stopped(double factor, size_t only = all_cases) {
    // Neighbours stay together for a few nights, as a machine's moods do.
    source_ = random_.below(draws_++, 3) == 0 || day_ == 0 ? random_.below(draws_++, std::ssize(real_))
                                                           : (source_ + 1) % std::ssize(real_);
    Night& night = history_.judged = real_[source_];
    night.time = 86400 * ++day_;
    night.started = fmt::format("{:%FT%TZ}", fmt::gmtime(night.time));
    night.files.clear();
    for (size_t index = 0; index < night.cases.size(); ++index) {
      std::optional<double>& speed = night.cases[index].figures.tokens_per_second;
      if (speed && (only == all_cases || only == index)) *speed *= factor;
    }
    Level level = history_.level(options.threshold);
    const bool stopped = compare_runs(history_, level, options).gate_status != ExitStatus::AsExpected;
    level.trim(options.threshold);
    history_.record = std::move(level);
    history_.nights.push_back(night);
    if (history_.nights.size() > kept) history_.nights.erase(history_.nights.begin());
    history_.is_aside.resize(history_.nights.size());
    return stopped;
  }

  int64_t draw(int64_t bound) { return random_.below(draws_++, bound); }

 private:
  const std::vector<Night>& real_;
  RandomStream random_;
  int64_t draws_ = 0;
  int64_t source_ = 0;
  int64_t day_ = 0;
  History history_;
};

constexpr std::array scopes = {"All cases", "One case on cores of its own", "One case on shared cores"};

struct Outcome {
  int false_stops = 0;
  std::array<bool, scopes.size()> drop_stopped{};
  std::array<double, scopes.size()> drift_reached{};  ///< 0 if the suite has no such case.
};

Outcome simulate(const std::vector<Night>& real, int seed, int days) {
  Outcome outcome;
  Year clean(real, seed);
  // The first night has nothing to be compared with.
  clean.is_stopped(1);
  for (int day = 1; day < days; ++day) outcome.false_stops += static_cast<int>(clean.is_stopped(1));
  for (size_t scope = 0; scope < scopes.size(); ++scope) {
    Year year(real, seed);
    std::vector<size_t> cases;
    for (size_t index = 0; index < real.front().cases.size(); ++index) {
      if (scope == 0 || real.front().cases[index].figures.oversubscribed == (scope == 2)) cases.push_back(index);
    }
    if (cases.empty()) continue;
    const size_t only = scope > 0 ? cases[year.draw(std::ssize(cases))] : all_cases;
    std::set<int64_t> bad;
    while (bad.size() < 3) bad.insert(year.draw(14));
    for (int day = 0; day < 14; ++day)
      year.is_stopped(bad.contains(day) ? 0.2 + 0.1 * static_cast<double>(year.draw(7)) : 1);
    outcome.drop_stopped.at(scope) = Year(year).is_stopped(0.7, only);
    double speed = 0.98;
    while (speed > 0.3 && !year.is_stopped(speed, only)) speed *= 0.98;
    outcome.drift_reached.at(scope) = 1 - speed;
  }
  return outcome;
}

void print(const std::vector<Outcome>& years, int days) {
  const auto count = static_cast<double>(years.size());
  double stops = 0;
  for (const Outcome& year : years) stops += year.false_stops;
  fmt::print("Clean nights stopped: {:.3f}%, and {} in the worst year\n", 100 * stops / count / (days - 1),
             std::ranges::max(years, {}, &Outcome::false_stops).false_stops);
  for (size_t scope = 0; scope < scopes.size(); ++scope) {
    if (years.front().drift_reached.at(scope) == 0) continue;
    std::vector<double> reached;
    for (const Outcome& year : years) reached.push_back(year.drift_reached.at(scope));
    const auto share = [&](auto holds) {
      return 100 * static_cast<double>(std::ranges::count_if(years, holds)) / count;
    };
    fmt::print(
        "{}: a 30% drop stopped on its first night {:.1f}%; a drift stopped before 20% {:.1f}%, at a median of {}\n",
        scopes.at(scope), share([&](const Outcome& year) { return year.drop_stopped.at(scope); }),
        share([&](const Outcome& year) { return year.drift_reached.at(scope) < 0.2; }),
        format_percent(median(reached)));
  }
}

void run(const Strings& arguments) {
  History real = History::read({{arguments.at(0)}});
  real.nights.push_back(real.judged);
  const auto loaded = std::erase_if(real.nights, [](const Night& night) { return night.summary.is_loaded(); });
  fmt::print("{} of {}, without {} on a loaded machine\n", count_of(std::ssize(real.nights), "real run"),
             count_of(std::ssize(real.judged.cases), "case"), loaded);
  std::vector<Outcome> years(arguments.size() > 1 ? std::stoul(arguments[1]) : 1000);
  const int days = arguments.size() > 2 ? std::stoi(arguments[2]) : 365;
  std::vector<std::future<void>> threads;
  for (size_t first = 0, step = usable_cores(); first < step; ++first) {
    threads.push_back(std::async(std::launch::async, [&, first, step] {
      for (size_t year = first; year < years.size(); year += step)
        years[year] = simulate(real.nights, static_cast<int>(year), days);
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  print(years, days);
}

}  // namespace
}  // namespace isograd

int main(int argc, char** argv) {
  try {
    isograd::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "usage: gate-years FOLDER [YEARS [DAYS]]: " << error.what() << '\n';
    return 2;
  }
}
