// What shrink, triage and tune have found, for a terminal.

#include "reports/formats/terminal.hpp"

namespace isograd {
namespace {

std::string health_name(Health health) { return Json(health).get<std::string>(); }

std::string bytes_cell(const std::optional<int64_t>& bytes) { return cell(bytes, format_bytes); }

/// Rows of the picture: hosts, or the ranks of a single host.
struct Places {
  explicit Places(const TriageResult& triage) {
    const bool by_rank = triage.devices.front().host == triage.devices.back().host;
    for (const TriagedDevice& device : triage.devices) {
      const std::string name = by_rank ? fmt::format("rank {}", device.rank) : printable(device.host);
      if (names.empty() || names.back() != name) {
        names.push_back(name);
        devices.emplace_back();
      }
      devices.back().push_back(&device);
      of_rank[device.rank] = names.size() - 1;
    }
  }

  Strings names;
  std::vector<std::vector<const TriagedDevice*>> devices;
  std::map<int, size_t> of_rank;
};

char health_mark(Health health) { return std::string_view(" .?SCX").at(static_cast<size_t>(health)); }

std::string triage_text(const CaseResult& result, const TriageResult& triage, const fs::path& folder) {
  Table checks({"check", "result", ""});
  const auto own = std::ranges::find(result.verdict.checks, "bits", &Check::name);
  for (const Check& check : std::span(own, result.verdict.checks.end())) {
    constexpr std::array outcomes = {"not run", "pass", "warning", "FAIL"};
    checks.add({check.name, outcomes.at(static_cast<size_t>(check.status)), check.note});
  }
  const bool is_clean = result.verdict.status == Status::Pass;
  return fmt::format("{}\n{}{}\n{}\n", triage_picture(triage, result.oversubscribed && result.device == "cpu"),
                     checks.render(), findings_text({&result}, folder),
                     triage.exclude.empty() ? (is_clean ? "Nothing is at fault." : "There is no host to exclude.")
                                            : "For Slurm: " + printable(exclude_line(triage)));
}

std::string tune_text(const CaseResult& result, const TuneResult& tune, const fs::path& folder) {
  std::string text = tune.layouts.empty() ? "" : layouts_table(tune).render() + '\n' + wrap(tune_summary(result));
  for (const auto& [framework, flags, notes] : tune.frameworks) {
    text += fmt::format("\n{}\n{}{}", printable(framework), flags.empty() ? "" : "  " + printable(flags) + '\n',
                        notes.empty() ? "" : wrap(join(notes, " "), "  "));
  }
  return text + findings_text({&result}, folder);
}

}  // namespace

Table ingredients_table(const ShrinkResult& shrink) {
  Table table({"needed", "without it, or with less, the case"});
  for (const auto& [name, without] : shrink.needed) table.add({name, without});
  return table;
}

std::string shrink_summary(const CaseResult& result) {
  const ShrinkResult shrink = result.shrink.value_or(ShrinkResult{});
  std::string text = fmt::format("This is shrunk from {} on {}, in {}.", shrink.from,
                                 count_of(shrink.from_world_size, "rank"), count_of(shrink.trials, "trial"));
  if (!shrink.removed.empty()) text += fmt::format(" It does not need {}.", join(shrink.removed, ", ", " or "));
  if (shrink.runs > 0) text += fmt::format(" It failed in {} of {}.", shrink.failures, count_of(shrink.runs, "run"));
  if (shrink.failures < shrink.runs)
    text += fmt::format(" So it comes and goes, and each smaller case was run {} times.", shrink.tries);
  return text;
}

std::string triage_picture(const TriageResult& triage, bool shares_cores) {
  if (triage.devices.empty()) return "";
  const Places places(triage);
  std::map<std::pair<size_t, size_t>, Health> between;
  std::vector<Health> worst;
  std::vector<int> troubles;
  std::vector<std::optional<double>> quickest(places.names.size());
  for (const auto& devices : places.devices) {
    worst.push_back(std::ranges::max(devices, {}, &TriagedDevice::health)->health);
    troubles.push_back(worst.back() > Health::Sound ? INT32_MAX / 2 : 0);
  }
  for (const TriagedLink& link : triage.links) {
    if (!places.of_rank.contains(link.from) || !places.of_rank.contains(link.to)) continue;
    const size_t from = places.of_rank.at(link.from);
    const size_t to = places.of_rank.at(link.to);
    between[{to, from}] = between[{from, to}] = std::max(between[{from, to}], link.health);
    for (const size_t end : {from, to}) {
      troubles[end] += static_cast<int>(link.health > Health::Sound);
      if (from != to) quickest[end] = std::max(quickest[end], link.bytes_per_second);
    }
  }
  constexpr size_t most_shown = 20;
  std::vector<size_t> shown(places.names.size());
  std::iota(shown.begin(), shown.end(), 0);
  std::ranges::stable_sort(shown, std::greater(), [&](size_t place) { return troubles[place]; });
  shown.resize(std::min(shown.size(), most_shown));
  std::ranges::sort(shown);

  const bool by_rank = places.names.size() == triage.devices.size() && places.names.front() == "rank 0";
  Strings headings = {">", by_rank ? "rank" : "host", "devices", shares_cores ? ">CPU time" : ">step", ">best link"};
  for (size_t column = 0; column < shown.size(); ++column)
    headings.push_back(std::string(1, static_cast<char>('a' + column)));
  Table table(headings);
  for (size_t row = 0; row < shown.size(); ++row) {
    const size_t place = shown[row];
    const auto time = shares_cores ? &TriagedDevice::cpu_seconds : &TriagedDevice::step_seconds;
    const TriagedDevice& slowest = *std::ranges::max(places.devices[place], {}, time);
    Strings cells = {headings[5 + row], places.names[place], health_name(worst[place]),
                     cell(slowest.*time, format_seconds),
                     cell(quickest[place], [](double speed) { return format_bytes(speed) + "/s"; })};
    for (const size_t other : shown) cells.emplace_back(1, health_mark(between[{place, other}]));
    table.add(cells);
  }
  return table.render() + "Links: . sound, S slow, C corrupt, X dead, ? not judged; blank if not tried.\n" +
         (shown.size() < places.names.size()
              ? fmt::format("These are the worst {} of {}.\n", shown.size(), places.names.size())
              : "");
}

std::string exclude_line(const TriageResult& triage) { return "--exclude=" + shell_word(join(triage.exclude, ",")); }

Table layouts_table(const TuneResult& tune) {
  const bool has_energy =
      std::ranges::any_of(tune.layouts, [](const auto& one) { return one.energy_joules.has_value(); });
  Strings headings = {"layout", ">step", ">predicted", ">memory", ">predicted"};
  if (has_energy) headings.emplace_back(">J/step");
  append(headings, {">rounds", ""});
  Table table(headings);
  for (const TunedLayout& own : tune.layouts) {
    const auto is_better = [&](const TunedLayout& other) {
      return other.dropped.empty() && other.step_seconds && other.step_seconds < own.step_seconds &&
             other.peak_memory_bytes <= own.peak_memory_bytes;
    };
    std::string note = own.dropped.substr(0, own.dropped.find(':'));
    if (note.empty() && own.step_seconds && own.peak_memory_bytes && std::ranges::none_of(tune.layouts, is_better))
      note = "none is both faster and smaller";
    Strings cells = {own.layout, cell(own.step_seconds, format_seconds), format_seconds(own.predicted_seconds),
                     bytes_cell(own.peak_memory_bytes), bytes_cell(own.predicted_memory_bytes)};
    if (has_energy) cells.push_back(cell(own.energy_joules, [](double joules) { return significant(joules); }));
    append(cells, {fmt::to_string(own.rounds), note});
    table.add(cells);
  }
  return table;
}

std::string tune_summary(const CaseResult& result) {
  const TuneResult tune = result.tune.value_or(TuneResult{});
  const auto timed = std::ranges::count_if(tune.layouts, [](const TunedLayout& one) { return one.rounds > 0; });
  std::string text = fmt::format("Of {} that fit{}, {} {} timed.", count_of(tune.listed, "layout"),
                                 tune.memory_limit_bytes ? " " + bytes_cell(tune.memory_limit_bytes) : "", timed,
                                 timed == 1 ? "was" : "were");
  if (tune.prediction_error)
    text += fmt::format(" The predictions' median error is {}.", format_percent(*tune.prediction_error));
  if (result.verdict.status != Status::Pass) return text + " There is no choice, since none has passed the judge.";
  return text +
         fmt::format(" The best for {} is {}, with {} tokens a second on batches of {} x {}. It passes the judge.",
                     tune.goal, result.layout, cell(result.verdict.metrics.tokens_per_second, format_count),
                     dump(result.config.value("batch", Json())), dump(result.config.value("seq_len", Json())));
}

std::string answer_text(const CaseResult& result, const fs::path& folder) {
  if (result.triage) return triage_text(result, *result.triage, folder);
  if (result.tune) return tune_text(result, *result.tune, folder);
  if (!result.shrink || result.verdict.is_caused_by(Code::NotReproduced)) return "";
  return ingredients_table(*result.shrink).render() + '\n' + wrap(shrink_summary(result)) +
         findings_text({&result}, folder);
}

}  // namespace isograd
