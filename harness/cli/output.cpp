#include "harness/cli/output.hpp"

#include <unistd.h>

#include <iomanip>
#include <iostream>

#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "reports/terminal.hpp"

namespace isograd {

void require_free(const OutputArguments& output, const char* report) {
  std::error_code ignored;
  if (!output.out.empty() && fs::exists(fs::path(output.out) / report, ignored) && !output.overwrite) {
    refuse("--out ", quote(output.out),
           " already holds a report, which a run would replace; choose another folder, or add --overwrite");
  }
}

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

Machine probe_for(const Suite& suite, const Programs& programs) {
  Machine machine = Machine::probe(programs);
  if (!std::ranges::all_of(suite.cases, &Case::is_native)) machine.python = programs.python.probe();
  return machine;
}

void announce(const Suite& suite, const Machine& machine, const std::vector<Placement>& placements,
              const DeviceRequest& request) {
  const bool on_gpus = placements.front().device == "cuda";
  const std::vector<ProbedGpu>& gpus = machine.libraries.gpus;
  std::cerr << printable(suite.name) << ": " << count_of(std::ssize(suite.cases), "case") << " on "
            << (on_gpus ? cat(gpus.size(), " x ", gpus.front().name) : count_of(machine.cores, "CPU core"))
            << (!on_gpus && request.device == "auto" ? cat(", since ", machine.libraries.why_no_gpu) : "") << '\n';
  if (const auto sharing = std::ranges::count(placements, true, &Placement::shares_devices); sharing > 0) {
    std::cerr << count_of(sharing, "case") << " with more ranks than GPUs will share them, over MPI instead of NCCL\n";
  }
}

ExitStatus close_with_summary(const ReportFile& report) {
  const Summary summary = report.summary();
  std::cout << '\n' << summary_line(summary) << "\nReport: " << printable(report.path().string()) << '\n';
  return summary.exit_status;
}

}  // namespace isograd
