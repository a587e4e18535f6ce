#include "harness/launch/postmortem.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <ranges>
#include <set>

#include "harness/support/process.hpp"
#include "harness/support/text.hpp"

namespace isograd {
namespace {

using Activity = FlightRecord::Activity;

/// Ranks under what is said of them, in the order of first mention.
class RanksByState {
 public:
  void add(const std::string& text, int rank) {
    auto entry = std::ranges::find(entries_, text, &Entry::first);
    if (entry == entries_.end()) entry = entries_.insert(entry, {text, {}});
    entry->second.push_back(rank);
  }

  size_t size() const { return entries_.size(); }
  const std::vector<int>& fewest() const {
    return std::ranges::min_element(entries_.rbegin(), entries_.rend(), {},
                                    [](const Entry& entry) { return entry.second.size(); })
        ->second;
  }

  std::string text(const char* between, const char* separator) const {
    Strings parts;
    parts.reserve(entries_.size());
    for (const auto& [said, ranks] : entries_)
      parts.push_back(fmt::format("{}{}{}", numbered("rank", ranks), between, said));
    return join(parts, separator);
  }

 private:
  using Entry = std::pair<std::string, std::vector<int>>;
  std::vector<Entry> entries_;
};

bool is_exchange(const RecordedCall& call) { return call.sends_to[0] >= 0 || call.receives_from[0] >= 0; }

/// PyTorch's are recorded one by one, even those that it batches.
bool is_lone_transfer(const RecordedCall& call) { return is_exchange(call) && call.operation.text() != "exchange"; }

std::string describe(const RecordedCall& call) {
  if (!is_exchange(call))
    return fmt::format("{} (call {} on {})", call.operation.text(), call.sequence, call.group_name.text());
  Strings parts;
  for (const int peer : call.sends_to) {
    if (peer >= 0) parts.push_back(fmt::format("a send to rank {}", peer));
  }
  for (const int peer : call.receives_from) {
    if (peer >= 0) parts.push_back(fmt::format("a receive from rank {}", peer));
  }
  return fmt::format("{} on {}", join(parts, " and "), call.group_name.text());
}

/// The call that a rank's GPU is in. Its host may have queued many more.
const RecordedCall* device_call(const FlightRecord& record) { return record.call(record.on_device - 1); }

bool has_reached(const FlightRecord& record, const RecordedCall& call) {
  if (record.issued_on(call.group).value_or(call.sequence) < call.sequence) return false;
  for (int64_t number = record.on_device; device_call(record) != nullptr && number < record.call_count; ++number) {
    const RecordedCall& queued = *record.call(number);
    if (queued.group == call.group && queued.sequence == call.sequence) return false;
  }
  return true;
}

/// The members of a collective's group that have not got to it.
std::vector<int> absent_from(const RankStates& ranks, const RecordedCall& call) {
  std::vector<int> absent;
  for (int rank = 0; rank < std::ssize(ranks) && !is_exchange(call); ++rank) {
    const std::optional<FlightRecord>& record = ranks[rank].record;
    if (record && !has_reached(*record, call)) absent.push_back(rank);
  }
  return absent;
}

std::optional<RecordedCall> blocking_call(const RankStates& ranks, const FlightRecord& record) {
  if (const RecordedCall* call = device_call(record)) return *call;
  if (record.activity == Activity::Waiting && record.call(record.awaited) != nullptr)
    return *record.call(record.awaited);
  // PyTorch's ranks do not say where their GPUs are. The oldest call that cannot end is then the one.
  for (const RecordedCall& call : record.latest_calls()) {
    if (!absent_from(ranks, call).empty()) return call;
  }
  return std::nullopt;
}

/// Pairs off PyTorch's sends and receives in the order of their issue. Each rank's first that finds no partner is
/// where it would stand if none were batched or buffered. Empty if a record has lost its first calls.
RanksByState unpaired_transfers(const RankStates& ranks) {
  std::vector<std::deque<RecordedCall>> queues(ranks.size());
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const std::optional<FlightRecord>& record = ranks[rank].record;
    if (!record || record->moving || record->call_count > FlightRecord::kept_calls) return {};
    std::ranges::copy_if(record->latest_calls(), std::back_inserter(queues[rank]), is_lone_transfer);
  }
  for (bool paired = true; std::exchange(paired, false);) {
    for (int rank = 0; rank < std::ssize(queues); ++rank) {
      const int peer = queues[rank].empty() ? -1 : queues[rank].front().sends_to[0];
      if (peer < 0 || queues.at(peer).empty() || queues[peer].front().receives_from[0] != rank) continue;
      queues[rank].pop_front();
      queues[peer].pop_front();
      paired = true;
    }
  }
  RanksByState first;
  for (int rank = 0; rank < std::ssize(queues); ++rank) {
    if (!queues[rank].empty()) first.add(describe(queues[rank].front()), rank);
  }
  return first;
}

/// For a hang in which no rank is known to be missing: what else than a link it may be.
std::string doubt_about_transfers(const RankStates& ranks) {
  const RanksByState unpaired = unpaired_transfers(ranks);
  if (unpaired.size() > 0) {
    return fmt::format(
        "Sends and receives do not pair off in the order of their issue: {}. Unless those were batched, that is a "
        "deadlock. ",
        unpaired.text(" made ", ", and "));
  }
  const bool cut_short = std::ranges::any_of(ranks, [](const RankState& rank) {
    return rank.record && rank.record->call_count > FlightRecord::kept_calls &&
           std::ranges::any_of(rank.record->latest_calls(), is_lone_transfer);
  });
  return cut_short ? "On GPUs a send returns once it is queued, so check first that stages do not both send before "
                     "they receive. "
                   : "";
}

std::string moment(const FlightRecord& record) {
  return record.step < 0 ? "before the first step"
                         : fmt::format("at step {}{}", record.step, record.timed ? " of the timed pass" : "");
}

/// Peers of an exchange that are not waiting in its other half.
std::vector<int> unmatched_peers(const RankStates& ranks, int rank, const RecordedCall& call) {
  std::set<int> peers;
  for (const bool send : {true, false}) {
    for (const int peer : send ? call.sends_to : call.receives_from) {
      if (peer < 0) continue;
      const std::optional<FlightRecord>& record = ranks.at(peer).record;
      const std::optional<RecordedCall> other = record ? blocking_call(ranks, *record) : std::nullopt;
      if (!other || !contains(send ? other->receives_from : other->sends_to, rank)) peers.insert(peer);
    }
  }
  return {peers.begin(), peers.end()};
}

struct Standstill {
  RanksByState states;
  std::set<int> stopped;
  std::set<int> missing;
  std::set<int> waiting;
  std::set<int> silent;
  std::set<int> stuck;  ///< In a call that all the others have made too.
};

std::string situation(const RankStates& ranks, int rank, Standstill& all) {
  const std::optional<FlightRecord>& known = ranks[rank].record;
  if (ranks[rank].silent) {
    all.silent.insert(rank);
    return fmt::format("no longer heard from, on {}", ranks[rank].host);
  }
  if (ranks[rank].stopped) all.stopped.insert(rank);
  if (!known || known->activity == Activity::Starting)
    return ranks[rank].stopped ? "stopped by a signal while starting" : "still starting";
  const FlightRecord& record = *known;
  if (ranks[rank].stopped) return "stopped by a signal " + moment(record);
  if (record.ended_at != 0) return describe_ending(record.wait_status);
  if (record.activity == Activity::Connecting) return "connecting to " + record.connecting_to.text();
  if (record.activity == Activity::AtBarrier) return "waiting for the others to end the pass";
  const std::optional<RecordedCall> call = blocking_call(ranks, record);
  const std::string place = record.place.text().empty() ? "" : fmt::format(" ({})", record.place.text());
  if (!call) return fmt::format("in no call, {}{}", moment(record), place);
  all.waiting.insert(rank);
  const std::vector<int> absent = is_exchange(*call) ? unmatched_peers(ranks, rank, *call) : absent_from(ranks, *call);
  all.missing.insert(absent.begin(), absent.end());
  if (absent.empty()) all.stuck.insert(rank);
  return fmt::format("waiting in {} {}{}{}", describe(*call), moment(record),
                     absent.empty() ? ""
                                    : fmt::format(", which {}{}", numbered("rank", absent),
                                                  is_exchange(*call) ? " never matched" : " never reached"),
                     place);
}

Standstill standstill_of(const RankStates& ranks) {
  Standstill all;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) all.states.add(situation(ranks, rank, all), rank);
  return all;
}

