#include "harness/workflow/script_endings.hpp"

#include <iostream>

namespace isograd {
namespace {

int steps_of(const Json& ending) { return ending.at("steps").get<int>(); }

Finding idle_finding(const std::vector<int>& idle, int world_size) {
  return finding_of({Code::IdleRanks, {}, idle},
                    "{} of {} never called the model, while the others trained without them. The parallel setting "
                    "probably has no effect there.",
                    numbered("rank", idle), world_size);
}

}  // namespace

Finding explain_trouble(Finding finding, const Launch& ranks, int world_size, bool alone) {
  std::vector<int> idle;
  int finished = 0;
  const RankStates states = ranks.look(false);
  for (int rank = 0; rank < world_size; ++rank) {
    const std::optional<Json> ending = ranks.done(rank);
    const std::optional<FlightRecord>& record = states[rank].record;
    finished += static_cast<int>(ending && steps_of(*ending) > 0);
    if (record && record->activity != FlightRecord::Activity::Starting && record->step < 0) idle.push_back(rank);
  }
  if (finding.code == Code::Hang && finished > 0 && finished + std::ssize(idle) == world_size)
    return idle_finding(idle, world_size);
  if (alone) {
    finding.message = fmt::format(
        "the parallel run ended well, but the one-process run did not. If the script cannot start on one process, give "
        "one that can with --baseline-script, or try --baseline-ranks. There, {}",
        finding.message);
  } else if (ranks.done("lacks-gpus")) {
    finding.message = "the job asks for more GPUs than there are; --share-devices lets its ranks share them. There, " +
                      finding.message;
  } else if (ranks.failed_of(FlightRecord::Failure::MissingModule)) {
    finding.message =
        "a module is missing; --python picks the interpreter that has the script's packages. There, " + finding.message;
  }
  return finding;
}

void stop_for(const Json& reason) {
  if (!reason.contains("needed_bytes")) {
    const Finding finding{reason.at("code").get<FindingCode>(), reason.at("message"), reason.at("ranks")};
    if (reason.at("status").get<Status>() == Status::Fail) throw FindingError(finding);
    throw NoVerdict(finding);
  }
  std::cerr << fmt::format("its trace needs {}, but only {} are free; put --out on a larger disk, or lower --steps\n",
                           format_bytes(reason.at("needed_bytes")), format_bytes(reason.at("free_bytes")));
  raise_disk_full();
}

bool gather(const Launch& ranks, const std::string& part, std::vector<Json>& endings) {
  for (std::optional<Json> ending;
       std::ssize(endings) < ranks.world_size() && (ending = ranks.done(fmt::format("{}{}", part, endings.size())));)
    endings.push_back(*ending);
  return !endings.empty() && std::ssize(endings) == ranks.world_size();
}

int common_steps(const std::vector<Json>& endings, int at, const std::string& who) {
  std::vector<int> idle;
  for (int rank = 0; rank < std::ssize(endings); ++rank) {
    if (!endings[rank].at("called").get<bool>()) idle.push_back(rank);
  }
  const auto [fewest, most] = std::ranges::minmax_element(endings, {}, steps_of);
  if (steps_of(*most) == 0) {
    throw FindingError(finding_of({Code::NoStep},
                                  "{} ended with no optimizer step{}. Check that its arguments make it train. If it "
                                  "updates parameters by hand, put that inside `with isograd.step(parameters):`.",
                                  who, idle.empty() ? ", though it called a model" : " and no call of a model"));
  }
  if (!idle.empty()) throw FindingError(idle_finding(idle, static_cast<int>(endings.size())));
  if (steps_of(*most) <= at)
    throw FindingError(finding_of({Code::NoStep},
                                  "{} ended after {}, so there is no step {}. Lower --at, which counts from 0.", who,
                                  count_of(steps_of(*most), "optimizer step"), at));
  if (steps_of(*fewest) == steps_of(*most)) return steps_of(*most) - at;
  const auto rank = static_cast<int>(fewest - endings.begin());
  throw FindingError(
      finding_of({Code::UnevenSteps, {}, {rank}},
                 "rank {} ended after {}, while rank {} made {}. Give every rank as many batches, or lower --steps.",
                 rank, count_of(steps_of(*fewest), "optimizer step"), most - endings.begin(), steps_of(*most)));
}

}  // namespace isograd
