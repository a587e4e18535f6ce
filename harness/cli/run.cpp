#include <sys/ioctl.h>
#include <unistd.h>

#include <ctime>
#include <iomanip>
#include <iostream>

#include "harness/cli/output.hpp"
#include "harness/launch/runner.hpp"

#include "harness/support/system.hpp"
#include "harness/support/table.hpp"
#include "reports/terminal.hpp"

namespace isograd {
namespace {

/// On a terminal, one line that is rewritten. In a log, a line for each case.
class Progress {
 public:
  explicit Progress(size_t total) : total_(total) {}

  void start(const Case& c) {
    running_ = c.id;
    redraw();
  }

  void update(const Case& c, const std::string& activity) {
    running_ = cat(c.id, ": ", activity);
    redraw();
    if (!live_) log_(c, activity);
  }

  void finish(const CaseResult& result) {
    ++finished_;
    if (!live_ || !result.as_expected) {
      clear();
      std::cerr << counter() << printable(result.id) << ": " << outcome_text(result) << '\n';
    }
    redraw();
  }

  void clear() const {
    if (live_) std::cerr << "\r\033[K";
  }

 private:
  std::string counter() const {
    return cat('[', std::setw(static_cast<int>(cat(total_).size())), finished_, '/', total_, "] ");
  }

  void redraw() const {
    if (!live_) return;
    winsize size{};
    const size_t columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col : 80;
    clear();
    std::cerr << cat(counter(), fixed(seconds_now() - started_, 0), " s  ", printable(running_)).substr(0, columns - 1);
  }

  size_t total_;
  size_t finished_ = 0;
  std::string running_;
  std::function<void(const Case&, const std::string&)> log_ = progress_log();
  double started_ = seconds_now();
  bool live_ = isatty(STDERR_FILENO) != 0 && environment_variable("TERM") != "dumb";
};

}  // namespace

ExitStatus run_command(const Suite& suite, const RunArguments& arguments) {
  require_free(arguments.output);
  const Programs programs = Programs::locate(arguments.python);
  const Machine machine = probe_for(suite, programs, arguments);
  const std::vector<Placement> placements = place_all(suite, machine, arguments.devices);
  const RunFolder claimed(arguments.output);
  const fs::path& out = claimed.path();
  announce(suite, machine, placements, arguments.devices);
  Progress progress(suite.cases.size());
  Runner runner(suite, placements, programs, machine,
                {out, arguments.devices, arguments.keep_traces, shell_command(arguments.output.invoked_as),
                 arguments.python, [&](const Case& c) { progress.start(c); },
                 [&](const Case& c, const std::string& activity) { progress.update(c, activity); },
                 [&](const CaseResult& result) { progress.finish(result); }});
  supervise_signals();
  const ReportFile& report = runner.run();
  progress.clear();

  const Results results = report.cases();
  if (!suite.description.empty()) std::cout << '\n' << wrap(suite.description);
  if (!results.empty()) std::cout << '\n' << results_table(results) << findings_text(results, out);
  for (const std::string& view : suite.show) std::cout << '\n' << view_text(view, results);
  return close_with_summary(report);
}

}  // namespace isograd
