#include "harness/workflow/driver.hpp"

#include <iostream>

#include "harness/launch/survey.hpp"
#include "harness/support/system.hpp"
#include "reports/formats/terminal.hpp"
#include "reports/formats/writers.hpp"

namespace isograd {
namespace {

Json report_head(const Suite& suite, const Machine& machine, const std::string& backend) {
  Json environment = machine.describe();
  environment["backend"] = backend;
  return {{"started", time_now("%FT%TZ", /*local=*/false)},
          {"suite", suite.name},
          {"shard", suite.shard.empty() ? Json() : Json(suite.shard)},
          {"run_id", encode(current_run_id())},
          {"environment", environment}};
}

}  // namespace

Machine find_machine(const Request& request, int widest, bool needs_python) {
  require_free(request.output);
  const std::string& out = request.output.out;
  return survey(Programs::locate(request.python),
                {request.devices.launch, widest, needs_python, out.empty() ? "runs" : out});
}

Driver::Driver(const Machine& machine, Request request, const Suite& suite, size_t results, const std::string& backend)
    : machine(machine),
      request(std::move(request)),
      folder_(this->request.output),
      report_(out() / "report.json", report_head(suite, machine, backend), static_cast<int>(results)) {}

void Driver::run(const std::function<void()>& work) {
  supervise_signals();
  report_.save();
  try {
    scratch_ = std::make_unique<ScratchFolder>(out());
    work();
  } catch (const std::exception& error) {
    report_.stop(error);
  }
  judges_.clear();
  scratch_.reset();
  std::error_code ignored;
  for (const std::string& id : unpublished_) fs::remove_all(out() / case_folder(id), ignored);
  fs::remove(out() / "cases", ignored);
  report_.save();
}

std::optional<Finding> Driver::supervise(Launch& ranks, const Supervision& supervision) {
  const auto is_done = [&] {
    if (supervision.is_done()) return true;
    collect_verdicts(ranks.waits_for_judge());
    // While the work goes on, only a failed save can have stopped the report.
    if (report_.stopped()) raise_disk_full();
    return false;
  };
  const double started = seconds_now();
  const double worked = cpu_seconds();
  std::optional<Finding> trouble = ranks.follow({is_done, supervision.timeout, supervision.poll_seconds});
  report_.note_load(ranks.load(std::max(0.0, cpu_seconds() - worked) / (seconds_now() - started)));
  // Free space alone would not tell: a quota does not show in it, and a trace that passed may have gone since the write
  // failed. But a script's write may have failed on another disk, and then its traceback is what the user needs.
  const bool says_so = trouble && !ranks.is_script() && ranks.failed_of(FlightRecord::Failure::DiskFull);
  if (says_so || (trouble && (has_no_room(out()) || has_no_room(out() / "cases")))) raise_disk_full();
  return trouble;
}

double Driver::cpu_seconds() const {
  double seconds = cpu_seconds_now();
  for (const auto& [coarse, judge] : judges_) seconds += judge.cpu_seconds();
  return seconds;
}

JudgeClient& Driver::judge(bool coarse_matmul) {
  Strings command = machine.programs.command(machine.programs.judge, coarse_matmul);
  append(command, {"--serve", quiet_lock()});
  const fs::path log = scratch() / (coarse_matmul ? "coarse-judge.log" : "judge.log");
  return judges_.try_emplace(coarse_matmul, command, log).first->second;
}

void Driver::collect_verdicts(bool awaited) {
  // Judges take turns at one lock, so one that stands still may be waiting for the other.
  const auto busy = std::ranges::count_if(judges_, [](const auto& entry) { return !entry.second.idle(); });
  for (auto& [coarse, judge] : judges_) {
    while (judge.poll(awaited && busy == 1)) continue;
  }
}

void Driver::await_verdicts() {
  for (; !std::ranges::all_of(judges_, [](const auto& entry) { return entry.second.idle(); }); sleep_for(0.01)) {
    stop_if_interrupted();
    collect_verdicts(true);
  }
}

std::pair<Verdict, double> Driver::judge_now(const fs::path& trace) {
  std::pair<Verdict, double> answer;
  judge().submit({trace, [](const std::string& text) { std::cerr << "judging: " << text << '\n'; },
                  [&](Verdict verdict, double seconds) { answer = {std::move(verdict), seconds}; }});
  await_verdicts();
  return answer;
}

fs::path Driver::folder_for(const std::string& id) {
  fs::path folder = fs::absolute(out() / case_folder(id));
  // An earlier run may have left one.
  if (unpublished_.insert(id).second) fs::remove_all(folder);
  return folder;
}

const CaseResult& Driver::publish(size_t position, CaseResult result) {
  if (unpublished_.erase(result.id) > 0) {
    const fs::path folder = case_folder(result.id);
    if (result.verdict.status == Status::Pass && !request.keep_traces) fs::remove_all(out() / folder);
    if (fs::exists(out() / folder)) result.folder = folder;
  }
  const CaseResult& added = report_.add(position, std::move(result));
  report_.save();
  return added;
}

void Driver::write_formats() const {
  // From the file, so that these are just what `isograd report` makes of it later.
  const Report saved = read_report(report_.path());
  write_atomically(out() / "report.xml", junit_text(saved));
  write_atomically(out() / "report.md", markdown_text(saved));
  write_atomically(out() / "report.html", html_text(saved));
}

ExitStatus Driver::close(std::ostream& stream) const {
  const Summary summary = report_.summary();
  if (const auto& why = report_.stopped(); why && !summary.stopped) stream << "\nStopped early: " << *why << ".\n";
  stream << '\n' << summary_line(summary) << "\nReport: " << printable(report_.path().string()) << '\n';
  try {
    write_formats();
    stream << "Page:   " << printable((out() / "report.html").string()) << '\n';
  } catch (const std::runtime_error& error) {
    std::cerr << "isograd: " << error.what() << "; `isograd report` makes the page, the Markdown and the XML later\n";
  }
  return summary.exit_status;
}

}  // namespace isograd
