#include "harness/worker/meter.hpp"

#include <ATen/Parallel.h>

#include "harness/measure/memory.hpp"
#include "harness/plan/rank_plan.hpp"
#include "harness/support/hash.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

// The keys of the timeline's slices. Those of calls are their numbers.
constexpr int64_t work_slice = -1;
constexpr int64_t wait_slice = -2;

uint64_t identity(const GroupLabel& group) {
  uint64_t hash = hash_text(group.name);
  for (const int rank : group.ranks) hash = scramble(hash + static_cast<uint64_t>(rank));
  return hash | 1U;
}

void note_peer(std::array<int32_t, 2>& peers, int peer) {
  if (peers[0] != peer) (peers[0] < 0 ? peers[0] : peers[1]) = peer;
}

}  // namespace

void Meter::begin_step(int step, bool timed) {
  record_.step = step;
  record_.timed = timed;
  ++record_.progress;
  traffic_ = {};
  waits_.take();
  bubble_.take();
  pipelined_ = false;
  reset_peak_memory(device_);
  started_at_ = seconds_now();
  step_.start();
}

void Meter::label(const std::string& work) {
  if (slices_) slices_->open(work_slice, compute_lane, work);
}

std::vector<Slice> Meter::take_slices() {
  std::vector<Slice> slices = slices_ ? slices_->finish() : std::vector<Slice>{};
  slices_.reset();
  return slices;
}

void Meter::end_step(trace::Manifest& manifest) {
  step_.stop();
  if (slices_) slices_->close(work_slice);
  const Stopwatch::Reading all = step_.take();
  const Stopwatch::Reading waited = waits_.take();
  manifest.timing = {all.seconds,
                     waited.seconds,
                     (all.cpu_seconds - waited.cpu_seconds) / at::get_num_threads(),
                     bubble_.take().seconds,
                     started_at_,
                     all.queued_seconds};
  manifest.traffic = traffic_;
}

void Meter::joining(const GroupLabel& group) {
  record_.join(identity(group));
  record_.connecting_to = ShortText::of(group.name);
  record_.activity = FlightRecord::Activity::Connecting;
}

int64_t Meter::issuing(const GroupLabel& group, const Call& call) {
  RecordedCall entry{.group = identity(group),
                     .group_name = ShortText::of(group.name),
                     .operation = ShortText::of(operation_name(call.operation))};
  traffic_.groups.try_emplace(group.name, group.ranks);
  // Its sizes differ from rank to rank, so the record has none.
  if (call.operation == Operation::AllToAll)
    traffic_.payloads[group.name + "/all_to_all"] += static_cast<int64_t>(call.input.nbytes());
  for (const auto& [send, peer, tensor] : call.transfers) {
    const auto bytes = static_cast<int64_t>(tensor.nbytes());
    if (send) traffic_.bytes_sent += static_cast<double>(bytes);
    if (call.operation == Operation::AllToAll) continue;
    traffic_.payloads[group.name + (send ? "/send" : "/receive")] += bytes;
    note_peer(send ? entry.sends_to : entry.receives_from, group.ranks.at(peer));
  }
  if (!call.is_pairwise()) {
    entry.bytes = static_cast<int64_t>(std::max(call.input.nbytes(), call.output.nbytes()));
    traffic_.payloads[group.name + "/" + operation_name(call.operation)] += entry.bytes;
    // What a ring sends; the library's real algorithm is not visible from here.
    const auto ranks = static_cast<double>(group.ranks.size());
    traffic_.bytes_sent +=
        (call.operation == Operation::AllReduce ? 2 : 1) * static_cast<double>(entry.bytes) * (ranks - 1) / ranks;
  }
  pipelined_ = pipelined_ || group.name == spec_of(Axis::Pp).name;
  const int64_t number = record_.add(entry);
  if (slices_) slices_->open(number, group.name, operation_name(call.operation));
  return number;
}

void Meter::awaiting(int64_t call) {
  // A stage that is done early waits for the others in the sums that span the pipeline.
  const RecordedCall* known = record_.call(call);
  const std::string group = known != nullptr ? known->group_name.text() : spec_of(Axis::Pp).name;
  if (pipelined_ && joins_stages(group) && !std::exchange(in_bubble_, true)) bubble_.start();
  if (slices_) {
    if (record_.activity == FlightRecord::Activity::Waiting) slices_->close(record_.awaited);
    slices_->open(wait_slice, compute_lane, in_bubble_ ? "bubble" : "wait for " + group);
  }
  record_.awaited = call;
  record_.activity = FlightRecord::Activity::Waiting;
  ++record_.progress;
}

void Meter::leave() {
  if (std::exchange(in_bubble_, false)) bubble_.stop();
  waits_.stop();
  if (slices_ && record_.activity == FlightRecord::Activity::Waiting) {
    slices_->close(wait_slice);
    slices_->close(record_.awaited);
  }
  record_.activity = FlightRecord::Activity::Computing;
  ++record_.progress;
}

}  // namespace isograd
