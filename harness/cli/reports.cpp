// The commands that read reports: `report` and `compare`.

#include <iostream>

#include "harness/cli/commands.hpp"
#include "harness/spec/key_reader.hpp"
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

double parse_threshold(const std::string& given) {
  std::string text = trim(given);
  const bool is_percent = text.ends_with('%');
  if (is_percent) text.pop_back();
  const double share = parse_real(text).value_or(-1) / (is_percent ? 100 : 1);
  if (share < 0 || share >= 1) refuse("--threshold is {}, but it is a share below 1; write 0.1 or 10%", quote(given));
  return share;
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

}  // namespace

ExitStatus report_command(const FormatArguments& arguments) {
  const fs::path first = arguments.paths.front();
  if (const auto saved = arguments.paths.size() == 1 ? saved_comparison(first) : std::nullopt) {
    publish(saved->first, "comparison", arguments, saved->second);
    return ExitStatus::AsExpected;
  }
  const std::vector<Report> runs = read_runs(arguments.paths);
  if (runs.size() > 1) {
    refuse("these are {} runs, such as {} and {}, and not the shards of one; name one run, or use `isograd compare`",
           runs.size(), quote(runs[0].source), quote(runs[1].source));
  }
  const fs::path source = runs.front().source;
  publish(runs.front(), "report", arguments, fs::is_directory(source) ? source / "report.json" : source);
  return ExitStatus::AsExpected;
}

ExitStatus compare_command(const CompareArguments& arguments) {
  const double threshold = parse_threshold(arguments.threshold);
  std::vector<Report> runs = read_runs(arguments.formats.paths);
  if (runs.size() < 2) {
    refuse(
        "there is only one run, {}, but a comparison takes two or more; name the baseline first, and the run to judge "
        "last",
        quote(runs.front().source));
  }
  // `compare runs/ runs/tonight` names tonight twice, and a run in its own baseline would hide what it changed.
  const auto is_last = [source = runs.back().source](const Report& run) {
    std::error_code ignored;
    return run.source == source || fs::equivalent(run.source, source, ignored);
  };
  if (!std::ranges::all_of(runs, is_last))
    runs.erase(std::remove_if(runs.begin(), runs.end() - 1, is_last), runs.end() - 1);
  if (runs.size() > arguments.nights + 1)
    runs.erase(runs.begin(), runs.end() - static_cast<std::ptrdiff_t>(arguments.nights + 1));
  const Comparison comparison = compare_runs(runs, threshold);
  publish(comparison, "comparison", arguments.formats, {});
  return arguments.gate ? comparison.gate_status : ExitStatus::AsExpected;
}

}  // namespace isograd
