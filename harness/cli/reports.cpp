// The commands that read reports: `report`, `compare` and `accept`.

#include <iostream>

#include "harness/cli/commands.hpp"
#include "harness/spec/key_reader.hpp"
#include "harness/support/secrets.hpp"
#include "harness/support/system.hpp"
#include "reports/compare/gate.hpp"
#include "reports/formats/writers.hpp"

namespace isograd {
namespace {

template <class Subject>
std::string text_of(const Subject& subject, const std::string& format) {
  if (format == "markdown") return markdown_text(subject);
  if (format == "html") return html_text(subject);
  if (format == "junit") return junit_text(subject);
  if (format == "csv") return csv_text(subject);
  return format == "json" ? dump(encode(subject), 1) + "\n" : terminal_text(subject);
}

void print(const std::string& text) {
  if (!(std::cout << text << std::flush)) fail("cannot write the output; the disk may be full");
}

/// `source` is the JSON that it was read from, which is never written again.
template <class Subject>
void publish(const Subject& subject, const std::string& stem, const FormatArguments& arguments,
             const fs::path& source) {
  const OutputArguments& output = arguments.output;
  if (!output.out.empty()) {
    const std::map<std::string, std::string> formats = {
        {".json", "json"}, {".html", "html"}, {".md", "markdown"}, {".xml", "junit"}, {".csv", "csv"}};
    std::map<std::string, std::string> files;
    for (const auto& [extension, format] : formats) {
      std::error_code ignored;
      if (fs::equivalent(fs::path(output.out) / (stem + extension), source, ignored)) continue;
      require_free(output, {stem + extension});
      files[stem + extension] = format;
    }
    const fs::path out = make_folder(output.out);
    for (const auto& [name, format] : files) write_atomically(out / name, text_of(subject, format));
  }
  print(text_of(subject, arguments.format));
  if (!output.out.empty())
    std::cerr << "Page: " << printable((fs::path(output.out) / (stem + ".html")).string()) << '\n';
}

/// The comparison at this path, or in this folder if that has no run.
std::optional<std::pair<Comparison, fs::path>> saved_comparison(fs::path path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored) && !fs::exists(path / "report.json", ignored)) path /= "comparison.json";
  if (!fs::is_regular_file(path, ignored) || path.filename() == "report.json") return std::nullopt;
  const Json json = read_saved(path);
  if (json.value("format", Json()) != comparison_format) return std::nullopt;
  return std::pair(decode_comparison(json, path), path);
}

void require_folder(const History& history, const std::string& path) {
  if (!history.folder) refuse("{} is one run, and not a history; name a folder of runs first", quote(path));
}

}  // namespace

ExitStatus report_command(const FormatArguments& arguments) {
  const fs::path first = arguments.paths.front();
  if (const auto saved = arguments.paths.size() == 1 ? saved_comparison(first) : std::nullopt) {
    publish(saved->first, "comparison", arguments, saved->second);
    return ExitStatus::AsExpected;
  }
  if (const std::optional<std::string> text = merge_watches(arguments.paths, arguments.format == "json")) {
    if (!arguments.output.out.empty() || (arguments.format != "json" && arguments.format != "terminal"))
      refuse("the files of `watch` can be printed only for a terminal or as JSON, with no --out");
    print(*text);
    return ExitStatus::AsExpected;
  }
  if (const std::optional<Report> merged = merge_audits(arguments.paths)) {
    publish(*merged, "report", arguments, {});
    return ExitStatus::AsExpected;
  }
  const std::vector<Report> runs = read_runs(arguments.paths);
  if (runs.size() > 1) {
    refuse("these are {} runs, such as {} and {}, and not the shards of one; name one run, or use `isograd compare`",
           runs.size(), quote(runs[0].source), quote(runs[1].source));
  }
  publish(runs.front(), "report", arguments, runs.front().files.front());
  return ExitStatus::AsExpected;
}

ExitStatus compare_command(const CompareArguments& arguments) {
  const double threshold = parse_share("--threshold", arguments.threshold);
  const FormatArguments& formats = arguments.formats;
  const History history =
      History::read({formats.paths, arguments.nights, arguments.run_id, formats.output.out, arguments.keep > 0});
  if (arguments.keep > 0) require_folder(history, formats.paths.front());
  if (history.nights.empty() && history.record.from.empty() && arguments.keep == 0) {
    refuse(
        "there is only one run, {}, but a comparison takes two or more; name the baseline first, and the run to judge "
        "last",
        quote(history.judged.source));
  }
  const Level level = history.level(threshold);
  GateOptions options{threshold};
  if (arguments.nights > 0) options.shown = arguments.nights;
  Comparison comparison = compare_runs(history, level, options);
  add_tracks(history, comparison);
  try {
    if (arguments.gate || arguments.keep > 0) history.save(level, threshold);
  } catch (const std::system_error& error) {
    // Pruning would then lose the level.
    if (arguments.keep > 0) throw;
    std::cerr << "isograd: " << error.what() << ", so the level lasts only as long as the oldest runs do\n";
  }
  if (arguments.keep > 0) history.keep(arguments.keep);
  publish(comparison, "comparison", formats, {});
  return arguments.gate ? comparison.gate_status : ExitStatus::AsExpected;
}

ExitStatus accept_command(const CompareArguments& arguments) {
  const double threshold = parse_share("--threshold", arguments.threshold);
  if (trim(arguments.reason).empty()) refuse("--reason is empty; say why this run is as it should be");
  const Strings& paths = arguments.formats.paths;
  const History history = History::read({.paths = paths, .run_id = arguments.run_id, .may_be_new = true});
  require_folder(history, paths.front());
  const Night& run = history.judged;
  Level level = history.level(threshold);
  const auto require = [&](bool holds, const std::string& otherwise) {
    if (!holds) refuse("{} cannot be accepted, since {}", quote(run.source), otherwise);
  };
  require(!history.wrong_run, history.wrong_run.value_or("") + "; name the run after the history");
  require(run.is_whole(), "it is not whole; accept a run that has all its cases");
  require(!run.summary.is_loaded(), "its machine was loaded; accept a run from a quiet one");
  require(run.time >= level.accepted_time(), "a later run is accepted already");

  const Comparison comparison = compare_runs(history, level, {threshold});
  const std::string by =
      environment_variable("GITHUB_ACTOR")
          .value_or(environment_variable("GITLAB_USER_LOGIN").value_or(environment_variable("USER").value_or("")));
  level.accept(run, comparison,
               {run.started, time_now("%FT%TZ", /*local=*/false), by, Secrets::own().hide(trim(arguments.reason))});
  history.save(level, threshold);
  print(fmt::format(
      "{}\nAccepted the run of {}. The level is in {}.\n",
      comparison.gate_status == ExitStatus::AsExpected ? "Nothing in it stops the gate.\n" : findings_text(comparison),
      run.started, printable((fs::path(paths.front()) / level_file).string())));
  return ExitStatus::AsExpected;
}

}  // namespace isograd
