#pragma once

#include <vector>

#include "harness/support/files.hpp"

// Where a command writes.

namespace isograd {

struct OutputArguments {
  std::string out;
  bool overwrite = false;
  std::string invoked_as;
};

/// Where a launcher starts isograd itself several times, each gets a folder of its own in the one that is asked for.
OutputArguments for_this_task(OutputArguments output);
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

/// Where a case's trace goes, from the report's folder.
fs::path case_folder(const std::string& id);

/// The command line that the user would type to give isograd these words.
std::string command_line(const OutputArguments& output, std::vector<std::string> words);

}  // namespace isograd
