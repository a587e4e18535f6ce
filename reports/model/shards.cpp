#include "reports/model/shards.hpp"

namespace isograd {
namespace {

void add_summary(Summary& sum, const Summary& part) {
  for (int Summary::* count : {&Summary::selected, &Summary::finished, &Summary::pass, &Summary::fail, &Summary::error,
                               &Summary::unsupported, &Summary::unexpected})
    sum.*count += part.*count;
  sum.seconds += part.seconds;
  sum.load = std::max(sum.load, part.load);
  if (!sum.stopped) sum.stopped = part.stopped;
  if (sum.exit_status == ExitStatus::AsExpected || part.exit_status == ExitStatus::Failed)
    sum.exit_status = part.exit_status;
}

/// A shard that finished its cases can have been stopped only by an earlier merge, for lack of the others.
Summary own_summary(const RunHead& shard) {
  Summary summary = shard.summary;
  if (!shard.shard || summary.finished < summary.selected) return summary;
  summary.stopped.reset();
  if (summary.unexpected == 0 && summary.selected > 0) summary.exit_status = ExitStatus::AsExpected;
  return summary;
}

}  // namespace

std::pair<int64_t, int64_t> shard_of(const RunHead& run) {
  if (!run.shard) return {};
  const Strings sides = split(*run.shard, '/');
  return {parse_integer(sides.front()).value_or(0), parse_integer(sides.back()).value_or(0)};
}

bool are_siblings(const RunHead& first, const RunHead& other, bool unmarked) {
  if (first.suite != other.suite || first.run_id != other.run_id) return false;
  const auto [index, count] = shard_of(other);
  if (count != shard_of(first).second || (count > 0 ? index == shard_of(first).first : !unmarked)) return false;
  constexpr int64_t half_a_day = 43200;
  return other.run_id || std::abs(seconds_of(other.started) - seconds_of(first.started)) < half_a_day;
}

RunHead merge_heads(const std::vector<const RunHead*>& shards) {
  RunHead whole = *shards.front();
  whole.summary = own_summary(whole);
  for (const RunHead* shard : std::span(shards).subspan(1)) {
    whole.started = std::min(whole.started, shard->started);
    add_summary(whole.summary, own_summary(*shard));
    append(whole.files, shard->files);
    for (const char* key : {"hosts", "devices", "transports"}) {
      for (const Json& item : shard->environment.value(key, Json::array())) {
        Json& known = whole.environment[key];
        if (known.is_array() && !contains(known, item)) known.push_back(item);
      }
    }
  }
  if (const int64_t count = shard_of(whole).second; std::ssize(shards) < count)
    whole.summary.stop(
        fmt::format("only {} of its {} shards {} a report", shards.size(), count, shards.size() == 1 ? "has" : "have"));
  if (shards.size() == 1) return whole;
  whole.shard.reset();
  whole.source += fmt::format(" and {}", count_of(std::ssize(shards) - 1, "more shard"));
  return whole;
}

}  // namespace isograd
