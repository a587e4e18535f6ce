#pragma once

#include <list>

#include "harness/judge/audit/launch.hpp"

namespace isograd::judge::audit {

/// Judges a job's records as they come, over all its launches, in bounded memory.
class Audit {
 public:
  /// `earlier` is what `state` gave in the audit that this one continues, or null.
  Audit(Strings accepted, const Json& earlier);

  /// One of a rank's files.
  void take(const Json& file, double now);
  void judge(double now, bool is_over);

  /// Has all that the records show. Its names are left to the caller.
  CaseResult result() const;
  /// The saves, and where ranks write to several hosts, some steps' records in the form that `take` gets.
  Json state() const;
  /// Changes whenever that does.
  int64_t revision() const { return kept_changes_ + job_.saves.count; }

 private:
  Launch& launch_of(const Sender& sender, double now);
  void keep(const Json& file);

  Job job_;
  bool continues_;
  int launches_ = 0;
  std::list<Launch> live_;
  /// By a step's level and number.
  std::map<std::pair<int, int>, std::vector<Json>> kept_;
  int64_t kept_changes_ = 0;
};

/// `isograd-judge --follow FOLDER`: prints the result as a line of JSON whenever it changes, until its input ends.
void follow(const fs::path& folder);
/// `isograd-judge --merge ACCEPTED STATE...`: the result of the steps that the audits of several hosts have kept.
CaseResult merge(const Strings& states, const Strings& accepted);

}  // namespace isograd::judge::audit
