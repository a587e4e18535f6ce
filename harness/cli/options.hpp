#pragma once

#include <CLI/CLI.hpp>

#include "harness/cli/commands.hpp"

// Each command's options, and where they are stored.

namespace isograd {

void add_selection(CLI::App& command, Selection& selection, bool& list);
void add_output(CLI::App& command, OutputArguments& output);
void add_launch_options(CLI::App& command, LaunchRequest& launch);
void add_format_options(CLI::App& command, FormatArguments& formats, const char* what);
void add_compare_options(CLI::App& command, CompareArguments& compare);
void add_accept_options(CLI::App& command, CompareArguments& accept);
void add_selftest_options(CLI::App& command, SelftestArguments& selftest);
void add_accept(CLI::App& command, Strings& accept);
void add_verify_options(CLI::App& command, Script& verify, Request& request);
void add_run_options(CLI::App& command, Request& run);
void add_bench_options(CLI::App& command, BenchOptions& options);
/// As the user wrote them, for `reproduce` lines.
std::string bench_options_given(const CLI::App& command);
void add_audit_options(CLI::App& command, AuditArguments& audit);
void add_plan_options(CLI::App& command, PlanArguments& plan);
void add_shrink_options(CLI::App& command, ShrinkArguments& shrink, Request& request);
void add_triage_options(CLI::App& command, TriageArguments& triage, Selection& selection, Request& request);
void add_tune_options(CLI::App& command, TuneArguments& tune, Selection& selection, Request& request);
/// The command's name and the options that it was given, but for where it writes.
Strings words_given(const CLI::App& command);
void add_watch_options(CLI::App& command, WatchArguments& watch);

}  // namespace isograd
