#pragma once

#include "harness/cli/commands.hpp"
#include "reports/report_file.hpp"

// What all commands that write a report share.
namespace isograd {

/// Throws UsageError if a report would be replaced unasked.
void require_free(const OutputArguments& output, const char* report = "report.json");
/// The folder asked for, or else a new one that no other run can have taken. Throws UsageError.
fs::path make_folder(const std::string& asked);
/// How the user calls isograd, as one shell word.
std::string shell_command(const std::string& invoked_as);
/// With Python only if a case needs it.
Machine probe_for(const Suite& suite, const Programs& programs);
/// Says where the cases will run.
void announce(const Suite& suite, const Machine& machine, const std::vector<Placement>& placements,
              const DeviceRequest& request);
/// Prints the summary and the report's path.
ExitStatus close_with_summary(const ReportFile& report);

}  // namespace isograd
