#pragma once

#include "harness/cli/commands.hpp"
#include "reports/report_file.hpp"

// What all commands that write a report share.
namespace isograd {

/// Throws UsageError if a report would be replaced unasked.
void require_free(const OutputArguments& output,
                  const std::vector<std::string>& files = {"report.json", "report.html", "report.md", "report.xml"});
/// The folder asked for, or else a new one that no other run can have taken. Throws UsageError.
fs::path make_folder(const std::string& asked);
/// The folder of a run, which no other run can write to while this lives. Throws UsageError.
class RunFolder {
 public:
  explicit RunFolder(const OutputArguments& output);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
  File lock_;
};

/// How the user calls isograd, as one shell word.
std::string shell_command(const std::string& invoked_as);
/// The hosts that are asked for, with Python only if a case needs it.
Machine probe_for(const Suite& suite, const Programs& programs, const RunArguments& arguments);
/// Where the report will go.
fs::path planned_folder(const OutputArguments& output);
/// Says where the cases will run.
void announce(const Suite& suite, const Machine& machine, const std::vector<Placement>& placements,
              const DeviceRequest& request);
/// Writes the report's other formats, and prints the summary and their paths.
ExitStatus close_with_summary(const ReportFile& report);

}  // namespace isograd
