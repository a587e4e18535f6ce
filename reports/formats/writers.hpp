#pragma once

#include "harness/support/table.hpp"
#include "reports/compare/comparison.hpp"

// A run or a comparison in each format. Text that came from a user stays text in all of them.

namespace isograd {

std::string terminal_text(const Report& report);
std::string terminal_text(const Comparison& comparison);
std::string markdown_text(const Report& report);
std::string markdown_text(const Comparison& comparison);
std::string junit_text(const Report& report);
std::string junit_text(const Comparison& comparison);
std::string csv_text(const Report& report);
std::string csv_text(const Comparison& comparison);
std::string html_text(const Report& report);
std::string html_text(const Comparison& comparison);
/// A ticket in Markdown, for the case that `shrink` has ended with.
std::string bug_report_text(const Report& report, const CaseResult& result);
/// An audit's figures, in Prometheus's text format.
std::string prometheus_text(const CaseResult& result);

// The tables that the terminal and Markdown share.
Table runs_table(const Comparison& comparison);
Table environment_table(const Comparison& comparison);
/// With no row unless some run has a case in another layout, engine or size.
Table configurations_table(const Comparison& comparison);
Table bandwidths_table(const Comparison& comparison);
Table cases_table(const Comparison& comparison, const std::vector<const ComparedCase*>& cases);

/// "Passed", "Failed" or "No verdict".
const char* verdict_word(ExitStatus status);
/// The same, or "Too noisy to say".
const char* verdict_word(const Comparison& comparison);
/// For a terminal.
std::string findings_text(const Comparison& comparison);

// The files under page/, which the build compiles in.
extern const std::string_view page_style;
extern const std::string_view page_script;

}  // namespace isograd