template <class Ranks>
Strings hosts_of(const RankStates& ranks, const Ranks& which) {
  std::set<std::string> hosts;
  for (const int rank : which) hosts.insert(printable(ranks[rank].host));
  return {hosts.begin(), hosts.end()};
}

std::optional<int> step_of(const RankStates& ranks, int rank) {
  const std::optional<FlightRecord>& record = ranks[rank].record;
  return record && record->step >= 0 ? std::optional(record->step) : std::nullopt;
}

}  // namespace

std::optional<Finding> find_mismatch(const RankStates& ranks) {
  struct Place {
    std::string group;
    RanksByState calls;
  };
  // By sequence first, so that the earliest difference comes first.
  std::map<std::pair<int64_t, uint64_t>, Place> places;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const std::optional<FlightRecord>& record = ranks[rank].record;
    if (!record) continue;
    for (const RecordedCall& call : record->latest_calls()) {
      if (is_exchange(call)) continue;
      Place& place = places[{call.sequence, call.group}];
      place.group = call.group_name.text();
      place.calls.add(fmt::format("{} of {} bytes", call.operation.text(), call.bytes), rank);
    }
  }
  for (const auto& [key, place] : places) {
    if (place.calls.size() == 1) continue;
    const std::vector<int>& odd = place.calls.fewest();
    return Finding{
        Code::CollectiveMismatch,
        fmt::format(
            "call {} on {} differs between its ranks: {}. So a collective was left out, added or reordered there.",
            key.first, place.group, place.calls.text(" issued ", ", but ")),
        odd,
        {},
        step_of(ranks, odd.front()),
        standstill_of(ranks).states.text(": ", "\n")};
  }
  return std::nullopt;
}

