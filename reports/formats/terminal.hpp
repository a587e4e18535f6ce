#pragma once

#include "harness/support/table.hpp"
#include "reports/model/result.hpp"

namespace isograd {

using Results = std::vector<const CaseResult*>;

/// What to look at first: the finding, or else the numerical check that came closest to its limit.
std::string headline(const Verdict& verdict);

Table results_grid(const Results& results);
/// The same, with its notes.
std::string results_table(const Results& results);
/// A script's speed is in samples.
std::string speed_heading(const Results& results);
/// One case in full: what was seen of it, and each check.
std::string checks_table(const CaseResult& result);
std::string finding_text(const Finding& finding);
/// Each finding, and how to reproduce each case that has one. `folder` holds the report.
std::string findings_text(const Results& results, const fs::path& folder);
/// `folder` holds the report.
std::string bench_text(const Results& results, const fs::path& folder);
/// What `shrink`, `triage` or `tune` has found, with the case's findings. Empty for another command's case.
std::string answer_text(const CaseResult& result, const fs::path& folder);
/// The parts of that which other formats show too.
Table ingredients_table(const ShrinkResult& shrink);
std::string shrink_summary(const CaseResult& result);
std::string triage_picture(const TriageResult& triage, bool shares_cores);
std::string exclude_line(const TriageResult& triage);
Table layouts_table(const TuneResult& tune);
std::string tune_summary(const CaseResult& result);
std::string summary_line(const Summary& summary);

/// A table that answers one question across cases, with a conclusion drawn from the measurements: "ranks",
/// "groups", "memory", "speed" or "curves".
std::string view_text(const std::string& view, const Results& results);

/// "-" for a figure that was not measured.
template <class T, class Format>
std::string cell(const std::optional<T>& figure, Format format) {
  return figure ? format(static_cast<double>(*figure)) : "-";
}

/// Each case's id without the leading parts that all share.
Strings short_ids(const Results& results);

}  // namespace isograd
