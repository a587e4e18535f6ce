#include "harness/cli/output.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <iomanip>
#include <iostream>

#include "harness/launch/runner.hpp"
#include "harness/launch/survey.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "reports/terminal.hpp"
#include "reports/writers.hpp"

namespace isograd {

void require_free(const OutputArguments& output, const std::vector<std::string>& files) {
  for (const std::string& file : files) {
    std::error_code ignored;
    if (output.out.empty() || output.overwrite || !fs::exists(fs::path(output.out) / file, ignored)) continue;
    refuse("--out ", quote(output.out), " already holds a report, ", file,
           ", which would be replaced; choose another folder, or add --overwrite");
  }
}

RunFolder::RunFolder(const OutputArguments& output)
    : path_(make_folder(output.out)), lock_(path_ / ".isograd.lock", O_RDWR | O_CREAT) {
  if (flock(lock_.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    refuse("another run is writing to ", quote(path_.string()), "; give each run and each shard an --out of its own");
  // Another run may have come and gone since this one first looked.
  require_free(output);
  // If this run is killed, an earlier one's page must not pass for its own.
  for (const char* file : {"report.html", "report.md", "report.xml"}) fs::remove(path_ / file);
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  fs::remove(path_ / ".isograd.lock", ignored);
}

fs::path planned_folder(const OutputArguments& output) { return output.out.empty() ? "runs" : output.out; }

fs::path make_folder(const std::string& asked) {
  const std::time_t now = std::time(nullptr);
  const std::string stem = cat("runs/", std::put_time(std::localtime(&now), "%Y%m%d-%H%M%S"));
  fs::path out = asked.empty() ? stem : asked;
  std::error_code error;
  for (int attempt = 2; !fs::create_directories(out, error) && !error && asked.empty(); ++attempt)
    out = cat(stem, '-', attempt);
  if (!error && access(out.c_str(), W_OK) != 0) error = {errno, std::generic_category()};
  if (error)
    refuse("the folder ", quote(out.string()), " cannot be written (", error.message(), "); choose another with --out");
  return out;
}

std::string shell_command(const std::string& invoked_as) {
  if (const auto wrapper = environment_variable("ISOGRAD_COMMAND")) return shell_word(*wrapper);
  return shell_word(invoked_as.find('/') == std::string::npos ? invoked_as
                                                              : fs::absolute(invoked_as).lexically_normal().string());
}

Machine probe_for(const Suite& suite, const Programs& programs, const RunArguments& arguments) {
  return survey(programs, {arguments.devices.launch, widest_case(suite),
                           !std::ranges::all_of(suite.cases, &Case::is_native), planned_folder(arguments.output)});
}

void announce(const Suite& suite, const Machine& machine, const std::vector<Placement>& placements,
              const DeviceRequest& request) {
  const bool on_gpus = placements.front().device != "cpu";
  const Probe& first = machine.hosts.front().libraries;
  int64_t devices = 0;
  std::vector<std::string> names;
  for (const Host& host : machine.hosts) {
    devices += on_gpus ? std::ssize(host.libraries.gpus) : host.cores();
    names.push_back(printable(host.name));
  }
  const int64_t used = on_gpus ? std::min<int64_t>(devices, widest_case(suite)) : devices;
  std::cerr << printable(suite.name) << ": " << count_of(std::ssize(suite.cases), "case") << " on "
            << (on_gpus ? cat(used < devices ? cat(used, " of ") : "", devices, " x ", first.gpus.front().name)
                        : count_of(devices, "CPU core"))
            << (machine.launcher.is_local()
                    ? ""
                    : cat(" of ", some_of(names), ", through ", printable(machine.launcher.describe())))
            << (!on_gpus && request.device == "auto" ? cat(", since ", first.why_no_gpu) : "") << '\n';
  if (used < devices) {
    std::cerr << count_of(devices - used, "GPU") << " will sit idle, since "
              << (suite.cases.size() == 1 ? cat("the layout ", quote(suite.cases.front().layout.text()))
                                          : "the widest case")
              << " has " << count_of(used, "rank") << "; to use all, give a layout such as --layout fsdp=-1 --world "
              << devices << '\n';
  }
  if (const auto sharing = std::ranges::count(placements, true, &Placement::shares_devices); sharing > 0) {
    std::cerr << count_of(sharing, "case") << " with more ranks than GPUs will share them, over MPI instead of NCCL\n";
  }
}

ExitStatus close_with_summary(const ReportFile& report) {
  const Summary summary = report.summary();
  std::cout << '\n' << summary_line(summary) << "\nReport: " << printable(report.path().string()) << '\n';
  try {
    // From the file, so that these are just what `isograd report` makes of it later.
    const Report saved = read_report(report.path());
    const fs::path folder = report.path().parent_path();
    write_atomically(folder / "report.xml", junit_text(saved));
    write_atomically(folder / "report.md", markdown_text(saved));
    write_atomically(folder / "report.html", html_text(saved));
    std::cout << "Page:   " << printable((folder / "report.html").string()) << '\n';
  } catch (const std::runtime_error& error) {
    std::cerr << "isograd: " << error.what() << "; `isograd report` makes the page, the Markdown and the XML later\n";
  }
  return summary.exit_status;
}

}  // namespace isograd
