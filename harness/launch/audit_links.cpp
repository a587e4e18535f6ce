#include "harness/launch/audit_links.hpp"

#include "harness/launch/last_output.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/processes.hpp"

namespace isograd {

AuditJudge::AuditJudge(const fs::path& program, const AuditFolder& folder)
    : process_({.arguments = {program, "--follow", folder.path},
                .input = requests_.reader(),
                .output = answers_.writer(),
                .errors = errors_.writer()}) {
  answers_.close_writer();
  errors_.close_writer();
}

std::optional<CaseResult> AuditJudge::news() {
  cpu_seconds();
  for (size_t size = 1 + received_.size(); std::exchange(size, received_.size()) != received_.size();)
    answers_.read_into(received_, 0.01);
  const size_t end = received_.rfind('\n');
  if (end == std::string::npos) return std::nullopt;
  const std::string line = split(std::string_view(received_).substr(0, end), '\n').back();
  received_.erase(0, end + 1);
  return decode<CaseResult>(parse_json(line));
}

std::optional<CaseResult> AuditJudge::finish() {
  is_asked_to_end_ = true;
  requests_.close_writer();
  for (Throttle patience(120); !patience.is_due() && answers_.read_into(received_, 0.1);) cpu_seconds();
  if (!process_.ends_within(5)) process_.stop(0);
  return news();
}

std::optional<std::string> AuditJudge::trouble() {
  const std::optional<int> status = process_.poll();
  if (!status || (*status == 0 && is_asked_to_end_)) return std::nullopt;
  errors_.read_into(last_words_, 0);
  return describe_ending(*status) + (last_words_.empty() ? "" : fmt::format(" ({})", printable(trim(last_words_))));
}

double AuditJudge::cpu_seconds() {
  return cpu_seconds_ = std::max(cpu_seconds_, process_state(process_.pid()).value_or(ProcessState{}).cpu_seconds);
}

RankStates still_ranks(const AuditFolder& folder, const CaseResult& result) {
  refresh_folder(folder.path);
  RankStates ranks(result.world_size);
  for (int rank = 0; rank < result.world_size; ++rank) {
    ranks[rank].record = read_record(folder.still(rank));
    if (ranks[rank].record) ranks[rank].output = last_output(folder.last_words(rank));
  }
  const std::vector<RankResult>& known = result.verdict.ranks;
  const bool has_hosts = std::ranges::adjacent_find(known, std::not_equal_to(), &RankResult::host) != known.end();
  for (const RankResult& rank : has_hosts ? known : std::vector<RankResult>{}) ranks.at(rank.rank).host = rank.host;
  return ranks;
}

std::optional<Finding> find_standstill(const RankStates& ranks, const CaseResult& result, double seconds) {
  const auto is_still = [&](const RankResult& rank) { return ranks.at(rank.rank).record.has_value(); };
  const auto has_calls = [](const RankState& rank) { return rank.record && rank.record->call_count > 0; };
  if (!std::ranges::all_of(result.verdict.ranks, is_still) || std::ranges::none_of(ranks, has_calls))
    return std::nullopt;
  return find_mismatch(ranks).value_or(explain_hang(ranks, seconds, /*is_script=*/true));
}

}  // namespace isograd
