#pragma once

#include <chrono>
#include <exception>
#include <map>

#include "reports/model/result.hpp"

namespace isograd {

/// report.json, which is whole and valid at every moment of a run.
class ReportFile {
 public:
  /// `head` holds the keys that do not change, such as the environment.
  ReportFile(fs::path path, Json head, int selected);
  ReportFile(const ReportFile&) = delete;
  ReportFile& operator=(const ReportFile&) = delete;
  ~ReportFile();

  /// `position` is the case's place in the suite, which the report keeps whatever the order of finishing.
  const CaseResult& add(size_t position, CaseResult result);
  /// For a command that learns only as it goes how many results it has.
  void expect(size_t results) { selected_ = static_cast<int>(results); }
  /// Keeps the first reason.
  void stop(const std::exception& error) { stopped_ = stopped_.value_or(reason_for(error)); }
  static std::string reason_for(const std::exception& error);
  void set_backend(const std::string& backend) { head_["environment"]["backend"] = backend; }
  /// Keeps the worst.
  void note_load(std::optional<double> share) { load_ = std::max(load_, share); }
  const std::optional<std::string>& stopped() const { return stopped_; }

  /// On a full disk this writes into space that it has set aside, and stops the run. Throws if even that fails.
  void save();

  std::vector<const CaseResult*> cases() const;
  Summary summary() const;
  const fs::path& path() const { return path_; }

 private:
  std::string text() const;
  void drop_reserve() const;

  fs::path path_;
  fs::path reserve_;
  Json head_;
  int selected_;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  std::optional<std::string> stopped_;
  std::optional<double> load_;
  std::map<size_t, std::pair<CaseResult, std::string>> cases_;  ///< Each with its JSON, which is made once.
};

}  // namespace isograd
