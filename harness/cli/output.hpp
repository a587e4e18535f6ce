#pragma once

#include "harness/cli/commands.hpp"
#include "reports/report_file.hpp"

// What all commands that write a report share.
namespace isograd {

/// Throws UsageError if a report would be replaced unasked.
void require_free(const OutputArguments& output);
/// The folder asked for, or else a new one that no other run can have taken. Throws UsageError.
fs::path make_folder(const std::string& asked);
/// How the user calls isograd, as one shell word.
std::string shell_command(const std::string& invoked_as);
/// Prints the summary and the report's path.
ExitStatus close_with_summary(const ReportFile& report);

}  // namespace isograd
