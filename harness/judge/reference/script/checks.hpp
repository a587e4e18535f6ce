#pragma once

#include "harness/judge/reference/reference.hpp"
#include "harness/judge/reference/script/samples.hpp"

// The parts of a script's verdict that a reference model's has no need of.
namespace isograd::judge::script {

bool check_alone(const RunStep& run, int step, Ledger& ledger);
std::optional<Finding> find_non_finite(const Evidence& evidence);

/// For gradients that differ, where that need be no fault.
Finding not_comparable(const Step& step, const std::string& why);
std::optional<Finding> explain_buffers(const Step& step);
std::optional<Finding> explain_forward(const Step& step);
/// A sentence to add to a finding, or nothing.
std::string where_backward_parts(const Step& step, const Names& failing);

/// What the one-process runs on a part of the batch gave, if there are any.
std::vector<Hypothesis> hypotheses_of(const Step& step, const Names& names);
/// A better finding than `general` for gradients that differ, from what only a script's trace holds.
/// Code::NotComparable means that the difference need be no fault.
Finding explain_mismatch(const Step& step, const Samples& samples, Finding general);

// The one-process run clipped and updated with the parallel run's own gradients, so each is judged alone.
std::optional<ClipRule> clip_rule(const Step& step, const Evidence& evidence);
std::map<int, double> misclipped(const Step& step, double norm, double tolerance, Ledger& ledger);
UpdateError update_error(const Step& step, const RunStep& next, const std::string& name);
std::string cause_of_update(const Step& step, const RunStep& next, const std::string& name);

/// Moving averages must move as one process's do.
bool check_averages(const Step& step, Ledger& ledger);
/// The first buffer that a rank starts the step with other values in than one process, with that rank.
std::optional<std::pair<std::string, int>> find_differing_buffer(const Step& step, int ranks);

/// Gradients that agree only since both runs clipped them by hand, by factors that differ by a degree.
std::optional<Finding> find_hidden_scale(const Step& step);

/// Adds the warning, unless an earlier step has.
void notice(Ledger& ledger, Code code, const std::string& message);
/// Notes and warnings on how the runs were made.
void give_notices(const Step& step, Ledger& ledger);
/// A warning if it is accepted.
std::optional<Finding> find_scaled_lr(const Step& step);

/// Participation, noise and traffic.
void check_ranks(const Step& step, const Samples& samples, Ledger& ledger);
void describe_ranks(const RunStep& parallel, Verdict& verdict);
/// Those that ranks share count once.
double count_samples(const Step& step);
/// From the steps that were timed after the judged ones, which had so many samples each.
void add_figures(const Script& script, const std::vector<double>& samples, Verdict& verdict);

}  // namespace isograd::judge::script