std::optional<Finding> find_crash(const RankStates& ranks) {
  const FlightRecord* first = nullptr;
  int rank = 0;
  for (int i = 0; i < std::ssize(ranks); ++i) {
    const std::optional<FlightRecord>& record = ranks[i].record;
    if (!record || record->ended_at == 0 || record->wait_status == 0) continue;
    // One death brings others: peers fail on their next call, and the launcher sends SIGTERM to the rest.
    const auto order = [](const FlightRecord& r) {
      return std::pair(!WIFSIGNALED(r.wait_status) || WTERMSIG(r.wait_status) == SIGTERM, r.ended_at);
    };
    if (first != nullptr && order(*first) <= order(*record)) continue;
    first = &*record;
    rank = i;
  }
  if (first == nullptr) return std::nullopt;
  const bool killed = WIFSIGNALED(first->wait_status) && WTERMSIG(first->wait_status) == SIGKILL;
  const RecordedCall* last = first->call(first->call_count - 1);
  const std::string message = fmt::format(
      "rank {}{} {} {}.{}{}{}{}", rank, ranks[rank].host.empty() ? "" : " on " + printable(ranks[rank].host),
      describe_ending(first->wait_status), first->activity == Activity::Starting ? "while starting" : moment(*first),
      last != nullptr ? fmt::format(" Its last call was {}.", describe(*last)) : "",
      killed ? " If nobody sent that signal, the kernel did, for lack of memory." : "",
      first->failure == FlightRecord::Failure::DiskFull ? " It could not write, since a disk is full." : "",
      ranks[rank].output.empty() ? " It printed nothing." : " Its output ends:");
  return Finding{Code::Crash, message, {rank}, {}, step_of(ranks, rank), ranks[rank].output};
}

Finding explain_hang(const RankStates& ranks, double seconds, bool is_script) {
  const Standstill all = standstill_of(ranks);
  // Those who are missing only because they wait for another are not the cause.
  std::set<int> culprits = all.silent.empty() ? all.stopped : all.silent;
  if (culprits.empty()) std::ranges::set_difference(all.missing, all.waiting, std::inserter(culprits, culprits.end()));
  const Strings hosts = hosts_of(ranks, std::views::iota(0, static_cast<int>(ranks.size())));
  const auto listed = [&] { return numbered("rank", {culprits.begin(), culprits.end()}); };
  std::string cause;
  if (!all.silent.empty()) {
    cause = fmt::format("Nothing more is heard from {}, so suspect that host or its link.",
                        some_of(hosts_of(ranks, all.silent)));
  } else if (!culprits.empty()) {
    cause = fmt::format("The job is held up by {}.", listed());
  } else if (all.missing.empty() || (hosts.size() > 1 && !all.stuck.empty())) {
    // When a link goes, some ranks get one call further than others.
    culprits = all.stuck;
    const std::string doubt = all.stuck.empty() ? doubt_about_transfers(ranks) : "";
    cause = fmt::format(
        "{}{}, so {}suspect a link{}, or a step that needs a longer --timeout.", doubt,
        all.missing.empty() ? "No rank is missing from a call" : "A call that all its ranks made never ended",
        doubt.empty() ? "" : "otherwise ", hosts.size() > 1 ? " between " + some_of(hosts) : "");
  } else {
    culprits = all.missing;
    cause = fmt::format("There is a deadlock: {} wait for each other.", listed());
  }
  const std::vector<int> named(culprits.begin(), culprits.end());
  return {Code::Hang,
          fmt::format("{} for {}. {}", is_script ? "the script made no optimizer step" : "no rank made progress",
                      format_seconds(seconds), cause),
          named,
          {},
          step_of(ranks, named.empty() ? 0 : named.front()),
          all.states.text(": ", "\n")};
}

}  // namespace isograd
